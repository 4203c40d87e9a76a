"""Problems for lstm_grad, which two references share."""

from ops.values import LSTM_OUTPUTS, Normal, Shuffled, lstm_inputs

DIFFERENTIABLE = ["x", "weight_x", "weight_h", "bias", "peepholes", "h0", "c0"]


def with_gradients(inputs, sequences, of=LSTM_OUTPUTS):
    """Adds the loss's gradients at these outputs."""
    x, units = inputs["x"], inputs["weight_h"].shape[0]
    shapes = {name: (sequences,) if name.endswith("_n") else x.shape[:-1] for name in of}
    return inputs | {
        f"grad_{name}": Normal((*rows, units), x.dtype) for name, rows in shapes.items()
    }


def ragged_problem(layout, lengths, features, units, dtype="float32"):
    """Inputs, with all the optional ones, and attributes."""
    sequences, steps = len(lengths), max(lengths)
    rows = {"packed": (sum(lengths),), "time": (steps, sequences), "batch": (sequences, steps)}
    inputs = lstm_inputs((*rows[layout], features), sequences, units, dtype, dtype)
    inputs["lengths"] = Shuffled(tuple(lengths))
    return with_gradients(inputs, sequences), {"batch_first": layout == "batch"}

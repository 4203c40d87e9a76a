"""Gradients against NumPy. test_gradients_torch.py searches more widely, with autograd."""

from functools import partial

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.checks import expected_outputs
from ops.reference import REFERENCES
from ops.strategies import examples, float_dtypes, mostly, shapes
from ops.values import BINARY, UNARY, Normal, Uniform, positive, sample

X, ROW = Normal((2, 33)), Normal((33,))
PROBABILITIES = Uniform(X.shape, "float32", 0, 1)
PROBLEMS = {
    **{op: ({"x": positive(X.shape) if op in ("log", "sqrt") else X}, {}) for op in UNARY},
    **{op: ({"x": Normal((2, 1), mean=2), "y": positive((33,))}, {}) for op in BINARY},
    "mul": ({"x": X, "y": Normal((33, 3))}, {}),
    "matmul": (
        {"x": Normal((3, 2, 4)), "y": Normal((33, 4)), "bias": ROW, "residual": X},
        {"transpose_y": True, "activation": "gelu"},
    ),
    "layer_norm": ({"x": X, "scale": ROW, "bias": ROW}, {}),
    "softmax": ({"x": X}, {"axis": 0}),
    "softmax_cross_entropy": ({"logits": X, "labels": PROBABILITIES}, {}),
    "sigmoid_cross_entropy": ({"logits": X, "labels": PROBABILITIES}, {}),
    "reduce_sum": ({"x": X}, {"axis": 0}),
    "reduce_mean": ({"x": X}, {"axis": 1}),
    "reshape": ({"x": X}, {"shape": [11, 6]}),
    "transpose": ({"x": X}, {}),
    "slice": ({"x": X}, {"starts": [30], "ends": [2], "axes": [1], "steps": [-3]}),
}


def central_differences(op, names, grad_out, **arguments):
    def loss(name, change):
        out = REFERENCES[op](**arguments | {name: arguments[name] + change})
        return ((out["out"] if isinstance(out, dict) else out) * grad_out).sum()

    def gradient(name, step=1e-6):
        x = arguments[name]
        changes = step * np.eye(x.size).reshape(x.size, *x.shape)
        slopes = [(loss(name, change) - loss(name, -change)) / (2 * step) for change in changes]
        return np.reshape(slopes, x.shape)

    return {f"grad_{name}": gradient(name) for name in names}


@pytest.mark.parametrize("op", PROBLEMS)
def test_gradient_is_the_slope_of_the_reference(everywhere, op):
    inputs, attrs = PROBLEMS[op]
    arrays = sample(inputs, np.random.default_rng(0))
    grad_out = Normal(expected_outputs(REFERENCES[op], arrays, attrs)["out"].shape)
    slopes = partial(central_differences, op, list(inputs))
    everywhere.check(
        f"{op}_grad", inputs | {"grad_out": grad_out}, attrs, reference=slopes, calls=1
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [769, 4097, 50021])
def test_softmax_gradient_is_right_along_a_wide_row(everywhere, width, dtype):
    def backward(x, grad_out):
        y = REFERENCES["softmax"](x)
        return {"grad_x": y * (grad_out - (y * grad_out).sum(-1, keepdims=True))}

    # With a mean of its own, grad_out makes the sum along the row matter to every element.
    inputs = {"x": Normal((3, width), dtype), "grad_out": Normal((3, width), dtype, mean=1)}
    everywhere.check("softmax_grad", inputs, reference=backward, calls=1)


@pytest.mark.parametrize("op", ["maximum", "minimum"])
def test_a_tie_sends_the_gradient_to_y(everywhere, op):
    x, y = np.array([1, 0, np.inf] * 11, "float32"), np.array([1, -0.0, np.inf] * 11, "float32")
    grad_out = np.arange(33, dtype="float32")
    inputs = {"x": x, "y": y, "grad_out": grad_out}
    everywhere.gives(f"{op}_grad", inputs, grad_x=0 * grad_out, grad_y=grad_out)


def test_relu_has_no_slope_at_zero(everywhere):
    x = np.array([0, -0.0, 1e-30, -1e-30] * 9, "float32")
    everywhere.gives("relu_grad", {"x": x, "grad_out": x + 1}, grad_x=(x > 0).astype("float32"))


@examples(20)
def test_embedding_gradient_is_sparse_rows_with_duplicates_kept(ops, data):
    def as_rows(table, ids, grad_out):
        values = grad_out.reshape(ids.size, *table.shape[1:])
        return {"grad_table": {"rows": ids.ravel(), "values": values, "height": len(table)}}

    table = Normal((7, *data.draw(shapes(max_rank=2))), data.draw(float_dtypes))
    ids = Uniform(
        data.draw(shapes(max_rank=2)), data.draw(st.sampled_from(["int32", "int64"])), 0, 7
    )
    grad_out = Normal(ids.shape + table.shape[1:], data.draw(mostly(table.dtype, float_dtypes)))
    inputs = {"table": table, "ids": ids, "grad_out": grad_out}
    ops.check("embedding_grad", inputs, reference=as_rows)


def test_a_bare_number_acts_in_the_gradient_as_it_did_going_forward(ops):
    x = np.array([0.1, 0.0997, 0], "bfloat16")  # these round to either side of 0.1
    inputs = {"x": x, "y": 0.1, "grad_out": np.ones_like(x)}
    ops.gives("maximum_grad", inputs, grad_x=np.array([1, 0, 0], "bfloat16"))

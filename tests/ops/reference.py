"""What each operator means, in float64 NumPy. Results are unrounded: comparing allows for that."""

import math
from functools import partial

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


erfc = np.vectorize(math.erfc, otypes=[float])

UNARY = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "swish": lambda x: x * sigmoid(x),
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
}


def align(x, y, axis):
    """Appends dimensions to the lower-rank operand, so that broadcasting places it at `axis`."""
    if axis == -1:
        return x, y
    spare = (1,) * (abs(x.ndim - y.ndim) - axis)
    if x.ndim < y.ndim:
        return x.reshape((*x.shape, *spare)), y
    return x, y.reshape((*y.shape, *spare))


def dequantize(x, x_scale=1, x_zero_point=0):
    return (x - x_zero_point) * np.asarray(x_scale)


def quantize(x, out_scale=1, out_zero_point=0):
    return x / np.asarray(out_scale) + out_zero_point


def scaled(operator):
    """Gives an operator on real numbers the scales and zero points of int8."""

    def on_quantized(x, y, x_scale=1, x_zero_point=0, y_scale=1, y_zero_point=0, **rest):
        out = {name: rest.pop(name) for name in ("out_scale", "out_zero_point") if name in rest}
        x, y = dequantize(x, x_scale, x_zero_point), dequantize(y, y_scale, y_zero_point)
        return quantize(operator(x, y, **rest), **out)

    return on_quantized


def elementwise(op, x, y, axis=-1, activation="identity"):
    return UNARY[activation](getattr(np, op)(*align(x, y, axis)))


def mul(x, y, x_num_col_dims=1, y_num_col_dims=1):
    rows, columns = x.shape[:x_num_col_dims], y.shape[y_num_col_dims:]
    inner = math.prod(x.shape[x_num_col_dims:])
    product = x.reshape(math.prod(rows), inner) @ y.reshape(inner, math.prod(columns))
    return product.reshape(rows + columns)


def matmul(x, y, bias=0, residual=0, transpose_x=False, transpose_y=False, activation="identity"):
    product = (x.swapaxes(-1, -2) if transpose_x else x) @ (
        y.swapaxes(-1, -2) if transpose_y else y
    )
    return UNARY[activation](product + bias) + residual


def quantized_matmul(x, y, transpose_y=False, **rest):
    """A per-column y_scale follows the product's columns, however y is stored."""
    return scaled(matmul)(x, y.swapaxes(-1, -2) if transpose_y else y, **rest)


def layer_norm(x, scale=None, bias=None, axis=-1, epsilon=1e-5):
    outer, inner = x.shape[:axis], math.prod(x.shape[axis:])
    rows = x.reshape(*outer, inner)
    mean = rows.sum(-1, keepdims=True) / inner
    variance = ((rows - mean) ** 2).sum(-1, keepdims=True) / inner
    out = (rows - mean) / np.sqrt(variance + epsilon)
    out = out * (1 if scale is None else scale.ravel()) + (0 if bias is None else bias.ravel())
    return {"out": out.reshape(x.shape), "mean": mean[..., 0], "variance": variance[..., 0]}


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax_cross_entropy(logits, labels):
    if labels.shape == logits.shape:
        return -(labels * log_softmax(logits)).sum(-1)
    return -np.take_along_axis(log_softmax(logits), labels.astype(int)[..., None], -1)[..., 0]


def reduce_sum(x, axis=None, keepdims=False):
    return x.sum(tuple(axis) if isinstance(axis, list) else axis, keepdims=keepdims)


def reduce_mean(x, **attrs):
    return reduce_sum(x, **attrs) / reduce_sum(np.ones_like(x), **attrs)


def slicing(rank, starts, ends, axes=None, steps=None):
    index = [slice(None)] * rank
    for place, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[place], ends[place], steps[place] if steps else 1)
    return tuple(index)


def dense(value):
    if not isinstance(value, dict):
        return value
    table = np.zeros((value["height"], *value["values"].shape[1:]))
    np.add.at(table, value["rows"], value["values"])
    return table


def axpy(x, y, alpha=1):
    out = alpha * dense(x) + dense(y)
    return {"out": {**y, "values": out[y["rows"]]} if isinstance(y, dict) else out}


def add_all(xs):
    total = sum(dense(x) for x in xs)
    if not all(isinstance(x, dict) for x in xs):
        return total
    rows = np.unique(np.concatenate([x["rows"] for x in xs]))
    return {"out": {"rows": rows, "values": total[rows], "height": len(total)}}


def lstm_step(
    z,
    c,
    peepholes=(0, 0, 0),
    gate_order="ifco",
    gate_activation="sigmoid",
    candidate_activation="tanh",
    cell_activation="tanh",
):
    z = dict(zip(gate_order, z.reshape(4, len(c)), strict=True))
    peep_i, peep_f, peep_o = np.split(np.asarray(peepholes), 3)
    gate, candidate = UNARY[gate_activation], UNARY[candidate_activation]
    c = gate(z["f"] + peep_f * c) * c + gate(z["i"] + peep_i * c) * candidate(z["c"])
    return gate(z["o"] + peep_o * c) * UNARY[cell_activation](c), c


def sequence_positions(shape, lengths, batch_first):
    """For each sequence, the index into x of each of its steps."""
    if len(shape) == 2:
        lengths = [shape[0]] if lengths is None else lengths
        return [range(end - n, end) for n, end in zip(lengths, np.cumsum(lengths), strict=True)]
    steps, batch = shape[1::-1] if batch_first else shape[:2]
    lengths = [steps] * batch if lengths is None else lengths
    return [[(n, t) if batch_first else (t, n) for t in range(lengths[n])] for n in range(batch)]


def lstm(x, weight_x, weight_h, bias=0, h0=None, c0=None, lengths=None, store=None, **attrs):
    store = store or UNARY["identity"]
    lengths = None if lengths is None else lengths.astype(int)
    sequences = sequence_positions(x.shape, lengths, attrs.pop("batch_first", False))
    direction = -1 if attrs.pop("reverse", False) else 1
    hidden, cell = np.zeros((2, *x.shape[:-1], len(weight_h)))
    zeros = np.zeros((len(sequences), len(weight_h)))
    h, c = store(zeros + (0 if h0 is None else h0)), zeros + (0 if c0 is None else c0)
    from_x = x @ weight_x + bias
    for n, positions in enumerate(sequences):
        for at in positions[::direction]:
            exact, c[n] = lstm_step(from_x[at] + h[n] @ weight_h, c[n], **attrs)
            h[n] = hidden[at] = store(exact)
            cell[at] = c[n]
    return {"hidden": hidden, "h_n": h, "c_n": c, "cell": cell}


def int8_lstm(x, weight_x, weight_h, x_scale, x_zero_point, weight_scale, **rest):
    """The results as real numbers; hidden and h_n lie on x's grid."""

    def store(h):
        stored = np.clip(np.rint(h / x_scale) + x_zero_point, 0, 255)
        return dequantize(stored, x_scale, x_zero_point)

    weights = weight_x * weight_scale, weight_h * weight_scale
    return lstm(dequantize(x, x_scale, x_zero_point), *weights, store=store, **rest)


REFERENCES = {
    **{op: lambda x, op=op: UNARY[op](x) for op in UNARY},
    **{
        op: scaled(partial(elementwise, op))
        for op in ("add", "subtract", "multiply", "divide", "maximum", "minimum")
    },
    "mul": scaled(mul),
    "matmul": quantized_matmul,
    "layer_norm": layer_norm,
    "lstm": lstm,
    "axpy": axpy,
    "sgd": lambda param, grad, learning_rate: axpy(grad, param, -learning_rate),
    "sum": add_all,
    "softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "softmax_cross_entropy": softmax_cross_entropy,
    "sigmoid_cross_entropy": lambda logits, labels: np.logaddexp(0, logits) - logits * labels,
    "reduce_sum": reduce_sum,
    "reduce_mean": reduce_mean,
    "quantize": quantize,
    "dequantize": dequantize,
    "embedding": lambda table, ids: table[ids.astype(int)],
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes=None: x.transpose(axes),
    "slice": lambda x, **attrs: x[slicing(x.ndim, **attrs)],
    "concat": lambda xs, axis=0: np.concatenate(xs, axis),
}

"""Each operator in PyTorch, so that autograd gives its gradients in float64."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from ops import reference
from ops.checks import expected_outputs, given
from ops.values import BINARY, FLOATS, Normal, sample

ACTIVATE = {
    "identity": lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "swish": functional.silu,
    **{op: getattr(torch, op) for op in ("relu", "tanh", "sigmoid", "exp", "log", "sqrt")},
}
COMBINE = {
    "maximum": lambda x, y: torch.where(x > y, x, y),
    "minimum": lambda x, y: torch.where(x < y, x, y),
    **{op: getattr(torch, op) for op in ("add", "subtract", "multiply", "divide")},
}


def elementwise(op, x, y, axis=-1, activation="identity", out_scale=1):
    return ACTIVATE[activation](COMBINE[op](*reference.align(x, y, axis))) / out_scale


def matmul(x, y, bias=0, residual=0, activation="identity", **transposes):
    return ACTIVATE[activation](reference.matmul(x, y, bias, **transposes)) + residual


def layer_norm(x, scale=None, bias=None, axis=-1, epsilon=1e-5):
    shape = x.shape[axis:]
    if shape.numel() == 1:  # x has no effect, but PyTorch would leave rounding errors for it
        x = 0 * x
    affine = (each if each is None else each.reshape(shape) for each in (scale, bias))
    return functional.layer_norm(x, shape, *affine, epsilon)


def softmax_cross_entropy(logits, labels):
    if labels.shape == logits.shape:
        return -(labels * logits.log_softmax(-1)).sum(-1)
    return -logits.log_softmax(-1).gather(-1, labels.long()[..., None])[..., 0]


def sliced(x, **attrs):
    """PyTorch has no negative steps, so NumPy picks the positions."""
    positions = np.arange(x.numel()).reshape(x.shape)[reference.slicing(x.ndim, **attrs)]
    return x.flatten()[torch.from_numpy(positions.copy())]


FORWARD = {
    **{op: lambda x, op=op: ACTIVATE[op](x) for op in ACTIVATE},
    **{op: partial(elementwise, op) for op in BINARY},
    "mul": reference.mul,
    "matmul": matmul,
    "layer_norm": layer_norm,
    "softmax": lambda x, axis=-1: x.softmax(axis),
    "softmax_cross_entropy": softmax_cross_entropy,
    "sigmoid_cross_entropy": lambda logits, labels: functional.binary_cross_entropy_with_logits(
        logits, labels, reduction="none"
    ),
    "reduce_sum": lambda x, axis=None, keepdims=False: x.sum(axis, keepdims),
    "reduce_mean": lambda x, axis=None, keepdims=False: x.mean(axis, keepdims),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes=None: x.permute(axes or list(reversed(range(x.ndim)))),
    "slice": sliced,
    "concat": lambda xs, axis=0: torch.cat(xs, axis),
    "cast": lambda x, dtype: x.clone(),
}


def flattened(inputs):
    """The inputs by the names that their gradients have: a list xs becomes xs_0, xs_1, ..."""
    return {f"xs_{index}": x for index, x in enumerate(inputs.get("xs", []))} or inputs


def as_leaf(value):
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [as_leaf(each) for each in value]
    return torch.tensor(value, requires_grad=True) if isinstance(value, np.ndarray) else value


def forward(op, **arguments):
    return FORWARD[op](**{name: as_leaf(value) for name, value in arguments.items()})


def backward(op, names, grad_out, **arguments):
    arguments = {name: as_leaf(value) for name, value in arguments.items()}
    leaves = [flattened(arguments)[name] for name in names]
    out = FORWARD[op](**arguments)
    gradients = torch.autograd.grad(out, leaves, torch.tensor(grad_out), materialize_grads=True)
    return {f"grad_{name}": each.numpy() for name, each in zip(names, gradients, strict=True)}


def check_gradients(ops, op, inputs, attrs=None, pick_outputs=None, terms=None, **options):
    """Checks `op`_grad. By default, each element is taken to sum over a whole broadcast."""
    inputs, attrs = given(inputs), given(attrs)
    arrays = sample(inputs, np.random.default_rng(0))
    floats = {name: x for name, x in flattened(arrays).items() if x.dtype.name in FLOATS}
    out = expected_outputs(partial(forward, op), arrays, attrs)["out"]
    dtype = attrs.get("dtype", next(iter(floats.values())).dtype.name)
    ops.check(
        f"{op}_grad",
        {"grad_out": Normal(tuple(out.shape), dtype), **inputs},
        attrs,
        pick_outputs and pick_outputs([f"grad_{name}" for name in floats]),
        reference=partial(backward, op, list(floats)),
        terms=terms or max(out.numel() / max(x.size, 1) for x in floats.values()),
        **options,
    )

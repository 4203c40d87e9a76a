"""Normalisation and softmax."""

from __future__ import annotations

import math
from typing import Literal

from kernelserve.ir import shapes, sizes
from kernelserve.ir.formula import apply
from kernelserve.ir.sizes import NeedsSizes

from ..builder import Builder
from ..errors import require
from ..terms import Term


def _softmax(b: Builder, name: str, x: Term, axis: int | None) -> Term:
    if b.opset >= 13:
        axis = x.axis(-1 if axis is None else axis)
    elif (axis := x.axis(1 if axis is None else axis)) < x.rank - 1:  # and all the later ones
        rows = b.reshape(x, (*x.shape[:axis], sizes.product(x.shape[axis:])))
        return b.reshape(b.emit(name, x.dtype, x=rows), x.shape)
    return b.emit(name, x.dtype, x=x, axis=axis if axis < x.rank - 1 else -1)


def Softmax(b: Builder, x: Term, *, axis: int | None = None) -> Term:
    return _softmax(b, "softmax", x, axis)


def LogSoftmax(b: Builder, x: Term, *, axis: int | None = None) -> Term:
    return _softmax(b, "log_softmax", x, axis)


def Hardmax(b: Builder, x: Term, *, axis: int | None = None) -> Term:
    axis, rows = x.axis((-1 if b.opset >= 13 else 1) if axis is None else axis), x
    if b.opset < 13:  # it took the later axes too
        rows = b.reshape(x, (*x.shape[:axis], sizes.product(x.shape[axis:])))
    winner = b.emit("argmax", x=rows, axis=axis, keepdims=True)
    places = b.along(b.positions(rows.shape[axis]), axis, rows.rank)
    return b.reshape(b.cast(b.emit("equal", x=winner, y=places), x.dtype), x.shape)


def _from_end(x: Term, axis: int) -> int:
    return x.axis(axis) - x.rank


def _affine(b: Builder, x: Term, scale: Term, bias: Term | None) -> Term:
    """For a scale or a bias that broadcasts in a way that our norms do not."""
    for each in filter(None, (scale, bias)):
        require(shapes.may_stretch(each.shape, x.shape), "{} does not broadcast to {}", each, x)
    return b.compute(x * scale + bias if bias else x * scale, scale.dtype)


def LayerNormalization(
    b: Builder,
    x: Term,
    scale: Term,
    bias: Term | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[Term]:
    axis = _from_end(x, axis)
    is_plain = all(each.shape == x.shape[axis:] for each in (scale, bias) if each)
    affine = {"scale": scale, "bias": bias} if is_plain else {}
    outputs = ["out", "mean", "variance"] if len(b.outputs) > 1 else ["out"]
    dtype = x.dtype if is_plain else x.real_dtype
    out, *moments = b.emit_all(
        "layer_norm", outputs, dtype, x=x, **affine, axis=axis, epsilon=epsilon
    )
    out = out if is_plain else _affine(b, out, scale, bias)
    if not moments:
        return [out]
    mean, variance = (b.reshape(each, each.shape + (1,) * -axis) for each in moments)
    return [out, mean, b.compute(apply("divide", 1, apply("sqrt", variance + epsilon)))]


def RMSNormalization(
    b: Builder, x: Term, scale: Term, *, axis: int = -1, epsilon: float = 1e-5
) -> Term:
    axis = _from_end(x, axis)
    if scale.shape == x.shape[axis:]:
        return b.emit("rms_norm", scale.dtype, x=x, scale=scale, axis=axis, epsilon=epsilon)
    return _affine(
        b, b.emit("rms_norm", x.real_dtype, x=x, axis=axis, epsilon=epsilon), scale, None
    )


def GroupNormalization(
    b: Builder, x: Term, scale: Term, bias: Term, *, num_groups: int, epsilon: float = 1e-5
) -> Term:
    if b.opset < 21:  # they were for each group, and not for each channel
        shape = (num_groups, x.shape[1] // num_groups)
        scale, bias = (
            b.reshape(b.broadcast(b.along(each, 0, 2), shape), x.shape[1:2])
            for each in (scale, bias)
        )
    affine = {"scale": scale, "bias": bias}
    return b.emit("group_norm", x.dtype, x=x, **affine, groups=num_groups, epsilon=epsilon)


def InstanceNormalization(
    b: Builder, x: Term, scale: Term, bias: Term, *, epsilon: float = 1e-5
) -> Term:
    if not isinstance(channels := scale.size, int):
        raise NeedsSizes
    return b.emit(
        "group_norm", x.dtype, x=x, scale=scale, bias=bias, groups=channels, epsilon=epsilon
    )


def BatchNormalization(
    b: Builder,
    x: Term,
    scale: Term,
    bias: Term,
    mean: Term,
    variance: Term,
    *,
    epsilon: float = 1e-5,
    training_mode: Literal[0] = 0,
    spatial: Literal[1] = 1,
) -> Term:
    """Not in training mode."""
    channels = x.shape[1:2] or (1,)
    for each in scale, bias, mean, variance:
        require(
            not shapes.differ(each.shape, channels), "{} is not one for each channel of {}", each, x
        )
    factor = b.compute(scale / apply("sqrt", variance + epsilon), x.real_dtype)
    shift = b.compute(bias - mean * factor, x.real_dtype)
    scaled = b.emit("multiply", x.real_dtype, x=x, y=b.along(factor, 1, x.rank))
    return b.emit("add", x.dtype, x=scaled, y=b.along(shift, 1, x.rank))


def LpNormalization(b: Builder, x: Term, *, axis: int = -1, p: Literal[1, 2] = 2) -> Term:
    powers = b.compute(apply("abs", x) if p == 1 else x * x, x.real_dtype)
    total = b.emit("reduce_sum", powers.dtype, x=powers, axis=[x.axis(axis)], keepdims=True)
    divisor = apply("where", total, total, math.inf)  # zeros stay zeros, and get no gradient
    return b.compute(x / (divisor if p == 1 else apply("sqrt", divisor)))


def LRN(
    b: Builder, x: Term, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Term:
    # The pool slides along the channels, and takes the pixels for its own channels.
    squares = b.compute(x * x, x.real_dtype)
    lines = b.reshape(squares, (x.shape[0], x.shape[1], sizes.product(x.shape[2:])))
    window = {"kernel_size": [size], "stride": [1], "padding": [(size - 1) // 2, size // 2]}
    mean = b.emit(
        "avg_pool", lines.dtype, x=b.transpose(lines, (0, 2, 1)), **window, count_include_pad=True
    )
    mean = b.reshape(b.transpose(mean, (0, 2, 1)), x.shape)
    return b.compute(x / apply("pow", mean * alpha + bias, beta))


def SimplifiedLayerNormalization(
    b: Builder, x: Term, scale: Term, *, axis: int = -1, epsilon: float = 1e-5
) -> Term:
    """ONNX Runtime's. No inverse deviation as an output."""
    return RMSNormalization(b, x, scale, axis=axis, epsilon=epsilon)

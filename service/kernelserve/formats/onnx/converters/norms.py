"""Normalisation and softmax."""

from __future__ import annotations

from typing import Literal

from kernelserve.ir import shapes, sizes

from ..builder import Builder
from ..errors import NeedsSizes, require
from ..terms import Term, apply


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


def _from_end(x: Term, axis: int) -> int:
    return x.axis(axis) - x.rank


def _affine(b: Builder, x: Term, scale: Term, bias: Term | None) -> Term:
    """For a scale or a bias that broadcasts in a way that our norms do not."""
    for each in filter(None, (scale, bias)):
        require(shapes.may_stretch(each.shape, x.shape), f"{each} does not broadcast to {x}")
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
    dtype = x.dtype if is_plain else "float32"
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
    return _affine(b, b.emit("rms_norm", "float32", x=x, axis=axis, epsilon=epsilon), scale, None)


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
            not shapes.differ(each.shape, channels), f"{each} is not one for each channel of {x}"
        )
    factor = b.compute(scale / apply("sqrt", variance + epsilon), "float32")
    shift = b.compute(bias - mean * factor, "float32")
    scaled = b.emit("multiply", "float32", x=x, y=b.along(factor, 1, x.rank))
    return b.emit("add", x.dtype, x=scaled, y=b.along(shift, 1, x.rank))


def LpNormalization(b: Builder, x: Term, *, axis: int = -1, p: Literal[1, 2] = 2) -> Term:
    powers = b.compute(apply("abs", x) if p == 1 else x * x, "float32")
    total = b.emit("reduce_sum", x=powers, axis=[x.axis(axis)], keepdims=True)
    return b.compute(apply("keep", x / (total if p == 1 else apply("sqrt", total)), total))

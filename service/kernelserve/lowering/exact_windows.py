"""Convolution and pooling in int64 or float64, where the window kernels' float32 would round.

Every window is copied out by im2col, so this is slow. Images have their channels last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelserve.ir.formula import Formula, of
from kernelserve.ir.shapes import strides_of
from kernelserve.ir.windows import Axis, Window

from .blocks import Placement, cast, copy, pad, reduce_axes, sum_axes, transpose
from .builder import PlanBuilder
from .formula import evaluate, exact_dtype
from .gemm import Matrices, multiply_exact
from .slots import Slot


def maxima(builder: PlanBuilder, x: Slot, window: Window) -> Slot:
    lowest = -(2**63) if exact_dtype(x) == "int64" else -math.inf
    patches = _im2col(builder, x, window.placed(), fill=lowest)
    return reduce_axes(builder, "maximum", patches, [2], exact=True)


def means(builder: PlanBuilder, x: Slot, window: Window, *, count_padding: bool) -> Formula:
    """An exact formula, of shape [batch, pixels, 1, channels]."""
    counted = axes = window.placed()
    if count_padding:
        counted = tuple(a._replace(size=a.before + a.size + a.after, before=0) for a in axes)
    ones = evaluate(builder, 1, (1, *(axis.size for axis in counted), 1), "int64")
    sums = sum_axes(builder, _im2col(builder, x, axes), [2], exact=True)
    return of(sums) / sum_axes(builder, _im2col(builder, ones, counted), [2], exact=True)


def convolve(builder: PlanBuilder, x: Slot, weight: Slot, window: Window, groups: int) -> Slot:
    """[batch * pixels, groups, a group's outputs]"""
    axes, inputs, taps = window.placed(), x.shape[-1] // groups, window.taps
    if window.transposed:
        x, axes = _spread(builder, x, axes)
        outputs = weight.shape[1]
        weight = transpose(builder, weight.view((groups, inputs, outputs, taps)), (0, 2, 1, 3))
    else:
        outputs = weight.shape[0] // groups
    patches = _im2col(builder, x, axes, backwards=window.transposed)
    pixels = math.prod(patches.shape[:2])
    patches = transpose(builder, patches.view((pixels, taps, groups, inputs)), (2, 0, 3, 1))
    rows = Matrices(patches.view((groups, pixels, inputs * taps)))
    filters = Matrices(weight.view((groups, outputs, inputs * taps)), transposed=True)
    return transpose(builder, multiply_exact(builder, rows, filters, patches.dtype), (1, 0, 2))


def _spread(builder: PlanBuilder, x: Slot, axes: Sequence[Axis]) -> tuple[Slot, tuple[Axis, ...]]:
    """`x` with zeros for the strides, and the window that makes a transposed convolution of it."""
    sliding = tuple(
        a._replace(size=a.size * a.stride, stride=1, before=a.extent - 1 - a.before) for a in axes
    )
    shape = (x.shape[0], *(axis.size for axis in sliding), x.shape[-1])
    steps = (1, *(axis.stride for axis in axes), 1)
    strides = tuple(map(math.prod, zip(steps, strides_of(shape), strict=True)))
    place = Placement(x.shape, 0, strides_of(x.shape), 0, strides)
    return copy(builder, [(x, place)], exact_dtype(x), shape), sliding


def _im2col(
    builder: PlanBuilder, x: Slot, axes: Sequence[Axis], fill: float = 0, *, backwards: bool = False
) -> Slot:
    """[batch, pixels, taps, channels], with `fill` wherever a window lies outside `x`."""
    (batch, *_, channels), dtype = x.shape, exact_dtype(x)
    outs, kernel = [axis.out for axis in axes], [axis.kernel for axis in axes]
    shape = (batch, math.prod(outs), math.prod(kernel), channels)
    if 0 in shape:
        return builder.new(dtype, shape)

    reaches = [(axis.out - 1) * axis.stride + axis.extent for axis in axes]
    before = (0, *(axis.before for axis in axes), 0)
    x, value = cast(builder, x, dtype), evaluate(builder, fill, (), dtype, exact=dtype == "int64")
    padded = pad(builder, x, before, (batch, *reaches, channels), "constant", value)

    image, *pixels, _ = strides_of(padded.shape)
    along = list(zip(axes, pixels, strict=True))
    steps = [axis.stride * stride if axis.out > 1 else 0 for axis, stride in along]
    taps = [axis.dilation * stride if axis.kernel > 1 else 0 for axis, stride in along]
    start = 0
    if backwards:
        start = sum((axis.extent - 1) * stride for axis, stride in along)
        taps = [-tap for tap in taps]
    block = (batch, *outs, *kernel, channels)
    place = Placement(block, start, (image, *steps, *taps, 1), 0, strides_of(block))
    return copy(builder, [(padded, place)], dtype, shape)

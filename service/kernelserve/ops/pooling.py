"""max_pool and avg_pool."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

from kernelserve import _native
from kernelserve.ir import windows
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.formula import Formula, of
from kernelserve.ir.inference import InferenceContext, invalid_attribute
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Output
from kernelserve.ir.shapes import padded, strides_of
from kernelserve.ir.types import TensorType
from kernelserve.ir.windows import Axis, Images, Window, per_axis
from kernelserve.lowering import exact_windows
from kernelserve.lowering.blocks import (
    LONG_ROW,
    from_channels_last,
    reduce_axes,
    sum_axes,
    to_channels_last,
)
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.lowering.formula import evaluate
from kernelserve.lowering.slots import Slot

from .quantization import BYTE_DTYPES


class _Pooling(NamedTuple):
    x: Images[Any]
    out: Images[Any]
    window: Window


def _pooling(ctx: AnyArguments) -> _Pooling:
    x = windows.images_of(ctx)
    count = len(x.sizes)
    if ctx.attr("kernel_size") is None:
        for attr in _SLIDING:
            if ctx.attr(attr.name) not in (attr.default, (attr.default,)):
                raise invalid_attribute(
                    f"{attr.name} needs kernel_size, without which there is only one window"
                )
        window = Window(tuple(Axis(size, 1, kernel=size) for size in x.sizes))
    else:
        kernel = per_axis(ctx, "kernel_size", count)
        stride = kernel if ctx.attr("stride") is None else per_axis(ctx, "stride", count)
        window = windows.sliding(ctx, x.sizes, kernel, stride, ceil_mode=ctx.attr("ceil_mode"))
    return _Pooling(x, x._replace(sizes=window.out), window)


def _infer_max(ctx: InferenceContext) -> Types:
    x, shape = ctx["x"], _pooling(ctx).out.shape
    if ctx.wants("indices"):
        ctx.refuse_float64("the indices of max_pool")
    dtype = ctx.dtype(x.dtype if x.dtype in BYTE_DTYPES else None)
    return {"out": TensorType(dtype, shape), "indices": TensorType("int64", shape)}


def _infer_average(ctx: InferenceContext) -> Types:
    return {"out": TensorType(ctx.dtype(), _pooling(ctx).out.shape)}


def _emit(
    ctx: LoweringContext,
    pool: _Pooling,
    x: Slot,
    dtype: str,
    build: partial[_native.Kernel],
    passes: int = 1,
) -> Slot:
    """Runs a kernel that reads each window of the channels-last `x`."""
    out = ctx.builder.new(dtype, pool.out._replace(channels_last=True).shape)
    if out.size:
        *outer, last = pool.window.axes
        lines = math.prod(min(axis.kernel, axis.size) for axis in outer)
        reads = out.size // last.out * lines * (last.size + last.out * min(last.kernel, last.size))
        work = passes * reads * ELEMENT_WORK
        ctx.builder.emit(build, [x], [out], work=work)
    return from_channels_last(ctx.builder, out, pool.x.channels_last)


def _pooled(ctx: LoweringContext, pool: _Pooling, x: Slot, pooling: str, dtype: str) -> Slot:
    axes = pool.window.placed()
    build = partial(_native.pool, pooling, pool.x.batch, pool.x.channels, axes, x.dtype, dtype)
    return _emit(ctx, pool, x, dtype, build)


def _exactly(ctx: LoweringContext, pool: _Pooling, value: Formula) -> Slot:
    shape = (pool.x.batch, math.prod(pool.out.sizes), 1, pool.x.channels)
    out = evaluate(ctx.builder, value, shape, ctx.dtype(), exact=True)
    out = out.view(pool.out._replace(channels_last=True).shape)
    return from_channels_last(ctx.builder, out, pool.x.channels_last)


def _indices(ctx: LoweringContext, pool: _Pooling, x: Slot) -> Slot:
    order, (batch, channels, given, _) = ctx.attr("index_order"), pool.x
    image = padded(given, 3)
    within = strides_of(image[::-1])[::-1] if order == "column_major" else strides_of(image)
    plane = 0 if order == "spatial" else math.prod(image)
    strides = (channels * plane, plane, *within)
    build = partial(_native.pool_indices, batch, channels, pool.window.placed(), x.dtype, strides)
    return _emit(ctx, pool, x, "int64", build, passes=8)


def _covered_axes(pool: _Pooling) -> range | None:
    """The spatial axes, if one window covers them all. A reduction is quick in either layout."""
    axes = pool.window.placed()
    if not all(a.kernel == a.extent == a.size and not a.before + a.after for a in axes):
        return None
    first = 1 if pool.x.channels_last else 2
    return range(first, first + len(axes))


def _lower_max(ctx: LoweringContext) -> None:
    pool, exact = _pooling(ctx), ctx.is_exact or ctx.is_float64
    is_long = math.prod(pool.x.sizes) > LONG_ROW and not ctx.wants("indices")
    if is_long and (spatial := _covered_axes(pool)):
        largest = reduce_axes(ctx.builder, "maximum", ctx.operand("x"), spatial, exact=exact)
        ctx.compute(largest, exact=exact)
        return
    x = to_channels_last(ctx.builder, ctx.operand("x"), pool.x.channels_last)
    if ctx.wants("out") and exact and x.dtype not in BYTE_DTYPES:
        ctx.give(_exactly(ctx, pool, of(exact_windows.maxima(ctx.builder, x, pool.window))))
    elif ctx.wants("out"):
        ctx.results["out"] = _pooled(ctx, pool, x, "maximum", ctx.form()[0])
    if ctx.wants("indices"):
        ctx.results["indices"] = _indices(ctx, pool, x)


def _lower_average(ctx: LoweringContext) -> None:
    builder, x, pool = ctx.builder, ctx.operand("x"), _pooling(ctx)
    exact = ctx.is_exact or ctx.is_float64
    if spatial := _covered_axes(pool):
        total = sum_axes(builder, x, spatial, exact=exact)
        ctx.compute(of(total) / math.prod(pool.x.sizes), exact=exact)
        return
    x, padded_too = (
        to_channels_last(builder, x, pool.x.channels_last),
        ctx.attr("count_include_pad"),
    )
    if exact:
        means = exact_windows.means(builder, x, pool.window, count_padding=padded_too)
        ctx.give(_exactly(ctx, pool, means))
    else:
        ctx.give(_pooled(ctx, pool, x, "padded_average" if padded_too else "average", ctx.dtype()))


_SLIDING = (
    Attr("stride", "axes", None, "The distance between windows; `kernel_size` unless given"),
    windows.PADDING,
    windows.DILATION,
    Attr("ceil_mode", "flag", False, "Keep a last window that overhangs the end"),
)
_ATTRS = (
    Attr("kernel_size", "axes", None, "The window's sizes. Without them, it is one whole image"),
    *_SLIDING,
    windows.CHANNELS_LAST,
)
_OUT = Output("out", "`[batch, channels, ...]`")
_EXAMPLE = {"inputs": {"x": [[[1, 4, 2, 3]]]}, "attrs": {"kernel_size": 2}}

OPERATORS = (
    Operator(
        name="max_pool",
        doc="The largest element of each window. 8-bit integers keep their dtype.",
        inputs=(windows.X,),
        attrs=(
            *_ATTRS,
            Attr(
                "index_order",
                "choice",
                "spatial",
                "What `indices` count: the elements of one channel, as in PyTorch, or those of "
                "all `[batch, channels, ...]`, with the spatial ones in either order, as in ONNX",
                choices=("spatial", "row_major", "column_major"),
                private=True,
            ),
        ),
        outputs=(
            _OUT,
            Output("indices", "int64: where in its channel each first occurs", optional=True),
        ),
        infer=_infer_max,
        lower=_lower_max,
        integers="computes",
        example=_EXAMPLE,
    ),
    Operator(
        name="avg_pool",
        doc="The mean of each window.",
        inputs=(windows.X,),
        attrs=(*_ATTRS, Attr("count_include_pad", "flag", True, "Count the padding as zeros")),
        outputs=(_OUT,),
        infer=_infer_average,
        lower=_lower_average,
        integers="rounds",
        example=_EXAMPLE,
    ),
)

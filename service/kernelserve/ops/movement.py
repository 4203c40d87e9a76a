"""Operators that move or convert elements without arithmetic."""

from __future__ import annotations

import math
from functools import partial

from kernelserve.errors import ServiceError
from kernelserve.ir.operator import Attr, Input, Operator, Output, gradient_of
from kernelserve.ir.shapes import inverse, strides_of
from kernelserve.lowering.blocks import Placement, cast, copy, transpose
from kernelserve.lowering.builder import Shape, Slot
from kernelserve.lowering.context import LoweringContext


def _new_shape(ctx: LoweringContext) -> Shape:
    x, sizes = ctx["x"], ctx.sizes("shape")
    if min(sizes, default=0) < -1 or sizes.count(-1) > 1:
        message = f"shape may have one -1 and no other negative size, but is {sizes}"
        raise ServiceError("invalid_attribute", message)
    known = math.prod(size for size in sizes if size != -1)
    shape = [x.size // known if size == -1 and known else size for size in sizes]
    if -1 in shape or math.prod(shape) != x.size:
        message = f"x {x} has {x.size} elements, which do not determine and fill the shape {sizes}"
        raise ServiceError("shape_mismatch", message)
    return ctx.builder.checked(shape)


def _reshape(ctx: LoweringContext) -> None:
    ctx.results["out"] = cast(ctx.builder, ctx["x"].view(_new_shape(ctx)), ctx.moved_dtype())


def _reshape_gradient(ctx: LoweringContext) -> None:
    ctx.gradient("x", partial(cast, ctx.builder, ctx.grad_out(_new_shape(ctx))))


def _permutation(ctx: LoweringContext) -> list[int]:
    x = ctx["x"]
    axes = list(range(x.rank))[::-1] if ctx.attr("axes") is None else ctx.axes("axes", x)
    if len(axes) != x.rank:
        raise ServiceError("invalid_attribute", f"axes {axes} must name every axis of x {x}")
    return axes


def _transpose(ctx: LoweringContext) -> None:
    moved = transpose(ctx.builder, ctx["x"], _permutation(ctx))
    ctx.results["out"] = cast(ctx.builder, moved, ctx.moved_dtype())


def _transpose_gradient(ctx: LoweringContext) -> None:
    builder, axes = ctx.builder, _permutation(ctx)
    grad = ctx.grad_out(tuple(ctx["x"].shape[axis] for axis in axes))
    ctx.gradient("x", partial(cast, builder, transpose(builder, grad, inverse(axes))))


def _window(ctx: LoweringContext) -> Placement:
    """Where in x the slice lies."""
    x, starts, ends = ctx["x"], ctx.sizes("starts"), ctx.sizes("ends")
    axes = list(range(len(starts))) if ctx.attr("axes") is None else ctx.axes("axes", x)
    steps = [1] * len(starts) if ctx.attr("steps") is None else list(ctx.attr("steps"))
    if not len(starts) == len(ends) == len(axes) == len(steps) <= x.rank or 0 in steps:
        raise ServiceError(
            "invalid_attribute",
            f"starts {starts}, ends {ends}, axes {axes} and steps {steps} need an entry for each "
            f"sliced axis of x {x}, and no step may be 0",
        )
    ranges = [range(size) for size in x.shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        ranges[axis] = ranges[axis][start:end:step]
    shape, along = tuple(map(len, ranges)), list(zip(ranges, strides_of(x.shape), strict=True))
    offset = sum(picked.start * stride for picked, stride in along)
    strides = tuple(picked.step * stride if len(picked) > 1 else 0 for picked, stride in along)
    return Placement(shape, offset, strides, 0, strides_of(shape))


def _reversed(place: Placement) -> Placement:
    shape, from_offset, from_strides, to_offset, to_strides = place
    return Placement(shape, to_offset, to_strides, from_offset, from_strides)


def _slice(ctx: LoweringContext) -> None:
    x, place = ctx["x"], _window(ctx)
    part = copy(ctx.builder, [(x, place)], x.dtype, place.shape)
    ctx.results["out"] = cast(ctx.builder, part, ctx.moved_dtype())


def _slice_gradient(ctx: LoweringContext) -> None:
    place = _window(ctx)
    parts = [(ctx.grad_out(place.shape), _reversed(place))]
    ctx.gradient("x", lambda dtype: copy(ctx.builder, parts, dtype, ctx["x"].shape))


def _joined(ctx: LoweringContext) -> tuple[list[tuple[Slot, Placement]], Shape]:
    """Where each of xs lies in the result, and the result's shape."""
    xs = [x for x in ctx.operands("xs") if isinstance(x, Slot)]
    (axis,) = ctx.axes("axis", xs[0])
    before, after = xs[0].shape[:axis], xs[0].shape[axis + 1 :]
    for index, x in enumerate(xs):
        if x.rank != xs[0].rank or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
            message = f"xs[0] {xs[0]} and xs[{index}] {x} may differ only along axis {axis}"
            raise ServiceError("shape_mismatch", message)
    shape = (*before, sum(x.shape[axis] for x in xs), *after)
    strides, offset, parts = strides_of(shape), 0, []
    for x in xs:
        parts.append((x, Placement(x.shape, 0, strides_of(x.shape), offset, strides)))
        offset += x.shape[axis] * strides[axis]
    return parts, shape


def _concat(ctx: LoweringContext) -> None:
    parts, shape = _joined(ctx)
    ctx.results["out"] = copy(ctx.builder, parts, ctx.moved_dtype(), shape)


def _concat_gradient(ctx: LoweringContext) -> None:
    parts, shape = _joined(ctx)
    grad = ctx.grad_out(shape)
    for index, (x, place) in enumerate(parts):
        if ctx.wants(name := f"grad_xs_{index}"):
            part = copy(ctx.builder, [(grad, _reversed(place))], grad.dtype, x.shape)
            ctx.results[name] = cast(ctx.builder, part, ctx.dtype(x.dtype))


def _cast(ctx: LoweringContext) -> None:
    dtype, out_dtype = ctx.attr("dtype"), ctx.attr("out_dtype")
    if not (dtype or out_dtype):
        raise ServiceError("invalid_attribute", "the attribute dtype is required")
    converted = cast(ctx.builder, ctx["x"], dtype or out_dtype)
    ctx.results["out"] = cast(ctx.builder, converted, out_dtype or dtype)


def _cast_gradient(ctx: LoweringContext) -> None:
    ctx.gradient("x", partial(cast, ctx.builder, ctx.grad_out(ctx["x"].shape)))


_X = Input("x", "Any tensor")
_MATRIX = [[1, 2, 3], [4, 5, 6]]
_SIZES = "integers, or names of dimensions"

_RESHAPE = Operator(
    name="reshape",
    doc="The same elements in another shape. In a program it costs nothing.",
    inputs=(_X,),
    attrs=(Attr("shape", "dims", None, f"The sizes: {_SIZES}, and one -1", required=True),),
    outputs=(Output("out", "The reshaped tensor"),),
    lower=_reshape,
    example={"inputs": {"x": _MATRIX}, "attrs": {"shape": [3, -1]}},
)
_TRANSPOSE = Operator(
    name="transpose",
    doc="Reorders the axes, as `numpy.transpose`.",
    inputs=(_X,),
    attrs=(Attr("axes", "axes", None, "The new order; reversed if absent"),),
    outputs=(Output("out", "The transposed tensor"),),
    lower=_transpose,
    example={"inputs": {"x": _MATRIX}},
)
_SLICE = Operator(
    name="slice",
    doc="`x[start:end:step]` along some axes, by Python's rules.",
    inputs=(_X,),
    attrs=(
        Attr("starts", "dims", None, f"Where each slice starts: {_SIZES}", required=True),
        Attr("ends", "dims", None, f"Where each slice stops: {_SIZES}", required=True),
        Attr("axes", "axes", None, "The sliced axes; the leading ones if absent"),
        Attr("steps", "axes", None, "May be negative; 1 if absent"),
    ),
    outputs=(Output("out", "The slice"),),
    lower=_slice,
    example={"inputs": {"x": _MATRIX}, "attrs": {"starts": [1], "ends": [3], "axes": [1]}},
)
_CONCAT = Operator(
    name="concat",
    doc="Joins tensors along an axis, as `numpy.concatenate`.",
    inputs=(Input("xs", "A list of tensors", many=True),),
    attrs=(Attr("axis", "int", 0, "The axis along which they may differ"),),
    outputs=(Output("out", "The joined tensor"),),
    lower=_concat,
    example={"inputs": {"xs": [_MATRIX, [[7, 8, 9]]]}},
)
_CAST = Operator(
    name="cast",
    doc="As `ndarray.astype`. To an integer, a float truncates and saturates, and NaN gives 0.",
    inputs=(_X,),
    attrs=(Attr("dtype", "dtype", None, "The new dtype; required unless `out_dtype` is given"),),
    outputs=(Output("out", "Shaped like `x`"),),
    lower=_cast,
    example={"inputs": {"x": [0.1, 2.7]}, "attrs": {"dtype": "bfloat16"}},
)

OPERATORS = (
    _RESHAPE,
    gradient_of(_RESHAPE, _reshape_gradient, (3, 2)),
    _TRANSPOSE,
    gradient_of(_TRANSPOSE, _transpose_gradient, (3, 2)),
    _SLICE,
    gradient_of(_SLICE, _slice_gradient, (2, 2)),
    _CONCAT,
    gradient_of(_CONCAT, _concat_gradient, (3, 3)),
    _CAST,
    gradient_of(_CAST, _cast_gradient, (2,)),
)

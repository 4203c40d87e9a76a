"""Operators that move or convert elements without arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kernelserve.ir import shapes, sizes
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.shapes import Concrete, inverse, strides_of
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import Placement, cast, copy, transpose
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.slots import Slot
from kernelserve.wire import FLOAT_DTYPES


def _infer_reshape(ctx: InferenceContext) -> Types:
    x, given = ctx["x"], list(ctx.attr("shape"))
    if any(sizes.exceeds(-size, 1) for size in given) or given.count(-1) > 1:
        raise invalid_attribute(f"shape may have one -1 and no other negative size, but is {given}")
    known = sizes.product(size for size in given if size != -1)
    shape = tuple(x.size // known if size == -1 and known else size for size in given)
    if -1 in shape or sizes.differ(sizes.product(shape), x.size):
        raise mismatch(
            f"x {x} has {x.size} elements, which do not determine and fill the shape {given}"
        )
    return {"out": TensorType(ctx.moved_dtype(), shape)}


def _permutation(ctx: AnyArguments) -> list[int]:
    x = ctx["x"]
    return list(range(x.rank))[::-1] if ctx.attr("axes") is None else ctx.axes("axes", x)


def _infer_transpose(ctx: InferenceContext) -> Types:
    x, axes = ctx["x"], _permutation(ctx)
    if len(axes) != x.rank:
        raise invalid_attribute(f"axes {axes} must name every axis of x {x}")
    return {"out": TensorType(ctx.moved_dtype(), tuple(x.shape[axis] for axis in axes))}


def _transpose(ctx: LoweringContext) -> None:
    ctx.give(transpose(ctx.builder, ctx["x"], _permutation(ctx)))


def _transpose_vjp(ctx: Backward) -> Gradients:
    return {"x": ctx.transpose(ctx.grad, inverse(_permutation(ctx.types)))}


def _slices(ctx: AnyArguments) -> Iterator[tuple[int, Any, Any, int]]:
    """The axis, start, end and step of each."""
    x, starts, ends = ctx["x"], list(ctx.attr("starts")), list(ctx.attr("ends"))
    axes = list(range(len(starts))) if ctx.attr("axes") is None else ctx.axes("axes", x)
    steps = [1] * len(starts) if ctx.attr("steps") is None else list(ctx.attr("steps"))
    if not len(starts) == len(ends) == len(axes) == len(steps) <= x.rank or 0 in steps:
        raise invalid_attribute(
            f"starts {starts}, ends {ends}, axes {axes} and steps {steps} need an entry for each "
            f"sliced axis of x {x}, and no step may be 0"
        )
    return zip(axes, starts, ends, steps, strict=True)


def _span(size: int, start: int, end: int, step: int) -> tuple[int, int]:
    """The first index and the length of `range(size)[start:end:step]`, which would pin a size."""
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (max(at + size, low) if at < 0 else min(at, high) for at in (start, end))
    return first, max(-((first - last) // step), 0)


def _sliced(size: int, start: int, end: int, step: int) -> int:
    return _span(size, start, end, step)[1]


def _infer_slice(ctx: InferenceContext) -> Types:
    shape = list(ctx["x"].shape)
    squeezed = ctx.axes("squeeze", ctx["x"]) if ctx.attr("squeeze") else []
    starts = {}
    for axis, start, end, step in _slices(ctx):
        starts[axis] = start
        if start not in (0, -shape[axis]) or step != 1 or not sizes.is_natural(end):
            shape[axis] = sizes.deferred(_sliced, shape[axis], start, end, step)
        elif not sizes.exceeds(end, sizes.LARGEST):
            shape[axis] = sizes.minimum(shape[axis], end)
    for axis in sorted(squeezed, reverse=True):
        if sizes.differ(size := shape.pop(axis), 1):
            where = f"axis {axis} of x {ctx['x']}"
            if size == 0 and axis in starts:
                raise mismatch(f"index {starts[axis]} is out of range for {where}")
            raise mismatch(f"squeeze needs one element along {where}, but the slice has {size}")
    added = ctx.attr("unsqueeze") or ()
    rank = len(shape) + len(added)
    places = {axis % rank for axis in added if -rank <= axis < rank}
    if len(places) < len(added):
        raise invalid_attribute(f"unsqueeze {list(added)} must be distinct axes among {rank}")
    for axis in sorted(places):
        shape.insert(axis, 1)
    return {"out": TensorType(ctx.moved_dtype(), tuple(shape))}


def _window(ctx: LoweringContext, whole: Concrete) -> Placement:
    """Where the slice lies in a tensor of this shape."""
    shape, strides, offset = list(whole), list(strides_of(whole)), 0
    for axis, start, end, step in _slices(ctx):
        first, shape[axis] = _span(whole[axis], start, end, step)
        offset += first * strides[axis]
        strides[axis] *= step
    strides = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return Placement(tuple(shape), offset, tuple(strides), 0, strides_of(shape))


def _reversed(place: Placement) -> Placement:
    shape, from_offset, from_strides, to_offset, to_strides = place
    return Placement(shape, to_offset, to_strides, from_offset, from_strides)


def _slice(ctx: LoweringContext) -> None:
    x, place = ctx["x"], _window(ctx, ctx["x"].shape)
    ctx.give(copy(ctx.builder, [(x, place)], x.dtype, place.shape))


def _slice_vjp(ctx: Backward) -> Gradients:
    given = {**ctx.arguments, "x": ctx.grad, "shape": ctx["x"].shape, "out_dtype": ctx.dtype("x")}
    return {"x": ctx.add("unslice", **given)}


def _unslice(ctx: LoweringContext) -> None:
    dtype, shape = ctx.form()
    ctx.give(copy(ctx.builder, [(ctx["x"], _reversed(_window(ctx, shape)))], dtype, shape))


def _unslice_vjp(ctx: Backward) -> Gradients:
    return {"x": ctx.add("slice", **{**ctx.arguments, "x": ctx.grad, "shape": None})}


def _infer_concat(ctx: InferenceContext) -> Types:
    first, *_ = xs = ctx.tensors("xs")
    (axis,) = ctx.axes("axis", first)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for index, x in enumerate(xs):
        others = x.shape[:axis] + x.shape[axis + 1 :]
        if x.rank != first.rank or shapes.differ(others, before + after):
            raise mismatch(f"xs[0] {first} and xs[{index}] {x} may differ only along axis {axis}")
    length = sizes.total(x.shape[axis] for x in xs)
    return {"out": TensorType(ctx.moved_dtype(), (*before, length, *after))}


def _joined(ctx: LoweringContext, shape: Concrete) -> Iterator[tuple[Slot, Placement]]:
    """Where each of xs lies in a result of this shape."""
    strides, offset, axis = strides_of(shape), 0, ctx.attr("axis")
    for x in ctx.tensors("xs"):
        yield x, Placement(x.shape, 0, strides_of(x.shape), offset, strides)
        offset += x.shape[axis] * strides[axis]


def _concat(ctx: LoweringContext) -> None:
    dtype, shape = ctx.form()
    ctx.give(copy(ctx.builder, list(_joined(ctx, shape)), dtype, shape))


def _concat_vjp(ctx: Backward) -> Gradients:
    start: sizes.Size = 0
    axis, parts = ctx.attr("axis"), []
    for x in ctx.node.inputs["xs"]:
        span = {"starts": (start,), "ends": (start + x.shape[axis],), "axes": (axis,)}
        parts.append(ctx.add("slice", x=ctx.grad, **span) if ctx.varies(x) else None)
        start += x.shape[axis]
    return {"xs": parts}


def _infer_cast(ctx: InferenceContext) -> Types:
    if not (dtype := ctx.attr("out_dtype") or ctx.attr("dtype")):
        raise invalid_attribute("the attribute dtype is required")
    return {"out": TensorType(dtype, ctx["x"].shape)}


def _cast(ctx: LoweringContext) -> None:
    ctx.give(cast(ctx.builder, ctx["x"], ctx.attr("dtype") or ctx.attr("out_dtype")))


def _cast_vjp(ctx: Backward) -> Gradients:
    is_rounded = ctx.has_forward and (ctx.attr("dtype") or "float32") not in FLOAT_DTYPES
    return {"x": None if is_rounded else ctx.grad}


_MATRIX = [[1, 2, 3], [4, 5, 6]]
_SIZES = "integers, or arithmetic on names of dimensions"

_RESHAPE = Operator(
    name="reshape",
    doc="The same elements in another shape. In a program it costs nothing.",
    attrs=(Attr("shape", "dims", None, f"The sizes: {_SIZES}, and one -1", required=True),),
    outputs=(Output("out", "The reshaped tensor"),),
    infer=_infer_reshape,
    lower=lambda ctx: ctx.give(ctx["x"]),
    vjp=lambda ctx: {"x": ctx.reshape(ctx.grad, ctx["x"].shape)},
    integers="moves",
    example={"inputs": {"x": _MATRIX}, "attrs": {"shape": [3, -1]}},
)
_TRANSPOSE = Operator(
    name="transpose",
    doc="Reorders the axes, as `numpy.transpose`.",
    attrs=(Attr("axes", "axes", None, "The new order; reversed if absent"),),
    outputs=(Output("out", "The transposed tensor"),),
    infer=_infer_transpose,
    lower=_transpose,
    vjp=_transpose_vjp,
    integers="moves",
    example={"inputs": {"x": _MATRIX}},
)
_SLICE = Operator(
    name="slice",
    doc="`x[start:end:step]` along some axes, by Python's rules.",
    attrs=(
        Attr("starts", "dims", None, f"Where each slice starts: {_SIZES}", required=True),
        Attr("ends", "dims", None, f"Where each slice stops: {_SIZES}", required=True),
        Attr("axes", "axes", None, "The sliced axes; the leading ones if absent"),
        Attr("steps", "axes", None, "May be negative; 1 if absent"),
        Attr("squeeze", "axes", None, "Axes of `x` to drop, each sliced to one element"),
        Attr("unsqueeze", "axes", None, "Axes of the result to add, of size 1"),
    ),
    outputs=(Output("out", "The slice"),),
    infer=_infer_slice,
    lower=_slice,
    vjp=_slice_vjp,
    integers="moves",
    example={"inputs": {"x": _MATRIX}, "attrs": {"starts": [1], "ends": [3], "axes": [1]}},
)
_UNSLICE = Operator(
    name="unslice",
    doc="Zeros, with `x` where `slice` would take it from.",
    attrs=(*_SLICE.attrs[:-1], Attr("shape", "dims", None, "The result's sizes", required=True)),
    outputs=(Output("out", "The larger tensor"),),
    infer=lambda ctx: {"out": TensorType(ctx.moved_dtype(), ctx.attr("shape"))},
    lower=_unslice,
    vjp=_unslice_vjp,
    private=True,
)
_CONCAT = Operator(
    name="concat",
    doc="Joins tensors along an axis, as `numpy.concatenate`.",
    inputs=(Input("xs", "A list of tensors", many=True),),
    attrs=(Attr("axis", "int", 0, "The axis along which they may differ"),),
    outputs=(Output("out", "The joined tensor"),),
    infer=_infer_concat,
    lower=_concat,
    vjp=_concat_vjp,
    integers="moves",
    example={"inputs": {"xs": [_MATRIX, [[7, 8, 9]]]}},
)
_CAST = Operator(
    name="cast",
    doc="As `ndarray.astype`. To an integer, a float truncates and saturates, and NaN gives 0.",
    attrs=(Attr("dtype", "dtype", None, "The new dtype; required unless `out_dtype` is given"),),
    infer=_infer_cast,
    lower=_cast,
    vjp=_cast_vjp,
    integers="moves",
    example={"inputs": {"x": [0.1, 2.7]}, "attrs": {"dtype": "bfloat16"}},
)

OPERATORS = (_RESHAPE, _TRANSPOSE, _SLICE, _UNSLICE, _CONCAT, _CAST)

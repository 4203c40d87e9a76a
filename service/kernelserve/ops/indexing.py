"""Gathering and scattering, exact for every dtype. A negative index counts from the end."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import shapes, sizes
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output, X
from kernelserve.ir.shapes import S, strides_of
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import around, cast
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.lowering.slots import Slot

from .index_gradients import gather_vjp, picks_vjp, scatter_vjp

_INDEX_WORK = 32 * ELEMENT_WORK  # checking an index and following it, perhaps out of the cache
_COMBINED_AS = {"bfloat16": "float32", "float16": "float32", "bool": "uint8"}
_LOGICAL = {"add": "max", "mul": "min"}


class _Picks(NamedTuple, Generic[S]):
    """Which rows of x the indices pick. A row is what follows x's first `depth` dimensions."""

    depth: int
    shape: tuple[S, ...]  # of the picks
    follows: tuple[int | None, ...]  # for each of those dimensions, the axis of x that it walks
    indexed: tuple[int, ...]  # the axes of x that one pick's indices are for
    picked: tuple[S, ...]  # of the picked rows together


_Picker: TypeAlias = Callable[[AnyArguments], _Picks[Any]]


def _infer_gather(ctx: InferenceContext) -> Types:
    x, indices = ctx["x"], ctx.indices("indices")
    (axis,) = ctx.axes("axis", x)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return {"out": TensorType(ctx.moved_dtype(), shape)}


def _elements(ctx: AnyArguments) -> _Picks[Any]:
    x, indices = ctx["x"], ctx["indices"]
    (axis,) = ctx.axes("axis", x)
    follows = tuple(None if each == axis else each for each in range(x.rank))
    if indices.rank != x.rank or any(
        sizes.exceeds(indices.shape[each] - x.shape[each], 0)
        for each in follows
        if each is not None
    ):
        raise mismatch(
            f"indices must have the rank of x {x}, and be no larger but along axis {axis}, "
            f"but is {indices}"
        )
    return _Picks(x.rank, indices.shape, follows, (axis,), indices.shape)


def _tuples(ctx: AnyArguments) -> _Picks[Any]:
    x, indices, batch = ctx["x"], ctx["indices"], ctx.attrs.get("batch_dims", 0)
    if indices.rank == 0 or not isinstance(indices.shape[-1], int):
        raise mismatch(f"indices must be [..., the fixed size of a tuple], but is {indices}")
    if not 0 <= batch < indices.rank:
        message = f"batch_dims must lie in [0, {indices.rank}) for indices {indices}"
        raise invalid_attribute(f"{message}, but is {batch}")
    shape, depth = indices.shape[:-1], batch + indices.shape[-1]
    if shapes.differ(x.shape[:batch], shape[:batch]):
        raise mismatch(f"x {x} and indices {indices} must agree in their first {batch} dimensions")
    if depth > x.rank:
        raise mismatch(
            f"indices {indices} has tuples of {indices.shape[-1]}, "
            f"but x {x} has only {x.rank - batch} dimensions to index"
        )
    follows = tuple(axis if axis < batch else None for axis in range(len(shape)))
    return _Picks(depth, shape, follows, tuple(range(batch, depth)), shape + x.shape[depth:])


def _infer_scatter(picker: _Picker, ctx: InferenceContext) -> Types:
    ctx.indices("indices")
    x, updates = ctx["x"], ctx.shaped("updates", picker(ctx).picked, "to match", "x", "indices")
    if updates.dtype != x.dtype:
        message = f"updates must be {x.dtype} like x, but is {updates.dtype}"
        raise ServiceError("dtype_mismatch", message)
    if x.dtype == "bool" and ctx.attr("reduction") == "mean":
        raise ServiceError("dtype_mismatch", "the reduction mean needs numbers, but x is bool")
    return {"out": TensorType(ctx.moved_dtype(), x.shape)}


def _take(ctx: LoweringContext, seen_as: tuple[int, int, int], indices: Slot) -> None:
    """Takes along the middle one of three sizes."""
    builder, x = ctx.builder, ctx["x"]
    out = builder.new(x.dtype, ctx.form()[1])
    work = indices.size * (seen_as[0] if out.size else 1) * _INDEX_WORK
    builder.emit(partial(_native.take, *seen_as, x.dtype), [x, indices], [out], work=work)
    ctx.give(out)


def _locate(ctx: LoweringContext, picks: _Picks[int]) -> tuple[Slot, int, int]:
    """The number of each picked row, and the height and width of x as a matrix of such rows."""
    builder, shape = ctx.builder, ctx["x"].shape
    rows, strides = builder.new("int64", picks.shape), strides_of(shape[: picks.depth])
    if rows.size:
        build = partial(
            _native.locate,
            picks.shape,
            tuple(0 if axis is None else strides[axis] for axis in picks.follows),
            tuple(shape[axis] for axis in picks.indexed),
            tuple(strides[axis] for axis in picks.indexed),
        )
        indices = ctx.indices("indices")
        builder.emit(build, [indices], [rows], work=max(rows.size, indices.size) * _INDEX_WORK)
    return rows, math.prod(shape[: picks.depth]), math.prod(shape[picks.depth :])


def _lower_gather(ctx: LoweringContext) -> None:
    (axis,) = ctx.axes("axis", ctx["x"])
    _take(ctx, around(ctx["x"], axis), ctx.indices("indices"))


def _lower_scatter(picker: _Picker, ctx: LoweringContext) -> None:
    builder, x, reduction = ctx.builder, ctx["x"], ctx.attr("reduction")
    rows, height, width = _locate(ctx, picker(ctx))
    out, updates = x, ctx["updates"]
    if x.size and updates.size:
        dtype = x.dtype if reduction == "none" else _COMBINED_AS.get(x.dtype, x.dtype)
        combine = _LOGICAL.get(reduction, reduction) if x.dtype == "bool" else reduction
        out = builder.new(dtype, x.shape)
        passes = updates.size if reduction != "mean" else 32 * (x.size + updates.size)
        builder.emit(
            partial(_native.scatter, height, width, dtype, combine),
            [cast(builder, x, dtype), rows, cast(builder, updates, dtype)],
            [out],
            work=passes * ELEMENT_WORK + rows.size * _INDEX_WORK,
        )
    ctx.give(out)


_indices = partial(Input, "indices", data=False, indices=True, differentiable=False)
_AXIS = Attr("axis", "int", 0, "The axis that is indexed")
_BATCH_DIMS = Attr("batch_dims", "int", 0, "How many leading dimensions the inputs share")
_ELEMENTS = _indices("Of the rank of `x`, and no larger but along `axis`")
_TUPLES = _indices("[..., K]: tuples that index K dimensions of `x`")
_REDUCTION = Attr(
    "reduction",
    "choice",
    "none",
    "How an update joins what is there. Updates are made in order, so with `none` the last stays. "
    "A `mean` includes `x`, and rounds integers down",
    choices=("none", "add", "mul", "max", "min", "mean"),
)
_MATRIX = [[1, 2, 3], [4, 5, 6]]


def _gathering(name: str, doc: str, picker: _Picker, indices: Input, *attrs: Attr) -> Operator:
    def infer(ctx: InferenceContext) -> Types:
        ctx.indices("indices")
        return {"out": TensorType(ctx.moved_dtype(), picker(ctx).picked)}

    def lower(ctx: LoweringContext) -> None:
        rows, height, width = _locate(ctx, picker(ctx))
        _take(ctx, (1, height, width), rows)

    return Operator(
        name=name,
        doc=doc,
        inputs=(X, indices),
        attrs=attrs,
        outputs=(Output("out", "What the indices pick"),),
        infer=infer,
        lower=lower,
        vjp=picks_vjp,
        private=True,
    )


def _scattering(name: str, doc: str, picker: _Picker, indices: Input, *attrs: Attr) -> Operator:
    return Operator(
        name=name,
        doc=doc,
        inputs=(X, indices, Input("updates", "Shaped like what the indices pick, in `x`'s dtype")),
        attrs=(*attrs, _REDUCTION),
        infer=partial(_infer_scatter, picker),
        lower=partial(_lower_scatter, picker),
        vjp=scatter_vjp,
        private=True,
    )


OPERATORS = (
    Operator(
        name="gather",
        doc="`numpy.take(x, indices, axis)`.",
        inputs=(
            Input("x", "Any tensor of rank 1 or more", weight=True),
            _indices("Integers of any shape; a negative one counts from the end"),
        ),
        attrs=(_AXIS,),
        outputs=(
            Output("out", "Shaped like `x`, with the shape of `indices` in the place of `axis`"),
        ),
        infer=_infer_gather,
        lower=_lower_gather,
        vjp=gather_vjp,
        integers="moves",
        example={"inputs": {"x": _MATRIX, "indices": [-1, 0]}, "attrs": {"axis": 1}},
    ),
    _gathering(
        "gather_elements", "ONNX's GatherElements: `torch.gather`.", _elements, _ELEMENTS, _AXIS
    ),
    _gathering("gather_nd", "ONNX's GatherND.", _tuples, _TUPLES, _BATCH_DIMS),
    _scattering(
        "scatter_elements", "ONNX's ScatterElements: `torch.scatter`.", _elements, _ELEMENTS, _AXIS
    ),
    _scattering("scatter_nd", "ONNX's ScatterND.", _tuples, _TUPLES),
)

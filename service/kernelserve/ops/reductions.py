"""Sums, means, products and extremes over axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.inference import InferenceContext, mismatch
from kernelserve.ir.operator import Operator, Types, gradient_of
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import (
    arg_extreme,
    cumsum,
    reduce_axes,
    sum_axes,
)
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import Formula, evaluate, of, wrapped
from kernelserve.lowering.slots import Slot
from kernelserve.wire import FLOAT_DTYPES


def reduced_axes(ctx: AnyArguments) -> list[int]:
    x = ctx["x"]
    return list(range(x.rank)) if ctx.attr("axis") is None else ctx.axes("axis", x)


def _infer(ctx: InferenceContext, natural: str | None = None) -> Types:
    axes, keepdims = reduced_axes(ctx), ctx.attr("keepdims")
    kept = [
        (axis, size) for axis, size in enumerate(ctx["x"].shape) if keepdims or axis not in axes
    ]
    shape = tuple(1 if axis in axes else size for axis, size in kept)
    return {"out": TensorType(ctx.dtype(natural), shape)}


def _scaled(ctx: LoweringContext, value: Slot, mean: bool) -> Formula:
    count = math.prod(ctx["x"].shape[axis] for axis in reduced_axes(ctx))
    return of(value) / count if mean else of(value)


def _lower(mean: bool, ctx: LoweringContext) -> None:
    total = sum_axes(ctx.builder, ctx["x"], reduced_axes(ctx), exact=ctx.is_exact)
    ctx.compute(_scaled(ctx, total.view(ctx.form()[1]), mean), exact=ctx.is_exact)


def _lower_gradient(mean: bool, ctx: LoweringContext) -> None:
    x, axes = ctx["x"], reduced_axes(ctx)
    grad = ctx["grad_out"].view([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    ctx.gradient("x", partial(evaluate, ctx.builder, _scaled(ctx, grad, mean), x.shape))


def _lower_fold(function: str, ctx: LoweringContext) -> None:
    x, (dtype, shape) = ctx["x"], ctx.form()
    exact = FLOAT_DTYPES.isdisjoint((x.dtype, dtype))
    wraps = exact and function == "multiply" and dtype != "bool"
    function = "wrapping_multiply" if wraps else function
    folded = reduce_axes(ctx.builder, function, x, reduced_axes(ctx), exact=exact).view(shape)
    ctx.compute(wrapped(folded, dtype) if wraps else folded, exact=exact)


def _infer_place(ctx: InferenceContext) -> Types:
    x = ctx["x"]
    if any(x.shape[axis] == 0 for axis in reduced_axes(ctx)):
        raise mismatch(f"x {x} has no elements to choose from")
    return _infer(ctx, "int64")


def _lower_place(function: str, ctx: LoweringContext) -> None:
    x, axis = ctx["x"], ctx.attr("axis")
    x, axis = (x.view((x.size,)), 0) if axis is None else (x, axis % x.rank)
    ctx.give(arg_extreme(ctx.builder, function, x, axis, last=ctx.attr("last")))


def _infer_cumsum(ctx: InferenceContext) -> Types:
    x = ctx["x"]
    ctx.axes("axis", x)
    return {"out": TensorType(ctx.dtype(None if x.dtype in FLOAT_DTYPES else "int64"), x.shape)}


def _lower_cumsum(ctx: LoweringContext) -> None:
    (axis,), exclusive = ctx.axes("axis", ctx["x"]), ctx.attr("exclusive")
    ctx.give(cumsum(ctx.builder, ctx["x"], axis, exclusive=exclusive, reverse=ctx.attr("reverse")))


_X = Input("x", "Any tensor")
_KEEPDIMS = Attr("keepdims", "flag", False, "Keep the reduced axes, with size 1")
_MATRIX = [[1, 2, 3], [4, 5, 6]]


def _reduction(
    kind: str, doc: str, lower: Callable[[LoweringContext], None], *, private: bool = False
) -> Operator:
    return Operator(
        name=f"reduce_{kind}",
        doc=doc,
        inputs=(_X,),
        attrs=(Attr("axis", "axes", None, "An axis or a list of them; all if absent"), _KEEPDIMS),
        outputs=(Output("out", "`x` without those axes"),),
        infer=_infer,
        lower=lower,
        integers="computes",
        example={"inputs": {"x": _MATRIX}, "attrs": {"axis": [1]}},
        private=private,
    )


def _with_gradient(kind: str) -> tuple[Operator, Operator]:
    doc = f"The {kind} over some axes, as `numpy.{kind}`."
    forward = _reduction(kind, doc, partial(_lower, kind == "mean"))
    return forward, gradient_of(forward, partial(_lower_gradient, kind == "mean"), (2,))


def _place(name: str, function: str, *, private: bool = False) -> Operator:
    return Operator(
        name=name,
        doc=f"Where the first {function}, or else the first NaN, lies, as `numpy.{name}`.",
        inputs=(_X,),
        attrs=(
            Attr("axis", "int", None, "The axis to search; the flattened tensor if absent"),
            _KEEPDIMS,
            Attr("last", "flag", False, "Take the last of equal elements", private=True),
        ),
        outputs=(Output("out", "int64"),),
        infer=_infer_place,
        lower=partial(_lower_place, function),
        integers="compares",
        example={"inputs": {"x": _MATRIX}, "attrs": {"axis": 1}},
        private=private,
    )


OPERATORS = (
    *_with_gradient("sum"),
    *_with_gradient("mean"),
    _reduction(
        "max",
        "The maximum over some axes, as `numpy.max`. That of no elements is `-inf`.",
        partial(_lower_fold, "maximum"),
    ),
    _reduction(
        "min",
        "The minimum over some axes, as `numpy.min`. That of no elements is `inf`.",
        partial(_lower_fold, "minimum"),
    ),
    _reduction(
        "product",
        "The product over some axes. Integers wrap.",
        partial(_lower_fold, "multiply"),
        private=True,
    ),
    _place("argmax", "maximum"),
    _place("argmin", "minimum", private=True),
    Operator(
        name="cumsum",
        doc="Running sums along an axis. Integers wrap.",
        inputs=(_X,),
        attrs=(
            Attr("axis", "int", 0, "The axis to sum along"),
            Attr("exclusive", "flag", False, "Leave each element out of its own sum"),
            Attr("reverse", "flag", False, "Start from the end"),
        ),
        outputs=(Output("out", "Shaped like `x`; int64 unless `x` is floats"),),
        infer=_infer_cumsum,
        lower=_lower_cumsum,
        private=True,
    ),
)

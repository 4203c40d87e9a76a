"""Sums, means, products and extremes over axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from kernelserve.ir import sizes
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import apply, of
from kernelserve.ir.graph import Value
from kernelserve.ir.inference import InferenceContext, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import (
    arg_extreme,
    cumsum,
    reduce_axes,
    sum_axes,
    sum_to,
)
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import wrapped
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


def _lower(mean: bool, ctx: LoweringContext) -> None:
    x, axes, exact = ctx.operand("x"), reduced_axes(ctx), ctx.is_exact or ctx.is_float64
    total = of(sum_axes(ctx.builder, x, axes, exact=exact).view(ctx.form()[1]))
    count = math.prod(x.shape[axis] for axis in axes)
    ctx.compute(total / count if mean else total, exact=ctx.is_exact)


def _with_axes(ctx: Backward, reduced: Value) -> Value:
    """A result or its gradient, shaped to broadcast against x."""
    axes = reduced_axes(ctx.types)
    return ctx.reshape(reduced, [1 if n in axes else size for n, size in enumerate(ctx["x"].shape)])


def _sum_vjp(ctx: Backward) -> Gradients:
    return {
        "x": ctx.broadcast(ctx.value(_with_axes(ctx, ctx.grad), ctx.dtype("x")), ctx["x"].shape)
    }


def _mean_vjp(ctx: Backward) -> Gradients:
    x = ctx["x"]
    count = ctx.count(sizes.product(x.shape[axis] for axis in reduced_axes(ctx.types)))
    share = ctx.value(of(_with_axes(ctx, ctx.grad)) / count, ctx.dtype("x"))
    return {"x": ctx.broadcast(share, x.shape)}


def _extreme_vjp(ctx: Backward) -> Gradients:
    """Equal elements share the gradient, as with torch.amax."""
    x, out = ctx["x"], ctx.out
    if out.dtype != x.dtype:  # which may have rounded it
        out = ctx.add(ctx.node.operator.name, **{**ctx.arguments, "out_dtype": "float32"})
    hits = apply("equal", x, _with_axes(ctx, out))
    return {"x": of(_with_axes(ctx, ctx.grad)) / ctx.total(hits, reduced_axes(ctx.types)) * hits}


def _product_vjp(ctx: Backward) -> Gradients:
    """The product of the other elements, which dividing cannot give where there is a zero."""
    x, axes = ctx["x"], tuple(reduced_axes(ctx.types))
    is_zero, nonzero = apply("equal", x, 0), apply("where", x, x, 1)
    product = ctx.add("reduce_product", x=nonzero, axis=axes, keepdims=True)
    others = (of(product) / nonzero).only(apply("equal", ctx.total(is_zero, axes), is_zero))
    return {"x": others * _with_axes(ctx, ctx.grad)}


def _lower_sum_to(ctx: LoweringContext) -> None:
    dtype, shape = ctx.form()
    ctx.give(sum_to(ctx.builder, ctx["x"], ctx["x"].shape, shape, dtype))


def _lower_fold(function: str, ctx: LoweringContext) -> None:
    x, (dtype, shape) = ctx.operand("x"), ctx.form()
    is_integral = FLOAT_DTYPES.isdisjoint((x.dtype, dtype))
    exact = is_integral or ctx.is_float64
    wraps = is_integral and function == "multiply" and dtype != "bool"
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
    (axis,), flags = ctx.axes("axis", ctx["x"]), {n: ctx.attr(n) for n in ("exclusive", "reverse")}
    ctx.give(cumsum(ctx.builder, ctx["x"], axis, exact=ctx.is_float64, **flags))


def _cumsum_vjp(ctx: Backward) -> Gradients:
    given = {**ctx.arguments, "x": ctx.grad, "reverse": not ctx.attr("reverse"), "out_dtype": None}
    return {"x": ctx.add("cumsum", **given)}


_KEEPDIMS = Attr("keepdims", "flag", False, "Keep the reduced axes, with size 1")
_MATRIX = [[1, 2, 3], [4, 5, 6]]


def _reduction(
    kind: str,
    doc: str,
    lower: Callable[[LoweringContext], None],
    vjp: Callable[[Backward], Gradients],
    *,
    private: bool = False,
) -> Operator:
    return Operator(
        name=f"reduce_{kind}",
        doc=doc,
        attrs=(Attr("axis", "axes", None, "An axis or a list of them; all if absent"), _KEEPDIMS),
        outputs=(Output("out", "`x` without those axes"),),
        infer=_infer,
        lower=lower,
        vjp=vjp,
        integers="rounds" if kind == "mean" else "computes",
        example={"inputs": {"x": _MATRIX}, "attrs": {"axis": [1]}},
        private=private,
    )


def _place(name: str, function: str, *, private: bool = False) -> Operator:
    return Operator(
        name=name,
        doc=f"Where the first {function}, or else the first NaN, lies, as `numpy.{name}`.",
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
    _reduction("sum", "The sum over some axes, as `numpy.sum`.", partial(_lower, False), _sum_vjp),
    _reduction(
        "mean", "The mean over some axes, as `numpy.mean`.", partial(_lower, True), _mean_vjp
    ),
    _reduction(
        "max",
        "The maximum over some axes, as `numpy.max`. That of no elements is `-inf`.",
        partial(_lower_fold, "maximum"),
        _extreme_vjp,
    ),
    _reduction(
        "min",
        "The minimum over some axes, as `numpy.min`. That of no elements is `inf`.",
        partial(_lower_fold, "minimum"),
        _extreme_vjp,
    ),
    _reduction(
        "product",
        "The product over some axes. Integers wrap.",
        partial(_lower_fold, "multiply"),
        _product_vjp,
        private=True,
    ),
    _place("argmax", "maximum"),
    _place("argmin", "minimum", private=True),
    Operator(
        name="cumsum",
        doc="Running sums along an axis. Integers wrap.",
        attrs=(
            Attr("axis", "int", 0, "The axis to sum along"),
            Attr("exclusive", "flag", False, "Leave each element out of its own sum"),
            Attr("reverse", "flag", False, "Start from the end"),
        ),
        outputs=(Output("out", "Shaped like `x`; int64 unless `x` is floats"),),
        infer=_infer_cumsum,
        lower=_lower_cumsum,
        vjp=_cumsum_vjp,
        private=True,
    ),
    Operator(
        name="sum_to",
        doc="Undoes a broadcast by summing, as a gradient must.",
        attrs=(Attr("shape", "dims", None, "Sizes that broadcast to `x`'s", required=True),),
        outputs=(Output("out", "The sums"),),
        infer=lambda ctx: {"out": TensorType(ctx.dtype(), ctx.attr("shape"))},
        lower=_lower_sum_to,
        vjp=lambda ctx: {"x": ctx.broadcast(ctx.grad, ctx["x"].shape)},
        private=True,
    ),
)

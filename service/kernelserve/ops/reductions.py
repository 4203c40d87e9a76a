"""Sums and means over axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from kernelserve.ir.operator import Attr, Input, Operator, Output, gradient_of
from kernelserve.lowering.blocks import sum_axes
from kernelserve.lowering.builder import Shape, Slot
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import Formula, evaluate, of


def _axes_and_shape(ctx: LoweringContext) -> tuple[list[int], Shape]:
    x = ctx["x"]
    axes = list(range(x.rank)) if ctx.attr("axis") is None else ctx.axes("axis", x)
    if ctx.attr("keepdims"):
        return axes, _kept(x, axes)
    return axes, tuple(size for axis, size in enumerate(x.shape) if axis not in axes)


def _kept(x: Slot, axes: list[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _scaled(value: Slot, x: Slot, axes: list[int], mean: bool) -> Formula:
    return of(value) / math.prod(x.shape[axis] for axis in axes) if mean else of(value)


def _lower(mean: bool, ctx: LoweringContext) -> None:
    x, (axes, shape) = ctx["x"], _axes_and_shape(ctx)
    total = sum_axes(ctx.builder, x, axes).view(shape)
    ctx.results["out"] = evaluate(ctx.builder, _scaled(total, x, axes, mean), shape, ctx.dtype())


def _lower_gradient(mean: bool, ctx: LoweringContext) -> None:
    x, (axes, shape) = ctx["x"], _axes_and_shape(ctx)
    grad = ctx.grad_out(shape).view(_kept(x, axes))
    ctx.gradient("x", partial(evaluate, ctx.builder, _scaled(grad, x, axes, mean), x.shape))


def _declare(kind: str) -> Iterator[Operator]:
    forward = Operator(
        name=f"reduce_{kind}",
        doc=f"The {kind} over some axes, as `numpy.{kind}`.",
        inputs=(Input("x", "Any tensor"),),
        attrs=(
            Attr("axis", "axes", None, "An axis or a list of them; all if absent"),
            Attr("keepdims", "flag", False, "Keep the reduced axes, with size 1"),
        ),
        outputs=(Output("out", f"The {kind}s"),),
        lower=partial(_lower, kind == "mean"),
        example={"inputs": {"x": [[1, 2, 3], [4, 5, 6]]}, "attrs": {"axis": [1]}},
    )
    yield forward
    yield gradient_of(forward, partial(_lower_gradient, kind == "mean"), (2,))


OPERATORS = (*_declare("sum"), *_declare("mean"))

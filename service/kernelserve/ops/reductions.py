"""Sums and means over axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from kernelserve.ir.arguments import Arguments
from kernelserve.ir.inference import InferenceContext
from kernelserve.ir.operator import Operator, Types, gradient_of
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import SparseType, TensorType
from kernelserve.lowering.blocks import sum_axes
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import Formula, evaluate, of
from kernelserve.lowering.slots import Slot


def reduced_axes(ctx: Arguments[TensorType, SparseType]) -> list[int]:
    x = ctx["x"]
    return list(range(x.rank)) if ctx.attr("axis") is None else ctx.axes("axis", x)


def _infer(ctx: InferenceContext) -> Types:
    axes, keepdims = reduced_axes(ctx), ctx.attr("keepdims")
    kept = [
        (axis, size) for axis, size in enumerate(ctx["x"].shape) if keepdims or axis not in axes
    ]
    return {"out": TensorType(ctx.dtype(), tuple(1 if a in axes else size for a, size in kept))}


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
        infer=_infer,
        lower=partial(_lower, kind == "mean"),
        integers="computes",
        example={"inputs": {"x": [[1, 2, 3], [4, 5, 6]]}, "attrs": {"axis": [1]}},
    )
    yield forward
    yield gradient_of(forward, partial(_lower_gradient, kind == "mean"), (2,))


OPERATORS = (*_declare("sum"), *_declare("mean"))

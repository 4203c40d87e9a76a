"""Uniform random numbers, from which formulas make the other distributions."""

from __future__ import annotations

from functools import partial

from kernelserve import _native
from kernelserve.ir import sizes
from kernelserve.ir.inference import InferenceContext, invalid_attribute
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK


def _infer(ctx: InferenceContext) -> Types:
    shape = ctx.attr("shape")
    if any(sizes.exceeds(-size, 0) for size in shape):
        raise invalid_attribute(f"shape must have no negative size, but is {list(shape)}")
    return {"out": TensorType(ctx.dtype("float32"), shape)}


def _lower(ctx: LoweringContext) -> None:
    out = ctx.builder.new(ctx.arithmetic, ctx.form()[1])
    if out.size:
        build = partial(_native.uniform, out.size, out.dtype, ctx.attr("seed"))
        ctx.builder.emit(build, [], [out], work=8 * out.size * ELEMENT_WORK)
    ctx.give(out)


OPERATORS = (
    Operator(
        name="uniform",
        doc="Random numbers in [0, 1).",
        inputs=(),
        attrs=(
            Attr("shape", "dims", None, "Of the result", required=True),
            Attr("seed", "int", -1, "Gives each run the same numbers. With -1 they are new."),
        ),
        outputs=(Output("out", "float32 or float64"),),
        infer=_infer,
        lower=_lower,
        is_random=True,
        private=True,
    ),
)

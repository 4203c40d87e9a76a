"""Any elementwise arithmetic as one operator, for what a model needs and for fused chains."""

from __future__ import annotations

from typing import Any, TypeAlias

from kernelserve.ir import shapes
from kernelserve.ir.inference import InferenceContext, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.shapes import Shape
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import Expression, apply

# Each instruction is ("number", its value), or a function of native/loops/functions.h and the
# places of its operands among `xs` and the instructions before it. The last gives the result.
Code: TypeAlias = tuple[tuple[Any, ...], ...]


def _infer(ctx: InferenceContext) -> Types:
    shape: Shape | None = ()
    for x in ctx.tensors("xs"):
        if shape is None or (shape := shapes.broadcast(shape, x.shape)) is None:
            raise mismatch(f"{' and '.join(map(str, ctx.tensors('xs')))} do not broadcast")
    return {"out": TensorType(ctx.dtype(), shape or ())}


def _lower(ctx: LoweringContext) -> None:
    values: list[Expression] = list(ctx.tensors("xs"))
    for function, *operands in ctx.attr("code"):
        is_number = function == "number"
        values.append(operands[0] if is_number else apply(function, *(values[i] for i in operands)))
    ctx.compute(values[-1], exact=ctx.attr("exact"))


OPERATORS = (
    Operator(
        name="formula",
        doc="Functions of broadcast tensors, computed in one pass.",
        inputs=(Input("xs", "The operands", many=True),),
        attrs=(
            Attr("code", "choice", None, "The instructions", required=True),
            Attr("exact", "flag", False, "Compute in int64, and not in float32"),
        ),
        outputs=(Output("out", "The broadcast result"),),
        infer=_infer,
        lower=_lower,
        private=True,
    ),
)

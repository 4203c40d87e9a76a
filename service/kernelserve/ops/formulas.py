"""Any elementwise arithmetic as one operator, for what a model needs and for fused chains."""

from __future__ import annotations

from kernelserve.ir import shapes
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import decode, of
from kernelserve.ir.inference import InferenceContext, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext

from .derivatives import partials


def _infer(ctx: InferenceContext) -> Types:
    if (shape := shapes.broadcast_all(x.shape for x in ctx.tensors("xs"))) is None:
        raise mismatch(f"{' and '.join(map(str, ctx.tensors('xs')))} do not broadcast")
    return {"out": TensorType(ctx.dtype(), shape)}


def _lower(ctx: LoweringContext) -> None:
    values = decode(ctx.tensors("xs"), ctx.attr("code"))
    is_float64_test = ctx.dtype() == "bool" and "float64" in ctx.data_dtypes()
    ctx.compute(values[-1], exact=ctx.attr("exact") or is_float64_test)


def _vjp(ctx: Backward) -> Gradients:
    """Goes back through the instructions. Each operand's gradient is one formula again."""
    xs, code = ctx.node.inputs["xs"], ctx.attr("code")
    values, varies = decode(xs, code), list(map(ctx.varies, xs))
    for function, *places in code:
        varies.append(function != "number" and any(varies[i] for i in places))
    grads = {len(values) - 1: of(ctx.grad)}
    for at, (function, *places) in reversed(list(enumerate(code, len(xs)))):
        if at in grads and varies[at]:
            parts = partials(function, grads[at], [values[i] for i in places], values[at])
            for place, part in zip(places, parts, strict=True):
                if part:
                    grads[place] = grads[place] + part if place in grads else part
    return {"xs": [grads.get(place) for place in range(len(xs))]}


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
        vjp=_vjp,
        private=True,
    ),
)

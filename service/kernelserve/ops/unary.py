"""Functions of one tensor, which other operators also fuse as activations."""

from __future__ import annotations

from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import apply
from kernelserve.ir.inference import InferenceContext
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext

from .derivatives import through

_ACTIVATIONS = {
    "relu": "`max(x, 0)`.",
    "gelu": "`x * (1 + erf(x / sqrt(2))) / 2`.",
    "gelu_tanh": "GELU's approximation by `tanh`.",
    "tanh": "The hyperbolic tangent.",
    "sigmoid": "`1 / (1 + exp(-x))`.",
    "swish": "`x * sigmoid(x)`, also called SiLU.",
}
_OTHERS = {
    "exp": "The exponential.",
    "log": "The natural logarithm.",
    "sqrt": "The square root.",
    "abs": "The absolute value.",
    "erf": "The error function.",
}
_EXACT = ("relu", "abs")

ACTIVATION = Attr("activation", "choice", None, "Applied to the result", choices=(*_ACTIVATIONS,))


def like_x(ctx: InferenceContext) -> Types:
    return {"out": TensorType(ctx.dtype(), ctx["x"].shape)}


def _declare(name: str, doc: str) -> Operator:
    def lower(ctx: LoweringContext) -> None:
        ctx.compute(apply(name, ctx["x"]), exact=name in _EXACT and ctx.is_exact)

    def vjp(ctx: Backward) -> Gradients:
        return {"x": through(name, ctx.grad, ctx["x"], ctx.known_out)}

    return Operator(
        name=name,
        doc=doc,
        infer=like_x,
        lower=lower,
        vjp=vjp,
        integers="computes" if name in _EXACT else None,
        example={"inputs": {"x": [0.5, 1, 2]}},
    )


OPERATORS = tuple(_declare(*item) for item in (_ACTIVATIONS | _OTHERS).items())

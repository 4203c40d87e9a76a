"""Functions of one tensor, which other operators also fuse as activations."""

from __future__ import annotations

from kernelserve.ir.inference import InferenceContext
from kernelserve.ir.operator import Operator, Types, gradient_of
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import Expression, Formula, apply, of

_ACTIVATIONS = {
    "relu": "`max(x, 0)`.",
    "gelu": "`x * (1 + erf(x / sqrt(2))) / 2`.",
    "gelu_tanh": "GELU's approximation by `tanh`.",
    "tanh": "The hyperbolic tangent.",
    "sigmoid": "`1 / (1 + exp(-x))`.",
    "swish": "`x * sigmoid(x)`, also called SiLU.",
}
_OTHERS = {"exp": "The exponential.", "log": "The natural logarithm.", "sqrt": "The square root."}
_EXACT = ("relu", "abs")

ACTIVATION = Attr("activation", "choice", None, "Applied to the result", choices=(*_ACTIVATIONS,))


def backward(function: str | None, x: Expression, grad: Expression) -> Formula:
    """The gradient with respect to `x`, given that with respect to `function(x)`."""
    match function:
        case None:
            return of(grad)
        case "relu":
            return apply("keep", grad, apply("greater", x, 0))
        case "exp":
            return apply("exp", x) * grad
        case "log":
            return of(grad) / x
        case "sqrt":
            return of(grad) / (apply("sqrt", x) * 2)
        case _:
            return apply(f"{function}_slope", x) * grad


def like_x(ctx: InferenceContext) -> Types:
    return {"out": TensorType(ctx.dtype(), ctx["x"].shape)}


def _declare(name: str, doc: str) -> Operator:
    def lower(ctx: LoweringContext) -> None:
        ctx.compute(apply(name, ctx["x"]), exact=name in _EXACT and ctx.is_exact)

    return Operator(
        name=name,
        doc=doc,
        inputs=(Input("x", "Any tensor"),),
        outputs=(Output("out", "Shaped like `x`"),),
        infer=like_x,
        lower=lower,
        integers="computes" if name in _EXACT else None,
        example={"inputs": {"x": [0.5, 1, 2]}},
    )


def _with_gradient(name: str, doc: str) -> tuple[Operator, Operator]:
    def lower_gradient(ctx: LoweringContext) -> None:
        if ctx.wants("grad_x"):
            ctx.compute(backward(name, ctx["x"], ctx["grad_out"]), "grad_x")

    forward = _declare(name, doc)
    return forward, gradient_of(forward, lower_gradient, (3,))


OPERATORS = (
    *(op for item in (_ACTIVATIONS | _OTHERS).items() for op in _with_gradient(*item)),
    _declare("abs", "The absolute value."),
    _declare("erf", "The error function."),
)

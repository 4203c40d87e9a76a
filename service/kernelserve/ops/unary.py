"""Functions of one tensor, which other operators also fuse as activations."""

from __future__ import annotations

from collections.abc import Iterator

from kernelserve.ir.operator import Attr, Input, Operator, Output, gradient_of
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import Expression, Formula, apply, evaluate, of

_ACTIVATIONS = {
    "relu": "`max(x, 0)`.",
    "gelu": "`x * (1 + erf(x / sqrt(2))) / 2`.",
    "gelu_tanh": "GELU's approximation by `tanh`.",
    "tanh": "The hyperbolic tangent.",
    "sigmoid": "`1 / (1 + exp(-x))`.",
    "swish": "`x * sigmoid(x)`, also called SiLU.",
}
_OTHERS = {"exp": "The exponential.", "log": "The natural logarithm.", "sqrt": "The square root."}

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


def _declare(name: str, doc: str) -> Iterator[Operator]:
    def lower(ctx: LoweringContext) -> None:
        x = ctx["x"]
        ctx.results["out"] = evaluate(ctx.builder, apply(name, x), x.shape, ctx.dtype())

    def lower_gradient(ctx: LoweringContext) -> None:
        x = ctx["x"]
        grad = backward(name, x, ctx.grad_out(x.shape))
        ctx.gradient("x", lambda dtype: evaluate(ctx.builder, grad, x.shape, dtype))

    forward = Operator(
        name=name,
        doc=doc,
        inputs=(Input("x", "Any tensor"),),
        attrs=(),
        outputs=(Output("out", "Shaped like `x`"),),
        lower=lower,
        example={"inputs": {"x": [0.5, 1, 2]}},
    )
    yield forward
    yield gradient_of(forward, lower_gradient, (3,))


OPERATORS = tuple(op for item in (_ACTIVATIONS | _OTHERS).items() for op in _declare(*item))

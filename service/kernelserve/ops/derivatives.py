"""The derivative of each function that formulas are made of. Elementwise rules come from here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kernelserve.ir.backward import NoGradient
from kernelserve.ir.formula import Formula, Operand, apply, of

_STEPWISE = (
    *("round", "floor", "ceil", "sign", "truncating_divide"),
    *("equal", "less", "less_equal", "greater", "is_nan", "is_inf"),
)
_WITH_SLOPE = ("gelu", "gelu_tanh", "tanh", "sigmoid", "swish")


def _winner(grad: Formula, x_wins: Formula) -> tuple[Formula, Formula]:
    """A tie goes to y."""
    return grad.only(x_wins), grad.only(x_wins - 1)


def _power(grad: Formula, out: Formula, x: Formula, y: Formula) -> tuple[Formula, Formula]:
    """As PyTorch has them: x ** 0 is flat in x, and 0 ** y in y."""
    by_y = (out * apply("log", x)).only(apply("where", x, 1, apply("less", y, 0)))
    by_x = y * apply("pow", x, (y - 1).only(apply("where", x, 1, y)))
    return grad * by_x, grad * by_y


# From the result's gradient, the result and the operands, to each operand's gradient.
_PARTIALS: dict[str, Callable[..., Sequence[Formula | None]]] = {
    "identity": lambda grad, out, x: [grad],
    "relu": lambda grad, out, x: [grad.only(apply("greater", out, 0))],
    "softplus": lambda grad, out, x: [grad * apply("sigmoid", x)],
    "exp": lambda grad, out, x: [grad * out],
    "log": lambda grad, out, x: [grad / x],
    "sqrt": lambda grad, out, x: [grad / (out * 2)],
    "erf": lambda grad, out, x: [grad * apply("exp", -x * x) * (2 / math.sqrt(math.pi))],
    "sin": lambda grad, out, x: [grad * apply("cos", x)],
    "cos": lambda grad, out, x: [-grad * apply("sin", x)],
    "abs": lambda grad, out, x: [grad * apply("sign", x)],
    "add": lambda grad, out, x, y: [grad, grad],
    "subtract": lambda grad, out, x, y: [grad, -grad],
    "multiply": lambda grad, out, x, y: [grad * y, grad * x],
    "divide": lambda grad, out, x, y: [grad / y, -grad * (out / y)],
    "maximum": lambda grad, out, x, y: _winner(grad, apply("greater", x, y)),
    "minimum": lambda grad, out, x, y: _winner(grad, apply("greater", y, x)),
    "fmod": lambda grad, out, x, y: [grad, -grad * apply("truncating_divide", x, y)],
    "mod": lambda grad, out, x, y: [grad, -grad * apply("floor", x / y)],
    "pow": _power,
    "keep": lambda grad, out, x, y: [grad.only(y), None],
    "where": lambda grad, out, holds, x, y: [
        None,
        grad.only(holds),
        apply("where", holds, 0, grad),
    ],
}


def partials(
    function: str, grad: Operand, operands: Sequence[Operand], out: Operand | None = None
) -> Sequence[Formula | None]:
    """Each operand's gradient, or None for zero. `out` spares computing the function again."""
    if function in _STEPWISE:
        return [None] * len(operands)
    if function in _WITH_SLOPE:  # From x, since 1 - tanh(x) ** 2 loses its digits in the tails.
        return [apply(f"{function}_slope", *operands) * grad]
    if function not in _PARTIALS:
        raise NoGradient(function)
    result = apply(function, *operands) if out is None else out
    return _PARTIALS[function](of(grad), of(result), *map(of, operands))


def through(function: str | None, grad: Operand, x: Operand, out: Operand | None = None) -> Formula:
    """The gradient for `x`, given that for a smooth `function(x)`."""
    (gradient,) = partials(function or "identity", grad, [x], out)
    assert gradient
    return gradient

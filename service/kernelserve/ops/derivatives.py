"""The derivative of each function that formulas are made of. Elementwise rules come from here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kernelserve.ir.backward import NoGradient
from kernelserve.ir.terms import Operand, Term, term

_STEPWISE = (
    *("round", "floor", "ceil", "sign", "truncating_divide"),
    *("equal", "less", "less_equal", "greater", "is_nan", "is_inf"),
)
_WITH_SLOPE = ("gelu", "gelu_tanh", "tanh", "sigmoid", "swish")


def _winner(grad: Term, x_wins: Term) -> tuple[Term, Term]:
    """A tie goes to y."""
    return grad.only(x_wins), grad.only(x_wins - 1)


def _power(grad: Term, out: Term, x: Term, y: Term) -> tuple[Term, Term]:
    """As PyTorch has them: x ** 0 is flat in x, and 0 ** y in y."""
    by_y = (out * Term("log", x)).only(Term("where", x, 1, Term("less", y, 0)))
    by_x = y * Term("pow", x, (y - 1).only(Term("where", x, 1, y)))
    return grad * by_x, grad * by_y


# From the result's gradient, the result and the operands, to each operand's gradient.
_PARTIALS: dict[str, Callable[..., Sequence[Term | None]]] = {
    "identity": lambda grad, out, x: [grad],
    "relu": lambda grad, out, x: [grad.only(Term("greater", out, 0))],
    "softplus": lambda grad, out, x: [grad * Term("sigmoid", x)],
    "exp": lambda grad, out, x: [grad * out],
    "log": lambda grad, out, x: [grad / x],
    "sqrt": lambda grad, out, x: [grad / (out * 2)],
    "erf": lambda grad, out, x: [grad * Term("exp", -x * x) * (2 / math.sqrt(math.pi))],
    "sin": lambda grad, out, x: [grad * Term("cos", x)],
    "cos": lambda grad, out, x: [-grad * Term("sin", x)],
    "abs": lambda grad, out, x: [grad * Term("sign", x)],
    "add": lambda grad, out, x, y: [grad, grad],
    "subtract": lambda grad, out, x, y: [grad, -grad],
    "multiply": lambda grad, out, x, y: [grad * y, grad * x],
    "divide": lambda grad, out, x, y: [grad / y, -grad * (out / y)],
    "maximum": lambda grad, out, x, y: _winner(grad, Term("greater", x, y)),
    "minimum": lambda grad, out, x, y: _winner(grad, Term("greater", y, x)),
    "fmod": lambda grad, out, x, y: [grad, -grad * Term("truncating_divide", x, y)],
    "mod": lambda grad, out, x, y: [grad, -grad * Term("floor", x / y)],
    "pow": _power,
    "keep": lambda grad, out, x, y: [grad.only(y), None],
    "where": lambda grad, out, holds, x, y: [None, grad.only(holds), Term("where", holds, 0, grad)],
}


def partials(
    function: str, grad: Operand, operands: Sequence[Operand], out: Operand | None = None
) -> Sequence[Term | None]:
    """Each operand's gradient, or None for zero. `out` spares computing the function again."""
    if function in _STEPWISE:
        return [None] * len(operands)
    if function in _WITH_SLOPE:  # From x, since 1 - tanh(x) ** 2 loses its digits in the tails.
        return [Term(f"{function}_slope", *operands) * grad]
    if function not in _PARTIALS:
        raise NoGradient(function)
    result = Term(function, *operands) if out is None else out
    return _PARTIALS[function](term(grad), term(result), *map(term, operands))


def through(function: str | None, grad: Operand, x: Operand, out: Operand | None = None) -> Term:
    """The gradient for `x`, given that for a smooth `function(x)`."""
    (gradient,) = partials(function or "identity", grad, [x], out)
    assert gradient
    return gradient

"""Reads a clipped linear function of one tensor, such as a hard sigmoid, however it is written."""

from __future__ import annotations

import math
from typing import NamedTuple

from kernelserve.ir.formula import Formula
from kernelserve.ir.graph import Value

from .elementwise import formula_of, is_exact
from .rewriter import Rewriter

_MOST_STEPS = 8


class Ramp(NamedTuple):
    """min(max(slope * x + offset, low), high), with a positive slope."""

    slope: float = 1
    offset: float = 0
    low: float = -math.inf
    high: float = math.inf

    def is_near(self, other: Ramp) -> bool:
        return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(self, other, strict=True))

    def then(self, function: str, number: float) -> Ramp | None:
        slope, offset, low, high = self
        match function:
            case "add" | "subtract":
                shift = number if function == "add" else -number
                return Ramp(slope, offset + shift, low + shift, high + shift)
            case "multiply" | "divide" if 1e-6 < number < 1e6:
                factor = number if function == "multiply" else 1 / number
                return Ramp(*(each * factor for each in self))
            case "maximum" if number <= high:
                return self._replace(low=max(low, number))
            case "minimum" if number >= low:
                return self._replace(high=min(high, number))
        return None


def ramp_of(g: Rewriter, term: object, x: Value, steps: int = _MOST_STEPS) -> Ramp | None:
    """A float32 value, or a part of its formula, as a ramp of x."""
    if term is x:
        return Ramp()
    if isinstance(term, Value):
        node = g.producer(term)
        term = node and term.dtype == "float32" and not is_exact(node) and formula_of(node)
    if not isinstance(term, Formula) or not steps:
        return None
    function, operands = term.function, term.operands
    if function == "relu":
        function, operands = "maximum", (*operands, 0)
    if len(operands) != 2:
        return None
    for inner, given in [operands, operands[::-1]][
        : 1 if function in ("subtract", "divide") else 2
    ]:
        number = g.number(given) if isinstance(given, Value) else given
        if isinstance(number, int | float) and math.isfinite(number):
            ramp = ramp_of(g, inner, x, steps - 1)
            return ramp and ramp.then(function, number)
    return None

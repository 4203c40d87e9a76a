"""Activations that a model spells out as arithmetic."""

from __future__ import annotations

import math

from kernelserve.ir.formula import apply, of
from kernelserve.ir.graph import Node, Value

from ..patterns import Pattern, call, x, y
from ..ramps import Ramp, ramp_of
from ..rewriter import CONSTANTS, Rewriter, rule


def _product(a: Pattern, b: Pattern, factor: float | Pattern) -> Pattern:
    return a * b * factor | a * factor * b | a * (b * factor)


_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_CUBE = x * x * x * _CUBIC | _product(x, x, _CUBIC) * x | x * x * (x * _CUBIC)
_ARGUMENT = (x + _CUBE) * _SLOPE | _product(x, 1 + _product(x, x, _CUBIC), _SLOPE)
_GELUS = {
    "gelu": _product(x, 1 + call("erf", x / math.sqrt(2)), 0.5),
    "gelu_tanh": _product(x, 1 + call("tanh", _ARGUMENT), 0.5),
}
_SWISH = x * call("sigmoid", x)
# Each with the ramp of x that y must be.
_HARD_SWISHES = ((x * y, Ramp(1 / 6, 0.5, 0, 1)), (x * y / 6 | x / 6 * y, Ramp(1, 3, 0, 6)))


@rule("multiply", "divide", needs=[CONSTANTS])
def gelu(g: Rewriter, node: Node) -> Value | None:
    for name, pattern in _GELUS.items():
        if node.out.dtype == "float32" and (found := pattern.match(g, node.out)):
            return g.add(name, x=found["x"])
    return None


@rule("multiply", needs=["sigmoid", "formula"])
def swish(g: Rewriter, node: Node) -> Value | None:
    found = _SWISH.match(g, node.out)
    return g.add("swish", x=found["x"]) if found else None


@rule("multiply", "divide", needs=[CONSTANTS])
def hard_swish(g: Rewriter, node: Node) -> Value | None:
    """Gives every spelling the formula of ONNX's HardSwish, which reads x just once."""
    for pattern, wanted in _HARD_SWISHES:
        for found in pattern.matches(g, node.out, {}):
            if (ramp := ramp_of(g, found["y"], found["x"])) and ramp.is_near(wanted):
                value = of(found["x"])
                return g.value(
                    value * apply("minimum", apply("maximum", value * (1 / 6) + 0.5, 0), 1)
                )
    return None


RULES = (gelu, swish, hard_swish)

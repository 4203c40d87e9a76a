"""Activations that an exporter spelled out."""

from __future__ import annotations

import math

from kernelserve.ir.graph import Node, Value

from ..patterns import Pattern, call, x
from ..rewriter import Rewriter, rule


def _product(a: Pattern, b: Pattern, factor: float | Pattern) -> Pattern:
    return a * b * factor | a * factor * b | a * (b * factor)


_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_CUBE = x * x * x * _CUBIC | _product(x, x, _CUBIC) * x | x * x * (x * _CUBIC)
_ARGUMENT = (x + _CUBE) * _SLOPE | _product(x, 1 + _product(x, x, _CUBIC), _SLOPE)
_SPELLINGS = {
    "gelu": _product(x, 1 + call("erf", x / math.sqrt(2)), 0.5),
    "gelu_tanh": _product(x, 1 + call("tanh", _ARGUMENT), 0.5),
    "swish": x * call("sigmoid", x),
}


@rule("multiply", "divide")
def spelled_out(g: Rewriter, node: Node) -> Value | None:
    for name, pattern in _SPELLINGS.items():
        if node.out.dtype == "float32" and (found := pattern.match(g, node.out)):
            return g.add(name, x=found["x"])
    return None


RULES = (spelled_out,)

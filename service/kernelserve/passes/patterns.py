"""Patterns over float32 arithmetic, written as the mathematics."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from kernelserve.ir.graph import Node, Value
from kernelserve.wire import NUMPY_DTYPES

from .elementwise import formula_of, is_exact
from .halves import is_widening
from .rewriter import Rewriter

Found: TypeAlias = dict[str, Any]
Term: TypeAlias = "Pattern | float"

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")


class Pattern:
    def __init__(self, matches: Callable[[Rewriter, Value, Found], Iterator[Found]]) -> None:
        self.matches = matches

    def match(self, g: Rewriter, value: Value) -> Found | None:
        """What the names stand for, in the first way that fits."""
        return next(self.matches(g, value, {}), None)

    def __add__(self, other: Term) -> Pattern:
        return call("add", self, other)

    def __sub__(self, other: Term) -> Pattern:
        return call("subtract", self, other)

    def __mul__(self, other: Term) -> Pattern:
        product = call("multiply", self, other)
        if isinstance(other, Pattern):
            return product
        return product | call("divide", self, 1 / other)

    def __truediv__(self, other: Term) -> Pattern:
        if not isinstance(other, Pattern):
            return self * (1 / other)
        return call("divide", self, other) | self * call("divide", 1, other)

    __radd__, __rmul__ = __add__, __mul__

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern(
            lambda *where: (found for each in (self, other) for found in each.matches(*where))
        )


def _naming(name: str, read: Callable[[Rewriter, Value], Any]) -> Pattern:
    def matches(g: Rewriter, value: Value, found: Found) -> Iterator[Found]:
        if (meant := read(g, value)) is not None and found.get(name, meant) == meant:
            yield {**found, name: meant}

    return Pattern(matches)


def tensor(name: str, dtype: str | None = "float32") -> Pattern:
    """A value of this dtype, or with None of any."""
    return _naming(name, lambda _, value: value if dtype in (None, value.dtype) else None)


def number(name: str) -> Pattern:
    """A constant of one element, as a float."""
    return _naming(name, Rewriter.number)


def _near(wanted: float) -> Pattern:
    """Exporters write irrational numbers to about as many digits as the model's dtype has."""

    def matches(g: Rewriter, value: Value, found: Found) -> Iterator[Found]:
        cast, meant = g.producer(value), wanted
        if cast and is_widening(cast):
            meant = float(np.array(wanted).astype(NUMPY_DTYPES[cast["x"].dtype]))
        if (given := g.number(value)) is not None and math.isclose(given, meant, rel_tol=1e-6):
            yield found

    return Pattern(matches)


def call(function: str, *terms: Term, node: str | None = None) -> Pattern:
    """A function of formulas, or else an operator of `x` alone. `node` names its node."""
    operands = [each if isinstance(each, Pattern) else _near(each) for each in terms]
    orders = [operands, operands[::-1]] if function in _COMMUTATIVE else [operands]

    def matches(g: Rewriter, value: Value, found: Found) -> Iterator[Found]:
        name, values = reading(g, value)
        if name == function and len(values) == len(operands):
            found = {**found, node: g.producer(value)} if node else found
            for order in orders:
                yield from _all_match(g, order, values, found)

    return Pattern(matches)


def _all_match(
    g: Rewriter, patterns: Sequence[Pattern], values: Sequence[Value], found: Found
) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for more in patterns[0].matches(g, values[0], found):
        yield from _all_match(g, patterns[1:], values[1:], more)


def reading(g: Rewriter, value: Value) -> tuple[str | None, Sequence[Value]]:
    """The one function that gives a float32 or a bool, and its operands."""
    if value.dtype not in ("float32", "bool") or not (node := g.producer(value)):
        return None, ()
    if node not in g.readings:
        g.readings[node] = _read(g, node)
    return g.readings[node]


def _read(g: Rewriter, node: Node) -> tuple[str | None, Sequence[Value]]:
    if not (formula := formula_of(node)):
        return (node.operator.name, node.inputs["x"]) if list(node.inputs) == ["x"] else (None, ())
    if formula.parts or is_exact(node):
        return None, ()
    operands = [each if isinstance(each, Value) else g.scalar(each) for each in formula.operands]
    return formula.function, operands


x, y = tensor("x"), tensor("y")
_SCALED = call("multiply", x, number("factor")) | call("divide", x, number("divisor"))


def scaling(g: Rewriter, value: Value) -> tuple[Value, float] | None:
    """The value as a tensor times a positive number that is far from overflowing."""
    if (found := _SCALED.match(g, value)) and found["x"].rank == value.rank:
        given = found["factor" if "factor" in found else "divisor"]
        if 1e-6 < given < 1e6:
            return found["x"], given if "factor" in found else 1 / given
    return None

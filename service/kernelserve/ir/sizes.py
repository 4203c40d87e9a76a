"""Sizes that are not known yet: sums and products of names, and what cannot be worked out.

A size is an int wherever it can be. `==` says whether two sizes are surely equal, and `differ`
whether they surely are not. Symbolic sizes have no order.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

Size: TypeAlias = "int | Symbolic"


class _Call(NamedTuple):
    """A function of sizes, which has to wait for their values."""

    function: Callable[..., int]
    arguments: tuple[Size, ...]

    def __str__(self) -> str:
        if self.function is operator.floordiv:
            return "({} // {})".format(*map(_grouped, self.arguments))
        return f"{self.function.__name__.strip('_')}({', '.join(map(str, self.arguments))})"


_Product: TypeAlias = tuple[str | _Call, ...]


@dataclass(frozen=True, slots=True)
class Symbolic:
    terms: frozenset[tuple[_Product, int]]  # each product, and its coefficient

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _sum(
            (tuple(sorted(left + right, key=str)), a * b)
            for left, a in self.terms
            for right, b in _terms(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        if self == divisor:
            return 1
        if len(terms := _terms(divisor)) == 1:
            ((by, scale),) = terms
            if all(n % scale == 0 and Counter(by) <= Counter(each) for each, n in self.terms):
                return _sum((_without(each, by), n // scale) for each, n in self.terms)
        return deferred(operator.floordiv, self, divisor)

    def __rfloordiv__(self, dividend: int) -> Size:
        return dividend and deferred(operator.floordiv, dividend, self)

    def __str__(self) -> str:
        texts = (
            "*".join(map(str, product if n == 1 and product else (n, *product)))
            for product, n in sorted(self.terms, key=lambda term: (not term[0], str(term[0])))
        )
        return " + ".join(texts).replace("+ -1*", "- ").replace("+ -", "- ")

    __repr__ = __str__


def named(name: str) -> Symbolic:
    return Symbolic(frozenset({((name,), 1)}))


def deferred(function: Callable[..., int], *arguments: Size) -> Size:
    """`function(*arguments)`: now if they are all known, and else when they are."""
    if all(isinstance(each, int) for each in arguments):
        return function(*arguments)
    return Symbolic(frozenset({((_Call(function, arguments),), 1)}))


def differ(a: Size, b: Size) -> bool:
    return a != b and isinstance(a - b, int)


def total(sizes: Iterable[Size]) -> Size:
    """As `sum`, but in linear time."""
    return _sum(term for size in sizes for term in _terms(size))


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    total = 0
    for factors, term in size.terms:
        for each in factors:
            if isinstance(each, str):
                term *= values[each]
            else:
                term *= each.function(*(evaluate(argument, values) for argument in each.arguments))
        total += term
    return total


def _terms(size: Size) -> frozenset[tuple[_Product, int]]:
    return size.terms if isinstance(size, Symbolic) else frozenset({((), size)} if size else ())


def _sum(terms: Iterable[tuple[_Product, int]]) -> Size:
    totals = Counter[_Product]()
    for factors, coefficient in terms:
        totals[factors] += coefficient
    if not any(coefficient for factors, coefficient in totals.items() if factors):
        return totals[()]
    return Symbolic(frozenset(term for term in totals.items() if term[1]))


def _without(factors: _Product, others: _Product) -> _Product:
    return tuple((Counter(factors) - Counter(others)).elements())


def _grouped(size: Size) -> str:
    return f"({size})" if len(_terms(size)) > 1 else str(size)

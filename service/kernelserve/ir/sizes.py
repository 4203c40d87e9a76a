"""Sizes that are not known yet: sums and products of names, and what cannot be worked out.

A size is an int wherever it can be. `==` says whether two sizes are surely equal, and `differ`
whether they surely are not. Symbolic sizes have no order.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeAlias

Size: TypeAlias = "int | Symbolic"

LARGEST = 1 << 59  # no tensor has a longer dimension, or more elements

# A size that would take more names and numbers than this to write gets a fresh name instead.
_HEAVIEST = 200
_serials = itertools.count()


class NeedsSizes(Exception):
    """A graph cannot be built for symbolic sizes. It takes a call's shapes or shape tensors."""


class _Call(NamedTuple):
    """A function of sizes, which has to wait for their values."""

    function: Callable[..., int]
    arguments: tuple[Size, ...] | frozenset[Size]  # a set for a broadcast, which may have many
    weight: int

    def __str__(self) -> str:
        if self.function is operator.floordiv:
            return "({} // {})".format(*map(_grouped, self.arguments))
        order = sorted if self.function is _broadcast else list
        return f"{self.function.__name__.strip('_')}({', '.join(order(map(str, self.arguments)))})"


_Product: TypeAlias = tuple[str | _Call, ...]


@dataclass(frozen=True, slots=True)
class Symbolic:
    terms: frozenset[tuple[_Product, int]]  # each product, and its coefficient

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Symbolic) and _weight(self) * _weight(other) > _HEAVIEST:
            return unknown()
        return _sum(
            (tuple(sorted(left + right, key=str)) if left and right else left + right, a * b)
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
        if isinstance(divisor, int) and divisor > 1 and (nested := self._quotient()):
            dividend, inner = nested
            return dividend // (inner * divisor)
        if isinstance(divisor, Symbolic):
            return _exact_quotient(self, divisor) or deferred(operator.floordiv, self, divisor)
        if divisor and all(n % divisor == 0 for each, n in self.terms if each):
            return _sum((each, n // divisor) for each, n in self.terms)
        if divisor > 0 and (whole := self._offset // divisor):  # so that equal sizes look alike
            return (self - whole * divisor) // divisor + whole
        return deferred(operator.floordiv, self, divisor)

    def __rfloordiv__(self, dividend: int) -> Size:
        return dividend and deferred(operator.floordiv, dividend, self)

    @property
    def _offset(self) -> int:
        return next((n for factors, n in self.terms if not factors), 0)

    def _quotient(self) -> tuple[Size, int] | None:
        """This as `a // k`, if it is such a quotient plus a number, as a strided window gives."""
        offset = self._offset
        match _as_call(self - offset):
            case _Call(operator.floordiv, (dividend, int(divisor)), _) if divisor > 0:
                return dividend + offset * divisor, divisor
        return None

    def __str__(self) -> str:
        # Each factor is written once, or nested ones would take exponential time.
        terms = sorted((not product, list(map(str, product)), n) for product, n in self.terms)
        texts = ("*".join(each if n == 1 and each else [str(n), *each]) for _, each, n in terms)
        return " + ".join(texts).replace("+ -1*", "- ").replace("+ -", "- ")

    __repr__ = __str__


def named(name: str) -> Symbolic:
    return Symbolic(frozenset({((name,), 1)}))


def unknown() -> Symbolic:
    """A size that nothing is known about. It cannot be evaluated."""
    return named(f"?{next(_serials)}")


def name_of(size: Size) -> str | None:
    """The name that the size was given, if it is nothing more."""
    factor = _as_factor(size)
    return factor if isinstance(factor, str) and not factor.startswith("?") else None


def deferred(function: Callable[..., int], *arguments: Size) -> Size:
    """`function(*arguments)`: now if they are all known, and else when they are."""
    if all(isinstance(each, int) for each in arguments):
        return function(*arguments)
    return _as_size(_Call(function, arguments, 1 + sum(map(_weight, arguments))))


def minimum(a: Size, b: Size, floors: Mapping[str, int] = {}) -> Size:
    if is_natural(b - a, floors):
        return a
    return b if is_natural(a - b, floors) else deferred(min, *sorted((a, b), key=str))


def maximum(a: Size, b: Size, floors: Mapping[str, int] = {}) -> Size:
    if is_natural(a - b, floors):
        return a
    return b if is_natural(b - a, floors) else deferred(max, *sorted((a, b), key=str))


def cap(part: Size, whole: Size) -> Size | None:
    """The size that `part` is `whole` limited to, as when a table is sliced to a length."""
    match _as_call(part):
        case _Call(function, (first, second), _) if function is min and whole in (first, second):
            return second if first == whole else first
    return None


def solve(size: Size, most: int) -> tuple[str, int] | None:
    """The name that a size grows with, and its largest value that keeps the size within `most`."""
    offset = size if isinstance(size, int) else size._offset
    match list(_terms(size - offset)):
        case [((str(name),), scale)] if scale > 0 and can_evaluate(size):
            return name, (most - offset) // scale
        case [((_Call(operator.floordiv, (dividend, int(divisor)), _),), 1)] if divisor > 0:
            return solve(dividend, (most - offset + 1) * divisor - 1)
    return None


def broadcast(a: Size, b: Size) -> Size | None:
    """The size that both stretch to, or None if they surely clash."""
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    if isinstance(a, int) or isinstance(b, int):
        return b if isinstance(a, Symbolic) else a if isinstance(b, Symbolic) else None
    for whole, part in (a, b), (b, a):
        if cap(part, whole) not in (None, 0):  # a table is taken not to be empty
            return whole
    return _joined(a, b)


def _joined(a: Size, b: Size) -> Size:
    """The broadcast of two sizes, in a time that follows the one with fewer operands."""
    if len(stretched(a)) < len(stretched(b)):
        a, b = b, a
    if not (added := stretched(b) - stretched(a)):
        return a
    weight = _weight(a) + (len(stretched(a)) == 1) + sum(map(_weight, added))
    return _as_size(_Call(_broadcast, stretched(a) | added, weight))


def _broadcast(*sizes: int) -> int:
    return max((size for size in sizes if size != 1), default=1)


def stretched(size: Size) -> frozenset[Size]:
    """The sizes that were broadcast to give this one."""
    call = _as_call(size)
    return frozenset(call.arguments if call and call.function is _broadcast else [size])


def differ(a: Size, b: Size) -> bool:
    return a != b and isinstance(a - b, int)


def exceeds(size: Size, limit: int) -> bool:
    """Whether the size surely exceeds the limit."""
    return isinstance(size, int) and size > limit


def is_natural(size: Size, floors: Mapping[str, int] = {}) -> bool:
    """Whether the size surely is not negative. No name is, and some have higher `floors`."""
    return _least(size, floors) >= 0


def _least(size: Size, floors: Mapping[str, int]) -> float:
    """A number that the size is never below."""
    if isinstance(size, int):
        return size
    total = 0
    for factors, n in size.terms:
        bounds = [_least_factor(each, floors) for each in factors]
        if -math.inf in bounds or (factors and n < 0) or (len(bounds) > 1 and min(bounds) < 0):
            return -math.inf
        total += n * math.prod(map(int, bounds))
    return total


def _least_factor(factor: str | _Call, floors: Mapping[str, int]) -> float:
    if isinstance(factor, str):
        return floors.get(factor, 0)
    function, arguments, _ = factor
    bounds = [_least(each, floors) for each in arguments]
    if function is operator.floordiv and isinstance(by := list(arguments)[1], int) and by > 0:
        return bounds[0] // by if bounds[0] > -math.inf else -math.inf
    if function is min or function is max:
        return max(bounds) if function is max else min(bounds)
    keeps_sign = function in (operator.floordiv, _broadcast) and min(bounds) >= 0
    return 0 if keeps_sign or function is abs else -math.inf


def is_simple(size: Size) -> bool:
    """Whether arithmetic on the size is still quick, and far from overflowing."""
    return _weight(size) <= _HEAVIEST and all(abs(n) < 1 << 31 for _, n in _terms(size))


def can_evaluate(size: Size) -> bool:
    """Whether no part of the size is `unknown`."""
    return isinstance(size, int) or all(
        not each.startswith("?")
        if isinstance(each, str)
        else all(map(can_evaluate, each.arguments))
        for factors, _ in size.terms
        for each in factors
    )


def names_in(size: Size) -> set[str]:
    names = set()
    for factors, _ in _terms(size):
        for each in factors:
            if isinstance(each, str):
                names.add(each)
            else:
                names.update(*map(names_in, each.arguments))
    return names


def names_among(entries: Iterable[object]) -> set[str]:
    return {name for each in entries if isinstance(each, Symbolic) for name in names_in(each)}


def total(sizes: Iterable[Size]) -> Size:
    """As `sum`, but in linear time."""
    sizes = list(sizes)
    if Symbolic not in map(type, sizes):
        return sum(sizes)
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
                arguments = [evaluate(argument, values) for argument in each.arguments]
                is_by_zero = each.function is operator.floordiv and not arguments[1]
                term *= 0 if is_by_zero else each.function(*arguments)
        total += term
    return total


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """As `evaluate`, with sizes that need not be known."""

    def factor(each: str | _Call) -> Size:
        if isinstance(each, str):
            return values[each]
        arguments = [substitute(argument, values) for argument in each.arguments]
        if each.function is operator.floordiv:
            return arguments[1] and arguments[0] // arguments[1]
        if each.function is min or each.function is max:
            return (minimum if each.function is min else maximum)(arguments[0], arguments[1])
        if each.function is _broadcast and not all(isinstance(n, int) for n in arguments):
            return reduce(_joined, arguments)
        return deferred(each.function, *arguments)

    return total(n * product(map(factor, factors)) for factors, n in _terms(size))


def _terms(size: Size) -> frozenset[tuple[_Product, int]]:
    return size.terms if isinstance(size, Symbolic) else frozenset({((), size)} if size else ())


def _as_factor(size: Size) -> str | _Call | None:
    match list(_terms(size)):
        case [((factor,), 1)]:
            return factor
    return None


def _as_size(call: _Call) -> Size:
    return unknown() if call.weight > _HEAVIEST else Symbolic(frozenset({((call,), 1)}))


def _as_call(size: Size) -> _Call | None:
    return factor if isinstance(factor := _as_factor(size), _Call) else None


def _weight(size: Size) -> int:
    return sum(
        max(1, sum(1 if isinstance(each, str) else each.weight for each in factors))
        for factors, _ in _terms(size)
    )


def _sum(terms: Iterable[tuple[_Product, int]]) -> Size:
    totals = Counter[_Product]()
    for factors, coefficient in terms:
        totals[factors] += coefficient
    if not any(coefficient for factors, coefficient in totals.items() if factors):
        return totals[()]
    return Symbolic(frozenset(term for term in totals.items() if term[1]))


def _exact_quotient(dividend: Size, divisor: Symbolic) -> Size | None:
    """The quotient by long division, if that leaves nothing. It is how a reshape's -1 is found."""

    def leading(size: Size) -> tuple[_Product, int]:
        return max(_terms(size), key=lambda term: (len(term[0]), list(map(str, term[0]))))

    by, scale = leading(divisor)
    quotient: Size = 0
    for _ in range(_weight(dividend)):
        factors, n = leading(dividend)
        if n % scale or not Counter(by) <= Counter(factors):
            break
        term = _sum([(_without(factors, by), n // scale)])
        quotient, dividend = quotient + term, dividend - term * divisor
        if dividend == 0:
            return quotient
    return None


def _without(factors: _Product, others: _Product) -> _Product:
    return tuple((Counter(factors) - Counter(others)).elements())


def _grouped(size: Size) -> str:
    return str(size) if isinstance(size, int) or _as_factor(size) else f"({size})"

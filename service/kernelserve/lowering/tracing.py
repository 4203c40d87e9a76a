"""Sizes that record the arithmetic done on them, so that one lowering serves many shapes.

An operator's `infer` and `lower` are written for plain ints. Given traced sizes, they run as usual
at one call's values. Each result also keeps its expression in the graph's dimensions, and each
comparison leaves a guard. At any other values that pass the guards, the same code would take the
same branches, so its results are those expressions' values.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from kernelserve.ir import sizes
from kernelserve.ir.sizes import Size, Symbolic


class Trace:
    """`dimensions` stand for these values. A 0 or a 1 takes branches of its own nearly everywhere,
    so it stays a plain int, behind a guard."""

    def __init__(self, values: Sequence[int]) -> None:
        self.values = {f"d{index}": value for index, value in enumerate(values)}
        # Whether some code needed a size's very value, so that no other value passes the guards.
        self.is_pinned = False
        self._guards = dict.fromkeys(
            f"{name} >= 2" if value >= 2 else f"{name} == {value}"
            for name, value in self.values.items()
        )
        self._floors = dict.fromkeys(self.values, 2)
        self._sizes: dict[Symbolic, TracedSize] = {}
        self._results: dict[Hashable, Any] = {}
        self._is_checking = False
        self.dimensions = [
            self._size(sizes.named(name), value) if value >= 2 else value
            for name, value in self.values.items()
        ]

    @contextmanager
    def checking(self) -> Iterator[None]:
        """For code whose only text is for errors. Elsewhere, printing a size pins it."""
        self._is_checking = True
        try:
            yield
        finally:
            self._is_checking = False

    def function(self, result: Any) -> Callable[..., Any]:
        """Compiles a function of the dimensions' values, which gives `result` with its traced
        sizes worked out again, or None if a guard fails.

        The source holds only integers and generated names. Everything else is passed by reference.
        """
        shared: dict[str, Any] = {}
        variables: dict[Symbolic, str] = {}

        def refer(value: Any) -> str:
            shared[name := f"c{len(shared)}"] = value
            return name

        def source(value: Any) -> str | None:
            """None if it holds no traced size."""
            maker: Any
            items: Sequence[Any]
            if type(value) is TracedSize:
                return variables.setdefault(value.expression, f"v{len(variables)}")
            if type(value) is partial:
                maker, items, named = partial, (value.func, *value.args), value.keywords
            elif dataclasses.is_dataclass(value) and not isinstance(value, type):
                fields = (field.name for field in dataclasses.fields(value))
                maker, items, named = type(value), (), {n: getattr(value, n) for n in fields}
            elif type(value) is dict:
                pairs = source(list(value.items()))
                return pairs and f"dict({pairs})"
            elif isinstance(value, tuple | list):
                maker, items, named = type(value), value, {}
            else:
                return None
            parts = [(each, source(each)) for each in (*items, *named.values())]
            if not any(text for _, text in parts):
                return None
            labels = (*[""] * len(items), *(f"{name}=" for name in named))
            texts = (text or refer(each) for each, text in parts)
            listed = "".join(f"{a}{b}, " for a, b in zip(labels, texts, strict=True))
            if maker in (tuple, list):
                return f"({listed})" if maker is tuple else f"[{listed}]"
            return f"{refer(maker)}({listed})"

        returned = source(result) or refer(result)
        lines = [
            f"def function({', '.join(self.values)}):",
            f"if not ({' and '.join(self._guards) or True}): return None",
            *(f"{name} = {expression}" for expression, name in variables.items()),
            f"return {returned}",
        ]
        exec("\n ".join(lines), shared)
        self._results.clear()
        return cast("Callable[..., Any]", shared.pop("function"))

    def _size(self, expression: Size, value: int) -> int:
        """Equal expressions give the same object."""
        if isinstance(expression, Symbolic) and expression not in self._sizes:
            self._sizes[expression] = TracedSize(self, expression, value)
        return cast(int, self._sizes[expression]) if isinstance(expression, Symbolic) else value

    def _apply(self, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        if type(a) not in _INTEGERS or type(b) not in _INTEGERS:
            is_number = isinstance(a, int | float) and isinstance(b, int | float)
            return function(_pinned(a), _pinned(b)) if is_number else NotImplemented
        key = (function, identity(a), identity(b))
        if key not in self._results:
            work_out = self._compare if function in _COMPARISONS else self._compute
            self._results[key] = work_out(function, a, b)
        return self._results[key]

    def _compute(self, function: Callable[[Any, Any], Any], a: int, b: int) -> int:
        if function is operator.floordiv and not b:  # which leaves a guard on a traced divisor
            raise ZeroDivisionError
        expression = function(expression_of(a), expression_of(b))
        if not sizes.can_evaluate(expression):
            return cast(int, function(_pinned(a), _pinned(b)))
        return self._size(expression, function(value_of(a), value_of(b)))

    def _compare(self, function: Callable[[Any, Any], bool], a: int, b: int) -> bool:
        holds, gap = function(value_of(a), value_of(b)), expression_of(a) - expression_of(b)
        is_certain = partial(sizes.is_natural, floors=self._floors)
        if function is operator.lt:
            margin = -gap - 1 if holds else gap
            guard = None if is_certain(margin) else f"{margin} >= 0"
        elif holds:
            guard = None if gap == 0 else f"{gap} == 0"
        else:
            guard = None if is_certain(gap - 1) or is_certain(-gap - 1) else f"{gap} != 0"
        if guard:
            self._guards[guard] = None
        return holds


def _method(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    if reflected:
        return lambda self, other: self._trace._apply(function, other, self)
    return lambda self, other: self._trace._apply(function, self, other)


def _pinning(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method, and its reflection, for arithmetic that has no expression."""
    return (
        lambda self, other: function(_pinned(self), _pinned(other)),
        lambda self, other: function(_pinned(other), _pinned(self)),
    )


class TracedSize:
    """Passes for an int, but is none: so nothing can read its value without leaving a guard."""

    __slots__ = ("_trace", "expression", "value")
    __class__ = int  # type: ignore[assignment]  # which is what `isinstance` goes by

    def __init__(self, trace: Trace, expression: Symbolic, value: int) -> None:
        self._trace = trace
        self.expression = expression
        self.value = value

    __add__ = __radd__ = _method(operator.add)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, reflected=True)
    __mul__ = __rmul__ = _method(operator.mul)
    __floordiv__ = _method(operator.floordiv)
    __rfloordiv__ = _method(operator.floordiv, reflected=True)
    __eq__ = _method(operator.eq)
    __lt__, __gt__ = _method(operator.lt), _method(operator.lt, reflected=True)
    __truediv__, __rtruediv__ = _pinning(operator.truediv)
    __pow__, __rpow__ = _pinning(operator.pow)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Any) -> Any:
        return dividend - dividend // self * self

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __rdivmod__(self, dividend: Any) -> tuple[Any, Any]:
        return dividend // self, dividend % self

    def __index__(self) -> int:
        self._trace.is_pinned = True
        self._trace._guards[f"{self.expression} == {self.value}"] = None
        return self.value

    def __hash__(self) -> int:
        return hash(_pinned(self))

    def __getattr__(self, name: str) -> Any:
        return getattr(_pinned(self), name)

    def __format__(self, specification: str) -> str:
        return format(self.value if self._trace._is_checking else _pinned(self), specification)

    def __repr__(self) -> str:
        return format(self)


_INTEGERS = (int, bool, TracedSize)
_COMPARISONS = (operator.eq, operator.lt)


def value_of(size: Any) -> Any:
    """A size in the call that is traced. This leaves no guard, so no kernel may depend on it."""
    return size.value if type(size) is TracedSize else size


def expression_of(size: Any) -> Any:
    return size.expression if type(size) is TracedSize else size


def identity(value: Any) -> Any:
    """A dictionary key for nested tuples, equal only if they are at all sizes. It pins none."""
    return tuple(map(identity, value)) if isinstance(value, tuple) else expression_of(value)


def _pinned(number: Any) -> Any:
    return operator.index(number) if type(number) is TracedSize else number

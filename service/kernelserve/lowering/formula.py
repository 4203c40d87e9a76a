"""Elementwise formulas, written with Python's operators and run as one fused kernel."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

from kernelserve import _native

from .builder import PlanBuilder
from .cost import ELEMENT_WORK
from .slots import Slot

Expression: TypeAlias = "Formula | Slot | float"

# How many additions these take as long as.
_SLOW = {"fmod": 512, "mod": 512, "pow": 128, "sin": 16, "cos": 16, "truncating_divide": 32}


class Formula:
    """Operands, and names of functions (native/loops/functions.h) that apply to all before them.

    Formulas nest by reference, so one that is used twice is stored and computed once.
    """

    __slots__ = ("depth", "terms")

    def __init__(self, terms: tuple[Expression | str, ...]) -> None:
        self.terms = terms
        self.depth: int = 1 + max([part.depth for part in self.parts()], default=0)

    def parts(self) -> list[Formula]:
        return [term for term in self.terms if isinstance(term, Formula)]

    def __add__(self, other: Expression) -> Formula:
        return apply("add", self, other)

    def __sub__(self, other: Expression) -> Formula:
        return apply("subtract", self, other)

    def __mul__(self, other: Expression) -> Formula:
        return apply("multiply", self, other)

    def __truediv__(self, other: Expression) -> Formula:
        return apply("divide", self, other)

    def __neg__(self) -> Formula:
        return self * -1

    @property
    def plain(self) -> Slot | None:
        """The tensor, if the formula is nothing more."""
        only = self.terms[0]
        return only if len(self.terms) == 1 and isinstance(only, Slot) else None


def of(operand: Expression) -> Formula:
    return operand if isinstance(operand, Formula) else Formula((operand,))


def apply(function: str | None, *operands: Expression) -> Formula:
    """`function` of the operands; None leaves a single operand as it is."""
    if function is None:
        return of(*operands)
    return Formula((*operands, function))


def wrapped(value: Expression, dtype: str) -> Formula:
    """An exact value brought into an integer `dtype`'s range as ndarray.astype does it."""
    return apply(None if dtype == "int64" else f"wrap_{dtype}", value)


def evaluate(
    builder: PlanBuilder,
    value: Expression,
    shape: Sequence[int],
    dtype: str,
    *,
    exact: bool = False,
) -> Slot:
    """Computes `value` broadcast to `shape`, in float32, and rounds it once to `dtype`.

    If `exact`, the operands are integers or bools, and it is computed in int64. There, as in any
    store to an integer, what does not fit saturates.
    """
    formula = of(value)
    if (plain := formula.plain) and (plain.shape, plain.dtype) == (tuple(shape), dtype):
        return plain
    out = builder.new(dtype, shape)
    if out.size == 0:
        return out

    code = _Code(builder, formula, exact)
    inputs, integers, instructions = list(code.inputs), tuple(code.integers), code.numbered()
    dtypes = tuple(slot.dtype for slot in inputs)
    shapes = tuple((1,) * (out.rank - slot.rank) + slot.shape for slot in inputs)
    build = partial(_native.map, instructions, integers, exact, dtypes, shapes, out.shape, dtype)
    passes = (1 + sum(len(operands) for _, operands in instructions)) * (8 if exact else 1)
    passes += sum(_SLOW.get(function, 0) for function, _ in instructions)
    builder.emit(build, inputs, [out], work=out.size * passes * ELEMENT_WORK // 2)
    return out


# Which of the code's three tables a value is in, and where.
_Value: TypeAlias = tuple[int, int]
_INPUT, _INTEGER, _RESULT = range(3)


class _Code:
    """A formula as the kernel takes it, with each distinct value once."""

    def __init__(self, builder: PlanBuilder, formula: Formula, exact: bool) -> None:
        self.inputs: dict[Slot, int] = {}
        self.integers: dict[int, int] = {}
        self._instructions: dict[tuple[str, tuple[_Value, ...]], int] = {}
        self._builder, self._exact = builder, exact
        self._compiled: dict[Formula, _Value] = {}
        for part in _parts_first(formula):
            values: list[_Value] = []
            for term in part.terms:
                if isinstance(term, str):
                    values = [(_RESULT, _number(self._instructions, (term, tuple(values))))]
                else:
                    values.append(self._operand(term))
            (self._compiled[part],) = values

    def numbered(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """The instructions, with the three tables laid end to end."""
        starts = (0, len(self.inputs), len(self.inputs) + len(self.integers))
        return tuple(
            (function, tuple(starts[table] + index for table, index in operands))
            for function, operands in self._instructions
        )

    def _operand(self, term: Expression) -> _Value:
        if isinstance(term, Formula):
            return self._compiled[term]
        if isinstance(term, Slot):
            return _INPUT, _number(self.inputs, term)
        if not self._exact:
            return _INPUT, _number(self.inputs, self._builder.number(term))
        if not -(2**63) <= term < 2**63 or term != int(term):
            raise ValueError(f"an exact formula takes only numbers that fit int64, not {term}")
        return _INTEGER, _number(self.integers, int(term))


def _number(table: dict[Any, int], entry: Hashable) -> int:
    return table.setdefault(entry, len(table))


def _parts_first(formula: Formula) -> Iterator[Formula]:
    """Each nested formula once, after its parts, and without recursion, since chains are long.

    The deepest part goes first, so that few finished values wait for it.
    """
    done: set[Formula] = set()
    pending = [formula]
    while pending:
        if waiting := [part for part in pending[-1].parts() if part not in done]:
            pending += sorted(waiting, key=attrgetter("depth"))
        elif (ready := pending.pop()) not in done:
            done.add(ready)
            yield ready

"""Elementwise formulas, written with Python's operators and run as one fused kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from kernelserve import _native

from .builder import ELEMENT_WORK, PlanBuilder, Slot

Expression: TypeAlias = "Formula | Slot | float"


@dataclass(slots=True, frozen=True)
class Formula:
    """Tensors, numbers and the names of functions (native/loops/loops.h), in postfix order."""

    terms: tuple[Slot | float | str, ...]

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
    terms = tuple(term for operand in operands for term in of(operand).terms)
    return Formula((*terms, function) if function else terms)


def evaluate(builder: PlanBuilder, value: Expression, shape: Sequence[int], dtype: str) -> Slot:
    """Computes `value` broadcast to `shape`, in float32, and rounds it once to `dtype`."""
    formula = of(value)
    if (plain := formula.plain) and (plain.shape, plain.dtype) == (tuple(shape), dtype):
        return plain
    out = builder.new(dtype, shape)
    if out.size == 0:
        return out

    inputs: dict[Slot, int] = {}
    code: list[int | str] = []
    for term in formula.terms:
        if isinstance(term, str):
            code.append(term)
        else:
            var = term if isinstance(term, Slot) else builder.number(term)
            code.append(inputs.setdefault(var, len(inputs)))
    dtypes = tuple(var.dtype for var in inputs)
    shapes = tuple((1,) * (out.rank - var.rank) + var.shape for var in inputs)
    build = partial(_native.map, tuple(code), dtypes, shapes, out.shape, dtype)
    builder.emit(build, list(inputs), [out], work=out.size * len(code) * ELEMENT_WORK // 2)
    return out

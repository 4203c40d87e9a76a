"""Elementwise expressions, written with Python's operators and run as one fused kernel.

One class serves every stage. Its tensors are terms in the ONNX importer, graph values in passes and
gradient rules, and slots in lowering. A graph stores a formula as the `code` of a `formula` node.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from .graph import Value

Operand: TypeAlias = "Formula | Value | float"

# Each instruction is ("number", its value), or a function and the places of its operands among the
# tensors and the instructions before it. The last gives the result.
Code: TypeAlias = tuple[tuple[Any, ...], ...]


class Arithmetic:
    """Python's operators, for a formula or a tensor. They build formulas."""

    __slots__ = ()

    def __add__(self, other: object) -> Formula:
        return Formula("add", self, other)

    def __sub__(self, other: object) -> Formula:
        return Formula("subtract", self, other)

    def __mul__(self, other: object) -> Formula:
        return Formula("multiply", self, other)

    def __truediv__(self, other: object) -> Formula:
        return Formula("divide", self, other)

    def __neg__(self) -> Formula:
        return self * -1

    def __lt__(self, other: object) -> Formula:
        return Formula("less", self, other)

    def __le__(self, other: object) -> Formula:
        return Formula("less_equal", self, other)

    def __gt__(self, other: object) -> Formula:
        return Formula("greater", self, other)


class Formula(Arithmetic):
    """A function of microkernels/functions.h, applied to formulas, tensors and numbers, which
    broadcast. Formulas nest by reference, so one that is used twice is computed once."""

    __slots__ = ("depth", "function", "operands", "parts")

    def __init__(self, function: str, *operands: Any) -> None:
        self.function = function
        self.operands = tuple(map(plain, operands))
        self.parts = [each for each in self.operands if isinstance(each, Formula)]
        self.depth: int = 1 + max([part.depth for part in self.parts], default=0)

    @property
    def plain(self) -> Any:
        """The tensor, if the formula is nothing more. Otherwise None."""
        return None if isinstance(only := plain(self), Formula | int | float) else only

    def only(self, condition: object) -> Formula:
        """0 where the condition is 0, even if this is not finite there."""
        return Formula("keep", self, condition)

    def postorder(self) -> Iterator[Formula]:
        """Each nested formula once, after its parts, and without recursion, since chains are long.

        The deepest part goes first, so that few finished values wait for it.
        """
        done: set[Formula] = set()
        pending = [self]
        while pending:
            if waiting := [part for part in pending[-1].parts if part not in done]:
                waiting.sort(key=lambda part: -part.depth)
                pending += reversed(waiting)
            elif (ready := pending.pop()) not in done:
                done.add(ready)
                yield ready


def of(operand: object) -> Formula:
    """A tensor or a number as a formula, so that Python's operators apply to it."""
    return inner if isinstance(inner := plain(operand), Formula) else Formula("identity", inner)


def plain(operand: Any) -> Any:
    """Undoes `of`."""
    is_wrapper = isinstance(operand, Formula) and operand.function == "identity"
    return operand.operands[0] if is_wrapper else operand


def apply(function: str | None, *operands: object) -> Formula:
    """`function` of the operands; None leaves a single operand as it is."""
    return Formula(function, *operands) if function else of(*operands)


def encode(operand: object) -> tuple[list[Any], Code]:
    """The `xs` and the `code` of a `formula` node."""
    parts = list(of(operand).postorder())
    leaves = (each for part in parts for each in part.operands)
    xs = list(dict.fromkeys(each for each in leaves if not isinstance(each, Formula | int | float)))
    places: dict[object, int] = {x: place for place, x in enumerate(xs)}
    code: list[tuple[Any, ...]] = []

    def place_of(each: object) -> int:
        if not isinstance(each, int | float):
            return places[each]
        code.append(("number", each))
        return len(xs) + len(code) - 1

    for part in parts:
        code.append((part.function, *map(place_of, part.operands)))
        places[part] = len(xs) + len(code) - 1
    return xs, tuple(code)


def decode(xs: Sequence[object], code: Code) -> list[Any]:
    """The operands, and then each instruction's formula or number. The last is the result."""
    values = list(xs)
    for function, *places in code:
        is_number = function == "number"
        values.append(places[0] if is_number else Formula(function, *(values[i] for i in places)))
    return values

"""Elementwise arithmetic on a graph's values, which becomes one `formula` node if it is needed."""

from __future__ import annotations

from typing import Any, TypeAlias

from .graph import Value

Operand: TypeAlias = "Term | Value | float"

# Each instruction is ("number", its value), or a function of native/loops/functions.h and the
# places of its operands among `xs` and the instructions before it. The last gives the result.
Code: TypeAlias = tuple[tuple[Any, ...], ...]


class Term:
    """A function of native/loops/functions.h. Operands broadcast, and are read as float32."""

    __slots__ = ("function", "operands")

    def __init__(self, function: str, *operands: Operand) -> None:
        self.function = function
        self.operands = operands

    def __add__(self, other: Operand) -> Term:
        return Term("add", self, other)

    def __sub__(self, other: Operand) -> Term:
        return Term("subtract", self, other)

    def __mul__(self, other: Operand) -> Term:
        return Term("multiply", self, other)

    def __truediv__(self, other: Operand) -> Term:
        return Term("divide", self, other)

    def __neg__(self) -> Term:
        return self * -1

    def only(self, condition: Operand) -> Term:
        """0 where the condition is 0, even if this is not finite there."""
        return Term("keep", self, condition)


def term(operand: Operand) -> Term:
    return operand if isinstance(operand, Term) else Term("identity", operand)


def plain(operand: Operand) -> Operand:
    while isinstance(operand, Term) and operand.function == "identity":
        (operand,) = operand.operands
    return operand


def compiled(result: Operand) -> tuple[tuple[Value, ...], Code]:
    """The `xs` and the `code` of a formula, with each distinct part once."""
    if isinstance(result := plain(result), Value):
        return (result,), (("identity", 0),)
    order: dict[Operand, None] = {}
    pending: list[Operand] = [result]
    while pending:  # not by recursion, since chains are long
        operands = map(plain, pending[-1].operands) if isinstance(pending[-1], Term) else ()
        if waiting := [each for each in operands if each not in order]:
            pending += reversed(waiting)
        else:
            order[pending.pop()] = None
    xs = tuple(each for each in order if isinstance(each, Value))
    steps = [each for each in order if not isinstance(each, Value)]
    place = {each: index for index, each in enumerate((*xs, *steps))}
    return xs, tuple(
        (each.function, *(place[plain(operand)] for operand in each.operands))
        if isinstance(each, Term)
        else ("number", each)
        for each in steps
    )

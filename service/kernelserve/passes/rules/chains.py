"""Joins chains of elementwise steps into formulas, which make one pass over memory."""

from __future__ import annotations

from typing import Any

from kernelserve.ir.graph import Node, Value

from ..elementwise import COMPARISONS, ELEMENTWISE, Formula, formula_of
from ..rewriter import Rewriter, rule

_LONGEST = 32  # so that joining a chain takes linear time
_PREDICATES = (*COMPARISONS, "is_nan", "is_inf")


def _inlined(g: Rewriter, value: Value, reader: Node, exact: bool) -> Formula | None:
    """The operand's formula, if computing it inside the reader costs no more and is the same."""
    node = g.producer(value, "dequantize") or g.sole(value)
    inner = formula_of(node) if node and not g.is_constant(value) else None
    if not inner or inner.exact != exact:
        return None
    # Storing in any other dtype would have rounded.
    is_whole = value.dtype == ("int64" if exact else "float32")
    if not is_whole and not (value.dtype == "bool" and inner.code[-1][0] in _PREDICATES):
        return None
    stretched = [size for size in reader.out.shape if size != 1]
    return inner if len(stretched) == sum(size != 1 for size in value.shape) else None


def _joined(outer: Formula, parts: dict[Value, Formula]) -> Formula:
    read = (x for each in outer.xs for x in (parts[each].xs if each in parts else [each]))
    xs = tuple(dict.fromkeys(read))
    places = {x: place for place, x in enumerate(xs)}
    code: list[tuple[Any, ...]] = []

    def append(formula: Formula, operands: list[int]) -> int:
        for function, *arguments in formula.code:
            given = arguments if function == "number" else [operands[each] for each in arguments]
            operands.append(len(xs) + len(code))
            code.append((function, *given))
        return operands[-1]

    results = {value: append(part, [places[x] for x in part.xs]) for value, part in parts.items()}
    append(outer, [(places | results)[x] for x in outer.xs])
    return Formula(xs, tuple(code), outer.exact)


@rule(*ELEMENTWISE)
def chain(g: Rewriter, node: Node) -> Value | None:
    if not (outer := formula_of(node)):
        return None
    parts = {x: part for x in outer.xs if (part := _inlined(g, x, node, outer.exact))}
    # With each operand listed once, one that only this node reads can be taken in next.
    repeats = any(
        g.producer(x, *ELEMENTWISE) and outer.xs.count(x) > 1 for x in outer.xs[:_LONGEST]
    )
    if not parts and not repeats:
        return None
    if sum(len(each.code) + len(each.xs) for each in (outer, *parts.values())) > 2 * _LONGEST:
        return None
    xs, code, exact = _joined(outer, parts)
    return g.add("formula", xs=list(xs), code=code, exact=exact or None, out_dtype=node.out.dtype)


RULES = (chain,)

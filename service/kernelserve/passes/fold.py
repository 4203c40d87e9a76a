"""Finds the values that a program computes from resident constants alone.

A plan serves any resident weights, so these are computed by its first run with each set of them.
The constants that a graph itself holds are folded as it loads, by constants.py.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.lowering.plan import Fold

from .constants import origin_of

# A call finds each folded value by all its sources, which must not make a long chain quadratic.
_MOST_SOURCES = 16


def find_folds(
    graph: Graph, constants: Collection[Value], literals: Collection[Value]
) -> dict[Value, Fold]:
    """The last constant values on each path into the work that changes from call to call.

    `literals` are inputs that are written in the steps, such as scales. They may go into a fold,
    but it takes one of the resident `constants` for the result to be kept with.
    """
    if not constants:
        return {}
    known = {value: Fold((value,), repr(value.type).encode()) for value in (*constants, *literals)}
    computed: set[Value] = set()
    folds = {}
    for node in graph.nodes:
        if outputs := _folds_of(node, known):
            known |= outputs
            computed.update(outputs)
            continue
        for value in node.reads():
            if value in computed and any(source in constants for source in known[value].sources):
                folds[value] = known[value]
    return folds


def _folds_of(node: Node, known: Mapping[Value, Fold]) -> dict[Value, Fold]:
    """The fold of each of the node's outputs. There are none if it cannot be folded."""
    # A value for each length of a sequence would crowd out the packs.
    if node.write or not all(value in known for value in node.reads()) or not node.is_foldable:
        return {}
    sources = tuple(dict.fromkeys(each for value in node.reads() for each in known[value].sources))
    if len(sources) > _MOST_SOURCES:
        return {}
    operands = {
        value: (known[value].steps, [sources.index(each) for each in known[value].sources])
        for value in node.reads()
    }
    return {v: Fold(sources, origin_of(node, role, operands)) for role, v in node.outputs.items()}

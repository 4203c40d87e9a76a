"""Finds the values that come from constants alone, and so need to be computed only once."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping

from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.sizes import Symbolic
from kernelserve.ir.types import TensorType
from kernelserve.lowering.plan import Fold

# A call finds each folded value by all its sources, which must not make a long chain quadratic.
_MOST_SOURCES = 16


def find_folds(
    graph: Graph, constants: Collection[Value], literals: Collection[Value]
) -> dict[Value, Fold]:
    """The last constant values on each path into the work that changes from call to call.

    `literals` are inputs that are written in the steps, such as scales. They may go into a fold,
    but it takes one of the resident `constants` for the result to be kept with.
    """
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
    """Those of the node's outputs, if it can be folded."""
    if node.write or not all(value in known for value in node.reads()) or _depends_on_sizes(node):
        return {}
    sources = tuple(dict.fromkeys(each for value in node.reads() for each in known[value].sources))
    if len(sources) > _MOST_SOURCES:
        return {}
    operands = [
        (role, known[value].steps, [sources.index(each) for each in known[value].sources])
        for role, values in node.inputs.items()
        for value in values
    ]
    steps = repr((node.operator.name, operands, sorted(node.attrs.items())))
    return {
        value: Fold(sources, hashlib.sha256(f"{role} of {steps}".encode()).digest())
        for role, value in node.outputs.items()
    }


def _depends_on_sizes(node: Node) -> bool:
    """A value for each length of a sequence would crowd out the packs. Sparse rows vary too."""
    types = [value.type for value in node.outputs.values()]
    lists = [each for each in node.attrs.values() if isinstance(each, tuple)]
    return not all(isinstance(each, TensorType) for each in types) or any(
        isinstance(size, Symbolic)
        for sizes in (*lists, *(t.shape for t in types))
        for size in sizes
    )

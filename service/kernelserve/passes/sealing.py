"""Seals the steps of a program that the rewrite rules must leave as they are written."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.types import SparseType

from .halves import HALVES
from .precision import WEIGHTS

_UNROUNDED = ("float32", "bool")


def sealed(graph: Graph, fixed: Iterable[Value]) -> Graph:
    """The `fixed` inputs are the same in every call.

    Work on those alone is sealed, since it is folded, and fusing it would repeat it in each call.
    """
    # An update of a step's result is refused. Simplifying could make it one of a variable.
    is_refused = any(n.write and n[n.write.input] not in graph.inputs for n in graph.nodes)
    nodes, known = [], set(fixed)
    for node in graph.nodes:
        if runs_once := known.issuperset(node.reads()):
            known.update(node.outputs.values())
        is_open = not (runs_once or is_refused or node.write) and _is_dense_float32(node)
        nodes.append(node if is_open or node.is_sealed else replace(node, is_sealed=True))
    return graph.with_nodes(nodes)


def _is_dense_float32(node: Node) -> bool:
    """Any other step rounds as it says, or has sparse rows. A 16-bit weight is widened exactly."""
    weights = WEIGHTS.get(node.operator.name, ())
    for role, values in (*node.inputs.items(), ("out", node.outputs.values())):
        for value in values:
            is_weight = role in weights and value.dtype in HALVES
            is_exact = value.dtype in _UNROUNDED or is_weight or role == "condition"
            if not is_exact or isinstance(value.type, SparseType):
                return False
    return True

"""Joins chains of elementwise nodes into formulas, which make one pass over memory."""

from __future__ import annotations

import heapq
from collections import Counter
from dataclasses import replace

from kernelserve.interruption import check_interrupted
from kernelserve.ir.formula import Formula, encode
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ops import ALL_OPERATORS

from .elementwise import COMPARISONS, formula_of, is_exact

_LONGEST = 64  # operands and instructions, of one formula
_PREDICATES = (*COMPARISONS, "is_nan", "is_inf")


def chained(graph: Graph) -> Graph:
    """A chain's formula takes the place, the name and the step of its last node."""
    chains, nodes = _Chains(graph), []
    for node in reversed(graph.nodes):
        check_interrupted()
        if node not in chains.formulas:
            nodes.append(node)
        elif chains.uses[node.out]:
            nodes.append(chains.joined(node))
    return graph.with_nodes(nodes[::-1])


class _Chains:
    def __init__(self, graph: Graph) -> None:
        self.formulas = {n: f for n in graph.nodes if not n.is_sealed and (f := formula_of(n))}
        self.uses = graph.uses()
        self._returned = set(graph.outputs.values())
        self._nodes = list(self.formulas)
        self._places = {node.out: place for place, node in enumerate(self._nodes)}

    def joined(self, last: Node) -> Node:
        """One node for `last` and for all that can be computed inside it."""
        if not (members := self._members(last)):
            return last
        inlined: dict[Value, Formula] = {}
        for node in (*reversed(members), last):
            inlined[node.out] = formula_of(node, inlined) or self.formulas[node]
        xs, code = encode(inlined[last.out])
        self.uses.update(xs)
        for node in (last, *members):
            if node is last or not self.uses[node.out]:
                self.uses.subtract(node.reads())
        attrs = {"code": code, "exact": is_exact(last), "out_dtype": last.out.dtype}
        formula = ALL_OPERATORS["formula"]
        return replace(last, operator=formula, inputs={"xs": tuple(xs)}, attrs=attrs)

    def _members(self, last: Node) -> list[Node]:
        """The nodes to compute inside `last`, the latest first.

        All of a member's readers are in the chain too. Only a dequantize may have others, since
        its bytes are quicker to read than its result.
        """
        members, length = [], _length(last)
        reads = Counter[Value]()
        pending: list[int] = []  # a heap of places, negated

        def follow(node: Node) -> None:
            for value in node.reads():
                if value not in reads and value in self._places and value not in self._returned:
                    heapq.heappush(pending, -self._places[value])
                reads[value] += 1

        follow(last)
        while pending:
            node = self._nodes[-heapq.heappop(pending)]
            is_private = reads[node.out] == self.uses[node.out]
            fits = length + _length(node) <= _LONGEST and self._is_same_inside(node, last)
            if fits and (is_private or node.operator.name == "dequantize"):
                members.append(node)
                length += _length(node)
                if is_private:
                    follow(node)
        return members

    def _is_same_inside(self, node: Node, last: Node) -> bool:
        """Whether computing the node inside `last` gives the same values, and no more of them."""
        out, exact = node.out, is_exact(node)
        if exact != is_exact(last) or _long_axes(out) != _long_axes(last.out):
            return False
        if out.dtype == "bool":
            return self.formulas[node].function in _PREDICATES
        return out.dtype == ("int64" if exact else "float32")  # any other would have rounded


def _long_axes(value: Value) -> int:
    return value.rank - value.shape.count(1)


def _length(node: Node) -> int:
    instructions = len(node.attr("code")) if node.operator.name == "formula" else 1
    return instructions + sum(map(len, node.inputs.values()))

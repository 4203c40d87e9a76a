"""Whether the inputs that share a length's name are one sequence, as ids and their types are, or
several, as a query and a document are.

Each axis of that length is followed through the graph. Two inputs are one sequence if a node pairs
their positions off, as a sum of their embeddings does.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import TypeAlias

from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Node, Value

# For some axes of a value, counted from the end, the input whose positions run along each.
_Origins: TypeAlias = Mapping[int, Value]

# These may have operands of one length whose positions have nothing to do with each other.
_UNPAIRED = ("gather", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd")


def count_sequences(graph: Graph, lengths: Set[str], mask: str) -> int:
    """Among the inputs that the graph reads, other than the mask."""
    tracer = _Tracer(graph, lengths)
    read = {*graph.users(), *graph.outputs.values()}
    inputs = (each for each in tracer.inputs if each in read and each.name != mask)
    return len(set(map(tracer.sequence_of, inputs)))


class _Tracer:
    def __init__(self, graph: Graph, lengths: Set[str]) -> None:
        self._lengths = lengths
        self._joined: dict[Value, Value] = {}  # a union-find forest of the inputs
        self.inputs = [each for each in graph.inputs if len(self._axes(each)) == 1]
        self._origins: dict[Value, _Origins] = {x: {self._axes(x)[0]: x} for x in self.inputs}
        for node in graph.nodes:
            if any(map(self._origins.get, node.reads())):
                self._origins |= {out: self._follow(node, out) for out in node.outputs.values()}

    def sequence_of(self, x: Value) -> Value:
        while x in self._joined:
            x = self._joined[x]
        return x

    def _axes(self, value: Value) -> list[int]:
        shape = enumerate(value.shape, -value.rank)
        return [axis for axis, size in shape if not self._lengths.isdisjoint(sizes.names_in(size))]

    def _follow(self, node: Node, out: Value) -> _Origins:
        name, axes = node.operator.name, self._axes(out)
        operands = (
            [node["query"]] if name == "attention" else list(filter(self._axes, node.reads()))
        )
        origins = [self._origins.get(each, {}) for each in operands]
        if name == "transpose":
            order = enumerate(node.attr("axes") or range(out.rank)[::-1], -out.rank)
            moved = {old % out.rank - out.rank: new for new, old in order}
            return {moved[axis]: x for axis, x in origins[0].items()}
        if name == "matmul" and min(node["x"].rank, node["y"].rank) > 1:
            return self._product(node)
        if len(operands) == 1 and len(before := self._axes(operands[0])) == len(axes):
            return {axes[before.index(axis)]: x for axis, x in origins[0].items()}
        if name in _UNPAIRED or (len(operands) == 1 and operands[0].rank > out.rank):
            return {}
        if name == "concat" and _stacks(node, axes):
            return {}
        kept = [axis for axis in axes if all(_fits(each, out, axis) for each in operands)]
        return self._paired(*({a: each[a] for a in kept if a in each} for each in origins))

    def _product(self, node: Node) -> _Origins:
        x, y = (
            {
                {-1: -2, -2: -1}.get(axis, axis) if node.attr(f"transpose_{role}") else axis: each
                for axis, each in self._origins.get(node[role], {}).items()
            }
            for role in "xy"
        )
        if all(inner := (x.pop(-1, None), y.pop(-2, None))):
            self._paired(*({0: each} for each in inner if each))
        return self._paired(
            x, y, *(self._origins.get(v, {}) for v in node.inputs.get("residual", ()))
        )

    def _paired(self, *operands: _Origins) -> _Origins:
        result: dict[int, Value] = {}
        for origins in operands:
            for axis, x in origins.items():
                first, other = map(self.sequence_of, (result.setdefault(axis, x), x))
                if first is not other:
                    self._joined[other] = first
        return result


def _stacks(node: Node, axes: list[int]) -> bool:
    """Whether a concatenation makes one batch of several sequences, and not wider features."""
    axis = node.attr("axis") % node.out.rank
    is_outer = all(axis - node.out.rank < each for each in axes)
    return is_outer and (axis == 0 or all(each.shape[axis] == 1 for each in node.reads()))


def _fits(operand: Value, out: Value, axis: int) -> bool:
    """Whether the operand may be broadcast to the result along this axis."""
    size = operand.shape[axis] if -axis <= operand.rank else 1
    return size == 1 or sizes.broadcast(size, out.shape[axis]) == out.shape[axis]

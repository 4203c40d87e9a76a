"""Computes only the rows that are read, by moving a slice or a gather up through row-wise steps.

A classifier keeps one position, and generation the last. Their last layer then needs every
position's keys and values, and all the rest for that one alone.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from kernelserve.ir import sizes
from kernelserve.ir.emitter import Emitter
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.sizes import Size
from kernelserve.ir.types import TensorType
from kernelserve.ops import ALL_OPERATORS
from kernelserve.wire import to_array

from .elementwise import is_elementwise
from .rules.simplify import permutation

_HEAVY = ("matmul", "block_matmul", "attention")  # a cut is moved only if it passes one of these
_MOST_INDICES = 8  # of a gather from an axis of any length, since more might repeat its rows
_END = sizes.LARGEST + 1


class _Cut(NamedTuple):
    """A slice's bounds, or else a gather's indices."""

    bounds: tuple[Size, Size, int] | None = None
    indices: Value | None = None

    @property
    def is_last_row(self) -> bool:
        if self.bounds:
            start, end, step = self.bounds
            return (start, step) == (-1, 1) and sizes.exceeds(end, 1 << 30)
        tensor = self.indices.constant if self.indices else None
        return tensor is not None and to_array(tensor).ravel().tolist() == [-1]


_Demand: TypeAlias = tuple[_Cut, int]  # and the axis
_Axes: TypeAlias = Mapping[str, list[int | None]]  # for each input, its axis to cut, if it has one


def narrowed(graph: Graph) -> Graph:
    computed = {value for node in graph.nodes for value in node.outputs.values()}
    roots = {node: cut for node in graph.nodes if (cut := _cut_of(node, computed))}
    plan = _demands(graph, roots) if roots else {}
    worthwhile = {cut for node, ((cut, _), _) in plan.items() if node.operator.name in _HEAVY}
    if not worthwhile:
        return graph

    result = graph.with_nodes([])
    parts: dict[tuple[Value, _Demand], Value] = {}

    def part_of(value: Value, demand: _Demand, reader: Node) -> Value:
        if (value, demand) not in parts:
            parts[value, demand] = _cut(result, value, *demand, reader)
        return parts[value, demand]

    for node in graph.nodes:
        if node in plan and (demand := plan[node][0])[0] in worthwhile:
            inputs = {
                role: tuple(
                    value if axis is None else part_of(value, (demand[0], axis), node)
                    for value, axis in zip(node.inputs[role], axes, strict=True)
                )
                for role, axes in plan[node][1].items()
            }
            parts[node.out, demand] = _repeated(result, node, inputs, demand[1])
        elif node in roots and (part := parts.get((node["x"], roots[node]))):
            result.nodes.append(_without_cut(node, part, roots[node][1]))
        else:
            result.nodes.append(node)
    return result


def _cut_of(node: Node, computed: set[Value]) -> _Demand | None:
    """What a slice or a gather takes along one axis, which is not the last."""
    if node.operator.name == "gather":
        x, indices = node["x"], node["indices"]
        axis, count = node.attr("axis") % x.rank, sizes.product(indices.shape)
        most = x.shape[axis] - 1 if isinstance(x.shape[axis], int) else _MOST_INDICES
        is_few = indices.rank <= 1 and isinstance(count, int) and sizes.exceeds(most - count, -1)
        if is_few and indices not in computed and axis < x.rank - 1:
            return _Cut(indices=indices), axis
    elif node.operator.name == "slice":
        for axis, (start, end, step) in _bounds(node).items():
            is_whole = (start, step) == (0, 1) and sizes.exceeds(end, 1 << 30)
            if not is_whole and axis < node["x"].rank - 1 and node["x"].shape[axis] != 1:
                return _Cut((start, end, step)), axis
    return None


def _bounds(node: Node) -> dict[int, tuple[Size, Size, int]]:
    starts = node.attr("starts")
    axes = (axis % node["x"].rank for axis in node.attr("axes") or range(len(starts)))
    bounds = zip(starts, node.attr("ends"), node.attr("steps") or [1] * len(starts), strict=True)
    return dict(zip(axes, bounds, strict=True))


def _demands(graph: Graph, roots: Mapping[Node, _Demand]) -> dict[Node, tuple[_Demand, _Axes]]:
    """The nodes whose readers all take the same cut of them, and which can pass that on."""
    wanted: dict[Value, _Demand | None] = dict.fromkeys(graph.outputs.values())
    plan = {}
    for node in reversed(graph.nodes):
        asked: dict[str, list[_Demand | None]] = {"x": [roots[node]]} if node in roots else {}
        demand = wanted.get(node.out) if list(node.outputs) == ["out"] else None
        if demand and (axes := _axes(node, *demand)):
            plan[node] = demand, axes
            asked = {r: [None if a is None else (demand[0], a) for a in axes[r]] for r in axes}
        for role, values in node.inputs.items():
            for value, own in zip(values, asked.get(role) or [None] * len(values), strict=True):
                wanted[value] = own if wanted.get(value, own) == own else None
    return plan


def _axes(node: Node, cut: _Cut, axis: int) -> _Axes | None:
    """None unless each row of the result comes from the facing rows alone."""
    if not all(isinstance(value.type, TensorType) for value in (node.out, *node.reads())):
        return None
    if (roles := _facing_roles(node, cut, axis)) is None:
        return None
    name, shape = node.operator.name, node.out.shape
    if name == "transpose":
        return {"x": [permutation(node)[axis]]}
    if name == "reshape":
        before, outer = node["x"].shape, sizes.product(shape[:axis])
        same = (
            a
            for a, n in enumerate(before)
            if (n, sizes.product(before[:a])) == (shape[axis], outer)
        )
        return None if (found := next(same, None)) is None else {"x": [found]}

    axes: dict[str, list[int | None]] = {}
    for role, values in node.inputs.items():
        axes[role] = []
        for value in values:
            own = axis - len(shape) + value.rank
            is_broadcast = role not in roles or own < 0 or value.shape[own] == 1
            if not is_broadcast and value.shape[own] != shape[axis]:
                return None
            axes[role].append(None if is_broadcast else own)
    return axes if any(each is not None for own in axes.values() for each in own) else None


def _facing_roles(node: Node, cut: _Cut, axis: int) -> tuple[str, ...] | None:
    """The inputs that have the result's axis, counted from the end, or are broadcast along it."""
    rank = node.out.rank
    match node.operator.name:
        case "transpose" | "reshape":
            return ("x",)
        case "matmul" if node.attr("transpose_x") or min(node["x"].rank, node["y"].rank) < 2:
            return None
        case "matmul" if axis == rank - 2 or (axis < rank - 2 and node["y"].rank == 2):
            return "x", "bias", "residual"
        case "block_matmul" | "rotary" if axis < rank - 1:
            return "x", "residual", "cos", "sin"
        case "layer_norm" | "rms_norm" if axis < node.attr("axis") % rank:
            return ("x",)
        case "softmax" | "log_softmax" if axis != node.attr("axis") % rank:
            return ("x",)
        case "attention" if axis == rank - 2:
            sees_all = cut.is_last_row and node["key"].shape[-2] == node.out.shape[-2]
            return ("query", "mask") if sees_all or not node.attr("is_causal") else None
    return tuple(node.inputs) if is_elementwise(node) else None


def _cut(graph: Graph, x: Value, cut: _Cut, axis: int, reader: Node) -> Value:
    g = Emitter(graph, ALL_OPERATORS, reader.name, step=reader.step)
    if cut.bounds:
        starts, ends, steps = ((each,) for each in cut.bounds)
        bounds = {"starts": starts, "ends": ends, "steps": steps}
        return g.add("slice", x=x, **bounds, axes=(axis,), out_dtype=x.dtype)
    assert cut.indices
    indices = g.reshape(cut.indices, (sizes.product(cut.indices.shape),))
    return g.add("gather", x=x, indices=indices, axis=axis, out_dtype=x.dtype)


def _repeated(graph: Graph, node: Node, inputs: dict[str, tuple[Value, ...]], axis: int) -> Value:
    """The node's result for these inputs, which have fewer rows."""
    attrs: dict[str, Hashable] = {k: v for k, v in node.attrs.items() if k != "is_causal"}
    if node.operator.name == "reshape":
        changed = zip(inputs["x"][0].shape, node["x"].shape, strict=True)
        rows = next((new for new, old in changed if new != old), node.out.shape[axis])
        attrs["shape"] = (*node.out.shape[:axis], rows, *node.out.shape[axis + 1 :])
    names, sealed = {"out": node.out.name}, node.is_sealed
    return graph.add(
        node.operator, inputs, attrs, names, node.name, step=node.step, is_sealed=sealed
    ).out


def _without_cut(root: Node, part: Value, axis: int) -> Node:
    """The slice or the gather, reading a value that is cut already."""
    inputs, attrs = {"x": (part,)}, dict(root.attrs)
    if root.operator.name == "gather":
        attrs = {"shape": root.out.shape, "out_dtype": root.out.dtype}
        return replace(root, operator=ALL_OPERATORS["reshape"], inputs=inputs, attrs=attrs)
    bounds = _bounds(root) | {axis: (0, _END, 1)}
    attrs["starts"], attrs["ends"], attrs["steps"] = zip(*bounds.values(), strict=True)
    return replace(root, inputs=inputs, attrs=attrs)

"""Makes a decoder's graph write its key-value cache in place, whatever the past's length.

An export joins each `past` input to the new keys or values, attends to the result, and returns it
as `present`. Here attention appends to a cache itself. What still depends on the past's length is
the arithmetic of masks and positions, which goes into a small graph of its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from kernelserve.ir.graph import Graph, Node, Value, needed
from kernelserve.ir.sizes import names_among
from kernelserve.ir.types import TensorType
from kernelserve.ops import ALL_OPERATORS

CACHE, PAST = "%cache", "%past"  # the names of the step's two new inputs
_CACHED = ALL_OPERATORS["cached_attention"]


class InPlace(NamedTuple):
    masks: Graph  # whose outputs are inputs of the step, under the same names
    step: Graph
    heads: dict[str, tuple[int, int]]  # for each past input in the cache's order, count and size


class _Append(NamedTuple):
    new: Value
    starts: Value | None
    at: int  # floats from the start of a position


def in_place(graph: Graph, presents: Mapping[str, str], past: str) -> InPlace | None:
    """`presents` names the output for each past input, and `past` their length. The graph must be
    optimised. None unless all that it does with them is append and attend."""
    inputs, users = {value.name: value for value in graph.inputs}, graph.users()
    appends: dict[Value, _Append] = {}
    heads: dict[str, tuple[int, int]] = {}
    width = 0
    for name, output in presents.items():
        old, present = inputs[name], graph.outputs[output]
        if not (parts := _parts(old, present, users.get(old, []))) or present not in users:
            return None
        count, size = present.shape[1::2]
        if not (isinstance(count, int) and isinstance(size, int) and count * size):
            return None
        appends[present], heads[name] = _Append(*parts, width), (count, size)
        width += count * size

    own = {
        "cache": Value(CACHE, TensorType("float32", (0,))),
        "past": Value(PAST, TensorType("int64", ())),
    }
    nodes = []
    for node in graph.nodes:
        if not appends.keys().isdisjoint(node.reads()):
            if not (cached := _cached(node, appends, own, width, past)):
                return None
            nodes.append(cached)
        elif appends.keys().isdisjoint(node.outputs.values()):
            nodes.append(node)
    outputs = {name: v for name, v in graph.outputs.items() if name not in presents.values()}
    if not appends.keys().isdisjoint(outputs.values()):
        return None
    graphs = _split([*graph.inputs, *own.values()], nodes, outputs, past)
    return graphs and InPlace(*graphs, heads)


def _parts(old: Value, present: Value, users: list[Node]) -> tuple[Value, Value | None] | None:
    """What is appended to `old` to give `present`, and where if the graph says so."""
    if len(users) != 1 or list(users[0].outputs.values()) != [present] or present.rank != 4:
        return None
    (node,), (first, *others) = users, users[0].reads()
    if first is not old or not others or {old.dtype, others[0].dtype} != {"float32"}:
        return None
    if present.shape[2] != old.shape[2] + others[0].shape[2] or present.dtype != "float32":
        return None
    if node.operator.name == "append":
        return node["new"], node["starts"]
    return (others[0], None) if node.operator.name == "concat" and len(others) == 1 else None


def _cached(
    node: Node, appends: Mapping[Value, _Append], own: Mapping[str, Value], width: int, past: str
) -> Node | None:
    if node.operator.name != "attention" or node.attr("heads") or node.out.rank != 4:
        return None
    key, value, mask = appends.get(node["key"]), appends.get(node["value"]), node.get("mask")
    if not key or not value or node["query"] in appends or mask in appends:
        return None
    if key.new.shape[:3] != value.new.shape[:3] or key.starts is not value.starts:
        return None
    attrs: dict[str, Hashable] = {**node.attrs, "place": (key.at, value.at, width)}
    if mask:
        if mask.shape[-1:] != node["key"].shape[2:3] or past in names_among(mask.shape[:-1]):
            return None
        attrs["mask_shape"] = (*mask.shape[:-1], 1)
    given = {"key": key.new, "value": value.new, "starts": key.starts, **own}
    inputs = {**node.inputs, **{role: (each,) for role, each in given.items() if each}}
    return replace(node, operator=_CACHED, inputs=inputs, attrs=attrs)


def _split(
    inputs: list[Value], nodes: list[Node], outputs: dict[str, Value], past: str
) -> tuple[Graph, Graph] | None:
    """The nodes that depend on the past's length, and the others."""
    varying = {value for value in inputs if past in names_among(value.shape)}
    passed: dict[Value, Value] = {}  # from the first graph, each with its input in the second
    step = []
    for node in nodes:
        if node.operator is not _CACHED and past in node.dimensions():
            varying.update(node.outputs.values())
            continue
        for role, values in node.inputs.items():
            for value in varying.intersection(values):
                if (is_long := past in names_among(value.shape)) and role != "mask":
                    return None
                form = TensorType(value.dtype, (0,) if is_long else value.shape)
                passed.setdefault(value, Value(f"%masks{len(passed)}", form))
        step.append(node.reading(passed))

    masks, step = needed(nodes, passed), needed(step, outputs.values())
    if any(node.operator is _CACHED for node in masks) or not varying.isdisjoint(outputs.values()):
        return None
    if sum(node.operator is _CACHED for node in step) < sum(n.operator is _CACHED for n in nodes):
        return None  # a layer that no output needs would leave its cache unwritten
    given = {new.name: old for old, new in passed.items()}
    return _graph(inputs, masks, given), _graph([*inputs, *passed.values()], step, outputs)


def _graph(inputs: list[Value], nodes: list[Node], outputs: dict[str, Value]) -> Graph:
    uses = Graph({}, nodes, outputs).uses()
    read = (value for value in inputs if value in uses)
    return Graph({value: (feed,) for feed, value in enumerate(read)}, nodes, outputs).numbered()

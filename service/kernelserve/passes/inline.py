"""Copies one graph's nodes into another. Constants stay the same values, so packs are shared."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Node, Value


def inline(
    target: Graph,
    graph: Graph,
    inputs: Sequence[Value],
    dims: Mapping[str, sizes.Size],
    place: str,
) -> dict[str, Value]:
    """The outputs of `graph`, in `target`. `dims` has the sizes there of its named dimensions."""
    copies = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        reads = {
            role: tuple(copies.get(value, value) for value in values)
            for role, values in node.inputs.items()
        }
        names = {role: value.name for role, value in node.outputs.items()}
        copy = target.add(node.operator, reads, _attrs(node, dims), names, f"{place}: {node.name}")
        copies |= {value: copy.outputs[role] for role, value in node.outputs.items()}
    return {name: copies.get(value, value) for name, value in graph.outputs.items()}


def _attrs(node: Node, dims: Mapping[str, sizes.Size]) -> dict[str, Hashable]:
    return {
        name: tuple(sizes.substitute(each, dims) for each in value)
        if node.operator.attr_named[name].kind == "dims" and isinstance(value, tuple)
        else value
        for name, value in node.attrs.items()
    }

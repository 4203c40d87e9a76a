"""Copies one graph's nodes into another. Constants stay the same values, so packs are shared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Value


def inline(
    target: Graph,
    graph: Graph,
    inputs: Sequence[Value],
    dims: Mapping[str, sizes.Size],
    place: str,
) -> dict[str, Value]:
    """The outputs of `graph`, in `target`. `dims` has the sizes there of its named dimensions.

    The copies are sealed: they have been through the passes, and only packs of their weights may
    be left.
    """
    resolve = partial(sizes.substitute, values=dims)
    target.guards |= {each for each in map(resolve, graph.guards) if not sizes.is_natural(each)}
    target.held_bytes += graph.held_bytes
    prefix = place and f"{place}: "
    copies = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        reads = node.reading(copies).inputs
        names = {role: value.name for role, value in node.outputs.items()}
        attrs, name = node.attrs_with(resolve), prefix + node.name
        copy = target.add(node.operator, reads, attrs, names, name, is_sealed=True)
        copies |= {value: copy.outputs[role] for role, value in node.outputs.items()}
    return {name: copies.get(value, value) for name, value in graph.outputs.items()}

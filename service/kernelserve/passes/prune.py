"""Drops what no result and no update needs."""

from __future__ import annotations

from kernelserve.ir.graph import Graph, needed


def prune(graph: Graph) -> Graph:
    return graph.with_nodes(needed(graph.nodes, graph.outputs.values()))

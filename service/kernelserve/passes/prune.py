"""Drops what no result and no update needs."""

from __future__ import annotations

from dataclasses import replace

from kernelserve.ir.graph import Graph


def prune(graph: Graph) -> Graph:
    needed, kept = set(graph.outputs.values()), []
    for node in reversed(graph.nodes):
        outputs = {role: value for role, value in node.outputs.items() if value in needed}
        if outputs or node.write:
            needed.update(node.reads())
            is_whole = len(outputs) == len(node.outputs)
            kept.append(node if is_whole else replace(node, outputs=outputs))
    return graph.with_nodes(kept[::-1])

"""An optimised graph that runs by itself: half of a decoder's step, or a part of a model."""

from __future__ import annotations

from collections.abc import Mapping

from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph
from kernelserve.passes import planner_of


class Stage:
    def __init__(self, graph: Graph) -> None:
        self.planner = planner_of(graph)
        self.inputs = [value.name for value in graph.inputs]
        self.outputs = list(graph.outputs)
        of_inputs = sizes.names_among(size for value in graph.inputs for size in value.shape)
        self._names = sorted(of_inputs.union(*(node.dimensions() for node in graph.nodes)))

    def dims(self, dims: Mapping[str, int]) -> dict[str, int]:
        """Those that its plans depend on."""
        return {name: dims[name] for name in self._names}

"""The order of the passes over a model's graph, and its way from there to the planner."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from kernelserve import _native
from kernelserve.ir.graph import Graph
from kernelserve.lowering.planner import Prepared
from kernelserve.lowering.slots import Slot

from .constants import Deferred, Evaluator, resident_of
from .precision import rounded
from .prune import prune
from .rewriter import rewrite
from .rules import (
    activations,
    attention,
    chains,
    layout,
    masks,
    norms,
    products,
    quantized,
    simplify,
)
from .weights import readings

# Each is one walk. A rule comes after those whose patterns it would break up.
_STAGES = (
    (*activations.RULES, *norms.RULES, *quantized.RULES, *products.FIRST),
    (*attention.RULES, *masks.RULES, *products.BEFORE_LAYOUT),
    (*layout.RULES, *norms.RULES),
    (*attention.AFTER_LAYOUT, *layout.AFTERWARDS, *products.RULES, *quantized.AFTER_LAYOUT),
    chains.RULES,
)


def optimize(graph: Graph, evaluator: Evaluator, precision: str = "float32") -> Graph:
    """A faster graph with the same inputs and outputs."""
    graph = prune(graph)
    for rules in _STAGES:
        graph = rewrite(graph, (*simplify.RULES, *rules), evaluator)
    return _evaluated(rounded(prune(graph), precision), evaluator)


def _evaluated(graph: Graph, evaluator: Evaluator) -> Graph:
    """With its deferred constants computed, and its steps numbered."""
    read = (*(value for node in graph.nodes for value in node.reads()), *graph.outputs.values())
    held = evaluator.evaluate((v for v in read if isinstance(v, Deferred)), readings(graph))
    nodes = []
    for step, node in enumerate(graph.nodes):
        inputs = {role: tuple(held.get(v, v) for v in vs) for role, vs in node.inputs.items()}
        nodes.append(replace(node, inputs=inputs, step=step))
    return Graph(graph.inputs, nodes, {name: held.get(v, v) for name, v in graph.outputs.items()})


class Runnable(NamedTuple):
    prepared: Prepared
    # The graph's constants, which are fed after its inputs: to the planner, and to each run.
    slots: list[Slot]
    residents: list[_native.Resident]


def prepared(graph: Graph, name: str = "outputs") -> Runnable:
    """An optimized graph as the planner takes it."""
    read = (*(value for node in graph.nodes for value in node.reads()), *graph.outputs.values())
    held = {value: value.constant for value in read if value.constant}
    first = 1 + max((feed for feeds in graph.inputs.values() for feed in feeds), default=-1)
    feeds = {value: (feed,) for feed, value in enumerate(held, first)}
    fed = Graph(graph.inputs | feeds, graph.nodes, graph.outputs)
    slots = [
        Slot(tensor.dtype, tensor.shape, feed, may_be_resident=True)
        for feed, tensor in enumerate(held.values(), first)
    ]
    return Runnable(Prepared(fed, fed, {}, name), slots, list(map(resident_of, held)))

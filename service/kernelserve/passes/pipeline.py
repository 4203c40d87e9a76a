"""The order of the passes, which programs and ONNX graphs share, and the way on to the planner."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import cast

from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.types import TensorType
from kernelserve.lowering.lowering import Compiled
from kernelserve.lowering.plan import Fold
from kernelserve.lowering.planner import Planner

from .chains import chained
from .constants import Deferred, Evaluator, resident_of
from .fold import find_folds
from .halves import widened
from .precision import rounded, settled
from .rewriter import Rule, contents, rewrite
from .rows import narrowed
from .rules import (
    activations,
    attention,
    layout,
    masks,
    norms,
    products,
    quantized,
    rotary,
    simplify,
)
from .sealing import sealed
from .squeeze_excite import fuse_squeeze_excite
from .tables import tabulated
from .weights import readings

# Each is one walk. A rule comes after those whose patterns it would break up.
_STAGES = (
    (*activations.RULES, *norms.RULES, *rotary.RULES, *quantized.RULES, *products.FIRST),
    (*attention.RULES, *masks.RULES, *products.BEFORE_LAYOUT),
    _LAYOUT := (*layout.RULES, *norms.RULES),
    (*attention.AFTER_LAYOUT, *layout.AFTERWARDS, *products.RULES, *quantized.AFTER_LAYOUT),
)


def optimize(graph: Graph, evaluator: Evaluator, precision: str = "float32") -> Graph:
    """A faster graph for an imported model, with the same inputs and outputs."""
    graph = tabulated(_fused(widened(graph).pruned(), _STAGES, evaluator))
    return fuse_squeeze_excite(_evaluated(rounded(graph, precision), evaluator)).numbered()


def optimize_program(
    source: Graph,
    evaluator: Evaluator,
    constants: Collection[int],
    literals: Collection[int],
    *,
    has_gradients: bool,
) -> tuple[Graph, dict[Value, Fold]]:
    """A faster graph for a program, whose nodes keep their steps, and the values to fold.

    `constants` are the feeds that are resident, and `literals` those written in the steps. No rule
    sees the contents of either, so the graph serves any.
    """
    graph, resident = source.pruned(), set(constants)
    fixed = {*source.constants(), *(v for v, held in graph.inputs.items() if held[0] in resident)}
    written = {value for value, held in graph.inputs.items() if held[0] in literals}
    graph = settled(graph, fixed | written, fixed | find_folds(graph, fixed, written).keys())
    # Gradients read a layer's input and result too, which would then be needed in both layouts.
    stages = [each for each in _STAGES if each is not _LAYOUT or not has_gradients]
    graph = _evaluated(_fused(sealed(graph, fixed | written), stages, evaluator), evaluator)
    graph = fuse_squeeze_excite(graph)
    return graph, find_folds(graph, fixed and {*fixed, *graph.constants()}, written)


def _fused(graph: Graph, stages: Iterable[Sequence[Rule]], evaluator: Evaluator) -> Graph:
    """A walk in which no rule could apply is skipped, but there is always one, to simplify."""
    written, present = graph, contents(graph)
    for rules in stages:
        if any(each.may_apply(present) for each in rules):
            graph = rewrite(graph, (*simplify.RULES, *rules), evaluator)
            present = contents(graph)
    if graph is written:
        graph = rewrite(graph, simplify.RULES, evaluator)
    return chained(narrowed(graph.pruned()))


def _evaluated(graph: Graph, evaluator: Evaluator) -> Graph:
    """The graph with its deferred constants computed."""
    if not (wanted := [value for value in graph.uses() if isinstance(value, Deferred)]):
        return graph
    held = evaluator.evaluate(wanted, readings(graph))
    outputs = {name: held.get(value, value) for name, value in graph.outputs.items()}
    return Graph(graph.inputs, [node.reading(held) for node in graph.nodes], outputs)


def planner_of(
    graph: Graph,
    feeds: Sequence[TensorType] | None = None,
    source: Graph | None = None,
    folds: Mapping[Value, Fold] = {},
    name: str = "outputs",
) -> Planner:
    """For an optimized graph. Unless `feeds` are given, each input has one, in their order."""
    source = source or graph
    weights = list(dict.fromkeys((*source.constants(), *graph.constants())))
    if feeds is None:
        feeds = [cast(TensorType, value.type) for value in graph.inputs]
    compiled = Compiled(source, graph, folds, feeds, weights, name)
    return Planner(compiled, list(map(resident_of, weights)))

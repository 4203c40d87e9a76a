"""From a bound call to its optimised graph, and from that to its plan."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast
from weakref import WeakValueDictionary

from kernelserve.errors import ServiceError
from kernelserve.formats.steps import BoundStep, Reader, call_graph
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph
from kernelserve.ir.sizes import NeedsSizes
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.plan import Plan
from kernelserve.lowering.planner import Planner
from kernelserve.passes import optimize_program, planner_of
from kernelserve.passes.constants import Evaluator

from .binder import Bound, bind
from .model import Model

# What a program can be stored without, though it then has no graph until a call.
_ABSENT = ("missing_input", "tensor_not_found", "model_not_found")
# The only constants that are computed for a program are the few numbers that rules add.
_FOLDING_LIMITS = Limits(memory=1 << 20, work=1e9, rank=8)


class Compiler:
    """Keeps each graph for any size for as long as one of its plans is kept."""

    def __init__(self) -> None:
        self._planners = WeakValueDictionary[Hashable, Planner]()

    def find(self, bound: Bound) -> Planner | None:
        """The planner of a graph that is here already, and holds at the call's sizes."""
        if not bound.dims or not (planner := self._planners.get(_graph_key(bound))):
            return None
        return planner if planner.compiled.source.admits(bound.dims) else None

    def compile(self, bound: Bound, limits: Limits) -> Plan:
        if bound.dims and (planner := self._for_any_size(bound)):
            try:
                return planner.plan(bound.dims, bound.binding.rows, limits)
            except ServiceError as error:
                if error.code == "too_large":
                    raise
        # At real sizes, an error has the model's own shapes, and not those that the passes made.
        return _optimized(bound, bound.binding.types()).plan({}, bound.binding.rows, limits)

    def _for_any_size(self, bound: Bound) -> Planner | None:
        if (key := _graph_key(bound)) not in self._planners:
            with suppress(NeedsSizes, ServiceError):
                self._planners[key] = planner = _optimized(bound, _symbolic_feeds(bound))
                return planner if planner.compiled.source.admits(bound.dims or {}) else None
        return self.find(bound)


def graph_for_any_size(model: Model, inputs: Mapping[str, Any] | None = None) -> Graph | None:
    """The optimised graph for the usual outputs. Without `inputs`, it is None if it takes a call's
    sizes, values or tensors."""
    try:
        bound = bind(model, model.signature.specs() if inputs is None else inputs, None)
        return _optimized(bound, _symbolic_feeds(bound)).compiled.graph
    except NeedsSizes:
        return None
    except ServiceError as error:
        if inputs is None and error.code in _ABSENT:
            return None
        raise


def check_shapes(bound: Bound) -> None:
    """Raises what the call would for its shapes, without a plan. Where data decides a size or a
    branch, it checks only what comes before that."""
    model, feeds = cast(Model, bound.model), bound.binding.types()
    if parts := model.definition.parts:
        shapes = {str(name): bound.binding.shape(cast(int, x)) for name, x in bound.key.inputs}
        parts.for_sizes(*parts.first(bound.key.outputs, shapes, bound.dims))
    elif bound.inline:
        bound.inline(Reader(Graph(), feeds, {}, {}), {}, bound.key.outputs, "")


def _optimized(bound: Bound, feeds: Sequence[TensorType]) -> Planner:
    key, model, whole = bound.key, bound.model, bound.whole
    if not (model and whole and bound.inline):  # a lone operator leaves a pass nothing to do
        step = cast(BoundStep, key.steps)
        return planner_of(call_graph(step, feeds), feeds, name=step.op)

    source = Graph()
    source.outputs = dict(bound.inline(Reader(source, feeds, {}, {}), {}, key.outputs, ""))
    if model.definition.is_onnx:
        return planner_of(source, feeds)
    literals = model.definition.literals | whole.literals
    graph, folds = optimize_program(
        source,
        Evaluator(_FOLDING_LIMITS),
        key.constants,
        literals,
        has_gradients=whole.gradients > 0,
    )
    return planner_of(graph, feeds, source, folds)


def _declared_shapes(bound: Bound) -> dict[int, Sequence[int | str]]:
    """By feed."""
    inputs = bound.model.signature.inputs if bound.model else {}
    return {
        feed: shape
        for name, feed in bound.key.inputs
        if isinstance(feed, int) and name in inputs and (shape := inputs[cast(str, name)]["shape"])
    }


def _symbolic_feeds(bound: Bound) -> list[TensorType]:
    feeds = bound.binding.types()
    for feed, declared in _declared_shapes(bound).items():
        shape = tuple(sizes.named(size) if isinstance(size, str) else size for size in declared)
        feeds[feed] = TensorType(feeds[feed].dtype, shape)
    return feeds


def _graph_key(bound: Bound) -> Hashable:
    """The plan's key, without the sizes that the named dimensions stand for."""
    feeds, declared = bound.key.feeds, _declared_shapes(bound)
    numbered = enumerate(feeds, len(bound.binding.feeds) - len(feeds))
    return bound.key._replace(
        feeds=tuple([(dtype, () if n in declared else shape) for n, (dtype, shape) in numbered])
    )

"""Lowers a graph at one set of sizes. Every node is checked before any of them runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from kernelserve.errors import within
from kernelserve.interruption import check_interrupted
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.operator import Types, not_a_variable
from kernelserve.ir.schema import Write
from kernelserve.ir.shapes import Concrete, Shape
from kernelserve.ir.types import SparseType, TensorType, Type

from .builder import PlanBuilder
from .context import LoweringContext
from .cost import Limits
from .plan import Fold, Sizing, Steps
from .slots import Slot, Slots, SparseSlots, with_parts
from .tracing import Trace, expression_of


class Compiled(NamedTuple):
    """A graph that has been through the passes."""

    source: Graph  # from before them. Its nodes are all checked, and each gets a report.
    graph: Graph
    folds: Mapping[Value, Fold]
    feeds: Sequence[TensorType]  # of a call. `weights` are fed after them.
    weights: Sequence[Value]  # the constants that the graphs hold
    name: str  # for errors that belong to no one node


class Lowered(NamedTuple):
    sizing: Sizing
    outputs: dict[str, Slots]
    steps: Steps


def lower(
    compiled: Compiled,
    dims: Mapping[str, int],
    rows: Mapping[int, int],
    limits: Limits,
    trace: Trace | None = None,
) -> Lowered:
    """`rows` are those of the ragged feeds, in this call. With a `trace`, `dims` are its sizes."""
    return _Lowering(compiled, dims, rows, limits, trace).run()


def row_sizes(rows: Mapping[int, int]) -> dict[str, int]:
    """The values of the names that a plan has for the ragged feeds' rows."""
    return {str(feed): count for feed, count in rows.items()}


class _NodeKernels(NamedTuple):
    builder: PlanBuilder
    results: Mapping[str, Slots]


class _Lowering:
    def __init__(
        self,
        compiled: Compiled,
        dims: Mapping[str, int],
        rows: Mapping[int, int],
        limits: Limits,
        trace: Trace | None,
    ) -> None:
        self._compiled = compiled
        self._dims = dims
        self._limits = limits
        self._checking = trace.checking if trace else nullcontext
        self._builder = PlanBuilder(limits, row_sizes(rows), is_traced=trace is not None)
        feeds = [self._feed(feed, each, rows.get(feed)) for feed, each in enumerate(compiled.feeds)]
        self._slots: dict[Value, Slots] = {
            value: self._feed(feed, cast(TensorType, value.type), None)
            for feed, value in enumerate(compiled.weights, len(feeds))
        }
        for value, (first, *others) in compiled.graph.inputs.items():
            self._slots[value] = feeds[first]
            if isinstance(value.type, SparseType):
                height = sizes.evaluate(value.type.height, dims)
                self._slots[value] = SparseSlots(feeds[first], feeds[others[0]], height)
        self._types: dict[Value, Type] = {v: each.type for v, each in self._slots.items()}
        self._checked: dict[Hashable, Types] = {}
        self._lowered: dict[Hashable, _NodeKernels] = {}  # a model repeats its layers
        self._writes: dict[int, tuple[int, Write]] = {}
        self._trained: list[tuple[int, int]] = []
        self._copied: list[int] = []
        self._folds: dict[int, tuple[list[int], bytes]] = {}

    def run(self) -> Lowered:
        builder, steps, nodes = (
            self._builder,
            self._compiled.source.nodes,
            self._compiled.graph.nodes,
        )
        # First, since a fused node would give another step's mistake as its own.
        if self._dims and steps is not nodes:
            _for_each(steps, self._check)
        _for_each(nodes, self._lower)

        with within(self._compiled.name):
            results = {name: self._slots[v] for name, v in self._compiled.graph.outputs.items()}
            outputs = {
                name: with_parts(each, list(map(builder.owned, each.parts)))
                for name, each in results.items()
            }
        returned = [slot for output in outputs.values() for slot in output.parts]
        live, fused = _live_and_fused(self._compiled)
        reported = Steps(
            ops=tuple(step.operator.name for step in steps),
            names=tuple(step.name for step in steps),
            shapes=[[self._shape(v) for v in step.outputs.values() if v in live] for step in steps],
            writes=self._writes,
            trained=self._trained,
            copied=self._copied,
            has_folds=bool(self._folds),
            fused=fused,
        )
        # Without nodes, copying an input to an output still needs a step to report to.
        return Lowered(builder.finish(returned, max(len(steps), 1), self._folds), outputs, reported)

    def _feed(self, feed: int, given: TensorType, rows: int | None) -> Slot:
        shape = tuple([sizes.evaluate(size, self._dims) for size in given.shape])
        if rows is None:
            return self._builder.feed(Slot(given.dtype, shape, feed, None, True, bare=given.bare))
        ragged = Slot(given.dtype, (rows, *shape[1:]), feed, sizes.named(str(feed)), True)
        return self._builder.feed(ragged)

    def _check(self, node: Node) -> None:
        """Infers a step as it is written, since a mistake in it may show only at these sizes."""
        # Equal symbolic types are equal at these sizes too.
        written = [(role, value.type) for role, values in node.inputs.items() for value in values]
        key = (node.operator, *written, *node.attrs.items(), *node.outputs)
        if key not in self._checked:
            inputs = {role: [self._types[v] for v in vs] for role, vs in node.inputs.items()}
            with self._checking():
                types = node.operator.output_types(inputs, self._attrs(node), node.outputs)
            self._checked[key] = types
        for role, value in node.outputs.items():
            self._types[value] = self._checked[key][role]

    def _shape(self, value: Value) -> Shape:
        """In terms of the traced dimensions, or of the ragged rows."""
        slot = self._slots.get(value)
        shape = tuple(map(expression_of, (slot or self._types.get(value) or value).shape))
        return (slot.rows, *shape[1:]) if isinstance(slot, Slot) and slot.rows else shape

    def _lower(self, node: Node) -> None:
        inputs: dict[str, list[Slots]] = {}
        feeds: list[Slot] = []
        forms: list[Hashable] = [node.operator, *node.attrs.items(), *node.outputs]
        for role, values in node.inputs.items():
            entries = inputs[role] = []
            for value in values:
                entries.append(each := self._slots[value])
                feeds += each.parts
                forms += role, _form(each)
        if write := node.write:
            self._note_write(node, write, inputs)

        if (key := self._builder.key(tuple(forms))) not in self._lowered:
            self._lowered[key] = self._kernels(node, inputs)
        part = self._lowered[key]
        place = self._builder.include(part.builder, feeds, node.step)
        for role, value in node.outputs.items():
            result = part.results[role]
            result = with_parts(result, [slot.at(place[slot.index]) for slot in result.parts])
            fold = self._compiled.folds.get(value)
            self._slots[value] = self._folded(result, fold) if fold else result

    def _kernels(self, node: Node, inputs: Mapping[str, Sequence[Slots]]) -> _NodeKernels:
        operator, attrs, builder = node.operator, self._attrs(node), self._builder.part()
        own = {
            role: [with_parts(each, list(map(builder.feed, each.parts))) for each in entries]
            for role, entries in inputs.items()
        }
        with self._checking():
            types = operator.output_types(own, attrs, node.outputs)
        for each in types.values():
            dense = each.values if isinstance(each, SparseType) else each
            self._limits.check_shape(cast(Concrete, dense.shape))
        ctx = LoweringContext(operator, own, attrs, types, builder)
        operator.lower(ctx)
        return _NodeKernels(builder, _as_inferred(node, ctx.results, types))

    def _attrs(self, node: Node) -> dict[str, Any]:
        return node.attrs_with(partial(sizes.evaluate, values=self._dims))

    def _note_write(self, node: Node, write: Write, inputs: Mapping[str, Sequence[Slots]]) -> None:
        (target,) = inputs[write.input][0].parts
        if not self._builder.is_feed(target):
            raise not_a_variable(write)
        self._writes[target.index] = (node.step, write)
        if write.moments:
            self._trained.append((target.index, node.step))
        for spec in node.operator.inputs:
            for each in inputs.get(spec.name, ()) if spec.name != write.input else ():
                self._copied += (s.index for s in each.parts[-1:] if self._builder.is_feed(s))

    def _folded(self, slot: Slots, fold: Fold) -> Slots:
        """A mere view of a constant has nothing to keep."""
        if not isinstance(slot, Slot) or self._builder.is_feed(slot) or not slot.size:
            return slot
        sources = [each.index for source in fold.sources for each in self._slots[source].parts]
        self._folds.setdefault(slot.index, (sources, fold.steps))
        return replace(slot, may_be_resident=True)


def _form(slots: Slots) -> Hashable:
    """Hashable dtype and shape of the slots, without their indices."""
    if isinstance(slots, SparseSlots):
        return _form(slots.rows), _form(slots.values), slots.height
    return slots.dtype, slots.shape, slots.bare, slots.rows, slots.may_be_resident


def _live_and_fused(compiled: Compiled) -> tuple[set[Value], frozenset[int]]:
    """The results that are needed, and the needed steps whose work other steps' nodes now do."""
    live = compiled.source.pruned().nodes
    working = {node.step for node in compiled.graph.nodes if not _is_view(node)}
    fused = frozenset(node.step for node in live if not _is_view(node)) - working
    return {value for node in live for value in node.outputs.values()}, fused


def _is_view(node: Node) -> bool:
    return node.operator.name in ("reshape", "cast") and node["x"].dtype == node.out.dtype


def _for_each(nodes: Iterable[Node], visit: Callable[[Node], None]) -> None:
    for node in nodes:
        check_interrupted()
        with within(node.name):
            visit(node)


def _as_inferred(node: Node, results: Mapping[str, Slots], types: Types) -> dict[str, Slots]:
    """The wanted results. A bare number that an operator passes through becomes a typed tensor."""
    checked: dict[str, Slots] = {}
    for role, inferred in types.items():
        result = results[role]
        checked[role] = (
            replace(result, bare=False) if isinstance(result, Slot) and result.bare else result
        )
        assert checked[role].type == inferred, f"{node}: lowered {result!r}, inferred {inferred!r}"
    return checked

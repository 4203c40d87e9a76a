"""Builds a graph's plan for one set of sizes. Every node is checked before any of them runs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.operator import Types, not_a_variable
from kernelserve.ir.schema import Write
from kernelserve.ir.shapes import Concrete
from kernelserve.ir.types import SparseType, Type

from .builder import PlanBuilder
from .context import LoweringContext
from .cost import Limits
from .plan import Fold, Plan
from .slots import Slot, Slots, SparseSlots, with_parts


@dataclass(frozen=True, slots=True)
class Prepared:
    """A graph that has been through the passes."""

    source: Graph  # from before them. Its nodes are all checked, and each gets a report.
    graph: Graph
    folds: Mapping[Value, Fold]
    name: str  # for errors that belong to no one node


class Sizes(NamedTuple):
    feeds: Sequence[Slot]
    dims: Mapping[str, int]  # of the names in the graph
    rows: Mapping[str, int]  # of the ragged feeds, in the call that is being planned


def build_plan(prepared: Prepared, known: Sizes, limits: Limits) -> Plan:
    return _Planner(prepared, known, limits).build()


class _Part(NamedTuple):
    builder: PlanBuilder
    results: Mapping[str, Slots]


class _Planner:
    def __init__(self, prepared: Prepared, known: Sizes, limits: Limits) -> None:
        self._prepared = prepared
        self._dims = known.dims
        self._limits = limits
        self._builder = PlanBuilder(limits, known.rows)
        feeds = [self._builder.feed(slot) for slot in known.feeds]
        self._slots: dict[Value, Slots] = {}
        for value, (first, *others) in prepared.graph.inputs.items():
            self._slots[value] = feeds[first]
            if isinstance(value.type, SparseType):
                height = sizes.evaluate(value.type.height, known.dims)
                self._slots[value] = SparseSlots(feeds[first], feeds[others[0]], height)
        self._dropped: dict[Value, Type] = {}
        self._parts: dict[Hashable, _Part] = {}  # a model repeats its layers
        self._writes: dict[int, tuple[int, Write]] = {}
        self._trained: list[tuple[int, int]] = []
        self._copied: list[Slot] = []
        self._folds: dict[int, tuple[list[int], bytes]] = {}

    def build(self) -> Plan:
        builder, steps = self._builder, self._prepared.source.nodes
        live = {node.step: node for node in self._prepared.graph.nodes}
        for step in steps:
            try:
                if (node := live.get(step.step)) is not step and self._dims:
                    self._check(step)
                if node:
                    self._lower(node)
            except ServiceError as error:
                raise error.within(step.name) from None

        try:
            results = {name: self._slots[v] for name, v in self._prepared.graph.outputs.items()}
            outputs = {
                name: with_parts(each, list(map(builder.owned, each.parts)))
                for name, each in results.items()
            }
            returned = [slot for output in outputs.values() for slot in output.parts]
            cost = builder.cost(returned)
        except ServiceError as error:
            raise error.within(self._prepared.name) from None
        return Plan(
            # Without nodes, copying an input to an output still needs a step to report to.
            executable=builder.finish(returned, max(len(steps), 1), self._folds),
            numbers=list(builder.numbers),
            outputs=outputs,
            ops=tuple(step.operator.name for step in steps),
            names=tuple(step.name for step in steps),
            results=[
                [self._slots[v] for v in step.outputs.values() if v in self._slots]
                for step in steps
            ],
            writes=self._writes,
            trained=self._trained,
            copied=self._copied,
            cost=cost,
            held_bytes=builder.held_bytes + 128 * len(steps),
        )

    def _check(self, node: Node) -> None:
        """For a node whose outputs were dropped: a mistake in it may show only at these sizes."""
        inputs = {
            role: [self._dropped.get(value) or self._slots[value].type for value in values]
            for role, values in node.inputs.items()
        }
        types = node.operator.output_types(inputs, self._attrs(node), node.outputs)
        self._dropped |= {value: types[role] for role, value in node.outputs.items()}

    def _lower(self, node: Node) -> None:
        # Plain loops, since this runs for each step of a model whenever a call has a new length.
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

        key = tuple(forms)
        part = self._parts.get(key) or self._parts.setdefault(key, self._part(node, inputs))
        place = self._builder.include(part.builder, feeds, node.step)
        for role, value in node.outputs.items():
            result = part.results[role]
            result = with_parts(result, [slot.at(place[slot.index]) for slot in result.parts])
            fold = self._prepared.folds.get(value)
            self._slots[value] = self._folded(result, fold) if fold else result

    def _part(self, node: Node, inputs: Mapping[str, Sequence[Slots]]) -> _Part:
        operator, attrs, builder = node.operator, self._attrs(node), self._builder.part()
        own = {
            role: [with_parts(each, list(map(builder.feed, each.parts))) for each in entries]
            for role, entries in inputs.items()
        }
        types = operator.output_types(own, attrs, node.outputs)
        for each in types.values():
            dense = each.values if isinstance(each, SparseType) else each
            self._limits.check_shape(cast(Concrete, dense.shape))
        ctx = LoweringContext(operator, own, attrs, types, builder)
        operator.lower(ctx)
        return _Part(builder, _as_inferred(node, ctx.results, types))

    def _attrs(self, node: Node) -> dict[str, Any]:
        return {
            name: tuple(sizes.evaluate(each, self._dims) for each in value)
            if node.operator.attr_named[name].kind == "dims" and isinstance(value, tuple)
            else value
            for name, value in node.attrs.items()
        }

    def _note_write(self, node: Node, write: Write, inputs: Mapping[str, Sequence[Slots]]) -> None:
        (target,) = inputs[write.input][0].parts
        if not self._builder.is_feed(target):
            raise not_a_variable(write)
        self._writes[target.index] = (node.step, write)
        if write.moments:
            self._trained.append((target.index, node.step))
        for spec in node.operator.inputs:
            for each in inputs.get(spec.name, ()) if spec.name != write.input else ():
                self._copied += filter(self._builder.is_feed, each.parts[-1:])

    def _folded(self, slot: Slots, fold: Fold) -> Slots:
        """A mere view of a constant has nothing to keep."""
        if not isinstance(slot, Slot) or self._builder.is_feed(slot) or not slot.size:
            return slot
        sources = [feed for source in fold.sources for feed in self._prepared.graph.inputs[source]]
        self._folds.setdefault(slot.index, (sources, fold.steps))
        return replace(slot, may_be_resident=True)


def _form(slots: Slots) -> Hashable:
    """All about them but where they are."""
    if isinstance(slots, SparseSlots):
        return _form(slots.rows), _form(slots.values), slots.height
    return slots.dtype, slots.shape, slots.bare, slots.rows, slots.may_be_resident


def _as_inferred(node: Node, results: Mapping[str, Slots], types: Types) -> dict[str, Slots]:
    """The wanted results. One that passes a bare number through is a number no longer."""
    checked: dict[str, Slots] = {}
    for role, inferred in types.items():
        result = results[role]
        checked[role] = (
            replace(result, bare=False) if isinstance(result, Slot) and result.bare else result
        )
        assert checked[role].type == inferred, f"{node}: lowered {result!r}, inferred {inferred!r}"
    return checked

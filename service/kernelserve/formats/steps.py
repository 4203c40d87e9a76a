"""Steps with their data taken out, and the graph that they make."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from kernelserve.errors import ServiceError, check_names, unknown_name, within
from kernelserve.ir import sizes
from kernelserve.ir.arguments import Arguments
from kernelserve.ir.arithmetic import parse_size
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.operator import Operator
from kernelserve.ir.types import SparseType, TensorType
from kernelserve.ops import OPERATORS
from kernelserve.passes.gradients import check_differentiable, differentiate
from kernelserve.wire import brief

from .program import GRADIENTS


class SparseFeeds(NamedTuple):
    rows: int
    values: int
    height: int


class Unnamed(NamedTuple):
    """Stands for a value that is written in a step, but looked up by each call: a ref, say."""

    place: str


Fed: TypeAlias = int | SparseFeeds  # the buffers that hold an input, by their numbers
Name: TypeAlias = str | Unnamed  # of a program's input, or of an earlier result
Source: TypeAlias = Fed | Name


class BoundStep(NamedTuple):
    op: str
    inputs: tuple[tuple[str, tuple[Source, ...]], ...]  # and the run-time attributes
    attrs: tuple[tuple[str, Hashable], ...]  # the others, bar defaults
    # Each output and the name that it gets. None keeps the usual ones under their own names.
    outputs: tuple[tuple[str, str], ...] | None


# Adds a model's nodes to the reader's graph. It takes the model's inputs, the outputs that are
# wanted, and the step's name, which it puts before its nodes' names and its errors.
Inline: TypeAlias = Callable[
    ["Reader", Mapping[str, Value], Sequence[str], str], Mapping[str, Value]
]


def call_graph(step: BoundStep, feeds: Sequence[TensorType]) -> Graph:
    """A lone call, which returns all that its step gives."""
    reader = Reader(Graph(), feeds, {}, {})
    reader.add(step, step.op)
    reader.graph.outputs = dict(reader.graph.nodes[0].outputs)
    return reader.graph


def step_name(index: int, op: str) -> str:
    return f"step {index} ({op[:40]})"


class Reader:
    """Adds one program's steps to a graph. Their own feeds start at `offset`."""

    def __init__(
        self,
        graph: Graph,
        feeds: Sequence[TensorType],
        dims: Mapping[str, sizes.Size],
        inputs: Mapping[Name, Fed],
        offset: int = 0,
    ) -> None:
        self.graph = graph
        self.feeds = feeds
        self._dims = dims
        self._offset = offset
        self._fed = {held: value for value, held in graph.inputs.items()}
        self.named = {name: self._input(fed, name) for name, fed in inputs.items()}
        self._differentiated: set[Source] = set()

    def add_all(
        self, steps: Sequence[BoundStep], models: Mapping[int, Inline], prefix: str = ""
    ) -> None:
        for step in steps:
            if step.op == GRADIENTS:
                self._differentiated.update(dict(step.inputs)["values"])
        for index, step in enumerate(steps):
            self.add(step, prefix + step_name(index, step.op), models.get(index))

    def add(self, step: BoundStep, name: str, model: Inline | None = None) -> None:
        with within(name):
            inputs = {role: tuple(map(self.value, sources)) for role, sources in step.inputs}
            attrs = (
                {} if model else {k: self._attr(OPERATORS[step.op], k, v) for k, v in step.attrs}
            )
        names = None if step.outputs is None else dict(step.outputs)
        if model:
            given = {role: value for role, (value,) in inputs.items()}
            results = model(self, given, list(names or ()), name)
        elif step.op == GRADIENTS:
            results = self._gradients(inputs, names or {}, name)
        else:
            inputs = self._with_every_digit(step, inputs)
            results = self.graph.add(OPERATORS[step.op], inputs, attrs, names, name).outputs
        for role, value in results.items():
            if self.named.setdefault(own := names[role] if names else role, value) is not value:
                message = f"the name {brief(own)} is already taken; each is assigned once"
                raise ServiceError("invalid_program", message).within(name)

    def value(self, source: Source) -> Value:
        if isinstance(source, int):
            return self._input(source + self._offset, None)
        if isinstance(source, SparseFeeds):
            return self._input(source, None)
        if source not in self.named:
            known = (name for name in self.named if isinstance(name, str))
            raise unknown_name("invalid_program", "input or earlier result", str(source), known)
        return self.named[source]

    def _with_every_digit(
        self, step: BoundStep, inputs: dict[str, tuple[Value, ...]]
    ) -> dict[str, tuple[Value, ...]]:
        """The inputs, with the bare numbers unrounded if float32 would not do for this step."""
        feeds = {
            value: feed
            for role, sources in step.inputs
            for source, value in zip(sources, inputs[role], strict=True)
            if source not in self._differentiated and (feed := self._unrounded_feed(value))
        }
        types = {
            role: [self.feeds[feeds[v]] if v in feeds else v.type for v in values]
            for role, values in inputs.items()
        }
        if (
            not feeds
            or not Arguments(OPERATORS[step.op], types, dict(step.attrs), ()).needs_every_digit
        ):
            return inputs
        return {
            role: tuple(self._input(feeds[v], None) if v in feeds else v for v in values)
            for role, values in inputs.items()
        }

    def _unrounded_feed(self, value: Value) -> int | None:
        """It follows the float32 one, and is the only kind that is bare and not float32."""
        match self.graph.inputs.get(value):
            case (feed,) if feed + 1 < len(self.feeds):
                after = self.feeds[feed + 1]
                return feed + 1 if after.bare and after.dtype != "float32" else None
        return None

    def _gradients(
        self, inputs: Mapping[str, Sequence[Value]], outputs: Collection[str], name: str
    ) -> Mapping[str, Value]:
        values = {f"grad_{index}": value for index, value in enumerate(inputs["values"])}
        with within(name):
            check_names("unknown_output", "output", outputs, values)
            check_differentiable(inputs["loss"][0], inputs["values"])
            wanted = [values[each] for each in outputs]
            gradients = differentiate(self.graph, inputs["loss"][0], wanted, name)
        return dict(zip(outputs, gradients, strict=True))

    def _input(self, fed: Fed, name: Name | None) -> Value:
        held = (fed,) if isinstance(fed, int) else (fed.rows, fed.values)
        if held in self._fed:  # a variable under another name
            return self._fed[held]
        first, *others = (self.feeds[feed] for feed in held)
        value = Value(
            name if isinstance(name, str) else f"%{held[0]}",
            first if isinstance(fed, int) else SparseType(first, others[0], fed.height),
        )
        self.graph.inputs[value], self._fed[held] = held, value
        return value

    def _attr(self, operator: Operator, name: str, value: Hashable) -> Hashable:
        """With the names of dimensions looked up, and arithmetic on them worked out."""
        if operator.attr_named[name].kind != "dims" or not isinstance(value, tuple):
            return value
        with within(name):
            return tuple(parse_size(e, self._dims) if isinstance(e, str) else e for e in value)

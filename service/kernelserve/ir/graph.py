"""The typed graph that calls, programs and models all become.

Values and nodes never change, so a pass makes a new graph that shares most of them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from kernelserve.errors import ServiceError
from kernelserve.interruption import check_interrupted
from kernelserve.wire import Tensor

from . import sizes
from .operator import Operator, Types
from .schema import Write
from .shapes import Shape
from .types import SparseType, Type


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    name: str
    type: Type
    constant: Tensor | None = None  # if the graph itself holds it. Then it is not among the inputs.

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def __str__(self) -> str:
        kind = "sparse " * isinstance(self.type, SparseType)
        return f"{self.name}: {kind}{self.type.dtype}{list(self.type.shape)}"


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    operator: Operator
    inputs: Mapping[str, tuple[Value, ...]]  # and the run-time attributes
    attrs: Mapping[str, Hashable]  # the others, bar defaults. A list of sizes may be symbolic.
    outputs: Mapping[str, Value]
    name: str  # for errors
    step: int  # its place among the reports of a run
    is_sealed: bool = False  # then no rewrite rule changes it, or sees through it

    @property
    def write(self) -> Write | None:
        return self.operator.written(self.attrs)

    @property
    def out(self) -> Value:
        return self.outputs["out"]

    def __getitem__(self, role: str) -> Value:
        return self.inputs[role][0]

    def get(self, role: str) -> Value | None:
        return self[role] if role in self.inputs else None

    def attr(self, name: str) -> Any:
        return self.attrs.get(name, self.operator.attr_named[name].default)

    def is_plain(self, *roles: str) -> bool:
        """Whether it has these inputs alone, and no attribute that changes more than the dtype."""
        changed = (n for n, v in self.attrs.items() if v != self.operator.attr_named[n].default)
        return self.inputs.keys() == set(roles) and set(changed) <= {"out_dtype"}

    def reading(self, others: Mapping[Value, Value]) -> Node:
        """The same node, with these values in place of some of its inputs."""
        if others.keys().isdisjoint(self.reads()):
            return self
        inputs = {role: tuple(others.get(v, v) for v in vs) for role, vs in self.inputs.items()}
        return Node(
            self.operator, inputs, self.attrs, self.outputs, self.name, self.step, self.is_sealed
        )

    @property
    def has_fixed_sizes(self) -> bool:
        """Whether its results are dense, and neither their shapes nor its attributes symbolic."""
        types = [value.type for value in self.outputs.values()]
        lists = [each for each in self.attrs.values() if isinstance(each, tuple)]
        return not any(isinstance(each, SparseType) for each in types) and not any(
            sizes.Symbolic in map(type, each) for each in (*lists, *(t.shape for t in types))
        )

    @property
    def is_foldable(self) -> bool:
        """Whether its results are constants if its inputs are."""
        return self.has_fixed_sizes and not self.operator.is_random

    def attrs_with(self, resolve: Callable[[sizes.Size], sizes.Size]) -> dict[str, Hashable]:
        """Its attributes, with `resolve` applied to each size in them."""
        return {
            name: tuple(map(resolve, value))
            if self.operator.attr_named[name].kind == "dims" and isinstance(value, tuple)
            else value
            for name, value in self.attrs.items()
        }

    def dimensions(self) -> set[str]:
        """The names that its values' shapes and its attributes depend on."""
        shapes = (value.shape for value in (*self.reads(), *self.outputs.values()))
        lists = (each for each in self.attrs.values() if isinstance(each, tuple))
        return sizes.names_among(chain(*shapes, *lists))

    def reads(self) -> Iterator[Value]:
        return chain.from_iterable(self.inputs.values())

    def __str__(self) -> str:
        arguments = []
        for role, values in self.inputs.items():
            names = ", ".join(value.name for value in values)
            is_list = role in self.operator.input_named and self.operator.input_named[role].many
            arguments.append(f"{role}=[{names}]" if is_list else f"{role}={names}")
        for name, value in self.attrs.items():
            arguments.append(f"{name}={list(value) if isinstance(value, tuple) else value!r}")
        call = f"{self.operator.name}({', '.join(arguments)})"
        return f"{', '.join(map(str, self.outputs.values()))} = {call}" if self.outputs else call


@dataclass(slots=True, eq=False)
class Graph:
    """Each node comes after those whose values it reads."""

    # With each input, the feeds that hold it: one buffer, or the two of sparse rows.
    inputs: dict[Value, tuple[int, ...]] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    # Sizes that it takes not to be negative. It is wrong for a call in which one is.
    guards: frozenset[sizes.Size] = frozenset()
    held_bytes: int = 0  # of the constants that were computed for it, and that its model lacks
    _inferred: dict[Hashable, Types] = field(default_factory=dict)  # a model repeats its layers

    def add(
        self,
        operator: Operator,
        inputs: Mapping[str, tuple[Value, ...]],
        attrs: Mapping[str, Hashable],
        names: Mapping[str, str] | None,
        name: str,
        *,
        step: int | None = None,
        is_sealed: bool = False,
    ) -> Node:
        """Checks and appends a node. `names` names its outputs; None gives the usual ones."""
        check_interrupted()
        types = {role: tuple([value.type for value in values]) for role, values in inputs.items()}
        wanted = None if names is None else tuple(names)
        key = (operator, *types.items(), *attrs.items(), wanted)
        if key not in self._inferred:
            try:
                self._inferred[key] = operator.output_types(types, attrs, wanted)
            except ServiceError as error:
                raise error.within(name) from None
        outputs = {
            role: Value(names[role] if names else role, each)
            for role, each in self._inferred[key].items()
        }
        step = len(self.nodes) if step is None else step
        self.nodes.append(Node(operator, inputs, attrs, outputs, name, step, is_sealed))
        return self.nodes[-1]

    def admits(self, dims: Mapping[str, sizes.Size]) -> bool:
        """Whether each guard holds at these sizes, or can be checked once they are known."""
        guards = (sizes.substitute(each, dims) for each in self.guards)
        return all(sizes.can_evaluate(each) and not sizes.exceeds(-each, 0) for each in guards)

    def with_nodes(self, nodes: Sequence[Node]) -> Graph:
        return Graph(self.inputs, list(nodes), self.outputs)

    def pruned(self) -> Graph:
        """Without the nodes that no output and no update needs."""
        return self.with_nodes(needed(self.nodes, self.outputs.values()))

    def numbered(self) -> Graph:
        """With a step of its own for each node."""
        return self.with_nodes([replace(node, step=step) for step, node in enumerate(self.nodes)])

    def constants(self) -> list[Value]:
        """The constants that it holds and reads, each once."""
        return [value for value in self.uses() if value.constant]

    def uses(self) -> Counter[Value]:
        """How often each value is read or returned."""
        return Counter(chain(*map(Node.reads, self.nodes), self.outputs.values()))

    def users(self) -> dict[Value, list[Node]]:
        users: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.reads():
                users.setdefault(value, []).append(node)
        return users

    def __str__(self) -> str:
        returned = (
            name if name == value.name else f"{name}={value.name}"
            for name, value in self.outputs.items()
        )
        lines = [*(f"input {value}" for value in self.inputs), *map(str, self.nodes)]
        return "\n".join([*lines, f"return {', '.join(returned)}".rstrip()])


def needed(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """The nodes that these results or an update need, each with only such outputs."""
    read, kept = set(results), []
    for node in reversed(nodes):
        outputs = {role: value for role, value in node.outputs.items() if value in read}
        if outputs or node.write:
            read.update(node.reads())
            is_whole = len(outputs) == len(node.outputs)
            kept.append(node if is_whole else replace(node, outputs=outputs))
    return kept[::-1]

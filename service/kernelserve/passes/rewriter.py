"""Walks a graph from its inputs on, and lets rules replace nodes.

A rule sees a node and all that leads to it, already rewritten. It returns a value to take the
place of the node's result, or None. The nodes that it adds are visited next, so rules compose.
On the way, equal nodes are merged, and those that read only constants leave the graph.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelserve.errors import ServiceError
from kernelserve.ir import shapes, sizes
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.sizes import Size
from kernelserve.ops import ALL_OPERATORS
from kernelserve.wire import to_array

from .constants import Constant, Deferred, Evaluator, constant, deferred, is_released

# A result that has more elements than its operands by this many is cheaper to make than to keep.
_MOST_GROWTH = 1 << 16

Rewrite: TypeAlias = Callable[["Rewriter", Node], Value | None]


class Rule(NamedTuple):
    operators: Sequence[str]
    rewrite: Rewrite


def rule(*operators: str) -> Callable[[Rewrite], Rule]:
    return lambda rewrite: Rule(operators, rewrite)


def rewrite(graph: Graph, rules: Iterable[Rule], evaluator: Evaluator) -> Graph:
    """The result's constants may be deferred."""
    return Rewriter(graph, rules, evaluator).run()


class Rewriter:
    def __init__(self, graph: Graph, rules: Iterable[Rule], evaluator: Evaluator) -> None:
        self._graph = graph
        self._evaluator = evaluator
        self._rules: dict[str, list[Rewrite]] = {}
        for each in rules:
            for name in each.operators:
                self._rules.setdefault(name, []).append(each.rewrite)
        self._waiting = graph.nodes[::-1]
        self._kept: dict[Node, Hashable] = {}  # each with its key in `_equal`
        self._equal: dict[Hashable, Node] = {}
        self._producers: dict[Value, Node] = {}
        self._replaced: dict[Value, Value] = {}
        self._uses = Counter(value for node in graph.nodes for value in node.reads())
        self._uses.update(graph.outputs.values())
        self._returned = set(graph.outputs.values())
        self._tried: Node | None = None
        self._constants: dict[Hashable, Value] = {}
        self._evaluated: dict[Value, Value] = {}
        self._added = Graph()  # by the rule that is being tried
        self._name = ""

    def run(self) -> Graph:
        while self._waiting:
            self._visit(self._waiting.pop())
        outputs = {name: self._current(value) for name, value in self._graph.outputs.items()}
        return Graph(self._graph.inputs, list(self._kept), outputs)

    # What a rule can ask

    def producer(self, value: Value, *operators: str) -> Node | None:
        """The node whose `out` the value is, if it has one of these operators (or any).

        No rule sees past an output of the graph, whose gradient must count all that reads it.
        """
        node = value.node if isinstance(value, Deferred) else self._producers.get(value)
        if value in self._returned and node is not self._tried and not isinstance(value, Deferred):
            return None
        if node is None or (operators and node.operator.name not in operators):
            return None
        return node if len(node.outputs) == 1 and "out" in node.outputs else None

    def sole(self, value: Value, *operators: str) -> Node | None:
        """As `producer`, if the value is read just once and is not an output of the graph."""
        is_sole = self._uses[value] == 1 and not isinstance(value, Constant)
        return self.producer(value, *operators) if is_sole else None

    def readers(self, value: Value) -> Sequence[Node]:
        """As they were when this walk began. There are none for an output of the graph."""
        return self._readers.get(value, ())

    @cached_property
    def _readers(self) -> dict[Value, list[Node]]:
        return self._graph.users() | {value: [] for value in self._graph.outputs.values()}

    def is_constant(self, value: Value) -> bool:
        return isinstance(value, Constant) and not is_released(value)

    def array(self, value: Value) -> NDArray[Any] | None:
        if isinstance(value, Deferred) and value not in self._evaluated:
            self._evaluated |= self._evaluator.evaluate([value])
        tensor = self._evaluated.get(value, value).constant
        return to_array(tensor) if tensor and not is_released(value) else None

    def number(self, value: Value) -> float | None:
        """The value, if it is a constant of one element."""
        is_single = all(size == 1 for size in value.shape)
        array = self.array(value) if is_single else None
        return None if array is None else float(array.item())

    # What a rule can add. A use that the operator refuses makes the rule fail.

    def add(self, operator: str, **arguments: Any) -> Value:
        """Takes inputs and attributes alike by name, and leaves out those that are None."""
        inputs, attrs = {}, {}
        for name, given in arguments.items():
            if isinstance(given, Value | list):
                inputs[name] = (given,) if isinstance(given, Value) else tuple(given)
            elif given is not None:
                attrs[name] = given
        names = {"out": f"{self._name}/{operator}"}
        return self._added.add(ALL_OPERATORS[operator], inputs, attrs, names, self._name).out

    def amend(self, node: Node, **changes: Any) -> Value:
        """A node like this one, and with its name."""
        inputs = {role: list(values) for role, values in node.inputs.items()}
        result = self.add(node.operator.name, **{**inputs, **node.attrs, **changes})
        self._added.nodes[-1] = replace(self._added.nodes[-1], name=node.name)
        return result

    def scalar(self, number: float) -> Value:
        return self._current(constant(f"{number:g}", np.array(number, np.float32)))

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        return self._shaped("reshape", x, tuple(shape))

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        return self._shaped("broadcast_to", x, tuple(shape))

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        return self.add("transpose", x=x, axes=tuple(axes), out_dtype=x.dtype)

    def _shaped(self, operator: str, x: Value, shape: shapes.Shape) -> Value:
        if x.shape == shape:
            return x
        if not all(map(sizes.can_evaluate, shape)):
            raise ServiceError("shape_mismatch", f"{list(shape)} cannot be worked out")
        return self.add(operator, x=x, shape=shape, out_dtype=x.dtype)

    # The walk

    def _visit(self, node: Node) -> None:
        inputs = {role: tuple(map(self._current, values)) for role, values in node.inputs.items()}
        if inputs != node.inputs:
            node = replace(node, inputs=inputs)
        if not any(self._uses[value] for value in node.outputs.values()):
            self._drop(node)
            return
        # By their text, since 0.0 == -0.0
        attrs = sorted((name, repr(v) if name == "code" else v) for name, v in node.attrs.items())
        key = (node.operator, *sorted(inputs.items()), *attrs, *node.outputs)
        if twin := self._equal.get(key):
            self._replace(node, twin.outputs.values())
            return
        if _is_foldable(node):
            self._replace(node, map(self._current, deferred(node).values()))
            return
        self._kept[node], self._equal[key] = key, node
        self._producers |= dict.fromkeys(node.outputs.values(), node)
        if list(node.outputs) == ["out"]:
            self._try_rules(node)

    def _try_rules(self, node: Node) -> None:
        self._tried, self._name, added = node, node.name, self._added.nodes
        for each in self._rules.get(node.operator.name, ()):
            added.clear()
            try:
                result = each(self, node)
            except ServiceError:
                continue
            # A constant of one element may have raised the rank, which rules need not look for.
            if result and not shapes.differ(result.shape, node.out.shape):
                assert result.dtype == node.out.dtype, f"{each.__name__} changed {node}"
                self._uses.update(value for new in added for value in new.reads())
                self._waiting += reversed(added)
                self._replace(node, [result])
                return

    def _current(self, value: Value) -> Value:
        while value in self._replaced:
            value = self._replaced[value]
        if isinstance(value, Constant):
            return self._constants.setdefault(value.origin, value)
        return value

    def _replace(self, node: Node, results: Iterable[Value]) -> None:
        for old, new in zip(node.outputs.values(), results, strict=True):
            self._replaced[old] = new
            if old in self._returned:
                self._returned.add(new)
            self._uses[new] += self._uses.pop(old, 0)
        self._drop(node)

    def _drop(self, node: Node) -> None:
        """Along with whatever only it needed."""
        unused = [node]
        while unused:
            node = unused.pop()
            self._equal.pop(self._kept.pop(node, None), None)
            for value in node.reads():
                self._uses[value] -= 1
                source = self._producers.get(value)
                if source and not any(self._uses[each] for each in source.outputs.values()):
                    unused.append(source)


def _is_foldable(node: Node) -> bool:
    if not all(isinstance(value, Constant) for value in node.reads()):
        return False
    lists = [value.shape for value in node.outputs.values()]
    lists += (each for each in node.attrs.values() if isinstance(each, tuple))
    if any(isinstance(size, sizes.Symbolic) for each in lists for size in each):
        return False
    made, read = (
        sum(math.prod(value.shape) for value in values)
        for values in (node.outputs.values(), node.reads())
    )
    return not sizes.exceeds(made - read, _MOST_GROWTH)

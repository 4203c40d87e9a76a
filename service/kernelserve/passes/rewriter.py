"""Walks a graph from its inputs on, and lets rules replace nodes.

A rule sees a node and all that leads to it, already rewritten. It returns a value to take the
place of the node's result, or None. The nodes that it adds are visited next, so rules compose.
On the way, equal nodes are merged, and those that read only constants leave the graph. Sealed nodes
are left as they are.

Every walk ends, whatever the rules do. A node remembers the rules that led to it, and the rank of
the node that each last replaced. It is offered to such a rule only if its own rank is lower. So
each rewrite lowers one of finitely many ranks and raises none, and ranks cannot fall for ever.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelserve.errors import ServiceError
from kernelserve.interruption import check_interrupted
from kernelserve.ir import shapes, sizes
from kernelserve.ir.emitter import Emitter
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.types import TensorType
from kernelserve.ops import ALL_OPERATORS
from kernelserve.wire import to_array

from .constants import Constant, Deferred, Evaluator, Held, constant, deferred, is_released

# A result that has more elements than its operands by this many is cheaper to make than to keep.
_MOST_GROWTH = 1 << 16
# For each node that a walk starts with. Ending is not enough: a load must take linear time.
_MOST_REWRITES = 64

Rewrite: TypeAlias = Callable[["Rewriter", Node], Value | None]
# How far each of a node's operands is from the graph's inputs, the farthest first. It falls when
# an operand is dropped, or gives way to any number of nearer ones.
_Rank: TypeAlias = list[int]
_History: TypeAlias = Mapping[Rewrite, _Rank]


# Stands among a graph's operators if it has constants or numbers whose values rules can see.
CONSTANTS = "constants"


class Rule(NamedTuple):
    operators: Sequence[str]  # whose nodes it is offered
    rewrite: Rewrite
    needs: Sequence[str]  # if there are any, it is tried only on a graph that has one of them

    def may_apply(self, present: Set[str]) -> bool:
        return not present.isdisjoint(self.operators) and self.is_enabled(present)

    def is_enabled(self, present: Set[str]) -> bool:
        return not self.needs or not present.isdisjoint(self.needs)


def rule(*operators: str, needs: Sequence[str] = ()) -> Callable[[Rewrite], Rule]:
    return lambda rewrite: Rule(operators, rewrite, needs)


def contents(graph: Graph) -> set[str]:
    """The operators of the nodes that rules can see, and perhaps CONSTANTS."""
    nodes = [node for node in graph.nodes if not node.is_sealed]
    present = {node.operator.name for node in nodes}
    read = (value for node in nodes for value in node.reads())
    has_constants = "formula" in present or any(isinstance(value, Constant) for value in read)
    return present | {CONSTANTS} if has_constants else present


def rewrite(graph: Graph, rules: Iterable[Rule], evaluator: Evaluator) -> Graph:
    """The graph after one walk of the rules. Its constants may be deferred."""
    return Rewriter(graph, rules, evaluator).run()


class Rewriter(Emitter):
    def __init__(self, graph: Graph, rules: Iterable[Rule], evaluator: Evaluator) -> None:
        super().__init__(Graph(), ALL_OPERATORS, "")  # for the nodes of the rule being tried
        self._source = graph
        self._evaluator = evaluator
        self._rules: dict[str, list[Rewrite]] = {}
        present = contents(graph)
        for each in rules:
            for name in each.operators if each.is_enabled(present) else ():
                self._rules.setdefault(name, []).append(each.rewrite)
        self._waiting: list[tuple[Node, _History]] = [(node, {}) for node in reversed(graph.nodes)]
        self._rewrites_left = _MOST_REWRITES * len(graph.nodes)
        self._depths: dict[Value, int] = {}
        self._kept: dict[Node, Hashable] = {}  # each with its key in `_equal`
        self._equal: dict[Hashable, Node] = {}
        self._producers: dict[Value, Node] = {}
        self._replaced: dict[Value, Value] = {}
        self._uses = graph.uses()
        self._returned = set(graph.outputs.values())
        self._tried: Node  # the one that rules are being offered
        self._constants: dict[Hashable, Value] = {}
        self.readings: dict[Node, tuple[str | None, Sequence[Value]]] = {}  # `patterns.reading`'s
        self._evaluated: dict[Value, Value] = {}

    def run(self) -> Graph:
        while self._waiting:
            self._visit(*self._waiting.pop())
        if self._rewrites_left < 0:
            message = "the rewrite limit was reached, so a model runs with fewer fusions"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        outputs = {name: self._current(value) for name, value in self._source.outputs.items()}
        return Graph(self._source.inputs, list(self._kept), outputs)

    # What a rule can ask

    def producer(self, value: Value, *operators: str) -> Node | None:
        """The node whose `out` the value is, if it has one of these operators (or any).

        No rule sees past an output of the graph, whose gradient must count all that reads it.
        """
        node = value.node if isinstance(value, Deferred) else self._producers.get(value)
        if value in self._returned and node is not self._tried and not isinstance(value, Deferred):
            return None
        if node is None or node.is_sealed or (operators and node.operator.name not in operators):
            return None
        return node if len(node.outputs) == 1 and "out" in node.outputs else None

    def sole(self, value: Value, *operators: str) -> Node | None:
        """As `producer`, if the value is read just once and is not an output of the graph."""
        is_sole = self._uses[value] == 1 and not isinstance(value, Constant)
        return self.producer(value, *operators) if is_sole else None

    def readers(self, value: Value) -> Sequence[Node]:
        """The value's readers when this walk began. There are none for an output of the graph."""
        return self._readers.get(value, ())

    @cached_property
    def _readers(self) -> dict[Value, list[Node]]:
        return self._source.users() | {value: [] for value in self._source.outputs.values()}

    def is_input(self, value: Value) -> bool:
        return value in self._source.inputs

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

    # What a rule can add, beside what any emitter can. A use that the operator refuses makes the
    # rule fail. A new node gets the name and the step of the one that the rule was offered.

    def amend(self, node: Node, **changes: Any) -> Value:
        """A node like this one, with its name and its step."""
        inputs = {role: list(values) for role, values in node.inputs.items()}
        self.name, self.step = node.name, node.step
        result = self.add(node.operator.name, **{**inputs, **node.attrs, **changes})
        self.name, self.step = self._tried.name, self._tried.step
        return result

    def scalar(self, number: float) -> Value:
        return self._current(constant(f"{number:g}", np.array(number, np.float32)))

    # The walk

    def _visit(self, node: Node, history: _History) -> None:
        check_interrupted()
        reads = list(node.reads())
        if (current := list(map(self._current, reads))) != reads:
            node = node.reading(dict(zip(reads, current, strict=True)))
        if not any(map(self._uses.get, node.outputs.values())) and not node.write:
            self._drop(node)
            return
        key = node if node.is_sealed or node.operator.is_random else _key(node)
        if twin := self._equal.get(key):
            self._replace(node, twin.outputs.values())
            return
        if not node.is_sealed and {*map(type, current)} <= {Held, Deferred} and _is_foldable(node):
            self._replace(node, map(self._current, deferred(node).values()))
            return
        self._kept[node], self._equal[key] = key, node
        rank = sorted([self._depths.get(value, 0) for value in current], reverse=True)
        for value in node.outputs.values():
            self._producers[value], self._depths[value] = node, rank[0] + 1 if rank else 1
        has_rules = node.operator.name in self._rules and not node.is_sealed
        if has_rules and list(node.outputs) == ["out"] and self._rewrites_left >= 0:
            self._try_rules(node, rank, history)

    def _try_rules(self, node: Node, rank: _Rank, history: _History) -> None:
        self._tried, added = node, self.graph.nodes
        for each in self._rules[node.operator.name]:
            if each in history and rank >= history[each]:
                continue
            added.clear()
            self.name, self.step = node.name, node.step
            try:
                result = each(self, node)
            except ServiceError:
                continue
            if result and _can_stand_for(result, node.out):
                self._uses.update(value for new in added for value in new.reads())
                history = {**history, each: rank}
                self._waiting += ((new, history) for new in reversed(added))
                self._rewrites_left -= 1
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
        """Removes the node, and whatever only it needed."""
        unused = [node]
        while unused:
            node = unused.pop()
            self._equal.pop(self._kept.pop(node, None), None)
            for value in node.reads():
                self._uses[value] -= 1
                source = self._producers.get(value)
                if source and not any(self._uses[each] for each in source.outputs.values()):
                    unused.append(source)


def _key(node: Node) -> Hashable:
    """Equal for nodes that compute the same. Code is compared as text, since 0.0 == -0.0."""
    attrs = {**node.attrs, "code": repr(node.attrs["code"])} if "code" in node.attrs else node.attrs
    return node.operator, frozenset(node.inputs.items()), frozenset(attrs.items()), *node.outputs


def _can_stand_for(new: Value, old: Value) -> bool:
    """Rules need not look out for an operand of one element that raises the rank, or for a bare
    number, which would leave the dtype of later results to the other operands."""
    is_bare = isinstance(new.type, TensorType) and new.type.bare
    return new.dtype == old.dtype and not is_bare and not shapes.differ(new.shape, old.shape)


def _is_foldable(node: Node) -> bool:
    """The node must read only constants."""
    if not node.is_foldable or any(map(is_released, node.reads())):
        return False
    made, read = (
        sum(math.prod(value.shape) for value in values)
        for values in (node.outputs.values(), node.reads())
    )
    return not sizes.exceeds(made - read, _MOST_GROWTH)

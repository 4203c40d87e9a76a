"""Cuts a model into parts wherever a size or a branch depends on data.

A part computes the numbers that some steps are waiting for. Those steps are then converted with
each size as a new dimension, so one graph serves all its values. A branch or an axis is taken by
its value.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.shapes import Shape
from kernelserve.ir.sizes import NeedsSizes

from . import lengths
from .builder import Builder, is_concrete
from .conversion import Conversion, Converted, Names
from .errors import Causes, invalid
from .measures import Finding, Measures, Reading, Unmeasured
from .reader import Block, Step
from .signatures import signature_of
from .tensors import Tensors
from .terms import Term

_WAITING = Converted(None)


class WrittenPart(NamedTuple):
    """An unfused graph. If more follows, its outputs are those of `cut`, and else the call's."""

    graph: Graph
    cut: Cut | None


@dataclass(frozen=True, eq=False)
class Cut:
    """A conversion that has stopped, and can go on in any number of ways."""

    block: Block  # whose outputs are the call's
    inputs: Mapping[str, Term]
    tensors: Tensors
    builder: Builder  # which has all the nodes so far, whether they have run or not
    done: Mapping[Step, list[Converted]]
    entered: Mapping[Step, Block]  # the branch that an If took, or the steps that define a step
    held: frozenset[Value]  # the results of earlier parts that later ones may read

    @classmethod
    def first(
        cls,
        block: Block,
        ports: Mapping[str, tuple[str, Shape]],
        outputs: Sequence[str],
        tensors: Tensors,
        builder: Builder,
    ) -> Cut:
        builder.measures = Measures(guesses=False)
        inputs = {name: builder.input(name, *port, None) for name, port in ports.items()}
        return cls(_pruned(block, outputs), inputs, tensors, builder, {}, {}, frozenset())

    @property
    def readings(self) -> list[Reading]:
        assert self.builder.measures
        return list(self.builder.measures.readings.values())

    def following(
        self, findings: Sequence[Finding], dims: Mapping[str, int] | None = None
    ) -> WrittenPart:
        """The next part, given a finding for each reading. With `dims` it is for those sizes alone.
        Without, it raises NeedsSizes if it cannot be for any."""
        try:
            conversion = _PartConversion(self, findings, dims, self.builder.floors)
            if (floors := conversion.floors) != self.builder.floors:  # which make sizes simpler
                conversion = _PartConversion(self, findings, dims, floors)
            return conversion.part()
        except NeedsSizes:
            if dims is None:
                raise
            raise ServiceError("invalid_value", "a shape in the model cannot be found") from None
        except ServiceError as error:  # the model has loaded, so the call is at fault
            code = "invalid_value" if error.code == "invalid_model" else error.code
            raise ServiceError(code, error.message) from None


class _PartConversion(Conversion):
    """Converts each step that is not done yet, unless it has to wait. It stops at a fault."""

    def __init__(
        self,
        cut: Cut,
        findings: Sequence[Finding],
        dims: Mapping[str, int] | None,
        floors: Mapping[str, int],
    ) -> None:
        assert cut.builder.measures
        self._measures = cut.builder.measures.after(findings, dims)
        super().__init__({}, cut.tensors, cut.builder.fork(self._measures, floors), Causes())
        self._cut = cut
        self._done, self._entered = dict(cut.done), dict(cut.entered)
        self._own: dict[Term, Term] = {}
        self._live: list[Term] = []  # that a later part's steps will read
        self._names.update((name, Converted(term)) for name, term in cut.inputs.items())
        self._block(cut.block, self._names)

    @property
    def floors(self) -> Mapping[str, int]:
        return self._builder.floors

    def part(self) -> WrittenPart:
        builder, cut, outputs = self._builder, self._cut, self._cut.block.outputs
        if all(map(self.term, outputs)):
            results = {}
            for name in outputs:
                builder.node_name, builder.outputs = name, [name]
                results[name] = builder.value(self._term(name, self._names))
            return WrittenPart(self._graph(results), None)

        if not (readings := self._measures.readings.values()):
            raise invalid("its steps wait for each other")
        read = [each.found_in.value for each in readings]
        live = [*self._live, *filter(None, map(self.term, outputs))]
        values = [x.value for x in live if x.value and x.entries is None]
        made = self._computable(self._trace([*read, *values], cut.held)[0])
        _, held = self._trace(values, {*cut.held, *made})
        if not all(sizes.can_evaluate(size) for x in (*values, *held) for size in x.shape):
            raise NeedsSizes
        returned = dict.fromkeys((*read, *filter(held.__contains__, made)))
        graph = self._graph({str(index): value for index, value in enumerate(returned)})
        later = replace(
            cut, builder=builder, done=self._done, entered=self._entered, held=frozenset(held)
        )
        return WrittenPart(graph, later)

    def _computable(self, nodes: Iterable[Node]) -> list[Value]:
        """The results that need no size which is yet to be read. Computing them now leaves less to
        the later parts, whose sizes change more often. A constant is not among them, since the
        passes of the part that reads a weight must see how it is made."""
        unread, waiting, results = self._unread(), set[Value](), list[Value]()
        for node in nodes:
            if waiting.isdisjoint(node.reads()) and unread.isdisjoint(node.dimensions()):
                results += (v for v in node.outputs.values() if not self._builder.is_fixed(v))
            else:
                waiting.update(node.outputs.values())
        return results

    def _unread(self) -> set[str]:
        return {each.dimension for each in self._measures.readings.values()}

    def _graph(self, outputs: dict[str, Value]) -> Graph:
        builder = self._builder
        given = [*builder.graph.inputs, *self._cut.held]
        nodes, read = self._trace(outputs.values(), set(given))
        inputs: dict[Value, tuple[int, ...]] = {value: (feed,) for feed, value in enumerate(read)}
        if self._measures.dims is not None:
            return Graph(inputs, nodes, outputs)
        longest = lengths.longest(builder.graph.nodes).items()
        guards = builder.guards().union(most - sizes.named(name) for name, most in longest)
        unread = self._unread()
        known = frozenset(each for each in guards if unread.isdisjoint(sizes.names_in(each)))
        return Graph(inputs, nodes, outputs, known)

    def _trace(
        self, wanted: Iterable[Value], at_hand: Container[Value]
    ) -> tuple[list[Node], dict[Value, None]]:
        """The nodes that compute these values, and those that they take from `at_hand`."""
        needed, nodes = dict.fromkeys(wanted), []
        for node in reversed(self._builder.graph.nodes):
            if outputs := {
                role: v for role, v in node.outputs.items() if v in needed and v not in at_hand
            }:
                needed |= dict.fromkeys(node.reads())
                is_split = any(each in at_hand for each in node.outputs.values())
                nodes.append(replace(node, outputs=outputs) if is_split else node)
        return nodes[::-1], dict.fromkeys(filter(at_hand.__contains__, needed))

    def _step(self, step: Step, names: Names) -> list[Converted]:
        if step in self._done:
            return self._done[step]
        try:
            if step not in self._entered:
                if any(names.get(name) == _WAITING for name in step.inputs):
                    raise Unmeasured
                inputs = [self._find(x, step.place, names) if x else None for x in step.inputs]
                if step.operator != "If" and not step.call:
                    return self._converted(step, inputs)
                enter = self._definition if step.call else self._taken
                self._entered[step] = enter(step, inputs)
        except Unmeasured:
            read = (names.get(name, _WAITING).term for name in step.reads())
            self._live += (term for term in read if isinstance(term, Term))
            return [_WAITING] * len(step.outputs)
        except ServiceError as error:
            raise error.within(step.place) from None
        return self._results(self._entered[step], step, names)

    def _converted(self, step: Step, inputs: Sequence[Converted | None]) -> list[Converted]:
        # All at once, so that a slice's start and end take one cut.
        for index, kind in signature_of(step.operator, step.opset).reads.items():
            if index < len(inputs) and (x := inputs[index]) and isinstance(x.term, Term):
                is_size = kind == "sizes" or (step.operator == "Range" and index < 2)
                with suppress(Unmeasured):
                    if is_size and not x.term.is_float:
                        self._builder.sizes(x.term)
                    elif kind == "numbers":
                        self._builder.numbers(x.term)
        self._measures.has_counted = False
        terms = self._convert(step, inputs)
        self._done[step] = results = [Converted(term) for term in terms]
        if not self._measures.has_counted:
            return results
        self._live += filter(None, terms)
        return [_WAITING] * len(results)

    def _note_shape_tensors(self, result: Converted) -> None:
        """It has none, since it can read any tensor."""

    def _term(self, name: str, names: Names) -> Term:
        term = self._find(name, name, names).term
        assert isinstance(term, Term)
        return term

    def _find(self, name: str, place: str, names: Names) -> Converted:
        """A copy, since a term notes its node, and other conversions go on from the same cut."""
        if not isinstance(term := super()._find(name, place, names).term, Term):
            self._causes.check()
            return _WAITING
        if term not in self._own:
            own = self._own[term] = self._copy(term)
            self._own[own] = own
        return Converted(self._own[term])

    def _copy(self, x: Term) -> Term:
        fixed = self._measures.fixed
        if self._measures.dims is None:
            return replace(x)
        if x.entries is not None and not is_concrete(flat := list(x.entries.flat)):
            entries = np.array(list(map(fixed, flat)), object).reshape(x.entries.shape)
            return self._builder.known(entries, x.dtype)
        return self._builder.reshape(replace(x), list(map(fixed, x.shape)))


def _pruned(block: Block, outputs: Sequence[str]) -> Block:
    """With only the steps that these outputs need, since another might wait for a cut."""
    needed, steps = set(outputs), []
    for step in reversed(block.steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.reads())
            steps.append(step)
    return Block(block.constants, steps[::-1], list(outputs), [])

"""Binds a program: its steps once, and its inputs on each call."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec

from kernelserve.errors import ServiceError
from kernelserve.formats.program import GRADIENTS, RUN_MODEL, Program, Step
from kernelserve.formats.steps import (
    BoundStep,
    Fed,
    Inline,
    Name,
    Source,
    Unnamed,
    program_graph,
    step_name,
)
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph
from kernelserve.ir.types import TensorType
from kernelserve.lowering.planner import Prepared
from kernelserve.ops import OPERATORS, find_operator
from kernelserve.passes import Runnable, prepared
from kernelserve.passes.fold import find_folds
from kernelserve.passes.precision import settled
from kernelserve.passes.prune import prune
from kernelserve.wire import Ref, Sparse, Tensor, TensorSpec, brief

from . import literals, ports
from .binding import Binding, Bound
from .composing import Composition, Library, Part, gradients_step, model_step
from .graphs import Graphs
from .key import ProgramKey

# A longer value that is written in a step is not folded, since each call would compare all of it.
_LONGEST_FOLDED_LITERAL = 64 << 10
_NODES_PER_DIFFERENTIATED_STEP = 6  # roughly


class _Call(NamedTuple):
    """What a call's graph is made from, beyond its key."""

    binding: Binding
    models: Mapping[int, Inline]
    literals: Set[int]


class BoundProgram:
    """`binding` holds the values that are written in the steps, and those that `fixed` names."""

    def __init__(
        self,
        program: Program,
        binding: Binding,
        library: Library,
        fixed: Mapping[str, int] = {},
        revision: str | None = None,
        precision: str = "float32",
    ) -> None:
        if len(program.steps) > (most := binding.settings.max_steps):
            message = f"the program has {len(program.steps)} steps, and max_steps is {most}"
            raise ServiceError("too_large", message)
        if not program.steps:
            raise ServiceError("invalid_program", "a program needs at least one step")
        self.signature = program.signature
        self.outputs = program.outputs
        self.binding = binding
        self._library = library
        self._fixed = fixed
        self._revisions = (revision,) if revision else ()
        # What its steps ask for, and `settled` grants where it gains.
        self._rounding = () if precision == "float32" else (("precision", precision),)
        self._unnamed: dict[Unnamed, Any] = {}
        self.steps = tuple(self._step(index, step) for index, step in enumerate(program.steps))
        self._model_steps = [n for n, step in enumerate(self.steps) if step.op == RUN_MODEL]
        self._gradient_steps = [step for step in self.steps if step.op == GRADIENTS]
        self._digest = hashlib.sha256(msgspec.msgpack.encode((self.steps, binding.feeds))).digest()
        # A graph that holds a model's weights must be where the model's end can reach it.
        self._graphs = library.graphs if self._model_steps else Graphs[Runnable](1)
        # What a call gets for the inputs that it does not give itself.
        self.defaults = dict(sorted(program.inputs.items()))

    def bind(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> Bound:
        key, call, whole = self._bind(inputs, outputs)
        prepare = partial(self._prepare, key, call)
        steps = whole.steps * (_NODES_PER_DIFFERENTIATED_STEP if whole.gradients else 1)
        return Bound(call.binding, key, dict(key.dims), steps, prepare, whole.imported)

    def graph_for_any_size(self, inputs: Mapping[str, Any]) -> Graph:
        key, call, _ = self._bind(inputs, self.outputs)
        return self._for_any_size(key, call).prepared.graph

    def join(
        self, whole: Composition, given: Mapping[str, Fed | None]
    ) -> tuple[int, dict[Name, Fed], dict[int, Inline]]:
        """Binds this as a step of another program, which gives some of its inputs. Returns where
        its own feeds start, its other inputs, and its models."""
        offset, parts = whole.binding.extend(self.binding), self._find_models()
        whole.steps += len(self.steps)
        whole.literals.update(offset + feed for feed in self._literals)
        defaults = {name: value for name, value in self.defaults.items() if name not in given}
        fed = self._feed(whole, defaults, parts, offset)
        return offset, fed, self._enter(whole, parts, {**fed, **given})

    def own_values(self) -> list[Any]:
        """Those that every call binds anew."""
        return [*self.defaults.values(), *self._unnamed.values()]

    def free_names(self) -> list[str]:
        """Those that the steps read, and that only a call can give."""
        known = {*self._fixed, *self.defaults, *self._results}
        read = (name for step in self.steps for name in _names(step) if isinstance(name, str))
        return [name for name in dict.fromkeys(read) if name not in known]

    def _bind(
        self, inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> tuple[ProgramKey, _Call, Composition]:
        binding, parts = self.binding.copy(), self._find_models()
        whole = Composition(binding, len(self.steps))
        fed = self._feed(whole, {**self.defaults, **inputs}, parts, 0)
        binding.check_found()

        dims: dict[str, int] = {}
        for name, declared in self.signature.items():
            if name not in fed:
                message = f"the input {brief(name)} is required: {declared}"
                raise ServiceError("missing_input", message)
            ports.match(name, declared, *binding.form(fed[name]), dims)
        if models := self._enter(whole, parts, fed):
            binding.check_found()
        key = ProgramKey(
            self._digest,
            tuple(binding.feeds[len(self.binding.feeds) :]),
            tuple(fed.items()),
            tuple(outputs),
            tuple(dims.items()),
            tuple(binding.constants)
            if models or self._rounding or self._can_fold(fed, binding)
            else (),
            (*self._revisions, *whole.revisions),
            tuple(whole.values),
        )
        return key, _Call(binding, models, whole.literals), whole

    def _feed(
        self, whole: Composition, values: Mapping[str, Any], parts: Mapping[int, Part], offset: int
    ) -> dict[Name, Fed]:
        fed: dict[Name, Fed] = {name: offset + feed for name, feed in self._fixed.items()}
        dtypes = {
            source: dtype
            for index, part in parts.items()
            for role, (source,) in self.steps[index].inputs
            if (dtype := part.dtype_of(role))
        }
        name: Name
        try:
            for name in sorted(values):
                if type(value := values[name]) is Ref:
                    fed[name] = whole.resident(value)
                else:
                    fed[name] = self._input(whole, name, value, dtypes.get(name))
            for name, value in self._unnamed.items():
                fed[name] = self._input(whole, name, value, dtypes.get(name))
        except ServiceError as error:
            place = f"input {brief(name)}" if isinstance(name, str) else name.place
            raise error.within(place) from None
        if self._gradient_steps:
            whole.count_gradients(len(self._gradient_steps))
            self._check_variables(whole.binding, fed)
        return fed

    def _check_variables(self, binding: Binding, fed: Mapping[Name, Fed]) -> None:
        """Any other tensor that is written among `values` is one that no step reads."""
        for name in (each for step in self._gradient_steps for each in _names(step)):
            if isinstance(name, Unnamed) and fed[name] not in binding.variables:
                binding.check_found()
                message = "must be a name or a variable. Name this tensor in the program's inputs."
                raise ServiceError("invalid_program", message).within(name.place)

    def _find_models(self) -> dict[int, Part]:
        """On each call, since a name may have passed to another revision."""
        parts = {}
        for index in self._model_steps:
            try:
                parts[index] = self._library.find(str(dict(self.steps[index].attrs)["model"]))
            except ServiceError as error:
                raise error.within(step_name(index, RUN_MODEL)) from None
        return parts

    def _enter(
        self, whole: Composition, parts: Mapping[int, Part], fed: Mapping[Any, Fed | None]
    ) -> dict[int, Inline]:
        models = {}
        for index, part in parts.items():
            given = {role: fed.get(source) for role, (source,) in self.steps[index].inputs}
            try:
                models[index] = whole.add(part, given)
            except ServiceError as error:
                raise error.within(step_name(index, RUN_MODEL)) from None
        return models

    def _prepare(self, key: ProgramKey, call: _Call) -> Runnable:
        try:
            return self._for_any_size(key, call)
        except ServiceError:
            if not key.dims:
                raise
        # A model may need this call's sizes, and an error should name them.
        return self._passes(key, call, call.binding.types(), dict(key.dims))

    def _for_any_size(self, key: ProgramKey, call: _Call) -> Runnable:
        """The graph whose declared inputs have symbolic sizes."""
        feeds, dims = call.binding.types(), {name: sizes.named(name) for name, _ in key.dims}
        for name, fed in key.inputs:
            if isinstance(name, str) and isinstance(fed, int) and name in self.signature:
                given = self.signature[name].shape
                shape = tuple(dims[size] if isinstance(size, str) else size for size in given)
                feeds[fed] = TensorType(feeds[fed].dtype, shape)
        memo = (key._replace(feeds=(), dims=()), *feeds, *dims)
        return self._graphs.get(memo, partial(self._passes, key, call, feeds, dims), key.revisions)

    def _passes(
        self,
        key: ProgramKey,
        call: _Call,
        feeds: Sequence[TensorType],
        dims: Mapping[str, sizes.Size],
    ) -> Runnable:
        source = program_graph(self.steps, feeds, dict(key.inputs), key.outputs, dims, call.models)
        runnable = prepared(source)
        source = runnable.prepared.graph
        graph, resident, own = prune(source), set(key.constants), self._literals | call.literals
        constants = {v for v, held in graph.inputs.items() if held[0] in resident or v.constant}
        written = {value for value, held in graph.inputs.items() if held[0] in own}
        folds = find_folds(graph, constants, written)
        graph = settled(graph, constants | written, constants | folds.keys())
        return runnable._replace(prepared=Prepared(source, graph, folds, "outputs"))

    def _step(self, index: int, step: Step) -> BoundStep:
        place = step_name(index, step.op)
        try:
            if step.op == RUN_MODEL:
                names = {
                    role: value if type(value) is str else self._named(value, f"{place}: {role}")
                    for role, value in step.inputs.items()
                }
                return model_step(names, step.attrs, step.outputs)
            inputs = step.inputs
            if not all(type(value) is str for value in inputs.values()):
                inputs = {
                    role: self._set_apart(value, f"{place}: {role}")
                    for role, value in inputs.items()
                }
            if step.op == GRADIENTS:
                return gradients_step(inputs, step.attrs, step.outputs)
            outputs = tuple(sorted(step.outputs.items()))
            bound = self.binding.step(
                operator := find_operator(step.op), inputs, step.attrs, outputs
            )
            can_round = "precision" in operator.attr_named
            return bound._replace(attrs=bound.attrs + self._rounding) if can_round else bound
        except ServiceError as error:
            raise error.within(place) from None

    def _named(self, value: Any, place: str) -> Unnamed:
        self._unnamed[Unnamed(place)] = value
        return Unnamed(place)

    def _set_apart(self, value: Any, place: str) -> Any:
        """Takes out what may be another tensor by the next call, or gone."""
        if type(value) in (Ref, Sparse):
            return self._named(value, place)
        if type(value) is list and not {Ref, Sparse}.isdisjoint(map(type, value)):
            return [self._set_apart(each, f"{place}[{n}]") for n, each in enumerate(value)]
        return value

    def _input(self, whole: Composition, name: Name, value: Any, dtype: str | None) -> Fed:
        """`dtype` is what a model that reads the value declares."""
        binding = whole.binding
        if type(value) is Ref:
            return whole.resident(value)
        if type(value) in (Tensor, TensorSpec):
            return binding.value(value)
        if isinstance(name, str) and name in self.signature:
            dtype = self.signature[name].dtype
        if dtype and type(value) is not Sparse:
            return binding.value(literals.read_as(value, dtype))
        return binding.value(value, self._whole_dtypes.get(name))

    def _can_fold(self, fed: Mapping[Name, Fed], binding: Binding) -> bool:
        """Otherwise one plan serves whether its weights are resident or not, or only warmed."""
        if not binding.constants:
            return False
        constants = set(binding.constants)
        return any(all(fed.get(name) in constants for name in names) for names in self._first_steps)

    @cached_property
    def _results(self) -> set[str]:
        return {name for step in self.steps for _, name in step.outputs or ()}

    @cached_property
    def _first_steps(self) -> list[list[Name]]:
        """The names that each step reads, for those that read inputs and no results."""
        read = (list(_names(step)) for step in self.steps)
        return [names for names in read if names and self._results.isdisjoint(names)]

    @cached_property
    def _literals(self) -> set[int]:
        return {
            feed
            for feed, buffer in enumerate(self.binding.buffers)
            if isinstance(buffer, bytes | memoryview) and len(buffer) <= _LONGEST_FOLDED_LITERAL
        }

    @cached_property
    def _whole_dtypes(self) -> dict[Source, str | None]:
        """What an undeclared input's whole numbers are read as: int64 if any step takes them as
        indices, and otherwise the dtype that all its readers agree on."""
        dtypes: dict[Source, str | None] = {}
        indices: dict[Source, str | None] = {}
        for step in self.steps:
            if step.op in (RUN_MODEL, GRADIENTS):
                continue
            operator, attrs = OPERATORS[step.op], dict(step.attrs)
            for role, sources in step.inputs:
                whole = literals.whole_dtype(operator, role, attrs)
                for name in sources:
                    dtypes[name] = whole if dtypes.get(name, whole) == whole else None
                    if role in operator.input_named and operator.input_named[role].indices:
                        indices[name] = whole
        return dtypes | indices


def _names(step: BoundStep) -> Iterator[Name]:
    return (
        each for _, sources in step.inputs for each in sources if isinstance(each, str | Unnamed)
    )

"""Binds a program: its steps once, and its inputs on each call."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import msgspec

from kernelserve.errors import ServiceError
from kernelserve.formats.program import Declared, Program, Step
from kernelserve.formats.steps import (
    BoundStep,
    Fed,
    Name,
    Source,
    Unnamed,
    program_graph,
    step_name,
)
from kernelserve.ir import sizes
from kernelserve.ir.types import TensorType
from kernelserve.lowering.planner import Prepared
from kernelserve.ops import OPERATORS, find_operator
from kernelserve.passes.fold import find_folds
from kernelserve.passes.prune import prune
from kernelserve.wire import Ref, Sparse, Tensor, TensorSpec, brief

from . import literals
from .binding import Binding, Bound
from .key import ProgramKey

# A longer value that is written in a step is not folded, since each call would compare all of it.
_LONGEST_FOLDED_LITERAL = 64 << 10


class BoundProgram:
    """`binding` holds the values that are written in the steps, and those that `fixed` names."""

    def __init__(self, program: Program, binding: Binding, fixed: Mapping[str, int] = {}) -> None:
        if len(program.steps) > (most := binding.settings.max_steps):
            message = f"the program has {len(program.steps)} steps, and max_steps is {most}"
            raise ServiceError("too_large", message)
        if not program.steps:
            raise ServiceError("invalid_program", "a program needs at least one step")
        self.signature = program.signature
        self.outputs = program.outputs
        self.binding = binding
        self._fixed = fixed
        self._unnamed: dict[Unnamed, Any] = {}
        self.steps = tuple(self._step(index, step) for index, step in enumerate(program.steps))
        self._digest = hashlib.sha256(msgspec.msgpack.encode((self.steps, binding.feeds))).digest()
        self._prepared: dict[object, Prepared] = {}
        # What a call gets for the inputs that it does not give itself.
        self.defaults = dict(sorted(program.inputs.items()))

    def bind(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> Bound:
        binding, values = self.binding.copy(), {**self.defaults, **inputs}
        fed: dict[Name, Fed] = dict(self._fixed.items())
        name: Name
        try:
            for name in sorted(values):
                value = values[name]
                is_ref = type(value) is Ref
                fed[name] = binding.resident(value) if is_ref else self._input(binding, name, value)
            for name, value in self._unnamed.items():
                fed[name] = self._input(binding, name, value)
        except ServiceError as error:
            place = f"input {brief(name)}" if isinstance(name, str) else name.place
            raise error.within(place) from None
        binding.check_found()

        dims: dict[str, int] = {}
        for name, declared in self.signature.items():
            if name not in fed:
                message = f"the input {brief(name)} is required: {declared}"
                raise ServiceError("missing_input", message)
            _match(name, declared, *binding.form(fed[name]), dims)
        key = ProgramKey(
            self._digest,
            tuple(binding.feeds[len(self.binding.feeds) :]),
            tuple(fed.items()),
            tuple(outputs),
            tuple(dims.items()),
            tuple(binding.constants) if self._can_fold(fed, binding) else (),
        )
        return Bound(binding, key, dims, len(self.steps), partial(self._prepare, key, binding))

    def prepare_for_any_size(self, key: ProgramKey, binding: Binding) -> Prepared:
        """The graph whose declared inputs have symbolic sizes. The latest one is kept."""
        feeds, dims = binding.types(), {name: sizes.named(name) for name, _ in key.dims}
        for name, fed in key.inputs:
            if isinstance(name, str) and isinstance(fed, int) and name in self.signature:
                given = self.signature[name].shape
                shape = tuple(dims[size] if isinstance(size, str) else size for size in given)
                feeds[fed] = TensorType(feeds[fed].dtype, shape)
        memo = (*feeds, key.inputs, key.outputs, key.constants)
        if (prepared := self._prepared.get(memo)) is None:
            prepared = self._passes(key, feeds, dims)
            self._prepared = {memo: prepared}
        return prepared

    def own_values(self) -> list[Any]:
        """Those that every call binds anew."""
        return [*self.defaults.values(), *self._unnamed.values()]

    def free_names(self) -> list[str]:
        """Those that the steps read, and that only a call can give."""
        known = {*self._fixed, *self.defaults, *self._results}
        read = (name for step in self.steps for name in _names(step) if isinstance(name, str))
        return [name for name in dict.fromkeys(read) if name not in known]

    def _prepare(self, key: ProgramKey, binding: Binding) -> Prepared:
        try:
            return self.prepare_for_any_size(key, binding)
        except ServiceError:
            if not key.dims:
                raise
        return self._passes(key, binding.types(), dict(key.dims))  # to name this call's sizes

    def _passes(
        self, key: ProgramKey, feeds: Sequence[TensorType], dims: Mapping[str, sizes.Size]
    ) -> Prepared:
        source = program_graph(self.steps, feeds, dict(key.inputs), key.outputs, dims)
        graph, resident = prune(source), set(key.constants)
        constants = {value for value, held in graph.inputs.items() if held[0] in resident}
        written = {value for value, held in graph.inputs.items() if held[0] in self._literals}
        return Prepared(source, graph, find_folds(graph, constants, written), "outputs")

    def _step(self, index: int, step: Step) -> BoundStep:
        try:
            operator, inputs = find_operator(step.op), step.inputs
            if not all(type(value) is str for value in inputs.values()):
                place = step_name(index, step.op)
                inputs = {
                    role: self._set_apart(value, f"{place}: {role}")
                    for role, value in inputs.items()
                }
            outputs = tuple(sorted(step.outputs.items()))
            return self.binding.step(operator, inputs, step.attrs, outputs)
        except ServiceError as error:
            raise error.within(step_name(index, step.op)) from None

    def _set_apart(self, value: Any, place: str) -> Any:
        """Takes out what may be another tensor by the next call, or gone."""
        if type(value) in (Ref, Sparse):
            self._unnamed[Unnamed(place)] = value
            return Unnamed(place)
        if type(value) is list and not {Ref, Sparse}.isdisjoint(map(type, value)):
            return [self._set_apart(each, f"{place}[{n}]") for n, each in enumerate(value)]
        return value

    def _input(self, binding: Binding, name: Name, value: Any) -> Fed:
        if type(value) in (Tensor, TensorSpec, Ref):
            return binding.value(value)
        if type(value) is not Sparse and isinstance(name, str) and name in self.signature:
            return binding.value(literals.read_as(value, self.signature[name].dtype))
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


def _match(
    name: str, declared: Declared, dtype: str, shape: tuple[int, ...], dims: dict[str, int]
) -> None:
    """Checks an input against its declaration, and notes in `dims` the sizes that it gives."""
    known = {entry: dims[entry] for entry in declared.shape if entry in dims}
    if dtype == declared.dtype and len(shape) == len(declared.shape):
        expected = tuple(
            dims.setdefault(entry, size) if isinstance(entry, str) else entry
            for entry, size in zip(declared.shape, shape, strict=True)
        )
        if expected == shape:
            return
    given = ", ".join(f"{entry} = {size}" for entry, size in known.items())
    raise ServiceError(
        "shape_mismatch" if dtype == declared.dtype else "dtype_mismatch",
        f"the input {brief(name)} must be {declared}{given and f' with {given}'}, "
        f"but is {dtype} {list(shape)}",
    )

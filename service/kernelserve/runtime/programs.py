"""Binds a program: its steps once, and its inputs on each call."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.messages import Declared, Program
from kernelserve.ops import OPERATORS
from kernelserve.wire import brief

from . import literals
from .binding import Binding, find_operator
from .key import KeyStep, PlanKey, Source, SparseFeeds, Steps, place_of


class BoundProgram:
    """Steps whose own values are in `binding`. `fixed` are names that a caller need not give."""

    def __init__(
        self, program: Program, binding: Binding, max_steps: int, fixed: Mapping[str, Source] = {}
    ) -> None:
        if len(program.steps) > max_steps:
            message = f"the program has {len(program.steps)} steps, and max_steps is {max_steps}"
            raise ServiceError("too_large", message)
        if not program.steps:
            raise ServiceError("invalid_program", "a program needs at least one step")
        self.program = program
        self._binding = binding
        self._fixed = tuple(fixed.items())
        self._steps = Steps(map(self._step, range(len(program.steps))))

    def bind(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> tuple[Binding, PlanKey]:
        binding, signature = self._binding.copy(), self.program.signature
        sources: dict[str, Source] = {}
        for name in sorted(inputs):
            try:
                sources[name] = self._input(binding, name, inputs[name])
            except ServiceError as error:
                raise error.within(f"input {brief(name)}") from None
        binding.check_found()

        dims: dict[str, int] = {}
        for name, declared in signature.items():
            if name not in sources:
                message = f"the input {brief(name)} is required: {_spelt(declared)}"
                raise ServiceError("missing_input", message)
            _match(name, declared, *_form(binding, sources[name]), dims)
        named = (*self._fixed, *sources.items())
        feeds = tuple(binding.feeds)
        return binding, PlanKey(feeds, self._steps, named, tuple(outputs), tuple(dims.items()))

    def _step(self, index: int) -> KeyStep:
        step = self.program.steps[index]
        try:
            operator = find_operator(step.op)
            outputs = tuple(sorted(step.outputs.items()))
            return self._binding.step(operator, step.inputs, step.attrs, outputs)
        except ServiceError as error:
            raise error.within(place_of(step.op[:40], index)) from None

    def _input(self, binding: Binding, name: str, value: Any) -> Source:
        if isinstance(value, str):
            raise ServiceError("invalid_tensor", "must be a value, not a string")
        if not isinstance(value, list | int | float):
            return binding.value(value)
        if declared := self.program.signature.get(name):
            return binding.value(literals.read_as(value, declared.dtype))
        return binding.value(value, indices=self._holds_indices(name))

    def _holds_indices(self, name: str) -> bool:
        return any(
            name in sources and OPERATORS[step.op].input_named[role].indices
            for step in self._steps
            for role, sources in step.inputs
        )


def check_names(code: str, kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise unknown_name(code, kind, name, known)


def _form(binding: Binding, source: Source) -> tuple[str, tuple[int, ...]]:
    assert not isinstance(source, str)
    if isinstance(source, SparseFeeds):
        dtype, shape = binding.feeds[source.values]
        return dtype, (source.height, *shape[1:])
    return binding.feeds[source]


def _match(
    name: str, declared: Declared, dtype: str, shape: tuple[int, ...], dims: dict[str, int]
) -> None:
    """Checks an input against its declaration, and notes in `dims` the sizes that it gives."""
    known = dict(dims)
    if dtype == declared.dtype and len(shape) == len(declared.shape):
        expected = tuple(
            dims.setdefault(entry, size) if isinstance(entry, str) else entry
            for entry, size in zip(declared.shape, shape, strict=True)
        )
        if expected == shape:
            return
    sizes = ", ".join(f"{entry} = {known[entry]}" for entry in known if entry in declared.shape)
    raise ServiceError(
        "shape_mismatch" if dtype == declared.dtype else "dtype_mismatch",
        f"the input {brief(name)} must be {_spelt(declared)}{sizes and f' with {sizes}'}, "
        f"but is {dtype} {list(shape)}",
    )


def _spelt(declared: Declared) -> str:
    return f"{declared.dtype} [{', '.join(map(str, declared.shape))}]"

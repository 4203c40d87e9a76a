"""A program with its steps bound: once if the server holds it, and else for each request."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec

from kernelserve.errors import ServiceError, check_names, within
from kernelserve.formats.program import GRADIENTS, RUN_MODEL, Program, Step
from kernelserve.formats.requests import read_fields
from kernelserve.formats.steps import BoundStep, Fed, Name, Unnamed, step_name
from kernelserve.ir.graph import Value
from kernelserve.ir.sizes import NeedsSizes
from kernelserve.ops import OPERATORS, find_operator
from kernelserve.runtime.binding import literals
from kernelserve.runtime.binding.binding import Binding
from kernelserve.runtime.binding.composition import Composition
from kernelserve.wire import Ref, Sparse, brief

from .definition import Definition, Site

# A longer value that is written in a step is not folded, since each call would compare all of it.
_LONGEST_FOLDED_LITERAL = 64 << 10


class ProgramDefinition(Definition):
    """`feeds` has the `weights`, and gets the values that are written in the steps."""

    def __init__(
        self,
        program: Program,
        feeds: Binding,
        weights: Mapping[str, int] = {},
        precision: str = "float32",
    ) -> None:
        if len(program.steps) > (most := feeds.settings.max_steps):
            message = f"the program has {len(program.steps)} steps, and max_steps is {most}"
            raise ServiceError("too_large", message)
        if not program.steps:
            raise ServiceError("invalid_program", "a program needs at least one step")
        self.feeds = feeds
        self.weights = weights
        self._declared = program.signature.values()
        self.defaults: dict[Name, Any] = dict(program.inputs.items())
        # What its steps ask for, and `settled` grants where it gains.
        self._rounding = () if precision == "float32" else (("precision", precision),)
        self._steps = tuple(self._step(index, step) for index, step in enumerate(program.steps))
        self.step_count = len(self._steps)
        self.model_steps = {n: step for n, step in enumerate(self._steps) if step.op == RUN_MODEL}
        self._gradient_steps = [step for step in self._steps if step.op == GRADIENTS]
        declared = sorted((name, each.shape) for name, each in program.signature.items())
        content = msgspec.msgpack.encode((self._steps, feeds.feeds, declared))
        self.digest = hashlib.sha256(content).digest()

    @property
    def writes(self) -> bool:
        own = (step for step in self._steps if step.op in OPERATORS)
        return any(OPERATORS[step.op].written(dict(step.attrs)) for step in own)

    def free_names(self) -> list[str]:
        """Those that the steps read, and that only a call can give."""
        known = {*self.weights, *self.defaults, *self._results}
        read = (name for step in self._steps for name in _names(step) if isinstance(name, str))
        return [name for name in dict.fromkeys(read) if name not in known]

    def add_nodes(self, site: Site) -> Mapping[str, Value]:
        if site.dims is None:  # symbolic sizes that may or may not be equal
            raise NeedsSizes
        prefix = site.place and f"{site.place}: "
        site.reader.add_all(self._steps, site.models, prefix)
        with within(f"{prefix}outputs"):
            return {name: site.reader.value(name) for name in site.outputs}

    def whole_dtype(self, name: Name) -> str | None:
        return self._whole_dtypes.get(name)

    def exact_operands(self, binding: Binding, values: Iterable[Any]) -> Container[Name]:
        return self._operands if self._has_integers or any(map(binding.is_wide, values)) else ()

    def check_call(self, whole: Composition, fed: Mapping[Name, Fed]) -> None:
        """Any tensor but a variable that is written among `values` is one that no step reads."""
        whole.count_gradients(len(self._gradient_steps))
        for name in (each for step in self._gradient_steps for each in _names(step)):
            if isinstance(name, Unnamed) and fed[name] not in whole.binding.variables:
                whole.binding.check_found()
                message = "must be a name or a variable. Name this tensor in the program's inputs."
                raise ServiceError("invalid_program", message).within(name.place)

    def reads_constants(self, fed: Mapping[Name, Fed], binding: Binding) -> bool:
        """If no step rounds or can fold, one plan serves whether weights are resident or not."""
        if self._rounding or not binding.constants:
            return bool(self._rounding)
        constants = set(binding.constants)
        return any(all(fed.get(name) in constants for name in names) for names in self._first_steps)

    def _step(self, index: int, step: Step) -> BoundStep:
        place = step_name(index, step.op)
        try:
            if step.op == RUN_MODEL:
                names = {
                    role: value if type(value) is str else self._named(value, f"{place}: {role}")
                    for role, value in step.inputs.items()
                }
                return _model_step(names, step.attrs, step.outputs)
            inputs = step.inputs
            if not all(type(value) is str for value in inputs.values()):
                inputs = {
                    role: self._set_apart(value, f"{place}: {role}")
                    for role, value in inputs.items()
                }
            if step.op == GRADIENTS:
                return _gradients_step(inputs, step.attrs, step.outputs)
            outputs = tuple(sorted(step.outputs.items()))
            bound = self.feeds.step(operator := find_operator(step.op), inputs, step.attrs, outputs)
            can_round = "precision" in operator.attr_named
            return bound._replace(attrs=bound.attrs + self._rounding) if can_round else bound
        except ServiceError as error:
            raise error.within(place) from None

    def _named(self, value: Any, place: str) -> Unnamed:
        self.defaults[Unnamed(place)] = value
        return Unnamed(place)

    def _set_apart(self, value: Any, place: str) -> Any:
        """Takes out what may be another tensor by the next call, or gone."""
        if type(value) in (Ref, Sparse):
            return self._named(value, place)
        if type(value) is list and not {Ref, Sparse}.isdisjoint(map(type, value)):
            return [self._set_apart(each, f"{place}[{n}]") for n, each in enumerate(value)]
        return value

    @cached_property
    def _results(self) -> set[str]:
        return {name for step in self._steps for _, name in step.outputs or ()}

    @cached_property
    def _first_steps(self) -> list[list[Name]]:
        """The names that each step reads, for those that read inputs and no results."""
        read = (list(_names(step)) for step in self._steps)
        return [names for names in read if names and self._results.isdisjoint(names)]

    @cached_property
    def literals(self) -> set[int]:
        return {
            feed
            for feed, buffer in enumerate(self.feeds.buffers)
            if isinstance(buffer, bytes | memoryview) and len(buffer) <= _LONGEST_FOLDED_LITERAL
        }

    @cached_property
    def _has_integers(self) -> bool:
        """Whether int32 or int64 may arise other than from a tensor that a call gives."""
        dtypes = {
            *(dtype for dtype, _ in self.feeds.feeds),
            *(declared.dtype for declared in self._declared),
            *(value for step in self._steps for _, value in step.attrs),
            *self._whole_dtypes.values(),
        }
        return not dtypes.isdisjoint(("int32", "int64")) or any(
            step.op == RUN_MODEL or "indices" in dict(step.outputs or ()) for step in self._steps
        )

    @cached_property
    def _operands(self) -> set[Any]:
        """The names that may go into exact arithmetic, which no update's learning rate does."""
        return {
            name
            for step in self._steps
            for role, sources in step.inputs
            if step.outputs
            and (step.op == RUN_MODEL or literals.may_be_exact(OPERATORS.get(step.op), role))
            for name in sources
        }

    @cached_property
    def _whole_dtypes(self) -> dict[Fed | Name, str | None]:
        """What an undeclared input's whole numbers are read as: int64 if any step takes them as
        indices, and otherwise the dtype that all its readers agree on."""
        dtypes: dict[Fed | Name, str | None] = {}
        indices: dict[Fed | Name, str | None] = {}
        for step in self._steps:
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


def _model_step(
    inputs: Mapping[str, Any], attrs: Mapping[str, Any], outputs: Mapping[str, str]
) -> BoundStep:
    """`inputs` are names, since only a call knows the model, and so the dtypes to read them as."""
    if type(name := read_fields(attrs, ["model"], "attrs").get("model")) is not str:
        message = f"the attribute model must be a model's name, but is {brief(name)}"
        raise ServiceError("invalid_attribute", message)
    sources = tuple((role, (source,)) for role, source in sorted(inputs.items()))
    return BoundStep(RUN_MODEL, sources, (("model", name),), tuple(sorted(outputs.items())))


def _gradients_step(
    inputs: Mapping[str, Any], attrs: Mapping[str, Any], outputs: Mapping[str, str]
) -> BoundStep:
    """`inputs` has its refs set apart."""
    check_names("unknown_input", "input", inputs, dict.fromkeys(("loss", "values")))
    if attrs:
        message = f"there are no attributes, but {brief(next(iter(attrs)))} is given"
        raise ServiceError("unknown_attribute", message)
    loss, values = inputs.get("loss"), inputs.get("values")
    if type(loss) is not str:
        message = "the input loss must be the name of an earlier result"
        raise ServiceError("missing_input" if loss is None else "invalid_program", message)
    if type(values) is not list or not all(type(each) in (str, Unnamed) for each in values):
        message = "the input values must be a list of names and variables"
        raise ServiceError("missing_input" if values is None else "invalid_program", message)
    sources = ("loss", (loss,)), ("values", tuple(values))
    return BoundStep(GRADIENTS, sources, (), tuple(sorted(outputs.items())))

"""A program that the server holds, uploaded or from a folder, so that it is called by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from kernelserve.errors import ServiceError, check_names
from kernelserve.formats.steps import Fed, Inline, Name, Reader
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Value
from kernelserve.messages import ModelShapes
from kernelserve.ops import OPERATORS
from kernelserve.wire import TensorSpec, brief

from . import ports
from .binding import Bound
from .composing import Composition
from .key import PlanKey, ProgramKey
from .programs import BoundProgram

# Without these a program can still be stored, though its outputs cannot be described.
_ABSENT = ("missing_input", "tensor_not_found", "model_not_found")


class HeldProgram:
    """Raises ServiceError if the program does not check."""

    def __init__(
        self,
        program: BoundProgram,
        revision: str,
        weight_bytes: int,
        *,
        uploaded: bool,
    ) -> None:
        self.revision = revision
        self.weight_bytes = weight_bytes
        self._program = program
        declared = {key: each.model_dump() for key, each in program.signature.items()}
        self._undeclared = [name for name in program.free_names() if name not in declared]
        self.inputs = declared | dict.fromkeys(self._undeclared, ports.described(None, None))
        # An upload's own inputs may be replaced, which is how a missing constant gets attached.
        self._accepted = self.inputs | (program.defaults if uploaded else {})
        graph = self.graph()
        self.can_tell_shapes = graph is not None  # of its outputs, without a call
        own = (step for step in program.steps if step.op in OPERATORS)
        self.writes = any(OPERATORS[step.op].written(dict(step.attrs)) for step in own)
        self.outputs = {
            name: ports.inferred(graph.outputs[name].type) if graph else ports.described(None, None)
            for name in program.outputs
        }

    def graph(self) -> Graph | None:
        """The one for any size, if the types of all the inputs are known."""
        dims = dict.fromkeys(ports.dimensions(self.inputs), 1)
        try:
            specs = ports.specs(self.inputs, dims)
            self._check_given(specs)
            return self._program.graph_for_any_size(specs)
        except ServiceError as error:
            if error.code not in _ABSENT:
                raise
            return None

    def graph_of_shapes(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> Graph | None:
        """One that shows how the outputs' sizes follow from the inputs', as a call gives them."""
        if self.can_tell_shapes:
            return self.graph()
        given = {
            name: TensorSpec(each.dtype, ports.concrete(each.shape))
            if type(each) is Value
            else each
            for name, each in inputs.items()
        }
        return self._program.graph_for_any_size(given)

    def feeds_of(self, bound: Bound) -> Mapping[str, Fed]:
        assert isinstance(bound.key, ProgramKey)
        return {name: fed for name, fed in bound.key.inputs if isinstance(name, str)}

    def bind(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> Bound:
        self._check_given(inputs)
        return self._program.bind(inputs, self._known_outputs(outputs))

    def request_for(self, key: PlanKey, name: str) -> ModelShapes | None:
        """One that warms the sizes that another revision has a plan for."""
        return ModelShapes(name, dict(key.dims)) if isinstance(key, ProgramKey) else None

    def dtype_of(self, name: str) -> str | None:
        return declared.dtype if (declared := self._program.signature.get(name)) else None

    def enter(self, composition: Composition, given: Mapping[str, Fed | None]) -> Inline:
        self._check_given(given)
        return partial(self._inline, *self._program.join(composition, given))

    def _inline(
        self,
        offset: int,
        fed: Mapping[Name, Fed],
        models: Mapping[int, Inline],
        caller: Reader,
        inputs: Mapping[str, Value],
        outputs: Sequence[str],
        place: str,
    ) -> Mapping[str, Value]:
        dims: dict[str, sizes.Size] = {}
        reader = Reader(caller.graph, caller.feeds, dims, fed, offset)
        reader.named.update(inputs.items())
        try:
            self._known_outputs(outputs)
            for name, declared in self._program.signature.items():
                value = reader.value(name).type
                ports.match(name, declared, value.dtype, value.shape, dims)
            ports.concrete(tuple(size for size in dims.values() if not sizes.can_evaluate(size)))
        except ServiceError as error:
            raise error.within(place) from None
        reader.add_all(self._program.steps, models, f"{place}: ")
        return {name: reader.value(name) for name in outputs}

    def _check_given(self, given: Mapping[str, Any]) -> None:
        check_names("unknown_input", "input", given, self._accepted)
        for name, port in self.inputs.items():
            if name not in given and name not in self._program.defaults:
                declared = f": {ports.text(**port)}" if port["dtype"] else ""
                message = f"the input {brief(name)} is required{declared}"
                raise ServiceError("missing_input", message)

    def _known_outputs(self, names: Sequence[str] | None) -> list[str]:
        outputs = self._program.outputs
        if names is None:
            return outputs
        check_names("unknown_output", "output", names, dict.fromkeys(outputs))
        return list(filter(set(names).__contains__, outputs))

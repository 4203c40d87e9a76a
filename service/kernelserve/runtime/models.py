"""A loaded model: a program with resident weights, called with its inputs alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.lowering.builder import Limits
from kernelserve.lowering.context import Slots
from kernelserve.messages import Model, ModelRun, ModelShapes
from kernelserve.wire import TensorSpec

from .binding import Binding
from .key import PlanKey
from .planner import build_plan
from .programs import BoundProgram, check_names

# Tried for every named dimension of a model that declares no warm-up sizes.
_TRIAL_SIZES = (2, 1, 8, 64, 60)


class ServedModel:
    """Raises ServiceError if the program does not check."""

    def __init__(self, model: Model, binding: Binding, max_steps: int, limits: Limits) -> None:
        self.name = model.name
        self.warmup = model.warmup
        self._signature = model.program.signature
        self.weight_bytes = sum(len(tensor.data) for tensor in model.weights.values())
        self._limits = limits
        self._dims = [
            *dict.fromkeys(
                entry
                for declared in self._signature.values()
                for entry in declared.shape
                if isinstance(entry, str)
            )
        ]
        weights = {
            name: binding.add(tensor.dtype, tensor.shape, _native.Resident(tensor.data, False))
            for name, tensor in model.weights.items()
        }
        self._program = BoundProgram(model.program, binding, max_steps, weights)
        self.description = {
            "name": self.name,
            "inputs": {
                name: {"dtype": declared.dtype, "shape": list(declared.shape)}
                for name, declared in self._signature.items()
            },
            "outputs": self._describe_outputs(),
        }

    def bind(self, request: ModelRun | ModelShapes) -> tuple[Binding, PlanKey]:
        if isinstance(request, ModelShapes):
            request = ModelRun(self.name, self._inputs_for(request.dims))
        known = self._program.program.outputs
        wanted = known if request.outputs is None else request.outputs
        check_names("unknown_input", "input", request.inputs, self._signature)
        check_names("unknown_output", "output", wanted, known)
        return self._program.bind(request.inputs, [name for name in known if name in wanted])

    def _inputs_for(self, dims: Mapping[str, int]) -> dict[str, Any]:
        check_names("invalid_request", "dimension", dims, self._dims)
        if missing := [name for name in self._dims if name not in dims]:
            raise ServiceError("invalid_request", f"dims lacks a size for {', '.join(missing)}")
        return {
            name: TensorSpec(
                each.dtype, tuple(dims[e] if isinstance(e, str) else e for e in each.shape)
            )
            for name, each in self._signature.items()
        }

    def _outputs_for(self, dims: dict[str, int]) -> dict[str, Slots] | ServiceError:
        try:
            binding, recipe = self.bind(ModelShapes(self.name, dims))
            return build_plan(recipe, binding, self._limits).outputs
        except ServiceError as error:
            return error

    def _describe_outputs(self) -> dict[str, Any]:
        """Finds which dimensions the outputs follow by changing one at a time."""
        trials = self.warmup or [dict.fromkeys(self._dims, size) for size in _TRIAL_SIZES]
        for dims in trials:
            if isinstance(outputs := self._outputs_for(dims), dict):
                break
        if isinstance(outputs, ServiceError):
            if self.warmup or outputs.code != "shape_mismatch" or not dims:
                raise outputs
            raise outputs.within(f"with no warmup entry to give sizes that fit, {dims} was tried")

        shapes: dict[str, list[int | str]] = {name: [*out.shape] for name, out in outputs.items()}
        for dim, size in dims.items():
            for other in (2 * size, size // 2, size + 1):
                if other != size and isinstance(
                    varied := self._outputs_for(dims | {dim: other}), dict
                ):
                    break
            else:
                continue
            for name, shape in shapes.items():
                for axis, pair in enumerate(
                    zip(outputs[name].shape, varied[name].shape, strict=True)
                ):
                    if pair[0] != pair[1]:
                        shape[axis] = dim if pair == (size, other) and shape[axis] == size else -1
        return {name: {"dtype": outputs[name].dtype, "shape": shapes[name]} for name in shapes}

"""Programs that the server holds, and that are called by name with their inputs alone."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, cast

from kernelserve.errors import ServiceError, StartupError, unknown_name
from kernelserve.formats.folder import SavedModel, load_models
from kernelserve.formats.program import Program, leaves
from kernelserve.ir import sizes
from kernelserve.ir.types import Type
from kernelserve.messages import ModelRun, ModelShapes
from kernelserve.settings import Settings
from kernelserve.state.store import Store, is_constant
from kernelserve.wire import Ref, TensorSpec, brief

from .binding import Binding, Bound
from .key import ProgramKey
from .programs import BoundProgram

_STEP_BYTES = 4096  # of a bound step, and of its node in the graph that is kept
_ENTRY_BYTES = 40  # of a number in a list
_UNKNOWN = {"dtype": None, "shape": None}


class Model:
    """Raises ServiceError if the program does not check."""

    def __init__(self, name: str, program: BoundProgram, warmup: list[dict[str, int]]) -> None:
        self.name = name
        self.warmup = warmup
        self._program = program
        shapes = [declared.shape for declared in program.signature.values()]
        self._dims = [*dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, str))]
        declared = {key: each.model_dump() for key, each in program.signature.items()}
        self._undeclared = [name for name in program.free_names() if name not in declared]
        self._required = declared | dict.fromkeys(self._undeclared, _UNKNOWN)
        # An upload's own inputs may be replaced, which is how a missing constant gets attached.
        self._accepted = self._required | (program.defaults if is_constant(name) else {})
        self.description = {"name": name, "inputs": self._required, "outputs": self._outputs()}

    def bind(self, request: ModelRun | ModelShapes) -> Bound:
        if isinstance(request, ModelShapes):
            request = ModelRun(self.name, self._inputs_for(request.dims))
        _check_names("unknown_input", "input", request.inputs, self._accepted)
        for name in self._undeclared:
            if name not in request.inputs:
                raise ServiceError("missing_input", f"the input {brief(name)} is required")
        outputs = self._program.outputs
        if request.outputs is not None:
            _check_names("unknown_output", "output", request.outputs, dict.fromkeys(outputs))
            outputs = list(filter(set(request.outputs).__contains__, outputs))
        return self._program.bind(request.inputs, outputs)

    def _inputs_for(self, dims: Mapping[str, int]) -> dict[str, Any]:
        _check_names("invalid_request", "dimension", dims, self._dims)
        if missing := [name for name in self._dims if name not in dims]:
            raise ServiceError("invalid_request", f"dims lacks a size for {', '.join(missing)}")
        return {
            name: TensorSpec(
                each.dtype, tuple(dims[e] if isinstance(e, str) else e for e in each.shape)
            )
            for name, each in self._program.signature.items()
        }

    def _outputs(self) -> dict[str, Any]:
        """Their types can be inferred only if those of all the inputs are known."""
        try:
            bound = self.bind(ModelShapes(self.name, dict.fromkeys(self._dims, 1)))
        except ServiceError as error:
            if error.code not in ("missing_input", "tensor_not_found"):
                raise
            return dict.fromkeys(self._program.outputs, _UNKNOWN)
        prepared = self._program.prepare_for_any_size(cast(ProgramKey, bound.key), bound.binding)
        return {name: _described(value.type) for name, value in prepared.graph.outputs.items()}


class Models:
    """Those of the --models folder, and uploads, which the store may evict."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self.weight_bytes = 0
        saved = load_models(settings.models) if settings.models else ()
        self.loaded = {model.name: self._load(model) for model in saved}

    def find(self, name: str) -> Model:
        if model := self.loaded.get(name) or self._store.find_upload(name):
            return model
        if is_constant(name):
            message = f"no model is named {name[:80]!r}. Send it again, to POST /v1/models."
            raise ServiceError("model_not_found", message)
        raise unknown_name("model_not_found", "model", name, self.loaded)

    def upload(self, program: Program, body_bytes: int) -> Model:
        """Slow for a long program. Its tensors may be views that keep the whole body alive."""
        bound = BoundProgram(program, Binding(self._store, self._settings))
        values = [leaf for value in bound.own_values() for leaf in leaves(value)]
        for ref in values:
            if type(ref) is Ref and ref.tensor:  # stored now, so that no call hashes it again
                self._store.add_constant(ref.tensor, ref.name)
                ref.tensor = None
        model = Model(program.content_name(), bound, [])
        listed = sum(_entries(value) for value in values if type(value) is list)
        nbytes = body_bytes + bound.binding.literal_bytes + listed * _ENTRY_BYTES
        self._store.keep_upload(model.name, model, nbytes + len(bound.steps) * _STEP_BYTES)
        return model

    def delete(self, name: str) -> None:
        if self.find(name).name in self.loaded:
            message = f"{name!r} comes from --models. Only an uploaded model can be deleted."
            raise ServiceError("invalid_request", message)
        self._store.delete_upload(name)

    def _load(self, saved: SavedModel) -> Model:
        binding = Binding(self._store, self._settings)
        self.weight_bytes += sum(len(tensor.data) for tensor in saved.weights.values())
        try:
            weights = {name: binding.weight(tensor) for name, tensor in saved.weights.items()}
            return Model(saved.name, BoundProgram(saved.program, binding, weights), saved.warmup)
        except ServiceError as error:
            raise StartupError(f"model {saved.name!r}: {error.message}") from None


def _described(value: Type) -> dict[str, Any]:
    """A size is a number, the name of one of the inputs' dimensions, or else -1."""
    shape = [size if isinstance(size, int) else sizes.name_of(size) or -1 for size in value.shape]
    return {"dtype": value.dtype, "shape": shape}


def _entries(numbers: list[Any]) -> int:
    return len(numbers) + sum(_entries(each) for each in numbers if type(each) is list)


def _check_names(code: str, kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise unknown_name(code, kind, name, known)

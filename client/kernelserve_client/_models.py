"""A model that its caller brings: an ONNX file, or a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._origins import Origin
from ._residents import Constant, Misses, Variable
from ._results import SparseRows
from ._values import Tensor

RUN_MODEL = "run_model"  # the op of a step that is a whole model


@dataclass(frozen=True, slots=True)
class OnnxFiles:
    onnx: bytes
    external_data: Mapping[str, bytes] = field(default_factory=dict)  # by location
    options: Mapping[str, Any] = field(default_factory=dict)

    def document(self) -> dict[str, Any]:
        """The body of an upload. The files are tensors, so they go to the socket uncopied."""
        external = {location: _tensor(data) for location, data in self.external_data.items()}
        return {"onnx": _tensor(self.onnx), "external_data": external, **self.options}


@dataclass(frozen=True, slots=True)
class Steps:
    """A program as it was when it was loaded."""

    description: dict[str, Any]
    captured: Mapping[str, Constant | Variable | SparseRows]
    models: Mapping[str, Model]  # those that its steps run
    writes: bool
    options: Mapping[str, Any] = field(default_factory=dict)
    origins: Sequence[Origin] = ()

    @property
    def constants(self) -> dict[str, Constant]:
        """The tensors that are stored with the program. Each call names the variables anew."""
        return {name: each for name, each in self.captured.items() if type(each) is Constant}

    def document(self) -> dict[str, Any]:
        inputs = {name: each._ref for name, each in self.constants.items()}
        return {**self.description, "inputs": inputs, **self.options}


class Model:
    """An immutable model, from `Client.load`, which a server keeps under the hash of its content.

    It holds its own copy, so it works with any client, in any process, and is sent to a server
    only when that server lacks it. `inputs` and `outputs` give each name's dtype and shape.
    """

    __slots__ = ("_misses", "_source", "inputs", "name", "outputs", "revision")

    def __init__(self, source: OnnxFiles | Steps, description: Mapping[str, Any]) -> None:
        self._source = source
        self._misses = Misses()
        self.name: str = description["name"]
        self.revision: str = description["revision"]
        own = self._captured
        self.inputs: dict[str, Any] = {
            n: p for n, p in description["inputs"].items() if n not in own
        }
        self.outputs: dict[str, Any] = description["outputs"]

    @property
    def _captured(self) -> Mapping[str, Constant | Variable | SparseRows]:
        return self._source.captured if isinstance(self._source, Steps) else {}

    @property
    def _origins(self) -> Sequence[Origin]:
        return self._source.origins if isinstance(self._source, Steps) else ()

    def __reduce__(self) -> tuple[Any, ...]:
        keys = ("name", "revision", "inputs", "outputs")
        return Model, (self._source, {key: getattr(self, key) for key in keys})

    def __repr__(self) -> str:
        return f"<Model {list(self.inputs)} -> {list(self.outputs)} {self.name[:19]}>"


def pinned(model: Model | str, version: int | str | None) -> Model | str:
    """The name that the server gives to one version of its model."""
    if version is None or version == "":  # as in Triton's client
        return model
    if isinstance(model, Model):
        raise ValueError("an uploaded model has no versions: only the server's own models do")
    if not (str(version).isascii() and str(version).isdigit()):
        raise ValueError(f"version must be a whole number, but is {version!r}")
    return f"{model}@{version}"


def with_parts(models: Mapping[str, Model]) -> dict[str, Model]:
    """The models, each after those that it runs itself."""
    every: dict[str, Model] = {}
    for name, model in models.items():
        if isinstance(model._source, Steps):
            every |= with_parts(model._source.models)
        every[name] = model
    return every


def _tensor(data: bytes) -> Tensor:
    return Tensor("uint8", (len(data),), memoryview(data))

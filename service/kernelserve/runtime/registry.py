"""The models by name: those of --models, and uploads, which the store may evict."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.formats import layout
from kernelserve.formats.folder import SavedOnnx, SavedProgram, read_model
from kernelserve.formats.options import Options, Precision
from kernelserve.formats.program import Program, leaves
from kernelserve.formats.uploads import Upload
from kernelserve.lowering.cost import Limits
from kernelserve.passes import Runnable
from kernelserve.settings import Settings
from kernelserve.state.store import Store, is_constant
from kernelserve.wire import CONSTANT_PREFIX, Ref

from . import ports
from .binding import Binding
from .composing import Library
from .graphs import Graphs
from .held_programs import HeldProgram
from .models import Content, Model
from .padding import Unpadded
from .programs import BoundProgram

if TYPE_CHECKING:
    from kernelserve.formats.onnx import OnnxModel

    from .networks import Network

_STEP_BYTES = 4096  # of a bound step or a node, with its share of the graphs that are kept
_ENTRY_BYTES = 40  # of a number in a list
_MOST_COMPOSED_GRAPHS = 32


class Registry:
    """`on_freed` is told, on any thread, the revision and the bytes of content that neither a
    name nor a call in flight holds any longer."""

    def __init__(
        self, settings: Settings, store: Store, on_freed: Callable[[str, int], object]
    ) -> None:
        self.settings = settings
        self.served: Mapping[str, Model] = {}  # replaced, never changed, since threads read it
        self.graphs = Graphs[Runnable](_MOST_COMPOSED_GRAPHS)
        self.library = Library(lambda name: self.find(name).content, self.graphs)
        self._store = store
        self._on_freed = on_freed
        # Equal files share their weights, since they share their plans.
        self._contents = weakref.WeakValueDictionary[str, Content]()

    @property
    def weight_bytes(self) -> int:
        return sum(each.weight_bytes for each in {m.content for m in self.served.values()})

    def find(self, name: str) -> Model:
        if model := self.served.get(name) or self._store.find_upload(name):
            return model
        if is_constant(name):
            message = f"no model is named {name[:80]!r}. Send it again, to POST /v1/models."
            raise ServiceError("model_not_found", message, names=[name[:80]])
        raise unknown_name("model_not_found", "model", name, self.served)

    def serve(self, name: str, model: Model | None) -> None:
        others = {key: each for key, each in self.served.items() if key != name}
        self.served = dict(sorted((others | ({name: model} if model else {})).items()))

    def read(
        self, name: str, path: Path, limits: Limits, precision: Precision | None = None
    ) -> tuple[Model, list[Path]]:
        """A model from the disk, which is not served yet, and the files that it came from.
        `precision` takes the place of its own."""
        saved = read_model(path)
        if precision:
            saved.options = saved.options.with_precision(precision)
        files: list[Path] = []
        content = self._content(saved, limits, files)
        for index, dims in enumerate(saved.warmup):
            try:
                ports.specs(content.inputs, dims)
            except ServiceError as error:
                raise error.within(f"warmup.{index}") from None
        version = layout.version_of(path, files)
        return Model(name, content, saved.options, saved.warmup, version), files

    def upload(self, upload: Upload, body_bytes: int, limits: Limits) -> Model:
        """Slow, unless the model is here already."""
        source, options = upload
        if isinstance(source, Program):
            return self._upload_program(source, options, body_bytes)
        name = upload.content_name()
        model: Model | None = self._store.find_upload(name)
        if model:
            return model
        from kernelserve.formats.onnx import read_bytes  # `onnx` is slow to import

        imported = read_bytes(source.onnx, limits, source.external_data)
        model = Model(name, self._network(imported, options), options)
        nbytes = model.content.weight_bytes + len(imported.value_names) * _STEP_BYTES
        self._store.keep_upload(name, model, nbytes)
        return model

    def delete(self, name: str) -> None:
        if self.find(name).name in self.served:
            message = f"{name!r} comes from --models. Only an uploaded model can be deleted."
            raise ServiceError("invalid_request", message)
        self._store.delete_upload(name)

    def _upload_program(self, program: Program, options: Options, body_bytes: int) -> Model:
        """Its tensors may be views that keep the whole body alive."""
        binding = Binding(self._store, self.settings)
        bound = BoundProgram(program, binding, self.library, precision=options.precision)
        values = [leaf for value in bound.own_values() for leaf in leaves(value)]
        for ref in values:
            if type(ref) is Ref and ref.tensor:  # stored now, so that no call hashes it again
                self._store.add_constant(ref.tensor, ref.name)
                ref.tensor = None
        name = Upload(program, options).content_name()
        revision = name.removeprefix(CONSTANT_PREFIX)
        held = HeldProgram(bound, revision, 0, uploaded=True)
        model = Model(name, _with_options(held, options), options)
        listed = sum(_entries(value) for value in values if type(value) is list)
        nbytes = body_bytes + bound.binding.literal_bytes + listed * _ENTRY_BYTES
        self._store.keep_upload(name, model, nbytes + len(bound.steps) * _STEP_BYTES)
        return model

    def _content(
        self, saved: SavedOnnx | SavedProgram, limits: Limits, files: list[Path]
    ) -> Content:
        files += saved.files
        if isinstance(saved, SavedOnnx):
            from kernelserve.formats.onnx import read_file

            imported = read_file(saved.path, limits)
            files += imported.files
            return self._network(imported, saved.options)
        for part in saved.models.values():
            if part.options.precision == "float32":
                part.options = part.options.with_precision(saved.options.precision)
        parts = {name: self._content(each, limits, files) for name, each in saved.models.items()}
        revision = saved.options.revised(saved.revision([each.revision for each in parts.values()]))
        return self._shared(revision, saved.options, partial(self._program, saved, parts, revision))

    def _network(self, imported: OnnxModel, options: Options) -> Content:
        from .networks import Network

        empty, revision = Binding(self._store, self.settings), options.revised(imported.revision)
        make = partial(Network, imported, empty, revision, options.precision)
        return self._shared(revision, options, make)

    def _program(
        self, saved: SavedProgram, parts: dict[str, Content], revision: str
    ) -> HeldProgram:
        binding = Binding(self._store, self.settings)
        weights = {name: binding.weight(tensor) for name, tensor in saved.weights.items()}
        nbytes = sum(len(tensor.data) for tensor in saved.weights.values())
        nbytes += sum(each.weight_bytes for each in parts.values())
        library = Library(partial(_part, parts), self.graphs)
        bound = BoundProgram(
            saved.program, binding, library, weights, revision, saved.options.precision
        )
        return HeldProgram(bound, revision, nbytes, uploaded=False)

    def _shared(
        self, revision: str, options: Options, make: Callable[[], Network | HeldProgram]
    ) -> Content:
        if known := self._contents.get(revision):
            return known
        content = self._contents[revision] = _with_options(make(), options)
        weakref.finalize(content, self._on_freed, revision, content.weight_bytes).atexit = False
        return content


def _with_options(content: Network | HeldProgram, options: Options) -> Content:
    return Unpadded(content, options.skip_padding) if options.skip_padding else content


def _part(parts: Mapping[str, Content], name: str) -> Content:
    if name not in parts:
        raise unknown_name("invalid_model", "entry of `models`", name, parts)
    return parts[name]


def _entries(numbers: list[Any]) -> int:
    return len(numbers) + sum(_entries(each) for each in numbers if type(each) is list)

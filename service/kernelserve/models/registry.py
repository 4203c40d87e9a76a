"""The models by name: those of --models, and uploads, which the store may evict."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelserve.errors import ServiceError, StartupError, check_names, unknown_name, within
from kernelserve.formats import generation
from kernelserve.formats.folder import SavedOnnx, SavedProgram, read_model
from kernelserve.formats.layout import Source, encodable
from kernelserve.formats.options import Options, Precision
from kernelserve.formats.program import Program, leaves
from kernelserve.formats.text import TextFiles
from kernelserve.formats.uploads import Upload
from kernelserve.lowering.cost import Limits
from kernelserve.runtime.binding.binding import Binding
from kernelserve.runtime.budget import Budget
from kernelserve.settings import Settings
from kernelserve.state.store import Store, is_constant
from kernelserve.wire import CONSTANT_PREFIX, Ref

from .footprints import ServedFootprints, upload_footprint
from .importing import from_onnx, from_program
from .model import Model
from .served import PIN, ServedModel, pinned

if TYPE_CHECKING:
    from kernelserve.formats.onnx import OnnxModel

_log = logging.getLogger(__name__)

_STEP_BYTES = 4096  # of a bound step or a node, with its share of the graphs that are kept
_ENTRY_BYTES = 40  # of a number in a list


class Registry:
    """`on_freed` is told, on any thread, the revision and the bytes of a model that neither a
    name nor a call in flight holds any longer."""

    def __init__(
        self, settings: Settings, store: Store, on_freed: Callable[[str, int], object]
    ) -> None:
        self.settings = settings
        # These are replaced, not changed, since threads read them.
        self.versions: Mapping[str, Sequence[ServedModel]] = {}  # highest first
        self.served: Mapping[str, ServedModel] = {}  # the highest of each
        self.named: Mapping[str, ServedModel] = {}  # those, and every NAME@VERSION
        self._store = store
        self._on_freed = on_freed
        self._footprints = ServedFootprints(Budget(settings), store)
        # Equal files share their weights, since they share their plans.
        self._revisions = weakref.WeakValueDictionary[str, Model]()

    @property
    def weight_bytes(self) -> int:
        footprints = {each for served in self.named.values() for each in served.model.footprints}
        return sum(each.nbytes for each in footprints)

    def find_model(self, name: str) -> Model:
        return self.find(name).model

    def find(self, name: str) -> ServedModel:
        if model := self.named.get(name) or self._store.find_upload(name):
            return model
        if is_constant(name):
            message = f"no model is named {name[:80]!r}. Send it again, to POST /v1/models."
            raise ServiceError("model_not_found", message, names=[name[:80]])
        base, _, version = name.partition(PIN)
        if versions := self.version_numbers(base):
            message = f"{base} serves version {', '.join(versions)}, not {version[:40]!r}"
            raise ServiceError("model_not_found", message, model=base, versions=versions)
        raise unknown_name("model_not_found", "model", base, self.served)

    def version_numbers(self, name: str) -> list[str]:
        """Those that are served, lowest first."""
        return [each.version for each in reversed(self.versions.get(name, ()))]

    def uploads(self) -> list[ServedModel]:
        """The most recently used first."""
        return self._store.uploads()

    def serve(self, name: str, models: Sequence[ServedModel]) -> None:
        """`models` are all the versions that the name is to have, highest first."""
        versions = {
            key: each for key, each in sorted({**self.versions, name: models}.items()) if each
        }
        served = {key: each[0] for key, each in versions.items()}
        pins = {pinned(m.name, m.version): m for each in versions.values() for m in each}
        self.versions, self.served, self.named = versions, served, served | pins

    def read(
        self, name: str, source: Source, limits: Limits, precision: Precision | None = None
    ) -> tuple[ServedModel, list[Path]]:
        """A model from the disk, which is not served yet, and the files that it came from.
        `precision` takes the place of its own."""
        saved = read_model(source)
        if not precision and "precision" not in saved.options.given():
            precision = self.settings.precision
        if precision:
            saved.options = saved.options.with_precision(precision)
        files: list[Path] = []
        model = self._read(saved, limits, files)
        if "input_ids" in model.signature.inputs:
            onnx = saved.path if isinstance(saved, SavedOnnx) else None
            files += (found := TextFiles(source, onnx)).watched()
            old = self.named.get(pinned(name, source.version or "")) or self.served.get(name)
            model = self._with_text(name, model, found, saved.options, old)
        for index, dims in enumerate(saved.warmup):
            with within(f"warmup.{index}"):
                model.signature.specs(dims, model.definition.shape_tensors)
        return ServedModel(name, model, saved.options, saved.warmup, source.version), files

    def upload(self, upload: Upload, body_bytes: int, limits: Limits) -> ServedModel:
        """Slow, unless the model is here already."""
        source, options = upload
        if isinstance(source, Program):
            return self._upload_program(source, options, body_bytes)
        name = upload.content_name()
        model: ServedModel | None = self._store.find_upload(name)
        if model:
            return model
        from kernelserve.formats.onnx import read_bytes  # `onnx` is slow to import

        footprint = upload_footprint(self._store, name)
        imported = read_bytes(source.onnx, limits, source.external_data, footprint)
        footprint.add(len(imported.value_names) * _STEP_BYTES)
        model = ServedModel(name, self._onnx(imported, options), options)
        self._store.keep_upload(name, model, model.model.weight_bytes)
        return model

    def delete(self, name: str) -> None:
        if self.find(name).name in self.served:
            message = f"{name!r} comes from --models. Only an uploaded model can be deleted."
            raise ServiceError("invalid_request", message)
        self._store.delete_upload(name)

    def _upload_program(self, program: Program, options: Options, body_bytes: int) -> ServedModel:
        """Its tensors may be views that keep the whole body alive."""
        steps = (value for step in program.steps for value in step.inputs.values())
        values = [leaf for value in (*program.inputs.values(), *steps) for leaf in leaves(value)]
        for ref in values:
            if type(ref) is Ref and ref.tensor:  # stored now, so that no call hashes it again
                self._store.add_constant(ref.tensor, ref.name)
                ref.tensor = None
        name, feeds = Upload(program, options).content_name(), self._new_feeds()
        revision = name.removeprefix(CONSTANT_PREFIX)
        model = from_program(program, feeds, self.find_model, revision, options)
        served = ServedModel(name, model, options)
        listed = sum(
            _entries(each) for each in model.definition.defaults.values() if type(each) is list
        )
        nbytes = body_bytes + feeds.literal_bytes + listed * _ENTRY_BYTES
        self._store.keep_upload(name, served, nbytes + len(program.steps) * _STEP_BYTES)
        return served

    def _read(self, saved: SavedOnnx | SavedProgram, limits: Limits, files: list[Path]) -> Model:
        files += saved.files
        if isinstance(saved, SavedOnnx):
            return self._read_onnx(saved, limits, files)
        for each in saved.models.values():
            if each.options.precision == "float32":
                each.options = each.options.with_precision(saved.options.precision)
        inner = {name: self._read(each, limits, files) for name, each in saved.models.items()}
        revisions = [each.revision or "" for each in inner.values()]
        revision = saved.options.revised(saved.revision(revisions))
        return self._shared(revision, partial(self._program, saved, inner, revision))

    def _read_onnx(self, saved: SavedOnnx, limits: Limits, files: list[Path]) -> Model:
        from kernelserve.formats.onnx import read_file

        def read(path: Path, options: Options) -> Model:
            imported = read_file(path, limits, self._footprints.new())
            files.extend(imported.files)
            return self._onnx(imported, options)

        model, decoder = read(saved.path, saved.options), None
        if saved.decoder:
            decoder = read(saved.decoder, Options(precision=saved.options.precision))
        if not decoder and not model.generates:
            return model
        files += (configs := generation.files_for(saved.path))
        config, parts = generation.read_config(configs), [model, decoder or model]
        revision = sha256(repr(([each.revision for each in parts], config)).encode()).hexdigest()
        footprints = {each for part in parts for each in part.footprints}
        whole = {"generation": config, "decoder": decoder, "source": model}
        make = partial(replace, model, revision=revision, footprints=footprints, **whole)
        return self._shared(revision, make)

    def _with_text(
        self, name: str, model: Model, files: TextFiles, options: Options, old: ServedModel | None
    ) -> Model:
        """A file that cannot be used costs a model only the text routes that need it. But if the
        revision that is served has all of its own, the load fails, and that one stays."""
        try:
            text, problem = (
                files.read(options.pooling, self.settings.pooling, model.generates),
                None,
            )
        except StartupError as error:
            text, problem = None, encodable(str(error))
        if not text and not problem:
            return model
        revision = sha256(
            repr((model.revision, text and text.digest, problem)).encode()
        ).hexdigest()
        new = replace(model, revision=revision, text=text, text_problem=problem, source=model)
        if why := new.any_text_problem:
            if old and old.model.text and not old.model.any_text_problem:
                raise StartupError(why)
            _log.warning(
                "text is not fully served", extra={"fields": {"model": name, "error": why}}
            )
        return self._shared(revision, lambda: new)

    def _onnx(self, imported: OnnxModel, options: Options) -> Model:
        revision = options.revised(imported.revision)
        make = partial(from_onnx, imported, self._new_feeds(), revision, options)
        return self._shared(revision, make)

    def _program(self, saved: SavedProgram, inner: dict[str, Model], revision: str) -> Model:
        (own := self._footprints.new()).add(sum(len(each.data) for each in saved.weights.values()))
        footprints = {own}.union(*(each.footprints for each in inner.values()))
        feeds, find = self._new_feeds(), partial(_inner_model, inner)
        return from_program(
            saved.program, feeds, find, revision, saved.options, saved.weights, footprints
        )

    def _new_feeds(self) -> Binding:
        return Binding(self._store, self.settings)

    def _shared(self, revision: str, make: Callable[[], Model]) -> Model:
        if known := self._revisions.get(revision):
            return known
        model = self._revisions[revision] = make()
        weakref.finalize(model, self._on_freed, revision, model.weight_bytes).atexit = False
        return model


def _inner_model(inner: Mapping[str, Model], name: str) -> Model:
    check_names("invalid_model", "entry of `models`", [name], inner)
    return inner[name]


def _entries(numbers: list[Any]) -> int:
    return len(numbers) + sum(_entries(each) for each in numbers if type(each) is list)

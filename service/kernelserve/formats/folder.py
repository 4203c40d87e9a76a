"""Reads one model from the disk. docs/model-folders.md describes the formats.

Only the form is checked here: the engine checks operators and shapes, as for any program.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, ValidationError

from kernelserve.errors import StartupError
from kernelserve.wire import Tensor, constant_name

from . import layout
from .layout import ONNX_FILE, PROGRAM_FILE, WEIGHTS_FILE, Source, exists
from .options import Options
from .program import Declared, Map, Program, Step
from .tensor_files import TensorFileError, read_tensors, require_real_file

FORMAT_VERSIONS = (1, 2)
_DEEPEST = 8  # of models within models, which links could make endless

S = TypeVar("S", bound=BaseModel)


def _inside(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts or not text.isprintable():
        raise ValueError("must be a path inside the model's folder")
    return text


_Inside = Annotated[str, AfterValidator(_inside)]
_Warmup = list[dict[str, NonNegativeInt]]


class _ProgramFile(Program, Options):
    format_version: Literal[1, 2]
    signature: Map[Declared]
    steps: list[Step] = Field(min_length=1)
    outputs: list[str] = Field(min_length=1)
    warmup: _Warmup = Field([])
    models: Map[_Inside] = Field({})


class _OnnxOptions(Options):
    format_version: Literal[2]
    onnx: _Inside | None = None
    warmup: _Warmup = Field([])


@dataclass(slots=True)
class SavedOnnx:
    """An ONNX model on the disk. Each `warmup` entry gives sizes, and shape tensors' values."""

    path: Path
    options: Options
    warmup: _Warmup
    files: list[Path] = field(compare=False)  # that were read
    decoder: Path | None = None  # if `path` is the encoder of an encoder-decoder


@dataclass(slots=True)
class SavedProgram:
    """A program whose steps also name `weights` and `models`."""

    program: Program
    weights: dict[str, Tensor]
    models: dict[str, SavedOnnx | SavedProgram]
    options: Options
    warmup: _Warmup
    files: list[Path] = field(compare=False)

    def revision(self, of_models: Sequence[str]) -> str:
        weights = sorted((name, constant_name(each)) for name, each in self.weights.items())
        fields = {name: getattr(self.program, name) for name in Program.model_fields}
        program = Program.model_construct(**fields)
        parts = program.content_name(), weights, list(self.models), of_models
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def read_model(source: Source, depth: int = 0) -> SavedOnnx | SavedProgram:
    """Reads one of a model's allowed versions. Raises StartupError."""
    path = source.path
    try:
        exists(path)
        if depth > _DEEPEST:
            raise StartupError(f"{path}: models may be nested only {_DEEPEST} deep")
        is_file = layout.is_onnx_file(path)
        model = _saved_onnx(path, None, []) if is_file else _read_folder(source, depth)
        if source.options and exists(source.options):
            _inherit_options(model, source.options, path)
        return model
    except OSError as error:
        raise StartupError(layout.unreadable(error, path)) from error


def _inherit_options(model: SavedOnnx | SavedProgram, file: Path, path: Path) -> None:
    """Takes options from a model.json beside `path`, unless that belongs to another model."""
    if _is_program(document := _read_document(file)):
        return
    shared = _validated(_OnnxOptions, document, file)
    if shared.onnx and not layout.is_onnx_file(path):  # a version, in place of the file it names
        raise StartupError(f"{file} names {shared.onnx}, which does not exist")
    if shared.onnx is None or path == file.parent / shared.onnx:
        model.options = Options(**shared.given() | model.options.given())
        model.files.append(file)
        if isinstance(model, SavedOnnx):
            model.warmup = model.warmup or shared.warmup


def _read_folder(source: Source, depth: int) -> SavedOnnx | SavedProgram:
    folder, name = source.path, source.onnx_name
    os.listdir(folder)  # to say that it cannot be read, rather than what it lacks
    onnx, path = layout.usual_onnx(folder, name), folder / PROGRAM_FILE
    if not exists(path):
        if onnx is None and layout.needs_export(folder):
            raise StartupError(layout.export_advice(str(folder), str(folder)))
        if onnx is None and source.version:
            raise StartupError(f"{folder} has no {PROGRAM_FILE} or {name}")
        if onnx is None:
            raise StartupError(
                f"{folder} has no {PROGRAM_FILE}, {ONNX_FILE}, onnx/{ONNX_FILE} or version such as "
                f"1/{ONNX_FILE}, whose number has no leading zero. In a folder of models, each "
                "folder must be one, or have a name that starts with a dot."
            )
        if not exists(path := onnx.with_name(PROGRAM_FILE)):
            return _saved_in_folder(onnx, None, [])
    document = _read_document(path)
    if _is_program(document):
        return _read_program(document, path, depth)
    options = _validated(_OnnxOptions, document, path)
    if (onnx := path.parent / options.onnx if options.onnx else onnx) is None:
        raise StartupError(f"{path} has no steps and names no onnx file, and there is no {name}")
    return _saved_in_folder(onnx, options, [path])


def _saved_onnx(path: Path, options: _OnnxOptions | None, files: list[Path]) -> SavedOnnx:
    exists(path)
    _require_real_file(path)
    return SavedOnnx(path, options or Options(), options.warmup if options else [], [*files, path])


def _saved_in_folder(path: Path, options: _OnnxOptions | None, files: list[Path]) -> SavedOnnx:
    """A merged decoder brings its encoder, if it has one."""
    saved = _saved_onnx(path, options, files)
    if encoder := layout.encoder_of(path):
        saved = replace(_saved_onnx(encoder, options, saved.files), decoder=path)
    return saved


def _require_real_file(path: Path) -> None:
    try:
        require_real_file(path)
    except TensorFileError as error:
        raise StartupError(f"cannot load {path}: {error}") from error


def _is_program(document: dict[str, Any]) -> bool:
    return document.get("format_version") == 1 or not document.keys().isdisjoint(
        Program.model_fields
    )


def _read_program(document: dict[str, Any], path: Path, depth: int) -> SavedProgram:
    newer = sorted(document.keys() & {"models", *Options.model_fields})
    if newer and document.get("format_version") == 1:
        raise StartupError(f"{path}: {newer[0]} needs a format_version of 2")
    folder, program = path.parent, _validated(_ProgramFile, document, path)
    models = {
        name: read_model(layout.allowed_versions(layout.source_at(folder / place))[0], depth + 1)
        for name, place in program.models.items()
    }
    files = [path, folder / WEIGHTS_FILE]
    model = SavedProgram(program, _read_weights(folder), models, program, program.warmup, files)
    for problem in _name_problems(model, folder):
        raise StartupError(f"{path}: {problem}")
    return model


def read_section(section: type[S], path: Path) -> S:
    """A JSON file that another tool wrote. Raises StartupError."""
    try:
        return _validated(section, _read_object(path), path)
    except OSError as error:
        raise StartupError(layout.unreadable(error, path)) from error


def _read_object(path: Path) -> dict[str, Any]:
    _require_real_file(path)
    try:
        # Given bytes, json skips a byte-order mark and tells UTF-8 from UTF-16.
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise StartupError(f"{path} must be a JSON object")
    return document


def _read_document(path: Path) -> dict[str, Any]:
    document = _read_object(path)
    version = document.get("format_version")
    if isinstance(version, int) and version not in FORMAT_VERSIONS:
        raise StartupError(
            f"{path}: format_version is {version} and this release reads 1 and 2. "
            "If a newer release saved the model, upgrade kernelserve."
        )
    return document


def _validated(section: type[S], document: dict[str, Any], path: Path) -> S:
    try:
        return section.model_validate(document, context={"weights": WEIGHTS_FILE})
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()[:5]
        ]
        raise StartupError(f"{path}: {'; '.join(problems)}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"an object has the key {key!r} {count} times")
    return dict(pairs)


def _read_weights(folder: Path) -> dict[str, Tensor]:
    path = folder / WEIGHTS_FILE
    if not exists(path):
        return {}
    try:
        return read_tensors(path)[0]
    except TensorFileError as error:
        raise StartupError(f"cannot load the weights {path}: {error}") from error


def _name_problems(model: SavedProgram, folder: Path) -> Iterator[str]:
    inputs = {*model.program.signature, *model.program.inputs}
    for name in inputs:
        if name in model.weights:
            yield f"{name!r} is both an input and a tensor in {WEIGHTS_FILE}"
    known = {*inputs, *model.weights}
    for index, step in enumerate(model.program.steps):
        for value in step.inputs.values():
            for source in value if isinstance(value, list) else [value]:
                if isinstance(source, str) and source not in known:
                    is_there = (folder / WEIGHTS_FILE).exists()
                    yield (
                        f"step {index} ({step.op}) reads {source!r}, which is not an input "
                        f"or an earlier result, and {WEIGHTS_FILE} "
                        + ("does not hold it" if is_there else "is missing")
                    )
        known.update(step.outputs.values())

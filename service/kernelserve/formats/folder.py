"""Reads one model from the disk. docs/programs.md and docs/models.md describe the formats.

Only the form is checked here: the engine checks operators and shapes, as for any program.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, NonNegativeInt, ValidationError

from kernelserve.errors import StartupError
from kernelserve.wire import Tensor, constant_name

from .layout import ONNX_FILE, PROGRAM_FILE, WEIGHTS_FILE, exists, is_onnx_file, usual_onnx
from .options import Options
from .program import Declared, Map, Program, Section, Step
from .tensor_files import TensorFileError, read_tensors, refuse_lfs_pointer

FORMAT_VERSIONS = (1, 2)
_DEEPEST = 8  # of models within models, which links could make endless

S = TypeVar("S", bound=Section)


def _inside(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts or not text.isprintable():
        raise ValueError("must be a path inside the model's folder")
    return text


_Inside = Annotated[str, AfterValidator(_inside)]
_Warmup = list[dict[str, NonNegativeInt]]


class _ProgramFile(Program):
    format_version: Literal[1]
    signature: Map[Declared]
    steps: list[Step] = Field(min_length=1)
    outputs: list[str] = Field(min_length=1)
    warmup: _Warmup = Field([])


class _ComposedFile(_ProgramFile, Options):
    format_version: Literal[2]  # type: ignore[assignment]
    models: Map[_Inside] = Field({})


class _OnnxOptions(Options):
    format_version: Literal[2]
    onnx: _Inside | None = None
    warmup: _Warmup = Field([])


@dataclass(slots=True)
class SavedOnnx:
    """`warmup` lists sizes of the named dimensions."""

    path: Path
    options: Options
    warmup: _Warmup
    files: list[Path] = field(compare=False)  # that were read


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


def read_model(path: Path, depth: int = 0) -> SavedOnnx | SavedProgram:
    """`path` is a model's folder or an ONNX file. Raises StartupError."""
    try:
        exists(path)
        if depth > _DEEPEST:
            raise StartupError(f"{path}: models may be nested only {_DEEPEST} deep")
        return _read_lone_file(path) if is_onnx_file(path) else _read_folder(path, depth)
    except OSError as error:
        raise StartupError(unreadable(error, path)) from error


def unreadable(error: OSError, path: Path) -> str:
    return f"cannot read {error.filename or path}: {error.strerror or error}"


def _read_lone_file(path: Path) -> SavedOnnx:
    """A model.json beside it may belong to another model."""
    beside = path.with_name(PROGRAM_FILE)
    if exists(beside) and not _is_program(document := _read_document(beside)):
        options = _validated(_OnnxOptions, document, beside)
        if options.onnx is None or path == beside.parent / options.onnx:
            return _saved_onnx(path, options, [beside])
    return _saved_onnx(path, None, [])


def _read_folder(folder: Path, depth: int) -> SavedOnnx | SavedProgram:
    onnx, path = usual_onnx(folder), folder / PROGRAM_FILE
    if not exists(path):
        if onnx is None:
            raise StartupError(
                f"{folder} has no {PROGRAM_FILE}, {ONNX_FILE}, onnx/{ONNX_FILE} or 1/{ONNX_FILE}. "
                "In a folder of models, each folder must be one, or have a name that starts with "
                "a dot."
            )
        if not exists(path := onnx.with_name(PROGRAM_FILE)):
            return _saved_onnx(onnx, None, [])
    document = _read_document(path)
    if _is_program(document):
        return _read_program(document, path, depth)
    options = _validated(_OnnxOptions, document, path)
    if (onnx := path.parent / options.onnx if options.onnx else onnx) is None:
        raise StartupError(
            f"{path} has no steps and names no onnx file, and there is no {ONNX_FILE}"
        )
    return _saved_onnx(onnx, options, [path])


def _saved_onnx(path: Path, options: _OnnxOptions | None, files: list[Path]) -> SavedOnnx:
    exists(path)
    try:
        refuse_lfs_pointer(path)
    except TensorFileError as error:
        raise StartupError(f"cannot load {path}: {error}") from error
    return SavedOnnx(path, options or Options(), options.warmup if options else [], [*files, path])


def _is_program(document: dict[str, Any]) -> bool:
    return document.get("format_version") == 1 or not document.keys().isdisjoint(
        Program.model_fields
    )


def _read_program(document: dict[str, Any], path: Path, depth: int) -> SavedProgram:
    folder, is_composed = path.parent, document.get("format_version") == 2
    if not is_composed and (keys := sorted(document.keys() & Options.model_fields.keys())):
        raise StartupError(f"{path}: {keys[0]} needs a format_version of 2")
    program = _validated(_ComposedFile if is_composed else _ProgramFile, document, path)
    places = program.models if isinstance(program, _ComposedFile) else {}
    models = {name: read_model(folder / place, depth + 1) for name, place in places.items()}
    files = [path, folder / WEIGHTS_FILE]
    options = program if isinstance(program, Options) else Options()
    model = SavedProgram(program, _read_weights(folder), models, options, program.warmup, files)
    for problem in (*_name_problems(model, folder), *_warmup_problems(model)):
        raise StartupError(f"{path}: {problem}")
    return model


def _read_document(path: Path) -> dict[str, Any]:
    try:
        refuse_lfs_pointer(path)
        # Given bytes, json skips a byte-order mark and tells UTF-8 from UTF-16.
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except TensorFileError as error:
        raise StartupError(f"cannot load {path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise StartupError(f"{path} must be a JSON object")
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


def _warmup_problems(model: SavedProgram) -> Iterator[str]:
    shapes = (declared.shape for declared in model.program.signature.values())
    named = {size for shape in shapes for size in shape if isinstance(size, str)}
    for index, sizes in enumerate(model.warmup):
        if sizes.keys() != named:
            yield (
                f"warmup.{index} must give a size for each of the signature's dimensions "
                f"{sorted(named)}, but has {sorted(sizes)}"
            )

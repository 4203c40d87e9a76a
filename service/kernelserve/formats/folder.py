"""Reads the --models folder. docs/programs.md describes the format.

Only the form is checked here: the engine checks operators and shapes, as for any program.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, ValidationError

from kernelserve.errors import StartupError
from kernelserve.wire import Tensor

from .program import Declared, Map, Program, Step
from .tensor_files import TensorFileError, read_tensors, refuse_lfs_pointer

FORMAT_VERSION = 1
PROGRAM_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"

# A name is part of URLs, log lines and metrics.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
# Made by file systems and archivers, and never models.
_LITTER = frozenset({"lost+found", "__MACOSX", "__pycache__"})


class _ModelFile(Program):
    format_version: Literal[1]
    signature: Map[Declared]
    steps: list[Step] = Field(min_length=1)
    outputs: list[str] = Field(min_length=1)
    warmup: list[dict[str, NonNegativeInt]] = Field([])


@dataclass(slots=True)
class SavedModel:
    """A program whose steps also name `weights`. `warmup` lists sizes of the named dimensions."""

    name: str
    program: Program
    weights: dict[str, Tensor]
    warmup: list[dict[str, int]]


def load_models(folder: Path) -> list[SavedModel]:
    """Every model in `folder`, by name. The folder may also be a single model."""
    try:
        if _exists(folder / PROGRAM_FILE):
            # A link keeps its name, while its target changes with each revision. "." has none.
            return [_load_model(folder if _NAME.fullmatch(folder.name) else folder.resolve())]
        return [
            _load_model(entry)
            for entry in sorted(folder.iterdir())
            if not entry.name.startswith(".") and entry.name not in _LITTER
            if _exists(entry) and entry.is_dir()
        ]
    except OSError as error:
        raise StartupError(
            f"--models: cannot read {error.filename or folder}: {error.strerror or error}"
        ) from error


def _exists(path: Path) -> bool:
    """A link to nowhere, such as a volume that is not mounted, must not pass for an absence."""
    for each in (path, *path.parents):
        if each.is_symlink() and not each.exists():
            raise StartupError(
                f"--models: {each} is a link to {each.readlink()}, which does not exist"
            )
    return path.exists()


def _load_model(folder: Path) -> SavedModel:
    if not _NAME.fullmatch(folder.name):
        raise StartupError(
            f"--models: rename the folder {str(folder)!r}. A model's name is up to 128 letters, "
            "digits, '_', '.' and '-', and does not start with '.' or '-'."
        )
    path = folder / PROGRAM_FILE
    if not _exists(path):
        raise StartupError(
            f"--models: {folder} has no {PROGRAM_FILE}. Each folder in {folder.parent} must be a "
            "model, or have a name that starts with a dot."
        )
    described = _read_model_file(path)
    model = SavedModel(folder.name, described, _read_weights(folder), described.warmup)
    for problem in (*_name_problems(model, folder), *_warmup_problems(model)):
        raise StartupError(f"{path}: {problem}")
    return model


def _read_model_file(path: Path) -> _ModelFile:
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
    if isinstance(version, int) and version != FORMAT_VERSION:
        raise StartupError(
            f"{path}: format_version is {version} and this release reads {FORMAT_VERSION}. "
            "If a newer release saved the model, upgrade kernelserve."
        )
    try:
        return _ModelFile.model_validate(document, context={"weights": WEIGHTS_FILE})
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
    if not _exists(path):
        return {}
    try:
        return read_tensors(path)[0]
    except TensorFileError as error:
        raise StartupError(f"cannot load the weights {path}: {error}") from error


def _name_problems(model: SavedModel, folder: Path) -> Iterator[str]:
    inputs = {*model.program.signature, *model.program.inputs}
    for name in inputs:
        if name in model.weights:
            yield f"{name!r} is both an input and a tensor in {WEIGHTS_FILE}"
    known = {*inputs, *model.weights}
    for index, step in enumerate(model.program.steps):
        for value in step.inputs.values():
            for source in value if isinstance(value, list) else [value]:
                if isinstance(source, str) and source not in known:
                    exists = (folder / WEIGHTS_FILE).exists()
                    yield (
                        f"step {index} ({step.op}) reads {source!r}, which is not an input "
                        f"or an earlier result, and {WEIGHTS_FILE} "
                        + ("does not hold it" if exists else "is missing")
                    )
        known.update(step.outputs.values())


def _warmup_problems(model: SavedModel) -> Iterator[str]:
    shapes = (declared.shape for declared in model.program.signature.values())
    named = {size for shape in shapes for size in shape if isinstance(size, str)}
    for index, sizes in enumerate(model.warmup):
        if sizes.keys() != named:
            yield (
                f"warmup.{index} must give a size for each of the signature's dimensions "
                f"{sorted(named)}, but has {sorted(sizes)}"
            )

"""Writes the folder that `kernelserve serve --models` loads."""

from __future__ import annotations

import json
import operator
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from ._models import RUN_MODEL, Model, OnnxFiles, Steps
from ._residents import Variable
from ._results import SparseRows
from ._values import CONSTANT_PREFIX

FORMAT_VERSION = 2
PROGRAM_FILE, WEIGHTS_FILE, ONNX_FILE = "model.json", "weights.safetensors", "model.onnx"
# The models that a program runs each have a folder in this one, named by their content.
PARTS_FOLDER, PART_NAME = "models", re.compile("[0-9a-f]{16}")
PRECISIONS = ("float32", "bfloat16", "int8")
POOLINGS = ("mean", "cls", "last")


class Options(TypedDict, total=False):
    """A model's options, as keywords. None removes one."""

    precision: str | None
    skip_padding: str | None
    state: dict[str, str] | None
    pooling: str | None


def options_for(folder: Path, given: Options, inputs: Collection[str]) -> dict[str, Any]:
    """The options to save: those given, and for the rest those that the folder has."""
    names, path = list(Options.__annotations__), folder / PROGRAM_FILE
    if unknown := sorted(given.keys() - names):
        raise TypeError(f"save() has no option {unknown[0]!r}, only {names}")
    try:
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
        merged = {**earlier, **given}
    except (ValueError, TypeError) as error:
        message = f"cannot keep the options in {path}, so mend it or delete it: {error}"
        raise ValueError(message) from None
    options = {name: merged[name] for name in names if merged.get(name) is not None}
    choices = {"precision": [*PRECISIONS], "skip_padding": [*inputs], "pooling": [*POOLINGS]}
    for name, allowed in choices.items():
        if name in options and options[name] not in allowed:
            origin = "" if name in given else f" in {path}. Give another, or {name}=None."
            raise ValueError(f"{name} must be one of {allowed}, but is {options[name]!r}{origin}")
    return options


def write_model(
    folder: Path,
    program: Steps,
    warmup: Iterable[Mapping[str, int]],
    check: Callable[[list[dict[str, int]]], None] | None,
) -> None:
    """Writes the folder. `check` is first called with the sizes to warm, and may raise."""
    shapes = [declared["shape"] for declared in program.description["signature"].values()]
    dimensions = {size for shape in shapes for size in shape if isinstance(size, str)}
    sizes = [_sizes(entry, dimensions) for entry in warmup]
    _check_self_contained(program)
    if not program.description["outputs"]:
        raise ValueError("a model must return something: name its results with output()")
    if check:
        check(sizes)
    weights = _weights(program)

    folder.mkdir(parents=True, exist_ok=True)
    # Every file is whole before any replaces an earlier model's, and model.json goes last.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name:
        scratch = Path(name)
        _write_program(scratch, program, {"warmup": sizes})
        save_file(weights, scratch / WEIGHTS_FILE)
        # safetensors makes its file private, but a server often runs as another user.
        shutil.copymode(scratch / PROGRAM_FILE, scratch / WEIGHTS_FILE)
        parts = (each.relative_to(scratch) for each in scratch.glob(f"{PARTS_FOLDER}/**/*"))
        for file in (*parts, Path(WEIGHTS_FILE), Path(PROGRAM_FILE)):
            if (scratch / file).is_file():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                os.replace(scratch / file, folder / file)
    used = {folder / _place(model) for model in program.models.values()}
    for part in set(folder.glob(f"{PARTS_FOLDER}/*/")) - used:
        if PART_NAME.fullmatch(part.name):
            shutil.rmtree(part)


def _weights(program: Steps) -> dict[str, NDArray[Any]]:
    """The program's constants, and its variables' present values."""
    weights = {name: np.asarray(weight) for name, weight in program.constants.items()}
    if variables := {n: each for n, each in program.captured.items() if type(each) is Variable}:
        client = next(iter(variables.values()))._client
        weights |= zip(variables, client._read_together([*variables.values()]), strict=True)
    return weights


def _check_self_contained(program: Steps) -> None:
    for value in program.captured.values():
        if isinstance(value, SparseRows):
            raise ValueError(f"a model's weights are dense, but this program uses {value!r}")
        if isinstance(value, Variable) and program.writes:
            raise ValueError(
                "a saved model's weights are constant, but this program has update steps. "
                "Write its forward steps in another Program, and save that."
            )
    for step in program.description["steps"]:
        if step["op"] == RUN_MODEL and (name := step["attrs"]["model"]) not in program.models:
            raise ValueError(
                f"a saved program holds its models, but {name!r} is only a name. Use load()."
            )
    for model in program.models.values():
        if isinstance(model._source, Steps):
            _check_self_contained(model._source)
            if undeclared := [n for n, port in model.inputs.items() if port["dtype"] is None]:
                raise ValueError(f"a model's inputs need a dtype and a shape, but not {undeclared}")


def _write_program(folder: Path, program: Steps, fields: Mapping[str, Any]) -> None:
    places = {name: _place(model) for name, model in program.models.items()}
    head = {"format_version": FORMAT_VERSION, "models": places, **program.options}
    # A string in a step is a name, so NaN and infinity go unquoted, as a request may have them.
    text = json.dumps({**head, **program.description, **fields}, indent=1)
    (folder / PROGRAM_FILE).write_text(text + "\n")
    for name, model in program.models.items():
        _write_part(folder / places[name], model._source)


def _write_part(folder: Path, source: OnnxFiles | Steps) -> None:
    folder.mkdir(parents=True)
    if isinstance(source, Steps):  # The program that runs it holds its weights, and passes them.
        weights = {
            name: {"dtype": each.dtype, "shape": each.shape}
            for name, each in source.captured.items()
            if not isinstance(each, SparseRows)
        }
        _write_program(folder, source, {"signature": source.description["signature"] | weights})
        return
    for location, data in {**source.external_data, ONNX_FILE: source.onnx}.items():
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        (folder / location).write_bytes(data)
    if source.options:
        options = {"format_version": FORMAT_VERSION, **source.options}
        (folder / PROGRAM_FILE).write_text(json.dumps(options))


def _place(model: Model) -> str:
    return f"{PARTS_FOLDER}/{model.name.removeprefix(CONSTANT_PREFIX)[:16]}"


def _sizes(entry: Mapping[str, int], dimensions: set[str]) -> dict[str, int]:
    if not isinstance(entry, Mapping) or entry.keys() != dimensions:
        raise ValueError(
            f"warmup must be a list of sizes for {sorted(dimensions)}, but holds {entry!r}"
        )
    return {name: operator.index(size) for name, size in entry.items()}

"""Writes the folder that `kernelserve serve --models` loads."""

from __future__ import annotations

import json
import operator
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from ._residents import Constant

FORMAT_VERSION = 1
PROGRAM_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"


def write_model(
    folder: Path,
    program: dict[str, Any],
    weights: Mapping[str, Constant],
    warmup: Iterable[Mapping[str, int]],
) -> None:
    shapes = [declared["shape"] for declared in program["signature"].values()]
    dimensions = {size for shape in shapes for size in shape if isinstance(size, str)}
    sizes = [_sizes(entry, dimensions) for entry in warmup]
    # A string in a step is a name, so NaN and infinity go unquoted, as a request may have them.
    text = json.dumps({"format_version": FORMAT_VERSION, **program, "warmup": sizes}, indent=1)

    folder.mkdir(parents=True, exist_ok=True)
    # Both files are whole before either replaces an earlier model's.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
        program_file, weights_file = Path(scratch, PROGRAM_FILE), Path(scratch, WEIGHTS_FILE)
        program_file.write_text(text + "\n")
        save_file({name: np.asarray(weight) for name, weight in weights.items()}, weights_file)
        # safetensors makes its file private, but a server often runs as another user.
        shutil.copymode(program_file, weights_file)
        os.replace(weights_file, folder / WEIGHTS_FILE)
        os.replace(program_file, folder / PROGRAM_FILE)


def _sizes(entry: Mapping[str, int], dimensions: set[str]) -> dict[str, int]:
    if not isinstance(entry, Mapping) or entry.keys() != dimensions:
        raise ValueError(
            f"warmup must be a list of sizes for {sorted(dimensions)}, but holds {entry!r}"
        )
    return {name: operator.index(size) for name, size in entry.items()}

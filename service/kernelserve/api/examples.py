"""Bodies that run, for the OpenAPI document and the status page."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelserve.formats.program import read_program
from kernelserve.runtime.samples import Sample

_MOST_ELEMENTS = 4096  # of a body in the document
_MOST_TYPED = 32  # elements of an input that a command spells out

TENSOR = {"dtype": "float32", "shape": [2, 2], "data": [1, 2, 3, 4]}
_SPEC = {"dtype": "float32", "shape": [8, 64]}
PROGRAM = {
    "inputs": {"x": [[1, -2]], "w": TENSOR},
    "steps": [
        {"op": "matmul", "inputs": {"x": "x", "y": "w"}, "outputs": {"out": "h"}},
        {"op": "softmax", "inputs": {"x": "h"}, "outputs": {"out": "p"}},
    ],
    "outputs": ["p"],
}
CALL = {"inputs": {"x": [[1, -2]], "y": TENSOR}}
PROGRAM_NAME = read_program(PROGRAM).content_name()
WARMUP = {"plans": [{"op": "add", "inputs": {"x": _SPEC, "y": _SPEC}}]}
INFER = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}],
    "parameters": {"axis": 0},
}


def model_run(inputs: Mapping[str, Sample]) -> dict[str, Any] | None:
    """A model's, unless it would be too long to read."""
    if sum(math.prod(each.shape) for each in inputs.values()) > _MOST_ELEMENTS:
        return None
    return {
        "inputs": {
            name: {"dtype": dtype, "shape": shape, "data": [element] * math.prod(shape)}
            for name, (dtype, shape, element) in inputs.items()
        }
    }


def curl(url: str, inputs: Mapping[str, Any], needs_key: bool) -> str:
    """A command for any POSIX shell. An input is JSON's data, or a `Sample`."""
    pieces = ['{"inputs": {']  # Text, and between each two a command that writes many elements.
    for index, (name, value) in enumerate(inputs.items()):
        pieces[-1] += ", " * bool(index) + f"{json.dumps(name)}: "
        if not isinstance(value, Sample):
            pieces[-1] += json.dumps(value)
        elif 0 < (count := math.prod(value.shape)) <= _MOST_TYPED:
            pieces[-1] += json.dumps(np.full(value.shape, value.element).tolist())
        else:
            pieces[-1] += f'{{"dtype": "{value.dtype}", "shape": {value.shape}, "data": ['
            pieces += [f'"$(yes {value.element} | head -n {count} | paste -sd, -)"', "]}"]
    pieces[-1] += "}}"
    words = [each if index % 2 else shlex.quote(each) for index, each in enumerate(pieces)]
    command = f"curl {shlex.quote(url)}"
    if needs_key:
        command += ' -H "Authorization: Bearer $KERNELSERVE_API_KEY"'
    if len(words) == 1:
        return f"{command} \\\n  -d {words[0]}"
    return " \\\n  ".join(["printf %s", *words]) + f" |\n  {command} -d @-"

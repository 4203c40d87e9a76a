"""Bodies that run, for the OpenAPI document and the status page."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kernelserve.api.http.request import Request
from kernelserve.formats.program import read_program
from kernelserve.models.samples import Sample, fitting_inputs
from kernelserve.models.served import ServedModel
from kernelserve.settings import Settings

from . import text

_MOST_ELEMENTS = 4096  # of a body in the document
_MOST_TYPED = 32  # elements of an input that a command spells out
MOST_UPLOADS = 10  # that get examples, since finding a model's sizes can be slow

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
UPLOAD_CALL = {"inputs": {"x": [[3, 4]]}, "models": [PROGRAM]}
WARMUP = {"plans": [{"op": "add", "inputs": {"x": _SPEC, "y": _SPEC}}]}
INFER = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}],
    "parameters": {"axis": 0},
}


class Example(NamedTuple):
    """A POST. Each of its `inputs` is a JSON value or a `Sample`."""

    path: str
    fields: Mapping[str, Any] = {}
    inputs: Mapping[str, Any] | None = None

    @property
    def elements(self) -> int:
        samples = (each for each in (self.inputs or {}).values() if isinstance(each, Sample))
        return sum(math.prod(each.shape) for each in samples)

    def body(self) -> dict[str, Any] | None:
        """None if it would be too long to read."""
        if self.elements > _MOST_ELEMENTS:
            return None
        inputs = {name: _spelled_out(value) for name, value in (self.inputs or {}).items()}
        return ({} if self.inputs is None else {"inputs": inputs}) | dict(self.fields)


def plain_call(served: ServedModel, settings: Settings) -> Example | None:
    """None if no inputs were found that the model and the server take. Slow the first time."""
    path, model = f"/v1/models/{served.name}", served.model
    if model.generates and not model.decoder:  # in a sequence, the server makes the cache
        sequence = {"id": "example", "start": True, "end": True}
        return Example(path, {"sequence": sequence}, {"input_ids": [[1]]})
    if (inputs := fitting_inputs(served)) is None:
        return None
    example = Example(path, {}, inputs)
    is_too_large = example.elements > min(settings.max_list_entries, settings.max_body_bytes // 2)
    return None if is_too_large else example


def generate(served: ServedModel, settings: Settings) -> Example | None:
    if not (call := plain_call(served, settings)):
        return None
    return Example(f"{call.path}/generate", {"max_new_tokens": 8}, call.inputs)


def usual_calls(served: ServedModel, settings: Settings) -> Iterator[Example]:
    yield from (Example(path, body) for path, body in text.bodies(served).items())
    if example := (generate if served.model.generates else plain_call)(served, settings):
        yield example


def curl(request: Request, example: Example) -> str:
    """A curl command for any POSIX shell, to the server as the request's sender sees it."""
    is_tls = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    url = f"{'https' if is_tls else 'http'}://{request.url.netloc}{example.path}"
    command = f"curl {shlex.quote(url)}"
    if request.service.settings.api_key:
        command += ' -H "Authorization: Bearer $KERNELSERVE_API_KEY"'
    words = [
        each if index % 2 else shlex.quote(each) for index, each in enumerate(_pieces(example))
    ]
    if len(words) == 1:
        return f"{command} \\\n  -d {words[0]}"
    return " \\\n  ".join(["printf %s", *words]) + f" |\n  {command} -d @-"


def _pieces(example: Example) -> list[str]:
    """Its body. Literal text alternates with commands that print long lists."""
    if example.inputs is None:
        return [json.dumps(example.fields)]
    pieces = ['{"inputs": {']
    for index, (name, value) in enumerate(example.inputs.items()):
        pieces[-1] += ", " * bool(index) + f"{json.dumps(name)}: "
        if not isinstance(value, Sample):
            pieces[-1] += json.dumps(value)
        elif not (count := math.prod(value.shape)):
            pieces[-1] += json.dumps(_spelled_out(value))
        elif count <= _MOST_TYPED:
            pieces[-1] += json.dumps(np.full(value.shape, value.element).tolist())
        else:
            pieces[-1] += f'{{"dtype": "{value.dtype}", "shape": {value.shape}, "data": ['
            pieces += [f'"$(yes {value.element} | head -n {count} | paste -sd, -)"', "]}"]
    pieces[-1] += "}" + ", " * bool(example.fields) + json.dumps(example.fields)[1:]
    return pieces


def _spelled_out(value: Any) -> Any:
    if not isinstance(value, Sample):
        return value
    dtype, shape, element = value
    return {"dtype": dtype, "shape": shape, "data": [element] * math.prod(shape)}

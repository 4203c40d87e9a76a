"""Uploads a model for the first time."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from ._calls import read
from ._errors import InvalidRequest, TooLarge, refusal
from ._models import RUN_MODEL, Model, OnnxFiles, Steps
from ._program import Program
from ._transport import Request, Transport
from ._values import Ref
from ._waits import Waiting
from ._wire import pack, unpack

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Program


def load(transport: Transport, source: Source, given: Mapping[str, Any]) -> Waiting[Model]:
    options = {name: value for name, value in given.items() if value is not None}
    if options.get("precision") == "float32":
        del options["precision"]
    loading = _Loading(transport, transport.deadline())
    if isinstance(source, Program):
        return (yield from loading.program(replace(source._as_steps(), options=options)))
    if isinstance(source, bytes | bytearray | memoryview):
        return (yield from loading.upload(OnnxFiles(bytes(source), {}, options)))

    path = Path(source)
    onnx = path.read_bytes()
    try:
        return (yield from loading.upload(OnnxFiles(onnx, {}, options)))
    except InvalidRequest as error:
        if not (locations := error.details.get("missing_files")):
            raise
    external = {location: _external_data(path, onnx, location) for location in locations}
    return (yield from loading.upload(OnnxFiles(onnx, external, options)))


class _Loading(NamedTuple):
    transport: Transport
    deadline: float

    def upload(self, what: OnnxFiles | Steps, **fields: Any) -> Waiting[Model]:
        request = Request("POST", "/v1/models", pack(what.document() | fields))
        reply = yield from self.transport.send(request, self.deadline)
        return read(lambda body: Model(what, unpack(body)), reply)

    def program(self, steps: Steps) -> Waiting[Model]:
        if precision := steps.options.get("precision"):
            steps = yield from self._with_parts_in(precision, steps)
        attached = {name: Ref(each.name, each._tensor) for name, each in steps.constants.items()}
        try:
            return (yield from self.upload(steps, inputs=attached))
        except TooLarge:  # The first call will bring its constants, one at a time.
            return (yield from self.upload(steps))

    def _with_parts_in(self, precision: str, steps: Steps) -> Waiting[Steps]:
        """The models that a program holds take its precision, unless they have their own."""
        parts = dict(steps.models)
        for name, part in steps.models.items():
            if "precision" not in (source := part._source).options:
                source = replace(source, options={**source.options, "precision": precision})
                again = self.program(source) if isinstance(source, Steps) else self.upload(source)
                parts[name] = yield from again
        renamed = [
            {**step, "attrs": {"model": parts[step["attrs"]["model"]].name}}
            if step["op"] == RUN_MODEL and step["attrs"]["model"] in parts
            else step
            for step in steps.description["steps"]
        ]
        models = {part.name: part for part in parts.values()}
        return replace(steps, description=steps.description | {"steps": renamed}, models=models)


def _external_data(model: Path, onnx: bytes, location: str) -> bytes:
    """Reads a file that the server asked for, if the model names it and it is in its folder."""
    path, forms = model.parent / location, (PurePosixPath(location), PureWindowsPath(location))
    real = path.resolve()
    is_inside = real.is_relative_to(model.parent.resolve()) or _share_blobs(real, model.resolve())
    if location.encode() not in onnx:
        problem = "the server asked for it, but the model does not name it"
    elif not is_inside or any(form.anchor or ".." in form.parts for form in forms):
        problem = "it is outside the model's folder"
    elif not path.is_file():
        problem = "there is no such file beside the model"
    else:
        return path.read_bytes()
    message = f"{model}: cannot send the external data {location!r}: {problem}"
    raise refusal(422, {"code": "invalid_model", "message": message})


def _share_blobs(first: Path, second: Path) -> bool:
    """Hugging Face links a file to CACHE/REPOSITORY/blobs/HASH, or on to CACHE/blobs/XX/HASH."""
    cache = first.parent.parent.parent
    return first.parent == second.parent or (
        (cache / "blobs/.huggingface-shared-blobs").exists()
        and all(each.parent.parent.parent == cache for each in (first, second))
        and all("blobs" in each.parts[-3:-1] for each in (first, second))
    )

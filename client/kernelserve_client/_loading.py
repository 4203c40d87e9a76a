"""Uploads a model for the first time."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from ._calls import read
from ._errors import InvalidRequest, TooLarge, refusal
from ._models import Model, OnnxFiles, Steps
from ._program import Program
from ._transport import Request, Transport
from ._values import Ref
from ._waits import Waiting
from ._wire import pack, unpack

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Program


def load(transport: Transport, source: Source) -> Waiting[Model]:
    deadline = transport.deadline()

    def upload(what: OnnxFiles | Steps, **fields: Any) -> Waiting[Model]:
        request = Request("POST", "/v1/models", pack(what.document() | fields))
        reply = yield from transport.send(request, deadline)
        return read(lambda body: Model(what, unpack(body)), reply)

    if isinstance(source, Program):
        steps = source._as_steps()
        attached = {name: Ref(each.name, each._tensor) for name, each in steps.constants.items()}
        try:
            return (yield from upload(steps, inputs=attached))
        except TooLarge:  # The first call will bring its constants, one at a time.
            return (yield from upload(steps))
    if isinstance(source, bytes | bytearray | memoryview):
        return (yield from upload(OnnxFiles(bytes(source))))

    path = Path(source)
    onnx = path.read_bytes()
    try:
        return (yield from upload(OnnxFiles(onnx)))
    except InvalidRequest as error:
        if not (locations := error.details.get("missing_files")):
            raise
    external = {location: _external_data(path, onnx, location) for location in locations}
    return (yield from upload(OnnxFiles(onnx, external)))


def _external_data(model: Path, onnx: bytes, location: str) -> bytes:
    """The server names the file, and neither it nor the model is trusted with the others here."""
    path, forms = model.parent / location, (PurePosixPath(location), PureWindowsPath(location))
    # In a Hugging Face cache, both files are links into one other folder.
    real = path.resolve()
    is_inside = real.is_relative_to(model.parent.resolve()) or real.parent == model.resolve().parent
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

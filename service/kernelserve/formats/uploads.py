"""An ONNX file that comes in a request, with the files that hold its external data."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any

from kernelserve.errors import ServiceError
from kernelserve.settings import Settings
from kernelserve.wire import CONSTANT_PREFIX, brief, read_tensor

from .program import Program
from .requests import checked, invalid, read_fields, read_map, read_run


@dataclass(slots=True)
class OnnxUpload:
    onnx: bytes | memoryview
    external_data: dict[str, bytes | memoryview] = field(default_factory=dict)  # by location

    def content_name(self) -> str:
        """For a file by itself, its SHA-256."""
        digest = hashlib.sha256(self.onnx)
        if self.external_data:
            files = sorted(self.external_data.items())
            listed = [(location, hashlib.sha256(data).hexdigest()) for location, data in files]
            digest = hashlib.sha256(repr((digest.hexdigest(), listed)).encode())
        return CONSTANT_PREFIX + digest.hexdigest()


def read_upload(settings: Settings, document: Any) -> Program | OnnxUpload:
    if type(document) is not dict or "onnx" not in document:
        return read_run(settings, document)
    fields = read_fields(document, {"onnx", "external_data"}, "the body")
    files = read_map(fields.get("external_data"), "external_data")
    if len(files) > (most := settings.max_list_inputs):
        raise invalid(f"external_data has {len(files)} files, and max_list_inputs is {most}")
    external = {name: _file(f"external_data {brief(name)}", data) for name, data in files.items()}
    return OnnxUpload(_file("onnx", fields["onnx"]), external)


def read_attached(settings: Settings, node: Any) -> list[Program | OnnxUpload]:
    """The models that come with a call."""
    if type(node) is not list or len(node) > settings.max_list_inputs:
        raise invalid(f"models must be a short list of programs and files, but is {brief(node)}")
    try:
        return [read_upload(settings, each) for each in node]
    except ServiceError as error:
        raise error.within("models") from None


def _file(place: str, node: Any) -> bytes | memoryview:
    if isinstance(node, bytes | memoryview):
        return node
    if type(node) is dict and (tensor := checked(place, read_tensor, node)).dtype == "uint8":
        return tensor.data
    raise invalid(f"{place} must be a file's bytes, or a uint8 tensor of them, not {brief(node)}")

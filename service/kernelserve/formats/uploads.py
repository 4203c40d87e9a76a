"""A model that comes in a request: a program, or an ONNX file with its external data."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernelserve.errors import within
from kernelserve.settings import Settings
from kernelserve.wire import CONSTANT_PREFIX, brief, read_tensor

from .options import Options, read_options
from .program import Program
from .requests import checked, invalid, read_fields, read_map, read_run


@dataclass(slots=True)
class OnnxFiles:
    onnx: bytes | memoryview
    external_data: dict[str, bytes | memoryview] = field(default_factory=dict)  # by location

    def content_name(self) -> str:
        """The hash of the files. Without external data, it is the ONNX file's SHA-256."""
        digest = hashlib.sha256(self.onnx)
        if self.external_data:
            files = sorted(self.external_data.items())
            listed = [(location, hashlib.sha256(data).hexdigest()) for location, data in files]
            digest = hashlib.sha256(repr((digest.hexdigest(), listed)).encode())
        return CONSTANT_PREFIX + digest.hexdigest()


class Upload(NamedTuple):
    source: Program | OnnxFiles
    options: Options

    def content_name(self) -> str:
        digest = self.source.content_name().removeprefix(CONSTANT_PREFIX)
        return CONSTANT_PREFIX + self.options.revised(digest)


def read_upload(settings: Settings, query: Mapping[str, str], document: Any) -> Upload:
    """An upload, whose options may be in the URL's query or among the document's keys."""
    given: dict[str, Any] = dict(query)
    for name in Options.model_fields if type(document) is dict else ():
        if (value := document.pop(name, None)) is not None:
            if given.get(name) and getattr(read_options(query), name) != value:
                raise invalid(
                    f"{name} is {brief(given[name])} in the URL, but {brief(value)} in the body"
                )
            given[name] = value
    return Upload(_read_source(settings, document), read_options(given))


def _read_source(settings: Settings, document: Any) -> Program | OnnxFiles:
    if type(document) is not dict or "onnx" not in document:
        return read_run(settings, document)
    fields = read_fields(document, {"onnx", "external_data"}, "the body")
    files = read_map(fields.get("external_data"), "external_data")
    if len(files) > (most := settings.max_list_inputs):
        raise invalid(f"external_data has {len(files)} files, and max_list_inputs is {most}")
    external = {name: _file(f"external_data {brief(name)}", data) for name, data in files.items()}
    return OnnxFiles(_file("onnx", fields["onnx"]), external)


def read_attached(settings: Settings, node: Any) -> list[Upload]:
    """The models that come with a call."""
    if type(node) is not list or len(node) > settings.max_list_inputs:
        raise invalid(f"models must be a short list of programs and files, but is {brief(node)}")
    with within("models"):
        return [read_upload(settings, {}, each) for each in node]


def _file(place: str, node: Any) -> bytes | memoryview:
    if isinstance(node, bytes | memoryview):
        return node
    if type(node) is dict and (tensor := checked(place, read_tensor, node)).dtype == "uint8":
        return tensor.data
    raise invalid(f"{place} must be a file's bytes, or a uint8 tensor of them, not {brief(node)}")

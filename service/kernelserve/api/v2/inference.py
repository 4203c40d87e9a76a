"""The Open Inference Protocol (KServe V2) over REST, with Triton's binary tensor extension."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns
from typing import Any

from kernelserve import wire
from kernelserve.api.http import encoding
from kernelserve.api.http.encoding import JSON, Body
from kernelserve.api.http.request import Reply, Request
from kernelserve.api.metrics.usage import Subject
from kernelserve.api.v1.compute import close_timing, finish_json
from kernelserve.errors import ServiceError
from kernelserve.formats import requests
from kernelserve.formats.requests import invalid, read_fields
from kernelserve.messages import Call, Extent, ModelRun, Result, SequenceStep, dense_parts
from kernelserve.ops import OPERATORS
from kernelserve.wire import Sparse, Tensor, brief

from .metadata import DATATYPES, engine_name, find_model, version_of

EXTENSIONS = [
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
]

_HEADER_LENGTH = b"inference-header-content-length"
# The request parameters of Triton and of MLServer. Every other one is an attribute.
_RESERVED = re.compile(
    "binary_data_output|timeout|priority|sequence_(id|start|end)|triton_.*|content_type|headers"
)
_LIST_ENTRY = re.compile(r"(\w+?)[_.](\d{1,9})", re.ASCII)


@dataclass(slots=True)
class ReplyOptions:
    """The form that a request wants its reply in, and its deadline and priority."""

    id: str | None
    binary: dict[str, bool]  # for each output that the request names
    binary_by_default: bool
    timeout_us: float
    priority: int  # 1 is the most urgent, and 0 means that none was given

    def is_binary(self, output: str) -> bool:
        return self.binary.get(output, self.binary_by_default)


async def infer(request: Request, name: str, version: str) -> Reply:
    called = engine_name(name, version)
    is_orphan = request.service.engine.has_sequences_of(called)  # which outlive the model's name
    model = {} if is_orphan else find_model(request.service, name, version)
    called = name if model is None else called
    request.subject = Subject("operator" if model is None else "model", called)
    # Clients label this body JSON, octet-stream or nothing at all, so the label is ignored.
    header, binary = _split(await request.body(), request.raw_headers.get(_HEADER_LENGTH))

    def read(document: Any) -> tuple[Call | ModelRun, ReplyOptions]:
        try:
            return _read_request(called, model is None, document, binary)
        except ServiceError as error:
            raise error.within(name) from None

    work, options = await encoding.decode(header, JSON, request.service.settings, read)
    caller = request.caller()
    caller.reply_bytes = partial(_reply_bytes, request, options)
    caller.priority = options.priority
    if options.timeout_us:
        deadline = request.started / 1e9 + options.timeout_us / 1e6
        caller.deadline = min(deadline, caller.deadline or math.inf)
    decoded = perf_counter_ns()
    result = await request.service.engine.execute(work, caller)
    about = {"model_name": name, "model_version": request.notes.version or version_of(model)}
    return await _reply(request, about, result, options, decoded)


def _split(body: Body, header_length: bytes | None) -> tuple[Body, _BinaryData]:
    if header_length is None:
        return body, _BinaryData(memoryview(b""), 0)
    if not (header_length.isdigit() and 0 < int(header_length[:20]) <= len(body)):
        raise ServiceError(
            "unreadable",
            f"Inference-Header-Content-Length must be the size of the JSON that starts this body "
            f"of {len(body)} bytes, but is {header_length[:40].decode('latin-1')!r}",
        )
    size = int(header_length[:20])
    return body[:size], _BinaryData(memoryview(body), size)


class _BinaryData:
    """The tensors' bytes, which follow the JSON with no regard for alignment."""

    def __init__(self, body: memoryview, start: int) -> None:
        self._body = body
        self._next = start
        self._free = 0  # the JSON has been read, so tensors are aligned by moving over it

    @property
    def left(self) -> int:
        return len(self._body) - self._next

    def take(self, size: Any) -> memoryview:
        if type(size) is not int or not 0 <= size <= self.left:
            raise wire.WireError(
                f"binary_data_size is {brief(size)}, but {self.left} bytes of binary data are left "
                "after Inference-Header-Content-Length and the earlier inputs"
            )
        data = self._body[self._next : self._next + size]
        self._next += size
        if self._body.readonly:
            return data
        # Each input takes more than eight bytes of JSON, so there is always room for the padding.
        aligned = self._body[self._free : self._free + size]
        aligned[:] = data
        self._free += size + -size % 8
        return aligned


def _read_request(
    name: str, is_operator: bool, document: Any, binary: _BinaryData
) -> tuple[Call | ModelRun, ReplyOptions]:
    keys = {"id", "inputs", "outputs", "parameters", "model_name", "model_version"}
    fields = read_fields(document, keys, "the body")
    parameters = _parameters(fields)
    tensors = [
        (entry["name"], _read_input(entry, binary))
        for entry in _entries(fields, "inputs", {"name", "datatype", "shape", "data", "parameters"})
    ]
    if binary.left:
        raise invalid(f"{binary.left} bytes of binary data belong to no input")

    options = _read_options(fields, parameters)
    outputs = list(options.binary) or None
    attrs = {key: value for key, value in parameters.items() if not _RESERVED.fullmatch(str(key))}
    if is_operator:
        attrs = dict(_with_lists(name, attrs))
        lists = {each.name for each in OPERATORS[name].inputs if each.many}
        return Call(name, _gather(tensors, lists), attrs, outputs), options
    if attrs:
        message = f"a model takes no attributes, but parameters has {brief(list(attrs))}"
        raise ServiceError("unknown_attribute", message)
    return ModelRun(name, _gather(tensors, set()), outputs, _read_sequence(parameters)), options


def _read_sequence(parameters: dict[str, Any]) -> SequenceStep | None:
    """An id of 0 or "" stands for no sequence, as in Triton."""
    fields = {name: parameters.get(f"sequence_{name}") for name in ("id", "start", "end")}
    return requests.read_sequence(fields) if any(fields.values()) else None


def _entries(fields: dict[str, Any], key: str, known: set[str]) -> Iterator[dict[str, Any]]:
    entries = fields.get(key)
    if entries is not None and type(entries) is not list:
        raise invalid(f"{key} must be a list, but is {brief(entries)}")
    for entry in entries or ():
        if type(read_fields(entry, known, f"each of {key}").get("name")) is not str:
            raise invalid(f"each of {key} needs a name")
        for unsupported in ("shared_memory_region", "classification"):
            if _parameters(entry).get(unsupported):
                raise invalid(f"{brief(entry['name'])}: {unsupported} is not supported")
        yield entry


def _parameters(fields: dict[str, Any]) -> dict[str, Any]:
    return requests.read_map(fields.get("parameters"), "parameters")


def _read_input(entry: dict[str, Any], binary: _BinaryData) -> Tensor:
    def read(size: Any) -> Tensor:
        dtype, data = entry.get("datatype"), entry.get("data")
        if size is not None:
            if data is not None:
                raise wire.WireError("it has both data and binary_data_size")
            data = binary.take(size)
        elif wire.parse_dtype(dtype)[0] == "bfloat16":
            raise wire.WireError("BF16 must be sent as binary data")
        return wire.read_tensor({"dtype": dtype, "shape": entry.get("shape"), "data": data})

    place = f"input {brief(entry['name'])}"
    return requests.checked(place, read, _parameters(entry).get("binary_data_size"))


def _gather(tensors: list[tuple[str, Tensor]], lists: set[str]) -> dict[str, Any]:
    """The inputs by name. A list such as xs is sent as xs_0, xs_1 and so on, or as xs repeated."""
    inputs: dict[str, Any] = {}
    entries: dict[str, dict[int, Tensor]] = {}
    for name, tensor in tensors:
        target: dict[Any, Any] = inputs
        key: str | int = name
        if name in lists:
            target = entries.setdefault(name, {})
            key = len(target)
        elif lists and (match := _LIST_ENTRY.fullmatch(name)) and match[1] in lists:
            target, key = entries.setdefault(match[1], {}), int(match[2])
        if key in target:
            raise invalid(f"input {brief(name)} is given twice")
        target[key] = tensor
    for name, by_index in entries.items():
        if max(by_index) >= len(by_index):
            raise invalid(f"the entries of {name} must be numbered from 0 without a gap")
        inputs[name] = [by_index[index] for index in range(len(by_index))]
    return inputs


def _with_lists(op: str, attrs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The protocol allows only scalars as parameters, so a list may come as the text "[2, 3]"."""
    declared = OPERATORS[op].attr_named
    for name, value in attrs.items():
        attr, kinds = declared.get(name), ("scale", "axes", "dims", "padding")
        takes_list = attr and attr.kind in kinds and value not in attr.choices
        if takes_list and type(value) is str and value not in wire.NON_FINITE:
            text = value if value.lstrip().startswith("[") else f"[{value}]"
            if len(text) > 1 << 20 or text.count("[") > 1 or "{" in text:
                raise ServiceError("invalid_attribute", f"{name} must be a short, flat list")
            try:
                value = wire.load_json(text.encode())
            except wire.WireError:
                message = f'{name} must be a list such as "[2, 3]", but is {brief(value)}'
                raise ServiceError("invalid_attribute", message) from None
        yield name, value


def _read_options(fields: dict[str, Any], parameters: dict[str, Any]) -> ReplyOptions:
    request_id, timeout = fields.get("id"), parameters.get("timeout", 0)
    if request_id is not None and type(request_id) is not str:
        raise invalid(f"id must be a string, but is {brief(request_id)}")
    if type(timeout) not in (int, float) or not 0 <= timeout < 1 << 64:
        raise invalid(f"timeout must be a number of microseconds, but is {brief(timeout)}")
    priority = parameters.get("priority", 0)
    if type(priority) is not int or not 0 <= priority < 1 << 64:
        rule = "a whole number, where 1 is the most urgent and 0 the default"
        raise invalid(f"priority must be {rule}, but is {brief(priority)}")
    by_default = bool(parameters.get("binary_data_output"))
    binary = {
        entry["name"]: bool(_parameters(entry).get("binary_data", by_default))
        for entry in _entries(fields, "outputs", {"name", "parameters"})
    }
    return ReplyOptions(request_id, binary, by_default, timeout, priority)


def _reply_bytes(request: Request, options: ReplyOptions, extents: Sequence[Extent]) -> int:
    as_text = [each for each in extents if not options.is_binary(each.name)]
    for name, dtype, _ in as_text:
        if dtype == "bfloat16":
            raise invalid(f"output {brief(name)} is BF16, which must be asked for as binary data")
    return request.reply_bytes(extents, {each.name for each in as_text})


async def _reply(
    request: Request, about: dict[str, Any], result: Result, options: ReplyOptions, decoded: int
) -> Reply:
    executed = perf_counter_ns()
    outputs, as_text, as_binary = [], [], []
    for asked, value in result.outputs.items():
        names = [f"{asked}.rows", f"{asked}.values"] if isinstance(value, Sparse) else [asked]
        for name, tensor in zip(names, dense_parts(value), strict=True):
            entry: dict[str, Any] = {
                "name": name,
                "datatype": DATATYPES[tensor.dtype],
                "shape": tensor.shape,
            }
            if options.is_binary(asked):
                entry["parameters"] = {"binary_data_size": len(tensor.data)}
                as_binary.append(tensor.data)
            else:
                entry["data"] = wire.Elements(tensor)
                as_text.append(tensor)
            outputs.append(entry)

    document = {**about, "outputs": outputs}
    if options.id is not None:
        document["id"] = options.id
    text = await encoding.dump_json({**document, "parameters": None}, as_text)
    timing, timing_header = close_timing(request, result, decoded, executed)
    header, headers = finish_json(text, timing), [timing_header]
    if result.revision:  # a header, since callers expect only times among the parameters
        headers.append((b"kernelserve-revision", result.revision.encode()))
    if not as_binary:
        return Reply(JSON, header, *headers)
    length = (_HEADER_LENGTH, b"%d" % sum(map(len, header)))
    return Reply(b"application/octet-stream", [*header, *as_binary], *headers, length)

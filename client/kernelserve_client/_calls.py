"""A request that runs kernels, and how it recovers when the server lacks a constant or a model."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from ._connection import Sink
from ._errors import KernelserveError, NotFound, ServerError, TooLarge, refusal
from ._models import Model, Steps, with_parts
from ._operands import Inputs, is_write, plain_attributes
from ._program import Program
from ._residents import Constant
from ._results import Result, read_result
from ._tables import LIST_INPUT
from ._transport import Request, Transport
from ._waits import Waiting
from ._wire import pack, unpack

STATE = "Kernelserve-State: 1\r\n"
IF_ABSENT = "If-None-Match: *\r\n"
# Each round may reach another replica. More would mean that the store cannot hold them all.
UPLOAD_ROUNDS = 16
STORE_ENTRY_BYTES = 512  # what a server counts for a tensor, beyond its data

T = TypeVar("T")


@dataclass(slots=True)
class Call:
    path: str
    place: str  # for messages
    operands: Mapping[str, Any]
    fields: dict[str, Any]
    writes: bool = False
    list_input: str | None = None
    packed_fields: bytes = b""  # a msgpack map of further fields
    shapes_only: bool = False
    # The constants that a stored program names itself. They travel only if the server lacks them.
    held: Mapping[str, Constant] = field(default_factory=dict)
    models: Mapping[str, Model] = field(default_factory=dict)  # sent only if the server lacks them
    # Set when several attempts at one call must share an idempotency key and a deadline.
    headers: str | None = None
    deadline: float | None = None
    more_headers: str = ""
    sink: Sink | None = None

    @staticmethod
    def of_operator(
        op: str,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None,
        outputs: Sequence[str] | None,
    ) -> Call:
        fields = _outputs_field(outputs)
        if attrs:
            fields["attrs"] = plain_attributes(op, attrs)
        return Call(path_of("ops", op), op, inputs, fields, is_write(op, attrs or {}), LIST_INPUT)

    @staticmethod
    def of_program(program: Program, inputs: Mapping[str, Any]) -> Call:
        operands, packed = program._bind(inputs), program._packed_description()
        call = Call("/v1/run", "run", operands, {}, program._writes, packed_fields=packed)
        call.models = with_parts(program._models)
        return call

    @staticmethod
    def of_model(
        model: Model | str, inputs: Mapping[str, Any], outputs: Sequence[str] | None
    ) -> Call:
        name = model.name if isinstance(model, Model) else model
        # Nothing here knows a model's steps, so one that is given a variable may write to it.
        call = Call(path_of("models", name), name, inputs, _outputs_field(outputs), writes=True)
        if isinstance(model, Model):
            call.place, call.models = "run_model", with_parts({name: model})
            if isinstance(steps := model._source, Steps):
                call.held, call.writes = steps.constants, steps.writes
                others = {n: each for n, each in steps.captured.items() if n not in call.held}
                call.operands = {**inputs, **others}
        return call

    def profiled(self, profile: bool | None) -> Call:
        if profile is not None:
            self.fields["profile"] = bool(profile)
        return self

    def run(self, transport: Transport) -> Waiting[Result]:
        body, inputs = yield from self.send(transport)
        result = read(read_result, body)
        for variable in inputs.variables:
            variable._note(result.variables)
        return result

    def warm(self, transport: Transport) -> Waiting[Any]:
        self.path, self.writes, self.shapes_only = "/v1/warmup", False, True
        body, _ = yield from self.send(transport)
        return read(unpack, body)

    def send(self, transport: Transport) -> Waiting[tuple[memoryview, Inputs]]:
        started, deadline = time.monotonic(), self.deadline or transport.deadline()
        inputs, headers = self._inputs(()), self.headers
        if headers is None:
            headers = call_headers(bool(inputs.variables), self.writes)
        unasked = {name for name, each in self._kept(inputs).items() if each._misses.owed > 0}
        missing = unasked
        if not unasked:
            try:
                return (yield from transport.send(self._request(inputs, headers), deadline)), inputs
            except NotFound as error:
                missing = _missing(error, self._kept(inputs))
        try:
            body = yield from self._send_attached(transport, inputs, missing, headers, deadline)
        except TooLarge:
            body = yield from self._send_after_uploads(transport, inputs, headers, deadline)
        for each in map(self._kept(inputs).__getitem__, missing):
            if unasked:
                each._misses.owed -= 1
            else:
                each._misses.note(started)
        return body, inputs

    def _send_attached(
        self, transport: Transport, inputs: Inputs, missing: set[str], headers: str, deadline: float
    ) -> Waiting[memoryview]:
        try:
            request = self._request(self._inputs(missing), headers, missing)
            return (yield from transport.send(request, deadline))
        except NotFound as error:
            _missing(error, self._kept(inputs))
        # That reached another replica, which lacks others. With all of them, any replica will do.
        request = self._request(self._inputs(inputs.constants), headers, self.models)
        return (yield from transport.send(request, deadline))

    def _send_after_uploads(
        self, transport: Transport, inputs: Inputs, headers: str, deadline: float
    ) -> Waiting[memoryview]:
        """Uploads the missing constants and models singly, if one body cannot hold them all."""
        request = self._request(inputs, headers)
        route = STATE if inputs.variables else ""
        for round_ in range(UPLOAD_ROUNDS):
            try:
                return (yield from transport.send(request, deadline))
            except NotFound as error:
                missing = _missing(error, self._kept(inputs))
            if round_ == 0:  # Uploads that cannot help would still evict others' constants.
                yield from self._require_room(transport, inputs, route, deadline)
            for name in missing:
                yield from upload(transport, self._kept(inputs)[name], deadline, route)
        try:
            return (yield from transport.send(request, deadline))
        except NotFound as error:
            _missing(error, self._kept(inputs))
        raise self._store_full(f"were evicted again after each of {UPLOAD_ROUNDS} uploads")

    def _require_room(
        self, transport: Transport, inputs: Inputs, route: str, deadline: float
    ) -> Waiting[None]:
        body = yield from transport.send(Request("GET", "/v1/info", None, route), deadline)
        room = read(lambda data: int(unpack(data)["bytes_for_constants"]), body)
        constants = inputs.constants.values()
        needed = sum(len(each._tensor.data) + STORE_ENTRY_BYTES for each in constants)
        if needed > room:
            raise self._store_full(f"need {needed:,} bytes, but the store has {room:,} for them")

    def _store_full(self, problem: str) -> KernelserveError:
        message = (
            f"{self.place}: the constants are too large to send with the call (max_body_bytes), "
            f"and {problem} (max_store_bytes). Raise either limit."
        )
        return refusal(507, {"code": "store_full", "message": message})

    def _kept(self, inputs: Inputs) -> Mapping[str, Constant | Model]:
        """All that the server should hold already, and can be sent if it does not."""
        return {**inputs.constants, **self.models} if self.models else inputs.constants

    def _inputs(self, attach: Container[str]) -> Inputs:
        if not self.held:
            return Inputs(self.place, self.operands, attach, self.list_input, self.shapes_only)
        attached = {name: each for name, each in self.held.items() if each.name in attach}
        inputs = Inputs(self.place, {**self.operands, **attached}, attach, None, self.shapes_only)
        inputs.constants |= {each.name: each for each in self.held.values()}
        return inputs

    def _request(self, inputs: Inputs, headers: str, attach: Container[str] = ()) -> Request:
        fields = {"inputs": inputs.values or None, **self.fields}
        if attach and (models := [each for name, each in self.models.items() if name in attach]):
            fields["models"] = [each._source.document() for each in models]
        body = joined(pack(fields), self.packed_fields)
        return Request("POST", self.path, body, headers + self.more_headers, self.sink)


def joined(body: list[bytes | memoryview], packed_fields: bytes) -> list[bytes | memoryview]:
    """Two small msgpack maps as one. The first byte of each holds its number of entries."""
    if not packed_fields:
        return body
    count = bytes([body[0][0] + (packed_fields[0] & 0x0F)])
    return [count + body[0][1:], *body[1:], memoryview(packed_fields)[1:]]


def upload(
    transport: Transport, kept: Constant | Model, deadline: float, headers: str = ""
) -> Waiting[memoryview]:
    if isinstance(kept, Model):
        request = Request("POST", "/v1/models", pack(kept._source.document()), headers)
    else:
        request = Request("PUT", path_of("tensors", kept.name), pack(kept._tensor), headers)
    return transport.send(request, deadline)


def read(decode: Callable[[memoryview], T], body: memoryview) -> T:
    try:
        return decode(body)
    except (msgspec.DecodeError, ValueError, LookupError, TypeError) as error:
        start = bytes(body[:60])
        raise ServerError(f"the reply is not kernelserve's ({error}): {start!r}") from None


def call_headers(has_variables: bool, writes: bool) -> str:
    return "" if not has_variables else write_headers() if writes else STATE


def write_headers(*, state: bool = True) -> str:
    """The headers of one write and all of its retries, with a new idempotency key."""
    return f"{STATE if state else ''}Idempotency-Key: {os.urandom(16).hex()}\r\n"


@functools.lru_cache(maxsize=256)
def path_of(collection: str, name: str) -> str:
    if not name.strip("."):
        raise ValueError(f"{name!r} is not a name")  # A proxy would read it as another path.
    return f"/v1/{collection}/{quote(name, safe=':@')}"


def _outputs_field(outputs: Sequence[str] | None) -> dict[str, Any]:
    if outputs is None:
        return {}
    return {"outputs": [outputs] if isinstance(outputs, str) else list(outputs)}


def _missing(error: NotFound, kept: Mapping[str, Constant | Model]) -> set[str]:
    """What the server lacks. Raises if it lacks anything that cannot be sent."""
    names = set(error.details.get("names", ()))
    if not names or not names <= kept.keys():
        raise error
    return names

"""What a route takes, and what it returns."""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import re
from collections.abc import AsyncGenerator, Callable, Container, Sequence
from time import perf_counter_ns
from typing import Any, TypeVar

import xxhash
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope

from kernelserve import wire
from kernelserve.api.metrics.usage import Subject
from kernelserve.api.service import Service
from kernelserve.errors import ServiceError
from kernelserve.in_flight import Share
from kernelserve.messages import Caller, Extent, Notes, Reports

from . import encoding
from .bodies import read_body
from .encoding import MSGPACK, Body
from .extensions import CALLER_GONE, RECEIVE_INTO

T = TypeVar("T")
Header = tuple[bytes, bytes]

_SAFE_ID = re.compile(rb"[\w.:/+=-]{1,128}")
_ID_PREFIX = os.urandom(6).hex().encode()
_serials = itertools.count(1)
_MAX_IDEMPOTENCY_KEY = 255


class Reply:
    """What a route returns: a body in several buffers, which are sent without a copy."""

    # In place of the buffers, documents to send as they come, and the way to encode one.
    stream: tuple[AsyncGenerator[Any, None], Callable[[Any], bytes]] | None = None

    def __init__(
        self, content_type: bytes, buffers: Sequence[Body], *headers: Header, status: int = 200
    ) -> None:
        self.status = status
        self.buffers = buffers
        self.headers = [(b"content-type", content_type), *headers]


class Request(HTTPConnection):
    # For the logs and the metrics.
    route = "other"
    subject: Subject | None = None
    status = 0
    error: ServiceError | None = None
    phases: tuple[int, ...] = ()  # nanoseconds, as `started` and `received` are
    batch_size = 0
    kernels: Reports | None = None

    received = 0
    _fingerprint = ""

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        super().__init__(scope)
        self.started = perf_counter_ns()
        self.service = service
        self.share = Share(service.in_flight)
        self.notes = Notes()
        self.receive = receive
        self.extensions: dict[str, Any] = scope.get("extensions") or {}
        self.raw_headers = headers = dict[bytes, bytes](scope["headers"])
        self.sent_as, self.reply_as = encoding.negotiate(
            headers.get(b"content-type", b""), headers.get(b"accept", b"")
        )
        given_id = headers.get(b"x-request-id", b"")
        self.traced = bool(given_id and _SAFE_ID.fullmatch(given_id))
        self.id = given_id if self.traced else b"%s-%x" % (_ID_PREFIX, next(_serials))

    async def read(self, read: Callable[[Any], T]) -> T:
        """Receives and decodes the body, and returns `read(document)`."""
        if self.sent_as is None:
            given = self.raw_headers[b"content-type"][:80].decode("latin-1")
            raise ServiceError(
                "unsupported_media_type",
                f"Content-Type must be application/msgpack or application/json, but is {given!r}",
            )
        return await encoding.decode(await self.body(), self.sent_as, self.service.settings, read)

    async def body(self) -> Body:
        receive_into, settings = self.extensions.get(RECEIVE_INTO), self.service.settings
        body = await read_body(self.raw_headers, self.receive, receive_into, settings, self.share)
        self.received = perf_counter_ns()
        if b"idempotency-key" in self.raw_headers:
            digest = xxhash.xxh3_128_hexdigest
            is_large = len(body) > encoding.MANY_BYTES
            self._fingerprint = await asyncio.to_thread(digest, body) if is_large else digest(body)
        return body

    def caller(self) -> Caller:
        """The engine's view of the request. Read the body first: an idempotency key covers it."""
        gone = self.extensions.get(CALLER_GONE)
        caller = Caller(
            gone=gone,
            body_bytes=self.share.body,
            reply_bytes=self.reply_bytes,
            share=self.share,
            notes=self.notes,
        )
        if timeout := self.raw_headers.get(b"kernelserve-timeout-ms"):
            caller.deadline = self.started / 1e9 + _milliseconds(timeout) / 1e3
        if key := self.raw_headers.get(b"idempotency-key"):
            if len(key) > _MAX_IDEMPOTENCY_KEY:
                raise ServiceError(
                    "invalid_request",
                    f"Idempotency-Key is longer than {_MAX_IDEMPOTENCY_KEY} bytes",
                )
            caller.idempotency_key = key.decode("latin-1")
            caller.fingerprint = f"{self.scope['method']} {self.scope['path']} {self._fingerprint}"
        return caller

    def reply_bytes(self, extents: Sequence[Extent], as_text: Container[str] | None = None) -> int:
        """The memory that a reply will take. Raises if its format cannot carry the outputs.

        `as_text` names the outputs that go as JSON, if the reply's format does not decide that.
        """
        if as_text is None and self.reply_as is MSGPACK:
            encoding.check_msgpack(extents)
            as_text = ()
        limit = self.service.settings.max_request_bytes
        return encoding.reply_bytes(extents, as_text, limit)

    def reply(self, document: object, *headers: Header, status: int = 200) -> Reply:
        """`document` in the format that the caller wants."""
        as_msgpack = self.reply_as is MSGPACK
        buffers = wire.pack(document) if as_msgpack else wire.json_pieces(document)
        return Reply(self.reply_as, buffers, *headers, status=status)

    def stream(self, documents: AsyncGenerator[Any, None]) -> Reply:
        """msgpack objects in a row, or else server-sent events."""
        as_msgpack = self.reply_as is MSGPACK
        content_type = MSGPACK if as_msgpack else b"text/event-stream"
        reply = Reply(content_type, [], (b"cache-control", b"no-cache"))
        reply.stream = documents, _packed if as_msgpack else event
        return reply


def _packed(document: Any) -> bytes:
    return b"".join(wire.pack(document))


def event(document: Any) -> bytes:
    return b"data: %s\n\n" % wire.dump_json(document)


def _milliseconds(text: bytes) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise ServiceError(
        "invalid_request",
        f"Kernelserve-Timeout-Ms must be a number from 0 up, not {text[:40].decode('latin-1')!r}",
    )

"""One request on its way through the application, and its reply."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import os
import re
from collections.abc import Awaitable, Callable, Container, Sequence
from time import perf_counter_ns
from typing import Any, TypeVar

import xxhash
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kernelserve import wire
from kernelserve.errors import ServiceError
from kernelserve.messages import Caller, Extent

from . import encoding
from .bodies import read_body
from .encoding import MSGPACK, Body
from .extensions import CALLER_GONE
from .in_flight import Share
from .service import Phase, Service

T = TypeVar("T")
Header = tuple[bytes, bytes]

_log = logging.getLogger(__name__)

SCOPE_KEY = "kernelserve.exchange"

_SAFE_ID = re.compile(rb"[\w.:/+=-]{1,128}")
_ID_PREFIX = os.urandom(6).hex().encode()
_serials = itertools.count(1)
_MAX_IDEMPOTENCY_KEY = 255


class Reply(Response):
    """A body in several buffers. Being a Response lets a FastAPI route return it."""

    background = None

    def __init__(
        self, content_type: bytes, buffers: Sequence[Body], *headers: Header, status: int = 200
    ) -> None:
        self.status_code = status
        self.buffers = buffers
        self.raw_headers = [(b"content-type", content_type), *headers]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await scope[SCOPE_KEY].send_reply(self)


class Exchange:
    # What the logs and metrics will say. Labels never come from the caller, so they stay few.
    route = "other"
    target = ""  # the operator or model
    status = 0
    error: ServiceError | None = None
    phases: tuple[int, ...] = ()  # nanoseconds, as `started` and `received` are
    batch_size = 0

    received = 0
    _fingerprint = ""

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.started = perf_counter_ns()
        self.service = service
        self.share = Share(service.in_flight)
        self.scope = scope
        self.receive = receive
        self._send = send
        self.extensions: dict[str, Any] = scope.get("extensions") or {}
        self.headers = headers = dict[bytes, bytes](scope["headers"])
        self.sent_as, self.reply_as = encoding.negotiate(
            headers.get(b"content-type", b""), headers.get(b"accept", b"")
        )
        given_id = headers.get(b"x-request-id", b"")
        self.traced = bool(given_id and _SAFE_ID.fullmatch(given_id))
        self.id = given_id if self.traced else b"%s-%x" % (_ID_PREFIX, next(_serials))

    async def read(self, read: Callable[[Any], T]) -> T:
        """Receive and decode the body, and return what `read` makes of its document."""
        if self.sent_as is None:
            given = self.headers[b"content-type"][:80].decode("latin-1")
            raise ServiceError(
                "unsupported_media_type",
                f"Content-Type must be application/msgpack or application/json, but is {given!r}",
            )
        return await encoding.decode(await self.body(), self.sent_as, self.service.settings, read)

    async def body(self) -> Body:
        body = await read_body(self)
        self.received = perf_counter_ns()
        if b"idempotency-key" in self.headers:
            digest = xxhash.xxh3_128_hexdigest
            is_large = len(body) > encoding.MANY_BYTES
            self._fingerprint = await asyncio.to_thread(digest, body) if is_large else digest(body)
        return body

    def caller(self) -> Caller:
        """Call this after reading the body, which an idempotency key is tied to."""
        gone = self.extensions.get(CALLER_GONE)
        caller = Caller(gone=gone, body_bytes=self.share.body, admit_reply=self.admit_reply)
        if timeout := self.headers.get(b"kernelserve-timeout-ms"):
            caller.deadline = self.started / 1e9 + _milliseconds(timeout) / 1e3
        if key := self.headers.get(b"idempotency-key"):
            if len(key) > _MAX_IDEMPOTENCY_KEY:
                raise ServiceError(
                    "invalid_request",
                    f"Idempotency-Key is longer than {_MAX_IDEMPOTENCY_KEY} bytes",
                )
            caller.idempotency_key = key.decode("latin-1")
            caller.fingerprint = f"{self.scope['method']} {self.scope['path']} {self._fingerprint}"
        return caller

    def admit_reply(self, extents: Sequence[Extent], as_text: Container[str] | None = None) -> None:
        """Makes room for a reply, before anything is computed or written.

        `as_text` names the outputs that go as JSON, if the reply's format does not decide that.
        """
        if as_text is None and self.reply_as is MSGPACK:
            encoding.check_msgpack(extents)
            as_text = ()
        limit = self.service.settings.max_request_bytes
        self.share.reserve_reply(encoding.reply_bytes(extents, as_text, limit))

    def reply(self, document: object, *headers: Header, status: int = 200) -> Reply:
        """`document` in the format that the caller wants."""
        as_msgpack = self.reply_as is MSGPACK
        buffers = wire.pack(document) if as_msgpack else wire.json_pieces(document)
        return Reply(self.reply_as, buffers, *headers, status=status)

    async def attempt(self, answer: Awaitable[Reply]) -> Reply:
        """A handler's reply, or the refusal for whatever it raised."""
        try:
            return await answer
        except ServiceError as error:
            return self.refusal(error)
        except MemoryError:
            return self.refusal(ServiceError("too_large", "the server lacks the memory for this"))
        except Exception:
            request_id = self.id.decode()
            _log.exception("request failed", extra={"fields": {"request_id": request_id}})
            message = f"a fault in the server; its log has the details under {request_id}"
            return self.refusal(ServiceError("internal", message))

    def refusal(self, error: ServiceError, *headers: Header) -> Reply:
        # The traceback's frames hold the body, in a cycle that only the collector would free.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        self.error = error
        if error.status in (429, 503):
            headers += ((b"retry-after", b"1"),)
        message = error.message[:2000]
        if self.scope["path"].startswith("/v2"):
            body = wire.dump_json({"error": message})
            return Reply(encoding.JSON, [body], *headers, status=error.status)
        described = {"code": error.code, "message": message, **error.details}
        return self.reply({"error": described}, *headers, status=error.status)

    async def send_reply(self, reply: Reply) -> None:
        size = sum(map(len, reply.buffers))
        self.share.keep_only(size)
        reply.raw_headers.append((b"content-length", b"%d" % size))
        await self.start_reply(reply.status_code, reply.raw_headers)
        *others, last = reply.buffers
        for buffer in others:
            await self._send({"type": "http.response.body", "body": buffer, "more_body": True})
        await self._send({"type": "http.response.body", "body": last})

    async def start_reply(self, status: int, headers: list[Header]) -> None:
        self.status = status
        headers.append((b"x-request-id", self.id))
        if self.service.phase in (Phase.LEAVING, Phase.DRAINING):
            headers.append((b"connection", b"close"))  # the next connection may find a replica
        await self._send({"type": "http.response.start", "status": status, "headers": headers})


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

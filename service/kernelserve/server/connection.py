"""HTTP/1.1 to ASGI, as a protocol class for uvicorn.

uvicorn's own copies a body several times in 64 KiB pieces, bounds neither the size of headers nor
the time they take, and cannot tell a running request that its caller has left. This one uses the
same parser, and offers the application the two extensions in `api.http.extensions`.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import re
from collections.abc import Sequence
from http import HTTPStatus
from time import monotonic
from typing import Any, ClassVar
from urllib.parse import unquote

import httptools
import uvicorn
from starlette.types import Message
from uvicorn.server import ServerState

from kernelserve.api.http.extensions import CALLER_GONE, RECEIVE_INTO
from kernelserve.errors import ServiceError
from kernelserve.settings import Settings
from kernelserve.wire import dump_json

from .sockets import fit_send_buffer
from .stream import Buffer, Stream

_log = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 64 << 10
_ASGI = {"version": "3.0", "spec_version": "2.4"}
_CLOSE = (b"connection", b"close")
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}".encode() for s in HTTPStatus}
_FRAMING = frozenset({b"content-length", b"transfer-encoding", b"connection", b"expect"})
_V2_TARGET = re.compile(r"(\w+://[^/]*)?/v2")
# Seconds of silence before a connection may be cut to make room for another.
_IDLE_GRACE, _UPLOAD_GRACE = 0.1, 1.0


class Connection(Stream):
    """Serves one request after another in a single task."""

    _serving: ClassVar[int] = 0  # requests under way on all connections

    def __init__(
        self, settings: Settings, config: uvicorn.Config, server_state: ServerState, **_: Any
    ) -> None:
        super().__init__(settings.io_timeout, settings.keep_alive_timeout)
        self._app = config.loaded_app
        self._server: Any = server_state
        self._poll_seconds = settings.busy_poll_us / 1e6
        self._was_quick = False  # whether the last request came within the busy poll
        self._idle_since = monotonic()
        self._request: _Request | None = None  # while the application has it

    @property
    def evictable_from(self) -> float:
        """From when closing this connection loses no work: it is idle, or its upload stalled."""
        if self._request is None:
            return self._idle_since + _IDLE_GRACE
        if self._request.uploading:
            return self.deadline - self.io_timeout + _UPLOAD_GRACE
        return math.inf

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        fit_send_buffer(transport)
        self._server.connections.add(self)
        task = asyncio.create_task(self._serve())
        self._server.tasks.add(task)
        task.add_done_callback(self._server.tasks.discard)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        super().connection_lost(exc)

    def shutdown(self) -> None:
        """Called by uvicorn, after the drain. A peer gets one second to take what is left."""
        self.transport.close()
        asyncio.get_running_loop().call_later(1, self.transport.abort)

    def _watch(self) -> None:
        try:
            super()._watch()
        except Exception:  # with no timer, nothing else would ever end the connection
            _log.exception("a connection's timer failed")
            self.transport.abort()

    async def _serve(self) -> None:
        peer, own = map(self.transport.get_extra_info, ("peername", "sockname"))
        common = {
            "type": "http",
            "asgi": _ASGI,
            "scheme": "https" if self.tls else "http",
            "root_path": "",
            "client": peer[:2] if isinstance(peer, tuple) else None,
            "server": own[:2] if isinstance(own, tuple) else (own, None),
        }
        try:
            while await self._serve_one(common):
                pass
            await self._linger()
        except (ConnectionError, TimeoutError):
            pass
        except Exception:
            _log.exception("a connection failed")
        finally:
            self.transport.close()

    async def _serve_one(self, common: dict[str, Any]) -> bool:
        """Serves a request, and says whether another may follow."""
        self.deadline = monotonic() + self.idle_timeout
        await self._await_request()

        request = _Request(self, self._server.default_headers)
        try:
            scope = common | await request.read_head()
        except ServiceError as error:
            fields = {"status": error.status, "code": error.code, "error": error.message}
            _log.info("request refused", extra={"fields": fields})
            await request.refuse(error)
            return False
        Connection._serving += 1
        self._request = request
        try:
            await self._app(scope, request.receive, request.send)
        finally:
            Connection._serving -= 1
            self._request, self._idle_since = None, monotonic()
        return request.reusable

    async def _await_request(self) -> None:
        """Waking a sleeping loop takes longer than a small request does. So if this caller came
        straight back last time, and nobody else needs the core, the loop stays awake for it."""
        until = monotonic() + self._poll_seconds
        while self._was_quick and not (self.pending or Connection._serving) and monotonic() < until:
            await asyncio.sleep(0)
        while not self.pending:
            await self.more()
        self._was_quick = monotonic() < until

    async def _linger(self) -> None:
        """Discards further input. Closing on unread bytes sends a reset, which loses the reply."""
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()
        self.deadline = monotonic() + self.io_timeout
        # TLS has no half-close to tell the peer with, so there the first pause ends the wait.
        while monotonic() < self.deadline:
            self.pending.clear()
            await asyncio.wait_for(self.more(), 0.5 if self.tls else None)


class _Request:
    """One request and its reply. The `on_` methods are the parser's callbacks."""

    def __init__(self, stream: Stream, default_headers: list[tuple[bytes, bytes]]) -> None:
        self.reusable = False
        self._stream = stream
        self._default_headers = default_headers
        self._target = self._method = b""
        self._version = ""
        self._headers: list[tuple[bytes, bytes]] = []
        self._framing: dict[bytes, bytes] = {}
        self._head_complete = self._received = self._keep_alive = self._owes_continue = False
        self._unread = 0
        self._chunks: _Chunks | None = None
        self._start: Message = {}
        self._reply: list[Buffer] = []

    @property
    def uploading(self) -> bool:
        return not self._received and bool(self._unread or self._chunks)

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        name, value = name.lower(), value.rstrip(b" \t")
        self._headers.append((name, value))
        if name in _FRAMING:
            self._framing[name] = value.lower()

    def on_headers_complete(self) -> None:
        self._head_complete = True

    async def read_head(self) -> dict[str, Any]:
        """This request's part of the ASGI scope. The parser never sees a body of known length."""
        stream, pending = self._stream, self._stream.pending
        stream.deadline = monotonic() + stream.io_timeout
        parser = httptools.HttpRequestParser(self)
        fed = 0
        try:
            while not self._head_complete:
                while fed == len(pending):
                    await stream.more()
                blank_line = pending.find(b"\r\n\r\n", max(fed - 3, 0))
                start, fed = fed, len(pending) if blank_line < 0 else blank_line + 4
                if fed > _MAX_HEAD_BYTES:
                    raise ServiceError("headers_too_large", "the headers are longer than 64 KiB")
                try:  # noqa: SIM105 (contextlib.suppress costs as much as the parsing)
                    parser.feed_data(pending[start:fed])
                except httptools.HttpParserUpgrade:
                    pass  # Java offers HTTP/2 with every request, and an offer may be ignored
            url = httptools.parse_url(self._target)
        except httptools.HttpParserError as error:
            reason = str(error)[:100]
            raise ServiceError("unreadable", f"the request is not HTTP/1.1: {reason}") from None
        except TimeoutError:
            raise ServiceError("request_timeout", "the headers did not arrive in time") from None
        del pending[:fed]

        self._version = version = parser.get_http_version()
        self._method = parser.get_method()
        self._frame(version)
        path = url.path or b"/"
        return {
            "http_version": version,
            "method": self._method.decode(),
            "path": unquote(path.decode("latin-1")),
            "raw_path": path,
            "query_string": url.query or b"",
            "headers": self._headers,
            "extensions": {RECEIVE_INTO: self._receive_into, CALLER_GONE: stream.closed.is_set},
        }

    def _frame(self, version: str) -> None:
        """The parser has refused repeated and conflicting lengths already."""
        framing = self._framing
        self._keep_alive = version == "1.1" and b"close" not in framing.get(b"connection", b"")
        self._owes_continue = version == "1.1" and framing.get(b"expect") == b"100-continue"
        self._unread = int(framing.get(b"content-length", b"")[-20:] or 0)
        if b"transfer-encoding" in framing:
            codings = [value for name, value in self._headers if name == b"transfer-encoding"]
            if [coding.lower() for coding in codings] != [b"chunked"]:
                raise ServiceError("unreadable", "the only Transfer-Encoding supported is chunked")
            self._chunks = _Chunks()

    async def receive(self) -> Message:
        stream = self._stream
        if self._received:
            await stream.closed.wait()
            return {"type": "http.disconnect"}
        try:
            while not stream.pending and (self._unread or self._chunks):
                self._invite_body()
                await stream.more()
        except ConnectionError:
            return {"type": "http.disconnect"}

        if self._chunks:
            body = self._chunks.decode(stream.take(len(stream.pending)))
            self._received = self._chunks.complete
        else:
            body = stream.take(self._unread)
            self._unread -= len(body)
            self._received = not self._unread
        if not self._received:
            stream.credit(len(body))
        return {"type": "http.request", "body": body, "more_body": not self._received}

    async def _receive_into(self, target: memoryview) -> None:
        self._invite_body()
        await self._stream.read_into(target)
        self._unread, self._received = 0, True

    def _invite_body(self) -> None:
        if self._owes_continue and not self._stream.transport.is_closing():
            self._owes_continue = False
            self._stream.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def send(self, message: Message) -> None:
        """A reply that states its length is written when it is whole. Any other is a stream."""
        if message["type"] == "http.response.start":
            self._start = message
            if not any(name == b"content-length" for name, _ in message["headers"]):
                await self._start_stream()
        elif not self._start:
            await self._write_chunk(message.get("body", b""), not message.get("more_body"))
        else:
            self._reply.append(message.get("body", b""))
            if not message.get("more_body"):
                body, self._reply = self._reply, []
                await self._write(self._start["status"], self._start["headers"], body)

    async def _start_stream(self) -> None:
        """HTTP/1.0 has no chunks, so there the stream ends with the connection."""
        start, self._start = self._start, {}
        framing = [(b"transfer-encoding", b"chunked")] if self._version == "1.1" else []
        await self._write(start["status"], [*start["headers"], *framing], [])

    async def _write_chunk(self, body: bytes, is_last: bool) -> None:
        if self._version == "1.1":
            body = (body and b"%x\r\n%s\r\n" % (len(body), body)) + b"0\r\n\r\n" * is_last
        await self._stream.write([body] if body else [])

    async def refuse(self, error: ServiceError) -> None:
        # The parser may have given up before the target, or never have been fed.
        target = self._target or b"".join(self._stream.pending[:1024].split()[1:2])
        is_v2 = _V2_TARGET.match(unquote(target.decode("latin-1")))
        described = {"code": error.code, "message": error.message}
        body = dump_json({"error": error.message if is_v2 else described})
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        with contextlib.suppress(ConnectionError):
            await self._write(error.status, [*headers, _CLOSE], [body])

    async def _write(
        self, status: int, headers: list[tuple[bytes, bytes]], body: Sequence[Buffer]
    ) -> None:
        if 0 < self._unread <= len(self._stream.pending):
            self._unread -= len(self._stream.take(self._unread))
        in_step = self._chunks.in_step if self._chunks else not self._unread
        headers = self._default_headers + headers
        if _CLOSE not in headers:
            self.reusable = self._keep_alive and in_step
            if not self.reusable:
                headers.append(_CLOSE)
        status_line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status
        head = b"\r\n".join([status_line, *map(b": ".join, headers), b"\r\n"])
        await self._stream.write([head] if self._method == b"HEAD" else [head, *body])


class _Chunks:
    """Decodes a chunked body. The `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self.complete = False
        self.in_step = False  # the body has ended, and the parser has seen none of a later request
        self._pieces: list[bytes] = []
        self._since_data = 0
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n")

    def decode(self, data: bytes) -> bytes:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.in_step = False
            if not self.complete:
                raise ServiceError("unreadable", f"the chunked body is damaged: {error}") from None
        body = b"".join(self._pieces)
        self._pieces.clear()
        # The parser buffers trailers without a limit of its own.
        self._since_data = 0 if body else self._since_data + len(data)
        if self._since_data > _MAX_HEAD_BYTES:
            raise ServiceError("headers_too_large", "the trailers are longer than 64 KiB")
        return body

    def on_message_begin(self) -> None:
        self.in_step = False

    def on_body(self, piece: bytes) -> None:
        if not self.complete:
            self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self.in_step = not self.complete
        self.complete = True

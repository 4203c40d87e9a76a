"""HTTP/1.1 on one socket.

A general client copies each body at least once and spends longer on headers than a small kernel
runs. This one sends the caller's arrays from where they lie, and receives a reply into the memory
that its results will use.
"""

from __future__ import annotations

import re
import socket
import ssl
from dataclasses import dataclass
from typing import Protocol

from ._buffers import POOLED_FROM, BufferPool
from ._endpoint import WOULD_BLOCK, until_ready
from ._errors import ServerError
from ._waits import Waiting

INBOX_BYTES = 64 << 10  # also the longest head or chunk line that a reply may have
BUFFERS_PER_SEND = 512  # below IOV_MAX
NO_BODY = (204, 304)

_STATUS = re.compile(rb"HTTP/1\.([01]) (\d\d\d)")
_HEADERS = re.compile(
    rb"\r\n(content-length|content-type|transfer-encoding|connection|retry-after):[ \t]*([^\r]*)"
)
_CHUNK_SIZE = re.compile(rb"[0-9a-fA-F]{1,12}(?![0-9a-fA-F])")


@dataclass(slots=True)
class Reply:
    status: int
    headers: dict[bytes, bytes]  # only those that the SDK reads, in lower case
    body: memoryview


class Sink(Protocol):
    """Takes a successful reply's chunks as they come."""

    has_started: bool  # and so the request cannot be sent again

    def take(self, chunk: memoryview) -> Waiting[float]:
        """Returns the deadline for the next."""


class Connection:
    """A socket and its unparsed input. `answered` and `reusable` describe the last exchange."""

    def __init__(self, sock: socket.socket, buffers: BufferPool) -> None:
        self._socket = sock
        self._gathers = hasattr(sock, "sendmsg") and not isinstance(sock, ssl.SSLSocket)
        self._buffers = buffers
        self._inbox = bytearray(INBOX_BYTES)
        self._view = memoryview(self._inbox)
        self._start = self._end = 0  # what was received and is not yet parsed
        self._deadline = 0.0
        self.answered = self.reusable = False
        self.idle_since = 0.0

    def close(self) -> None:
        self._socket.close()

    def exchange(
        self, parts: list[bytes | memoryview], deadline: float, sink: Sink | None = None
    ) -> Waiting[Reply]:
        """Sends a request, consuming `parts`, and returns the reply. Raises OSError."""
        self._start = self._end = 0
        self._deadline = deadline
        self.answered = self.reusable = False
        status = 100
        while status < 200:
            if parts:
                yield from self._send(parts)
            if self._start == self._end:
                # The reply is never there yet, so trying to read it first would waste a call.
                yield until_ready(self._socket, False, deadline)
            head = yield from self._read_until(b"\r\n\r\n")
            if not (line := _STATUS.match(head)):
                raise ServerError(f"the reply is not HTTP: {head[:60]!r}")
            status = int(line[2])

        headers = dict(_HEADERS.findall(head.lower()))
        delimited = True
        if status in NO_BODY:
            body = self._buffers.lend(0)
        elif b"chunked" in headers.get(b"transfer-encoding", b""):
            body = yield from self._read_chunks(sink if status < 300 else None)
        elif length := headers.get(b"content-length"):
            if not length.strip().isdigit():
                raise ServerError(f"the reply's Content-Length is {length[:60]!r}")
            body = yield from self._read(int(length))
        else:
            body, delimited = (yield from self._read_to_end()), False
        self.reusable = (
            delimited
            and not parts
            and self._start == self._end
            and line is not None
            and line[1] == b"1"
            and b"close" not in headers.get(b"connection", b"")
        )
        return Reply(status, headers, body)

    def _send(self, parts: list[bytes | memoryview]) -> Waiting[None]:
        """Sends the request, but stops early if the server answers, as to refuse an upload."""
        sock = self._socket
        while parts:
            try:
                if self._gathers:
                    sent = sock.sendmsg(parts[:BUFFERS_PER_SEND])
                else:
                    sent = sock.send(parts[0])
            except WOULD_BLOCK:
                yield until_ready(sock, True, self._deadline)
                if self._start < self._end or self._receive_more():
                    return
            except OSError:
                return  # A refusal may have come before the reset, so go on to read the reply.
            else:
                _drop_sent(parts, sent)

    def _receive(self, into: memoryview) -> int:
        """How many bytes came, which is 0 if none are there yet."""
        try:
            count = self._socket.recv_into(into)
        except WOULD_BLOCK:
            return 0
        if not count:
            raise _Closed("the server closed the connection")
        self.answered = True
        return count

    def _receive_more(self) -> int:
        if self._start:
            unread = self._inbox[self._start : self._end]
            self._start, self._end = 0, len(unread)
            self._view[: self._end] = unread
        if self._end == INBOX_BYTES:
            raise ServerError(f"the reply has a header of more than {INBOX_BYTES} bytes")
        count = self._receive(self._view[self._end :])
        self._end += count
        return count

    def _read_until(self, mark: bytes) -> Waiting[bytes]:
        while (found := self._inbox.find(mark, self._start, self._end)) < 0:
            if not self._receive_more():
                yield until_ready(self._socket, False, self._deadline)
        start, self._start = self._start, found + len(mark)
        return bytes(self._view[start:found])

    def _read(self, size: int) -> Waiting[memoryview]:
        start = self._start
        filled = min(size, self._end - start)
        self._start += filled
        if filled == size < POOLED_FROM:
            return memoryview(self._inbox[start : self._start])
        body = self._buffers.lend(size)
        body[:filled] = self._view[start : self._start]
        while filled < size:
            count = self._receive(body[filled:])
            if not count:
                yield until_ready(self._socket, False, self._deadline)
            filled += count
        return body

    def _read_chunks(self, sink: Sink | None) -> Waiting[memoryview]:
        body = bytearray()
        while True:
            line = yield from self._read_until(b"\r\n")
            if not (digits := _CHUNK_SIZE.match(line)):
                raise ServerError(f"the reply has a bad chunk size: {line[:60]!r}")
            if not (size := int(digits[0], 16)):
                break
            body += yield from self._read(size)
            if sink:
                self._deadline, body = (yield from sink.take(memoryview(body))), bytearray()
            yield from self._read_until(b"\r\n")
        while (yield from self._read_until(b"\r\n")):
            pass  # trailers
        return memoryview(body)

    def _read_to_end(self) -> Waiting[memoryview]:
        body = bytearray()
        try:
            while True:
                body += self._view[self._start : self._end]
                self._start = self._end = 0
                if not self._receive_more():
                    yield until_ready(self._socket, False, self._deadline)
        except _Closed:
            return memoryview(body)


class _Closed(ConnectionError):
    """An orderly end of the stream, which also ends a reply that states no length."""


def _drop_sent(parts: list[bytes | memoryview], sent: int) -> None:
    for index, part in enumerate(parts):
        if sent < len(part):
            parts[: index + 1] = [memoryview(part)[sent:]]
            return
        sent -= len(part)
    parts.clear()

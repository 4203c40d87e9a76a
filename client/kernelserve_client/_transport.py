"""Sends a request until it is answered: connection reuse, deadlines and retries."""

from __future__ import annotations

import math
import os
import random
import ssl
import time
import weakref
from collections import deque
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from ._buffers import BufferPool
from ._connection import Connection, Reply, Sink
from ._endpoint import Endpoint
from ._errors import KernelserveError, TimedOut, Unavailable, refusal
from ._waits import Pause, Waiting
from ._wire import load_json, unpack

RETRIED = (429, 502, 503)
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0
# Long enough for a restart. A server that has never answered is more likely a wrong URL.
RETRY_FOR, RETRY_FOR_AT_FIRST = 30.0, 5.0
# A firewall may forget a quiet connection without a word, which would cost a whole time-out.
IDLE_SECONDS = 30.0
JOINED_BELOW = 32 << 10

# Not the global generator, which the caller may have seeded and every forked worker shares.
_random = random.SystemRandom()
_transports: weakref.WeakSet[Transport] = weakref.WeakSet()


@dataclass(slots=True)
class Request:
    method: str
    path: str
    body: list[bytes | memoryview] | None = None
    headers: str = ""  # whole lines
    sink: Sink | None = None


class Transport:
    """A pool of connections, one for each call. Threads, tasks and event loops may share it."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout: float | None,
        retry_for: float | None,
        ca_file: str | None,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout}")
        if retry_for is not None and not retry_for >= 0:
            raise ValueError(f"retry_for must be 0 or more seconds, not {retry_for}")
        if api_key and not api_key.isprintable():
            raise ValueError("api_key holds a control character")
        self._idle: deque[Connection] = deque()
        self._buffers = BufferPool()
        self._arguments = (url, api_key, timeout, retry_for, ca_file)
        self.endpoint = Endpoint(url, ca_file)
        self._timeout = math.inf if timeout is None else timeout
        self._retry_for = retry_for
        self._ever_answered = False
        self._closings = 0
        self._headers = f"Host: {self.endpoint.host_header}\r\nAccept: application/msgpack\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"
        _transports.add(self)
        weakref.finalize(self, _close_all, self._idle)

    def __reduce__(self) -> tuple[Any, ...]:
        return Transport, self._arguments, {"_ever_answered": self._ever_answered}

    def close(self) -> None:
        self._closings += 1
        _close_all(self._idle)
        self._buffers.clear()

    def deadline(self) -> float:
        return time.monotonic() + self._timeout

    def send(self, request: Request, deadline: float) -> Waiting[memoryview]:
        """The body of the reply. Any request may be repeated: a write has an idempotency key."""
        pause, give_up = FIRST_PAUSE, None
        while True:
            retry_after = 0.0
            try:
                reply = yield from self._attempt(request, deadline)
            except OSError as cause:
                error = self._failure(cause, deadline)
                has_started = request.sink and request.sink.has_started
                if has_started and isinstance(cause, TimeoutError):
                    error = self._failure(cause, 0)
                elif has_started:
                    error = Unavailable(f"the stream from {self.endpoint.url} broke off: {cause}")
                if has_started or isinstance(error, TimedOut) or _is_permanent(cause):
                    raise error from cause
            else:
                self._ever_answered = True
                if reply.status < 300:
                    return reply.body
                error = refusal(reply.status, _error_object(reply))
                if reply.status not in RETRIED:
                    raise error
                retry_after = _seconds(reply.headers.get(b"retry-after", b"0"))

            now = time.monotonic()
            give_up = give_up or min(deadline, now + self._patience())
            seconds = retry_after + _random.uniform(pause / 2, pause)
            if now + seconds >= give_up:
                raise error
            yield Pause(seconds)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _attempt(self, request: Request, deadline: float) -> Waiting[Reply]:
        closings = self._closings
        connection = self._idle_connection()
        while True:
            reused = connection is not None
            if connection is None:
                connection = Connection((yield from self.endpoint.connect(deadline)), self._buffers)
            try:
                reply = yield from connection.exchange(
                    self._frame(request, deadline), deadline, request.sink
                )
                break
            except BaseException as error:
                connection.close()
                # A server closes idle connections. That is no failure, so it costs no pause.
                stale = reused and isinstance(error, OSError) and not connection.answered
                if not stale or time.monotonic() >= deadline:
                    raise
                connection = None
        if connection.reusable and closings == self._closings:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.close()
        return reply

    def _idle_connection(self) -> Connection | None:
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        if time.monotonic() - connection.idle_since < IDLE_SECONDS:
            return connection
        connection.close()
        _close_all(self._idle)  # The others are older still.
        return None

    def _frame(self, request: Request, deadline: float) -> list[bytes | memoryview]:
        head = (
            f"{request.method} {self.endpoint.prefix}{request.path} HTTP/1.1\r\n"
            f"{self._headers}{request.headers}"
        )
        if deadline < math.inf:
            left = int((deadline - time.monotonic()) * 1000)
            head += f"Kernelserve-Timeout-Ms: {max(left, 1)}\r\n"
        body = request.body
        if body is None:
            return [f"{head}\r\n".encode()]
        size = sum(map(len, body))
        start = f"{head}Content-Type: application/msgpack\r\nContent-Length: {size}\r\n\r\n"
        if size < JOINED_BELOW:
            return [b"".join((start.encode(), *body))]
        return [start.encode(), *body]

    def _patience(self) -> float:
        if self._retry_for is not None:
            return self._retry_for
        return RETRY_FOR if self._ever_answered else RETRY_FOR_AT_FIRST

    def _failure(self, cause: OSError, deadline: float) -> KernelserveError:
        url = self.endpoint.url
        if time.monotonic() >= deadline:
            return TimedOut(f"no reply from {url} within the time-out of {self._timeout:g} s")
        untrusted = isinstance(cause, ssl.SSLCertVerificationError)
        hint = " For a private certificate authority, pass ca_file." if untrusted else ""
        return Unavailable(f"cannot reach {url}: {cause}.{hint}")


def _is_permanent(cause: OSError) -> bool:
    """A TLS failure comes of a wrong set-up, unless the connection merely ended."""
    ended = ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError
    return isinstance(cause, ssl.SSLError) and not isinstance(cause, ended)


def _error_object(reply: Reply) -> dict[str, Any]:
    """The server's error object, or one that quotes a proxy's page."""
    decode = unpack if b"msgpack" in reply.headers.get(b"content-type", b"") else load_json
    try:
        error = decode(reply.body)["error"]
        return {**error, "message": error["message"]}
    except (ValueError, TypeError, LookupError):
        page = " ".join(bytes(reply.body[:300]).decode(errors="replace").split())
        return {"message": f"HTTP {reply.status}: {page or 'no reason given'}"}


def _seconds(retry_after: bytes) -> float:
    if retry_after.strip().isdigit():
        return float(retry_after)
    try:
        return max(0.0, parsedate_to_datetime(retry_after.decode()).timestamp() - time.time())
    except ValueError:
        return 0.0


def _close_all(idle: deque[Connection]) -> None:
    try:
        while True:
            idle.pop().close()
    except IndexError:
        pass


def _leave_connections_to_parent() -> None:
    for transport in _transports:
        transport.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_connections_to_parent)

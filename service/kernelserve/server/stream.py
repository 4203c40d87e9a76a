"""A connection's bytes, with deadlines, and without copies of large bodies."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from time import monotonic
from typing import cast

Buffer = bytes | bytearray | memoryview

_READ_AHEAD = 128 << 10
_SLOWEST_UPLOAD = 4096  # bytes a second; without a floor, a trickle could hold memory for ever
_TLS_SLICE = 256 << 10  # TLS encrypts whatever it is given into a buffer of its own
_LARGE_SLICE = 256 << 20  # uvloop counts the bytes of one write in 32 bits

# Shared by all connections: each read is copied out before the next one starts.
_SCRATCH = memoryview(bytearray(_READ_AHEAD // 2))


class Stream(asyncio.BufferedProtocol):
    """Waits raise TimeoutError once `deadline` has passed, and ConnectionError once closed."""

    transport: asyncio.Transport

    def __init__(self, io_timeout: float, idle_timeout: float) -> None:
        self.pending = bytearray()  # received, and not yet taken
        self.closed = asyncio.Event()
        self.io_timeout = io_timeout
        self.idle_timeout = idle_timeout
        self.deadline = 0.0
        self.tls = False
        self._loop = asyncio.get_running_loop()
        self._landing: memoryview | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._reading_paused = self._writing_paused = False

    def more(self) -> asyncio.Future[None]:
        """Resolves when something has happened, such as `pending` having grown."""
        if self._reading_paused and not self.closed.is_set():
            self._reading_paused = False
            self.transport.resume_reading()
        return self._event()

    def take(self, limit: int) -> bytes:
        taken = bytes(memoryview(self.pending)[:limit])
        del self.pending[:limit]
        if self._reading_paused and not self.pending and not self.closed.is_set():
            self._reading_paused = False  # a paused transport would not notice the peer closing
            self.transport.resume_reading()
        return taken

    async def read_into(self, target: memoryview) -> None:
        """Fills `target` with the pending bytes, and then straight from the socket."""
        early = self.take(len(target))
        target[: len(early)] = early
        self._landing = target[len(early) :] or None
        try:
            while self._landing is not None:
                await self.more()
        finally:
            self._landing = None

    def credit(self, size: int) -> None:
        """Extends the deadline for `size` bytes of an upload."""
        self.deadline = min(self.deadline + size / _SLOWEST_UPLOAD, monotonic() + self.io_timeout)

    async def write(self, buffers: Sequence[Buffer]) -> None:
        """Returns once the transport has room again, or the peer has gone."""
        if not self.tls and sum(map(len, buffers)) <= _LARGE_SLICE:
            if not self.transport.is_closing():
                self.transport.writelines(buffers)
            if self._writing_paused:
                await self._drain()
            return
        step = _TLS_SLICE if self.tls else _LARGE_SLICE
        for buffer in buffers:
            for start in range(0, len(buffer), step):
                if self.transport.is_closing() or self.closed.is_set():
                    return
                self.transport.write(memoryview(buffer)[start : start + step])
                await self._drain()

    async def _drain(self) -> None:
        while self._writing_paused and not self.closed.is_set():
            unsent = self.transport.get_write_buffer_size()
            self.deadline = monotonic() + self.io_timeout
            try:
                while self._writing_paused and not self.closed.is_set():
                    await self._event()
            except TimeoutError:
                if self.transport.get_write_buffer_size() >= unsent:
                    self.transport.abort()
                    return

    def _event(self) -> asyncio.Future[None]:
        if self.closed.is_set():
            raise ConnectionResetError
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _watch(self) -> None:
        """One timer for the life of the connection, which is cheaper than one for each wait."""
        wait = min(self.io_timeout, self.idle_timeout)  # no new deadline can come sooner
        left = self.deadline - monotonic()
        if left > 0:
            wait = min(wait, left + 0.002)
        elif self._waiter is not None and not self._waiter.done():
            self._waiter.set_exception(TimeoutError())
        self._timer = self._loop.call_later(wait, self._watch)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.tls = transport.get_extra_info("sslcontext") is not None
        if not self.tls:
            # uvloop holds a write below this mark until the end of the loop's turn.
            self.transport.set_write_buffer_limits(high=1, low=0)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.closed.set()
        self._wake()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._landing or _SCRATCH

    def buffer_updated(self, nbytes: int) -> None:
        if self._landing is None:
            self.pending += _SCRATCH[:nbytes]
            if len(self.pending) >= _READ_AHEAD and not self._reading_paused:
                self._reading_paused = True
                self.transport.pause_reading()
        else:
            self._landing = self._landing[nbytes:] or None
            if self._landing is not None:
                self.credit(nbytes)
                return
        self._wake()

    def pause_writing(self) -> None:
        self._writing_paused = True

    def resume_writing(self) -> None:
        self._writing_paused = False
        self._wake()

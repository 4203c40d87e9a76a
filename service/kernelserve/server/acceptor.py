"""Accepts connections, and keeps their number below the limit on file descriptors.

The event loop's own servers accept whatever comes, and show a TLS connection only after its
handshake. Here each one counts from the moment that it has a descriptor.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import logging
import os
import resource
import socket
import ssl
from collections.abc import Callable, Mapping
from time import monotonic

from .connection import Connection

_log = logging.getLogger(__name__)

_RESERVED_DESCRIPTORS = 32  # for checkpoints, metrics and late imports
_WARN_EVERY = 60  # seconds
_BURST = 64  # connections accepted in one turn of the loop


class Acceptor:
    def __init__(
        self,
        listeners: Mapping[socket.socket, ssl.SSLContext | None],
        connect: Callable[[], Connection],
    ) -> None:
        self._listeners = listeners
        self._connect = connect
        self._loop = asyncio.get_running_loop()
        self._accepting: list[asyncio.Task[None]] = []
        self._open: dict[Connection, asyncio.Task[None]] = {}
        self._handshaking: set[Connection] = set()
        self._other_descriptors = len(os.listdir("/dev/fd")) + _RESERVED_DESCRIPTORS
        self._quiet_until = 0.0

    def start(self) -> None:
        for listener, tls in self._listeners.items():
            listener.setblocking(False)
            self._accepting.append(asyncio.create_task(self._accept(listener, tls)))

    async def close(self) -> None:
        """Stops listening, and ends the handshakes. Other connections are left to their owner."""
        await _cancel(self._accepting)  # this also lets each task in `_open` begin
        await _cancel([self._open[each] for each in self._handshaking])
        for listener in self._listeners:
            listener.close()

    def _limit(self) -> int:
        """The most connections. It is read each time, since prlimit can change it."""
        return max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - self._other_descriptors, 4)

    async def _accept(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        for count in itertools.count():
            try:
                accepted = await self._next(listener, may_hurry=count % _BURST > 0)
                while len(self._open) >= self._limit():
                    await self._make_room("connections are at the limit that `ulimit -n` allows")
                connection = self._connect()
                self._open[connection] = asyncio.create_task(self._hold(connection, accepted, tls))
            except ConnectionError:
                pass  # the caller left while it waited
            except Exception as error:
                await self._make_room(f"cannot accept a connection: {error!r}")

    async def _next(self, listener: socket.socket, *, may_hurry: bool) -> socket.socket:
        """The next connection. With `may_hurry` a waiting one is taken at once: `sock_accept` takes
        two turns of the event loop, in which a busy server's backlog would only grow."""
        if may_hurry:
            with contextlib.suppress(BlockingIOError):
                return listener.accept()[0]
        return (await self._loop.sock_accept(listener))[0]

    async def _hold(
        self, connection: Connection, accepted: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        """Sets the connection up, and returns once its descriptor is closed."""
        try:
            self._handshaking.add(connection)
            if accepted.family != socket.AF_UNIX:
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=tls,
                ssl_handshake_timeout=connection.io_timeout if tls else None,
            )
            self._handshaking.remove(connection)
            await connection.closed.wait()
        except OSError:
            pass  # the caller left, or does not speak TLS
        except Exception:
            _log.exception("a connection failed")
        except asyncio.CancelledError:
            # uvloop has closed the transport, and tells no protocol that it had already started.
            if hasattr(connection, "transport"):
                connection.connection_lost(None)
            raise
        finally:
            self._handshaking.discard(connection)
            del self._open[connection]

    async def _make_room(self, reason: str) -> None:
        """Closes the longest idle connections: several at once, since finding them takes a scan.

        If all are at work, newcomers wait in the listener's backlog.
        """
        now = monotonic()
        if now >= self._quiet_until:
            self._quiet_until = now + _WARN_EVERY
            fields = {"connections": len(self._open)}
            _log.warning("%s; closing idle ones", reason, extra={"fields": fields})
        await asyncio.sleep(0)  # so that each task in `_open` has begun
        idle = [each for each in self._open if each.evictable_from <= now]
        for connection in heapq.nsmallest(
            len(self._open) // 16 + 1, idle, lambda c: c.evictable_from
        ):
            if connection in self._handshaking:
                self._open[connection].cancel()
            else:
                connection.transport.abort()
        await asyncio.sleep(0.005)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)

"""The three things a call waits for. Each can block a thread or suspend a task.

Everything above this module is written once, as generators that yield these waits. `Client` runs
such a generator with `run_blocking` and `AsyncClient` with `run_async`.
"""

from __future__ import annotations

import asyncio
import select
import socket
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

T = TypeVar("T")

# Short enough for poll's 32-bit milliseconds. Whoever yields a wait checks again after it.
LONGEST_WAIT = 3600.0
HAS_POLL = hasattr(select, "poll")


class Wait(Protocol):
    def block(self) -> None: ...

    async def suspend(self) -> None: ...


Waiting: TypeAlias = Generator[Wait, None, T]


@dataclass(slots=True)
class Pause:
    seconds: float

    def block(self) -> None:
        time.sleep(self.seconds)

    async def suspend(self) -> None:
        await asyncio.sleep(self.seconds)


@dataclass(slots=True)
class Lookup:
    """Resolves a host name into `addresses`, or leaves the reason in `error`."""

    host: str
    port: int
    addresses: tuple[tuple[int, Any], ...] = ()
    error: OSError | None = None

    def block(self) -> None:
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
            self.addresses = tuple((family, address) for family, _, _, _, address in found)
        except OSError as error:
            self.error = error

    async def suspend(self) -> None:
        await asyncio.to_thread(self.block)


@dataclass(slots=True)
class Ready:
    """Until a socket can be read, or with `write` also written, or `seconds` have passed."""

    descriptor: int
    write: bool
    seconds: float

    def block(self) -> None:
        if HAS_POLL:
            poll = select.poll()
            poll.register(self.descriptor, select.POLLIN | (self.write and select.POLLOUT))
            poll.poll(self.seconds * 1000)
        else:
            watched = [self.descriptor]
            select.select(watched, watched if self.write else [], watched, self.seconds)

    async def suspend(self) -> None:
        loop = asyncio.get_running_loop()
        ready = loop.create_future()

        def wake() -> None:
            if not ready.done():
                ready.set_result(None)

        try:
            loop.add_reader(self.descriptor, wake)
        except NotImplementedError:  # Windows' default loop cannot watch a socket.
            await asyncio.to_thread(self.block)
            return
        if self.write:
            loop.add_writer(self.descriptor, wake)
        timer = loop.call_later(self.seconds, wake)
        try:
            await ready
        finally:
            timer.cancel()
            loop.remove_reader(self.descriptor)
            if self.write:
                loop.remove_writer(self.descriptor)


@dataclass(slots=True)
class Token:
    """No wait at all, but a token of a stream, on its way up to whoever iterates."""

    id: int

    def block(self) -> None: ...

    async def suspend(self) -> None: ...


def iterate_blocking(work: Waiting[None]) -> Generator[int, None, None]:
    with closing(work):
        for wait in work:
            wait.block()
            if isinstance(wait, Token):
                yield wait.id


async def iterate_async(work: Waiting[None]) -> AsyncGenerator[int, None]:
    with closing(work):
        for wait in work:
            await wait.suspend()
            if isinstance(wait, Token):
                yield wait.id


def run_blocking(work: Waiting[T]) -> T:
    try:
        while True:
            next(work).block()
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        work.close()


async def run_async(work: Waiting[T]) -> T:
    try:
        while True:
            await next(work).suspend()
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        work.close()

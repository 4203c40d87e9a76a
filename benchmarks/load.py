"""Many callers of one server, each of which calls again as soon as it has its answer."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks import reference
from benchmarks.bench import Contender
from benchmarks.server import Server
from benchmarks.timing import WARM_UP_SHARE
from kernelserve_client import AsyncClient

CALLERS = 16

Call = Callable[[AsyncClient, Any], Awaitable[np.ndarray]]


def crowd(
    name: str,
    server: Server,
    call: Call,
    requests: Sequence[Any],
    wanted: Sequence[np.ndarray],
    check: reference.Check = reference.check,
) -> Contender:
    """A turn goes through all the requests a whole number of times, and checks every answer. Its
    single sample is the time for each call completed."""

    async def load(client: AsyncClient, seconds: float) -> float:
        start, answers = time.perf_counter(), []
        numbers = passes(len(requests), start + seconds)

        async def caller() -> None:
            for number in numbers:
                answers.append((await call(client, requests[number]), wanted[number]))

        await asyncio.gather(*(caller() for _ in range(CALLERS)))
        elapsed = time.perf_counter() - start
        for answer, right in answers:
            check(name, answer, right)
        return elapsed * 1e6 / len(answers)

    async def turn(seconds: float) -> list[float]:
        async with AsyncClient(server.url) as client:
            await load(client, seconds * WARM_UP_SHARE)
            return [await load(client, seconds)]

    return Contender(lambda seconds: asyncio.run(turn(seconds)), (server,))


def passes(count: int, end: float) -> Iterator[int]:
    yield from range(count)
    while time.perf_counter() < end:
        yield from range(count)

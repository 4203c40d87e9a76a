"""Five times the load that a server can sustain: each call is answered or refused, nothing else."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from benchmarks import reference
from benchmarks.cases import Case
from benchmarks.server import Server
from benchmarks.soak import CALLERS, Finding
from benchmarks.soak.tally import REFUSED, RIGHT, Tally
from kernelserve_client import AsyncClient

# Much work in few bytes, so that one light client can outrun the server on the same CPUs.
CASE = Case(
    "lstm 100x1x1024",
    "lstm",
    inputs={"x": [100, 1, 16]},
    weights={"weight_x": [16, 4096], "weight_h": [1024, 4096], "bias": [4096]},
)
FACTOR = 5
SECONDS, QUICK_SECONDS = 15, 4
ALLOWED_LATENESS = 1.05


async def run(quick: bool) -> list[Finding]:
    seconds = QUICK_SECONDS if quick else SECONDS
    arrays = CASE.arrays()
    wanted = reference.expected(CASE.op, arrays)
    before, during, after = Tally(), Tally(), Tally()
    with Server() as server:
        inputs = server.resident(arrays, CASE.weights)
        async with AsyncClient(server.url, retry_for=0) as client:

            def call(tally: Tally) -> Awaitable[None]:
                return tally.call(client, CASE, inputs, wanted)

            await call(before)
            sustainable = await _closed_loop(partial(call, before), seconds / 3)
            offered = await _open_loop(partial(call, during), FACTOR * sustainable, seconds)
            recovered = await _closed_loop(partial(call, after), seconds / 3)
    return [
        Finding(
            f"The load is {FACTOR} times what {CALLERS} callers sustain",
            f"{offered:,.0f} calls a second against {sustainable:,.0f}",
            before.only(RIGHT) and offered * ALLOWED_LATENESS >= FACTOR * sustainable,
        ),
        Finding("Every reply is a right answer or a 429", str(during), during.only(RIGHT, REFUSED)),
        Finding(
            "Afterwards no call is refused",
            f"{after}, at {recovered:,.0f} a second",
            after.only(RIGHT),
        ),
    ]


async def _closed_loop(call: Callable[[], Awaitable[None]], seconds: float) -> float:
    """Calls a second, when each caller waits for its answer before it calls again."""
    start = time.monotonic()

    async def caller() -> int:
        calls = 0
        while time.monotonic() < start + seconds:
            await call()
            calls += 1
        return calls

    calls = await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return sum(calls) / (time.monotonic() - start)


async def _open_loop(call: Callable[[], Awaitable[None]], rate: float, seconds: float) -> float:
    """Starts calls on a schedule, whatever the server does, and returns the rate it kept."""
    start, count = time.monotonic(), round(rate * seconds)
    async with asyncio.TaskGroup() as calls:
        for number in range(count):
            if (early := start + number / rate - time.monotonic()) > 0:
                await asyncio.sleep(early)
            calls.create_task(call())
        return count / (time.monotonic() - start)

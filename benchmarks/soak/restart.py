"""A server is stopped and replaced under load: no SDK call on constants fails."""

import asyncio
import signal
from contextlib import ExitStack

from benchmarks import reference
from benchmarks.cases import Case
from benchmarks.server import Server
from benchmarks.soak import CALLERS, Finding
from benchmarks.soak.tally import RIGHT, Tally
from kernelserve_client import AsyncClient

CASE = Case("matmul 8x256x512", "matmul", inputs={"x": [8, 256]}, weights={"y": [256, 512]})
SECONDS, QUICK_SECONDS = 4, 2  # of load on each side of a restart


async def run(quick: bool) -> list[Finding]:
    seconds = QUICK_SECONDS if quick else SECONDS
    return [await _restart(how, seconds) for how in (signal.SIGTERM, signal.SIGKILL)]


async def _restart(how: signal.Signals, seconds: float) -> Finding:
    tally, finished = Tally(), asyncio.Event()

    async def caller(client: AsyncClient, seed: int) -> None:
        # Each caller has its own weights, which the new server must get back from the SDK.
        arrays = CASE.arrays(seed)
        wanted = reference.expected(CASE.op, arrays)
        inputs = arrays | {"y": await client.put(arrays["y"])}
        while not finished.is_set():
            await tally.call(client, CASE, inputs, wanted)

    with ExitStack() as servers:
        old = servers.enter_context(Server())
        async with AsyncClient(old.url) as client, asyncio.TaskGroup() as callers:
            for seed in range(CALLERS):
                callers.create_task(caller(client, seed))
            await asyncio.sleep(seconds)
            await asyncio.to_thread(old.stop, how)
            by_old = tally[RIGHT]
            new = await asyncio.to_thread(servers.enter_context, Server(port=old.port))
            await asyncio.sleep(seconds)
            finished.set()
        healed = len(new.client.tensors())
    return Finding(
        f"No call fails across a restart by {how.name}",
        f"{tally}, {by_old:,} of them before it; {healed} constants sent again",
        tally.only(RIGHT) and 0 < by_old < tally[RIGHT] and healed == CALLERS,
    )

"""Many callers with one sequence each, with and without merging their calls."""

import asyncio
import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks import reference
from benchmarks.bench import Bench, Contender
from benchmarks.cases import Case
from benchmarks.report import Section, at_least, times
from benchmarks.server import Server
from benchmarks.timing import WARM_UP_SHARE, Series
from kernelserve_client import AsyncClient

CALLERS = 16
METHOD = f"""
    {CALLERS} callers, as tasks of one `AsyncClient` on the server's own CPUs. Each sends its own
    sequence against shared resident weights, gets every hidden state back, and sends again at
    once. The other server runs with `--no-batching`. A cell gives the median of the rounds' calls
    a second, and their spread.
"""
TURN_SECONDS = 0.7


def run(bench: Bench) -> Section | None:
    if not (selected := bench.cases("batching")):
        return None
    servers = {"Batching": bench.serve(), "No batching": bench.serve("--no-batching")}
    rows, targets = [], []
    for case in selected:
        contenders = {name: _contender(server, case) for name, server in servers.items()}
        series = bench.compare(case.name, contenders, TURN_SECONDS)
        gain = series["No batching"].median / series["Batching"].median
        rates = {name: _rate(one) for name, one in series.items()}
        rows.append({"Workload": case.name, **rates, "Gain": times(gain)})
        targets.append(at_least(f"Batching: throughput against none, {case.name}", gain, 1.8))
    return Section("Batching across requests", METHOD, [rows], targets)


def _rate(series: Series) -> str:
    return f"{1e6 / series.median:,.0f} ({series.spread:.0%})"


def _contender(server: Server, case: Case) -> Contender:
    arrays = case.arrays()
    shared = server.resident(arrays, case.weights)
    xs = np.random.default_rng(1).standard_normal((CALLERS, *arrays["x"].shape), np.float32)
    requests = [shared | {"x": x} for x in xs]
    wanted = [reference.expected(case.op, arrays | {"x": x}) for x in xs]

    async def turn(seconds: float) -> list[float]:
        """A single sample: the time for each call completed."""
        async with AsyncClient(server.url) as client:
            load = partial(_load, client, case, requests)
            await load(seconds * WARM_UP_SHARE)
            start = time.perf_counter()
            finished = await load(seconds)
            elapsed = time.perf_counter() - start
        for (_, last), answer in zip(finished, wanted, strict=True):
            reference.check(case.name, last, answer)
        return [elapsed * 1e6 / sum(calls for calls, _ in finished)]

    return Contender(lambda seconds: asyncio.run(turn(seconds)), (server,))


async def _load(
    client: AsyncClient, case: Case, requests: list[dict[str, Any]], seconds: float
) -> list[tuple[int, np.ndarray]]:
    """For each caller, how many calls it made and its last answer."""
    end = time.perf_counter() + seconds

    async def caller(inputs: dict[str, Any]) -> tuple[int, np.ndarray]:
        calls = 0
        while True:
            result = await client.call(case.op, inputs, case.attrs, [case.output])
            calls += 1
            if time.perf_counter() >= end:
                return calls, result[case.output]

    return await asyncio.gather(*map(caller, requests))

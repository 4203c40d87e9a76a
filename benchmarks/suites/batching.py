"""Many callers with one sequence each, with and without dynamic batching."""

import numpy as np

from benchmarks import reference
from benchmarks.bench import Bench, Contender
from benchmarks.cases import Arrays, Case
from benchmarks.load import CALLERS, crowd
from benchmarks.report import Section, rates, times
from benchmarks.server import Server
from kernelserve_client import AsyncClient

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
    rows = []
    for case in selected:
        contenders = {name: _contender(server, case) for name, server in servers.items()}
        series = bench.compare(case.name, contenders, TURN_SECONDS)
        gain = series["No batching"].over(series["Batching"])
        rows.append({"Workload": case.name, **rates(series), "Gain": times(gain)})
    return Section("Batching across requests", METHOD, [rows])


def _contender(server: Server, case: Case) -> Contender:
    arrays = case.arrays()
    shared = server.resident(arrays, case.weights)
    xs = np.random.default_rng(1).standard_normal((CALLERS, *arrays["x"].shape), np.float32)
    requests = [shared | {"x": x} for x in xs]
    wanted = [reference.expected(case.op, arrays | {"x": x}) for x in xs]

    async def call(client: AsyncClient, inputs: Arrays) -> np.ndarray:
        return (await client.call(case.op, inputs, case.attrs, [case.output]))[case.output]

    return crowd(case.name, server, call, requests, wanted)

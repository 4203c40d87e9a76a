"""One caller's round trip, against three other servers with ONNX Runtime inside."""

from dataclasses import dataclass, replace
from typing import Any

from benchmarks import environments, reference
from benchmarks.bench import OURS, Bench, checked
from benchmarks.cases import Case
from benchmarks.processes import Process, free_port
from benchmarks.report import Panel, Results, Section, at_least, times, timings
from benchmarks.timing import Timed, geometric_mean, stopwatch
from benchmarks.worker import Worker
from kernelserve_client import Client

METHOD = """
    One caller on loopback, timed from NumPy arrays in to a NumPy array out. Weights are already
    on every server. Each peer has ONNX Runtime inside, with its threads spinning or sleeping,
    whichever was faster for the workload. Triton runs its Python backend and is called by
    tritonclient with binary tensors; its C++ backends are not on PyPI and could not be measured.
    mosec and plain FastAPI speak msgpack to `http.client`. The Unix socket counts towards no
    target. The second table divides the other times by kernelserve's over TCP.
"""
UNIX_SOCKET = f"{OURS}, Unix socket"
TURN_SECONDS = 0.2


@dataclass(frozen=True)
class Peer:
    environment: str
    packages: tuple[str, ...]
    caller: str
    ready_path: str
    goal: float


PEERS = {
    "Triton": Peer(
        "triton", ("nvidia-pytriton", "tritonclient"), "triton_client", "/v2/health/ready", 2
    ),
    "mosec": Peer("mosec", ("mosec", "onnxruntime"), "msgpack_http", "/", 1.5),
    "FastAPI": Peer("fastapi", ("fastapi", "uvicorn"), "msgpack_http", "/openapi.json", 1.3),
}


def run(bench: Bench) -> Section | None:
    if not (selected := bench.cases("roundtrip")):
        return None
    jobs = bench.jobs(selected)
    peers = {name: _start(bench, peer) for name, peer in PEERS.items()}
    socket = bench.scratch / "kernelserve.sock"
    server = bench.serve("--uds", socket)
    clients = {OURS: server.client, UNIX_SOCKET: bench.enter_context(Client(f"unix://{socket}"))}

    results: Results = {}
    for job in jobs:
        case = job.case
        wanted = reference.expected(case.op, job.arrays, **case.attrs)
        inputs = server.resident(job.arrays, case.weights)
        contenders = {
            name: checked(name, _round_trip(client, case, inputs), wanted, server)
            for name, client in clients.items()
        }
        for name, (caller, process, port) in peers.items():
            variants = f"benchmarks.peers.{PEERS[name].caller}:variants"
            contenders[name] = bench.tuned(
                variants, replace(job, port=port), wanted, caller, process
            )
        results[case.name] = bench.compare(case.name, contenders, TURN_SECONDS)
    return _section(results)


def _start(bench: Bench, peer: Peer) -> tuple[Worker, Process, int]:
    """The peer's caller, its server and its port."""
    port, python = free_port(), environments.python(peer.environment)
    module = f"benchmarks.peers.{peer.environment}_server"
    server = bench.start(
        Process([python, "-m", module, bench.scratch, bench.options.threads, port])
    )
    server.wait_until_ready(port, peer.ready_path)
    return bench.worker(peer.environment, *peer.packages), server, port


def _round_trip(client: Client, case: Case, inputs: dict[str, Any]) -> Timed:
    op, attrs, output = case.op, case.attrs, case.output
    return stopwatch(lambda: client.call(op, inputs, attrs, [output])[output])


def _section(results: Results) -> Section:
    ratios = {
        name: {row: series[name].over(series[OURS]) for row, series in results.items()}
        for name in [*PEERS, UNIX_SOCKET]
    }
    means = {name: geometric_mean(by_row.values()) for name, by_row in ratios.items()}
    time_rows = [{"Workload": row, **timings(series)} for row, series in results.items()]
    ratio_rows = [
        {"Workload": row, **{name: times(by_row[row]) for name, by_row in ratios.items()}}
        for row in results
    ]
    ratio_rows.append({"Workload": "Geometric mean"} | {n: times(m) for n, m in means.items()})

    targets = [
        at_least(f"Round trip: speed against {name}, geometric mean", means[name], peer.goal)
        for name, peer in PEERS.items()
    ]
    worst, row, name = min((ratios[name][row], row, name) for name in PEERS for row in results)
    targets.append(at_least(f"Round trip: the closest workload, {row} against {name}", worst, 1))
    over_tcp = {row: {n: series[n] for n in [OURS, *PEERS]} for row, series in results.items()}
    panel = Panel("One operator, against other servers", over_tcp)
    return Section("Round trip over HTTP", METHOD, [time_rows, ratio_rows], targets, panel)

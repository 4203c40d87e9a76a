"""The server's compute time, against three libraries in process."""

from collections.abc import Collection
from functools import partial
from statistics import median

from benchmarks import reference
from benchmarks.back_to_back import back_to_back
from benchmarks.bench import OURS, TRIAL_SECONDS, Bench, Contender, checked
from benchmarks.report import Results, Row, Section, at_least, number, times, timings
from benchmarks.timing import Ratio, geometric_mean, sample, time_between

METHOD = """
    The server's reported `compute_us`, against a call in each peer's own process, in float32.
    The peers are called in a loop, so their data stays in the CPU's caches. kernelserve is timed
    twice, with all inputs resident: back to back like them, as repeated steps of one request; and
    with a request for each call, against peers that sleep as long as the gap between requests.
    Each peer runs in the fastest of its set-ups for the row, with packed weights and a reused
    output where it has them. A dash marks a peer that lacks the operator. Speed is the fastest
    peer's time over ours.
"""
WAYS = {"back to back": f"{OURS}, back to back", "a request each": f"{OURS}, a request each"}
TURN_SECONDS = 0.15

# A peer's environment and module have the same name. After it comes the package to report.
PEERS = {
    "ONNX Runtime": ("onnxruntime", "onnxruntime"),
    "OpenVINO": ("openvino", "openvino"),
    "PyTorch": ("pytorch", "torch"),
}
PAUSED_PEERS = {name: f"{name}, paused" for name in PEERS}
# PyTorch's tuning guide advises bound OpenMP threads and an allocator that keeps freed memory.
PYTORCH_TUNING = {
    "OMP_PROC_BIND": "CLOSE",
    "OMP_SCHEDULE": "STATIC",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


def run(bench: Bench) -> Section | None:
    if not (selected := bench.cases("kernels")):
        return None
    workers = {
        name: bench.worker(module, package, env=PYTORCH_TUNING if name == "PyTorch" else None)
        for name, (module, package) in PEERS.items()
    }
    server = bench.serve()

    results: Results = {}
    gaps: dict[str, float] = {}
    for job in bench.jobs(selected):
        case = job.case
        wanted = reference.expected(case.op, job.arrays, **case.attrs)
        residents = server.resident(job.arrays)
        timed = server.compute_time(case.op, residents, case.attrs, case.output)
        contenders = {
            WAYS["back to back"]: back_to_back(server, case, residents, wanted),
            WAYS["a request each"]: checked(case.name, timed, wanted, server),
        }
        with bench.alone(server):
            gaps[case.name] = gap = median(sample(time_between(timed), TRIAL_SECONDS))
        for name, (module, _) in PEERS.items():
            variants = f"benchmarks.peers.{module}:variants"
            if peer := bench.tuned(variants, job, wanted, workers[name]):
                contenders[name] = peer
                turn = partial(workers[name].sample, pause=gap / 1e6)
                contenders[PAUSED_PEERS[name]] = Contender(turn, peer.processes)
        results[case.name] = bench.compare(case.name, contenders, TURN_SECONDS)
    return _section(results, gaps)


def _section(results: Results, gaps: dict[str, float]) -> Section:
    peers = {"back to back": list(PEERS), "a request each": list(PAUSED_PEERS.values())}
    speeds = {way: _speeds(results, ours, peers[way]) for way, ours in WAYS.items()}
    looped, paused = (_only(results, [ours, *peers[way]]) for way, ours in WAYS.items())
    tables = [
        _ratios(speeds),
        [{"Kernel": row, **timings(series)} for row, series in looped.items()],
        [
            {"Kernel": row, "Pause": number(gaps[row]), **timings(series)}
            for row, series in paused.items()
        ],
    ]
    by_row = speeds["back to back"]
    worst, mean = min(by_row, key=by_row.__getitem__), geometric_mean(by_row.values())
    targets = [
        at_least("Kernels, back to back: speed against the fastest peer, geometric mean", mean, 1),
        at_least(f"Kernels, back to back: the slowest row, {worst}", by_row[worst], 0.85),
    ]
    return Section("Kernel time", METHOD, tables, targets)


def _only(results: Results, names: Collection[str]) -> Results:
    return {
        row: {name: series[name] for name in names if name in series}
        for row, series in results.items()
    }


def _speeds(results: Results, ours: str, peers: Collection[str]) -> dict[str, Ratio]:
    return {
        row: min(one.over(results[row][ours]) for one in series.values())
        for row, series in _only(results, peers).items()
    }


def _ratios(speeds: dict[str, dict[str, Ratio]]) -> list[Row]:
    rows: dict[str, Row] = {}
    for way, by_row in speeds.items():
        for row, speed in (by_row | {"Geometric mean": geometric_mean(by_row.values())}).items():
            rows.setdefault(row, {"Kernel": row})[f"Speed, {way}"] = times(speed)
    return list(rows.values())

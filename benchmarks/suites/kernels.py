"""The server's compute time, against three libraries in process."""

from statistics import geometric_mean

from benchmarks import reference
from benchmarks.back_to_back import back_to_back
from benchmarks.bench import OURS, Bench, checked
from benchmarks.report import Results, Section, at_least, times, timings

METHOD = """
    The server's reported `compute_us`, against a call in each peer's own process, in float32.
    The peers are called in a loop, so their data stays in the CPU's caches. kernelserve is timed
    twice, with all inputs resident: back to back like them, as repeated steps of one request; and
    with a request for each call, whose result is sent back before the next. Each peer runs in the
    fastest of its set-ups for the row, with packed weights and a reused output where it has them.
    A dash marks a peer that lacks the operator. Speed is the fastest peer's time over ours.
"""
WAYS = {"back to back": f"{OURS}, back to back", "a request each": f"{OURS}, a request each"}
TURN_SECONDS = 0.15

# A peer's environment and module have the same name. After it comes the package to report.
PEERS = {
    "ONNX Runtime": ("onnxruntime", "onnxruntime"),
    "OpenVINO": ("openvino", "openvino"),
    "PyTorch": ("pytorch", "torch"),
}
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
    for job in bench.jobs(selected):
        case = job.case
        wanted = reference.expected(case.op, job.arrays, **case.attrs)
        timed = server.compute_time(case.op, server.resident(job.arrays), case.attrs, case.output)
        contenders = {
            WAYS["back to back"]: back_to_back(server, job, wanted),
            WAYS["a request each"]: checked(case.name, timed, wanted, server),
        }
        for name, (module, _) in PEERS.items():
            variants = f"benchmarks.peers.{module}:variants"
            if peer := bench.tuned(variants, job, wanted, workers[name]):
                contenders[name] = peer
        results[case.name] = bench.compare(case.name, contenders, TURN_SECONDS)
    return _section(results)


def _section(results: Results) -> Section:
    speeds = {
        way: {
            row: min(series[name].median for name in PEERS if name in series) / series[ours].median
            for row, series in results.items()
        }
        for way, ours in WAYS.items()
    }
    ratios = [
        {"Kernel": row} | {f"Speed, {way}": times(speeds[way][row]) for way in WAYS}
        for row in results
    ]
    rows = [{"Kernel": row, **timings(series)} for row, series in results.items()]
    targets = []
    for way, by_row in speeds.items():
        worst, mean = min(by_row, key=by_row.__getitem__), geometric_mean(by_row.values())
        targets += [
            at_least(f"Kernels, {way}: speed against the fastest peer, geometric mean", mean, 1),
            at_least(f"Kernels, {way}: the slowest row, {worst}", by_row[worst], 0.85),
        ]
    return Section("Kernel time", METHOD, [ratios, rows], targets, results)

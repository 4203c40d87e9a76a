"""The server's compute time, against three libraries in process."""

from statistics import geometric_mean

from benchmarks import reference
from benchmarks.bench import OURS, Bench, checked
from benchmarks.report import Results, Section, at_least, times, timings

METHOD = """
    The server's reported `compute_us`, against a call in each peer's own process, in float32.
    All of kernelserve's inputs are resident, so that like the peers' they have not just arrived
    from a socket; its result is still sent back between calls. Each peer runs in the fastest of
    its set-ups for the row, with packed weights and a reused output where it has them. A dash
    marks a peer that lacks the operator. Speed is the fastest peer's time over kernelserve's.
"""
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
        contenders = {OURS: checked(case.name, timed, wanted, server)}
        for name, (module, _) in PEERS.items():
            variants = f"benchmarks.peers.{module}:variants"
            if peer := bench.tuned(variants, job, wanted, workers[name]):
                contenders[name] = peer
        results[case.name] = bench.compare(case.name, contenders, TURN_SECONDS)
    return _section(results)


def _section(results: Results) -> Section:
    speeds = {
        row: min(series[name].median for name in PEERS if name in series) / series[OURS].median
        for row, series in results.items()
    }
    rows = [
        {"Kernel": row, "Speed": times(speeds[row]), **timings(series)}
        for row, series in results.items()
    ]
    worst = min(speeds, key=speeds.__getitem__)
    mean = geometric_mean(speeds.values())
    targets = [
        at_least("Kernels: speed against the fastest peer, geometric mean", mean, 1),
        at_least(f"Kernels: the slowest row, {worst}", speeds[worst], 0.85),
    ]
    return Section("Kernel time", METHOD, [rows], targets, results)

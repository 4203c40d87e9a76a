"""One caller's round trip, against an earlier kernelserve."""

import sys
from pathlib import Path

from benchmarks import environments, reference
from benchmarks.bench import Bench
from benchmarks.report import Results, Section, at_most, times, timings
from benchmarks.server import Server
from benchmarks.timing import Series, geometric_mean
from benchmarks.worker import Worker

METHOD = """
    The round-trip workloads, with the current server and SDK and with those of {baseline}. The
    control is a second copy of the current ones, so its ratio shows the noise.
"""
CURRENT, BASELINE, CONTROL = "Current", "Baseline", "Control"
TURN_SECONDS = 0.03
PASSES = 4  # over all the rows, so that a slow minute does not fall on one of them
MOST_LOST = 1.05


def run(bench: Bench) -> Section | None:
    if not (selected := bench.cases("roundtrip")):
        return None
    current, baseline = Path(sys.executable), environments.baseline(bench.options.baseline)
    ends = {
        name: (
            bench.start(Worker(python)),
            bench.start(Server("--threads", bench.options.threads, python=python)),
        )
        for name, python in {CURRENT: current, BASELINE: baseline, CONTROL: current}.items()
    }
    results: Results = {case.name: {name: Series() for name in ends} for case in selected}
    for case in selected * PASSES:
        wanted = reference.expected(case.op, case.arrays(), **case.attrs)
        contenders = {
            name: bench.tuned(
                "benchmarks.peers.sdk:variants", (case, server.port), wanted, caller, server
            )
            for name, (caller, server) in ends.items()
        }
        for name, series in bench.compare(case.name, contenders, TURN_SECONDS).items():
            results[case.name][name].rounds += series.rounds
    return _section(results, bench.options.baseline)


def _section(results: Results, baseline: str) -> Section:
    columns = {name: f"{CURRENT} / {name.lower()}" for name in (BASELINE, CONTROL)}
    ratios = {
        column: {row: series[CURRENT].over(series[name]) for row, series in results.items()}
        for name, column in columns.items()
    }
    means = {column: geometric_mean(by_row.values()) for column, by_row in ratios.items()}
    rows = [
        {"Workload": row, **timings(series), **{c: times(ratios[c][row]) for c in ratios}}
        for row, series in results.items()
    ]
    rows.append({"Workload": "Geometric mean"} | {c: times(mean) for c, mean in means.items()})
    measure = f"Round trip: time against {baseline}, geometric mean"
    target = at_most(measure, means[columns[BASELINE]], MOST_LOST)
    method = METHOD.format(baseline=baseline)
    return Section("Round trip against an earlier version", method, [rows], [target])

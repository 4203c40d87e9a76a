"""One caller's round trip, against an earlier kernelserve."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import environments, reference
from benchmarks.bench import Bench
from benchmarks.cases import Case
from benchmarks.models import MODELS, Model
from benchmarks.report import Results, Row, Section, Target, at_most, times, timings
from benchmarks.server import Server
from benchmarks.timing import Series, geometric_mean
from benchmarks.whole_models import round_trip
from benchmarks.worker import Worker

METHOD = """
    The round-trip workloads, with the current server and SDK and with those of {baseline}, and the
    models if that runs ONNX files. The control is a second copy of the current ones, so its ratio
    shows the noise.
"""
CURRENT, BASELINE, CONTROL = "Current", "Baseline", "Control"
SDK = "benchmarks.peers.sdk"
TURN_SECONDS, MODEL_TURN_SECONDS = 0.03, 0.1
PASSES = 4  # over all the rows, so that a slow minute does not fall on one of them
MOST_LOST = 1.03
NEWER = "minilm-optimised", "minilm-int4"  # which the last release refuses
QUANTISED_TOLERANCE = 0.2  # of the largest value: one rounding that falls the other way spreads

Ends = dict[str, tuple[Worker, Server]]  # of each version


def run(bench: Bench) -> Section | None:
    cases = bench.cases("roundtrip")
    models = [each for name, each in MODELS.items() if name not in NEWER and bench.selects(name)]
    if not cases and not models:
        return None
    current, baseline = Path(sys.executable), environments.baseline(bench.options.baseline)
    pythons = {CURRENT: current, BASELINE: baseline, CONTROL: current}
    callers = {name: bench.start(Worker(python)) for name, python in pythons.items()}
    if not callers[BASELINE].call(f"{SDK}:runs_onnx"):
        models = []

    def serve(*flags: object) -> Ends:
        flags = "--threads", bench.options.threads, *flags
        return {n: (callers[n], bench.start(Server(*flags, python=p))) for n, p in pythons.items()}

    groups = {
        "Round trip": _operators(bench, serve(), cases) if cases else {},
        "Models": {each.name: _model(bench, serve, each) for each in models},
    }
    against = bench.options.baseline
    found = [_findings(name, results, against) for name, results in groups.items() if results]
    tables, targets = [rows for rows, _ in found], [target for _, target in found]
    title = "Round trip against an earlier version"
    return Section(title, METHOD.format(baseline=against), tables, targets) if found else None


def _operators(bench: Bench, ends: Ends, cases: list[Case]) -> Results:
    results: Results = {case.name: {name: Series() for name in ends} for case in cases}
    for case in cases * PASSES:
        wanted = reference.expected(case.op, case.arrays(), **case.attrs)
        contenders = {
            name: bench.tuned(f"{SDK}:variants", (case, server.port), wanted, caller, server)
            for name, (caller, server) in ends.items()
        }
        for name, series in bench.compare(case.name, contenders, TURN_SECONDS).items():
            results[case.name][name].rounds += series.rounds
    return results


def _model(bench: Bench, serve: Callable[..., Ends], model: Model) -> dict[str, Series]:
    """The `models` suite checks the answers. Here they only have to agree."""
    ends, inputs = serve("--models", model.file().parent), model.samples()[0]
    wanted = round_trip(ends[BASELINE][1], model.name, inputs)()[1]
    rounded = partial(reference.check_within, QUANTISED_TOLERANCE * np.abs(wanted).max())
    check = rounded if model.quantised_from else reference.check_model
    contenders = {
        name: bench.tuned(
            f"{SDK}:model_variants",
            (model.name, inputs, server.port),
            wanted,
            caller,
            server,
            check=check,
        )
        for name, (caller, server) in ends.items()
    }
    series = bench.compare(model.name, contenders, MODEL_TURN_SECONDS)
    for _, server in ends.values():
        server.stop()
    return series


def _findings(group: str, results: Results, baseline: str) -> tuple[list[Row], Target]:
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
    measure = f"{group}: time against {baseline}, geometric mean"
    return rows, at_most(measure, means[columns[BASELINE]], MOST_LOST)

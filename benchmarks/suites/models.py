"""Real ONNX models: their round trips against the peers in process, and what MiniLM costs."""

from functools import partial

import numpy as np

from benchmarks import reference
from benchmarks.bench import OURS, Bench, Contender, contender
from benchmarks.cases import SHAPES
from benchmarks.models import MODELS, Model
from benchmarks.peers import ModelJob
from benchmarks.report import (
    Panel,
    Results,
    Row,
    Section,
    Target,
    at_least,
    at_most,
    times,
    timings,
)
from benchmarks.timing import geometric_mean, stopwatch
from benchmarks.whole_models import ONNXRUNTIME, OPENVINO, PEER, VARIANTS, job_of, round_trip, speed
from benchmarks.worker import Worker

SIZES = SHAPES["models"]
METHOD = """
    Stock ONNX files, in milliseconds. kernelserve's time is the SDK's whole round trip, and the
    peers run in process. Speed is the faster peer's time over kernelserve's. The quantised and the
    optimised files are compared with ONNX Runtime alone, and left out of the mean. Later tables are
    for MiniLM in float32. A new server and a new session each answer one call, and are then timed
    over sentences whose lengths all differ. Memory is what that server then has resident, less
    that of a server with no model. Loading is the time from starting a server to its first answer,
    less that of a server with no model, against the creation of a session.
"""
MINILM = MODELS["minilm"]
GOALS = {
    "distilbert": 1.15,
    "resnet18": 1.3,
    "resnet50": 1.12,
    "ocr-recogniser": 1.05,
    "ocr-classifier": 0.95,
    "conformer": 1.0,
}
MEAN_GOAL, SLOWEST_GOAL = 1.1, 0.9
TURN_SECONDS = 0.3
MOST_ROUNDS, MOST_NEW_SERVERS = 5, 3
MILLISECOND, MIB = 1000, 1 << 20

Finding = tuple[list[list[Row]], list[Target]]


def run(bench: Bench) -> Section | None:
    models = [model for model in MODELS.values() if bench.selects(model.name)]
    costs = {"new lengths": _new_lengths, "loading": _loading}
    measures = [measure for name, measure in costs.items() if bench.selects(name)]
    if not models and not measures:
        return None
    peer = bench.worker("onnxruntime", "onnxruntime")
    panel = Panel("One caller of a model, against engines in process", {})
    findings = [_round_trips(bench, peer, models, panel.results)] if models else []
    findings += [measure(bench, peer) for measure in measures]
    tables = [table for tables, _ in findings for table in tables]
    targets = [target for _, targets in findings for target in targets]
    return Section("ONNX models", METHOD, tables, targets, panel)


def _round_trips(
    bench: Bench, onnxruntime: Worker, models: list[Model], charted: Results
) -> Finding:
    both = {ONNXRUNTIME: onnxruntime, OPENVINO: bench.worker("openvino", "openvino")}
    rows, speeds = [], {}
    for model in models:
        job = job_of(bench, model)
        wanted, check = _expected(bench, onnxruntime, model)
        is_stock = not (model.quantised_from or model.is_optimised)
        peers = both if is_stock else {ONNXRUNTIME: onnxruntime}
        server = bench.serve("--models", job.model.parent)
        timed = round_trip(server, model.name, job.inputs)
        for _ in range(2):  # cold and warm
            check(model.name, timed()[1], wanted)
        contenders = {OURS: contender(timed, server)}
        for name, peer in peers.items():
            contenders[name] = bench.tuned(VARIANTS[name], job, wanted, peer, check=check)
        series = bench.compare(model.name, contenders, TURN_SECONDS, MOST_ROUNDS)
        server.stop()

        shape = "x".join(map(str, next(iter(job.inputs.values())).shape))
        charted[f"{model.name}, {shape}"] = series
        cells = timings(series, MILLISECOND)
        rows.append({"Model": model.name, "Input": shape, **cells, "Speed": times(speed(series))})
        if is_stock:
            speeds[model.name] = speed(series)
    if not speeds:
        return [rows], []
    mean, slowest = geometric_mean(speeds.values()), min(speeds, key=speeds.__getitem__)
    measure = "Models: speed against the faster peer in process"
    return [rows], [
        at_least(f"{measure}, geometric mean", mean, MEAN_GOAL),
        at_least(f"Models: the slowest, {slowest}", speeds[slowest], SLOWEST_GOAL),
        *(
            at_least(f"{measure}, {name}", speeds[name], GOALS[name])
            for name in speeds
            if name in GOALS
        ),
    ]


def _new_lengths(bench: Bench, peer: Worker) -> Finding:
    job = job_of(bench, MINILM)
    shortest, longest = SIZES["lengths"]
    unseen = np.setdiff1d(range(shortest, longest + 1), job.inputs["input_ids"].shape[1])
    lengths = np.random.default_rng(0).choice(unseen, SIZES["requests"], replace=False)
    requests = [MINILM.inputs(1, length) for length in lengths]
    wanted, check = _expected(bench, peer, MINILM)
    with bench.alone(peer):
        variant = peer.tune(VARIANTS[ONNXRUNTIME], job, wanted, bench.scaled(TURN_SECONDS), check)
    answers, resident = {}, []

    def record(name: str, calls: list[tuple[float, np.ndarray]]) -> list[float]:
        answers[name] = np.concatenate([states for _, states in calls], axis=1)
        return [took for took, _ in calls]

    def ours(_: float) -> list[float]:
        with bench.new_server("--models", job.model.parent) as server:
            round_trip(server, MINILM.name, job.inputs)()
            calls = [round_trip(server, MINILM.name, inputs)() for inputs in requests]
            resident.append(server.memory())
        return record(OURS, calls)

    def theirs(_: float) -> list[float]:
        return record(ONNXRUNTIME, peer.call(f"{PEER}:stream", job, variant, requests))

    name = f"{len(requests)} new lengths of {shortest} to {longest} tokens"
    contenders = {OURS: Contender(ours), ONNXRUNTIME: Contender(theirs, (peer,))}
    series = bench.compare(name, contenders, 0, MOST_NEW_SERVERS)
    check(name, answers[OURS], answers[ONNXRUNTIME])
    ratio = series[OURS].samples.sum() / series[ONNXRUNTIME].samples.sum()
    row = {"Input": name, **timings(series, MILLISECOND), "Ratio of total times": times(ratio)}
    target = at_most(f"MiniLM: time against ONNX Runtime in process, {name}", ratio, 1.08)
    memory_row, memory_target = _memory(bench, job, max(resident))
    return [[row], [memory_row]], [target, memory_target]


def _memory(bench: Bench, job: ModelJob, resident: int) -> tuple[Row, Target]:
    with bench.new_server() as server:
        empty = server.memory()
    file = job.model.stat().st_size
    sizes = {"File": file, "Server with no model": empty, "After those lengths": resident}
    ratio = (resident - empty) / file
    row = {name: f"{size / MIB:.0f} MiB" for name, size in sizes.items()}
    row["Rise against the file"] = times(ratio)
    return row, at_most("MiniLM: memory after those lengths, against its file", ratio, 1.4)


def _loading(bench: Bench, peer: Worker) -> Finding:
    job = job_of(bench, MINILM)
    wanted, check = _expected(bench, peer, MINILM)

    def ours(_: float) -> list[float]:
        without, empty = stopwatch(bench.serve)()
        empty.stop()
        with_model, server = stopwatch(partial(bench.serve, "--models", job.model.parent))()
        first_call, answer = round_trip(server, MINILM.name, job.inputs)()
        server.stop()
        check("loading", answer, wanted)
        return [with_model + first_call - without]

    def theirs(_: float) -> list[float]:
        return [peer.call(f"{PEER}:creation_time", job)]

    contenders = {OURS: Contender(ours), ONNXRUNTIME: Contender(theirs, (peer,))}
    series = bench.compare("loading", contenders, 0, MOST_ROUNDS)
    ratio = series[OURS].median / series[ONNXRUNTIME].median  # a round of ours may be negative
    row = {"Measure": "Loading", **timings(series, MILLISECOND), "Ratio": times(ratio)}
    return [[row]], [at_most("MiniLM: loading, against ONNX Runtime's session creation", ratio, 5)]


def _expected(bench: Bench, peer: Worker, model: Model) -> tuple[np.ndarray, reference.Check]:
    """ONNX Runtime's answer in float32, and how to hold a contender's against it."""
    theirs = peer.call(f"{PEER}:answer", job_of(bench, model))
    if not model.quantised_from:
        return theirs, reference.check_model
    exact = peer.call(f"{PEER}:answer", job_of(bench, MODELS[model.quantised_from]))
    # The largest error is a matter of luck. tests/real_models bounds the typical one tightly.
    return exact, partial(reference.check_within, 3 * np.abs(theirs - exact).max())

"""Real ONNX models: their round trips against the peers in process, and what MiniLM costs."""

import statistics
from functools import partial

import numpy as np

from benchmarks import reference
from benchmarks.bench import OURS, Bench, Contender, contender
from benchmarks.cases import SHAPES, Arrays
from benchmarks.models import MODELS, Model
from benchmarks.peers import ModelJob
from benchmarks.report import Row, Section, Target, at_least, at_most, times, timings
from benchmarks.server import Server
from benchmarks.timing import Timed, stopwatch
from benchmarks.worker import Worker

SIZES = SHAPES["models"]
METHOD = """
    Stock ONNX files at batch 1, in milliseconds. kernelserve's time is the SDK's whole round trip,
    and the peers run in process. Speed is the faster peer's time over kernelserve's. The quantised
    files are compared with ONNX Runtime alone, and count towards no target. The later tables are
    for MiniLM in float32. A new server and a new session each answer one call, and are then timed
    over sentences whose lengths all differ. Memory is what that server then has resident, less
    that of a server with no model. Loading is the time from starting a server to its first answer,
    less that of a server with no model, against the creation of a session.
"""
ONNXRUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"
PEER = "benchmarks.peers.onnxruntime_models"
VARIANTS = {ONNXRUNTIME: f"{PEER}:variants", OPENVINO: "benchmarks.peers.openvino:model_variants"}
MINILM = MODELS["minilm"]
TOLERANCE = 2e-4  # of the largest value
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
    findings = [_round_trips(bench, peer, models)] if models else []
    findings += [measure(bench, peer) for measure in measures]
    tables = [table for tables, _ in findings for table in tables]
    return Section("ONNX models", METHOD, tables, [t for _, targets in findings for t in targets])


def _round_trips(bench: Bench, onnxruntime: Worker, models: list[Model]) -> Finding:
    both = {ONNXRUNTIME: onnxruntime, OPENVINO: bench.worker("openvino", "openvino")}
    rows, speeds = [], {}
    for model in models:
        job = _job(bench, model)
        wanted, check = _expected(bench, onnxruntime, model)
        peers = {ONNXRUNTIME: onnxruntime} if model.quantised_from else both
        server = bench.serve("--models", job.model.parent)
        timed = _call(server, model, job.inputs)
        for _ in range(2):  # cold and warm
            check(model.name, timed()[1], wanted)
        contenders = {OURS: contender(timed, server)}
        for name, peer in peers.items():
            contenders[name] = bench.tuned(VARIANTS[name], job, wanted, peer, check=check)
        series = bench.compare(model.name, contenders, TURN_SECONDS, MOST_ROUNDS)
        server.stop()

        speed = min(series[name].median for name in peers) / series[OURS].median
        shape = "x".join(map(str, next(iter(job.inputs.values())).shape))
        cells = timings(series, MILLISECOND)
        rows.append({"Model": model.name, "Input": shape, **cells, "Speed": times(speed)})
        if not model.quantised_from:
            speeds[model.name] = speed
    if not speeds:
        return [rows], []
    mean, slowest = statistics.geometric_mean(speeds.values()), min(speeds, key=speeds.__getitem__)
    return [rows], [
        at_least("Models: speed against the faster peer in process, geometric mean", mean, 0.95),
        at_least(f"Models: the slowest, {slowest}", speeds[slowest], 0.8),
    ]


def _new_lengths(bench: Bench, peer: Worker) -> Finding:
    job = _job(bench, MINILM)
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
            _call(server, MINILM, job.inputs)()
            calls = [_call(server, MINILM, inputs)() for inputs in requests]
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
    target = at_most(f"MiniLM: time against ONNX Runtime in process, {name}", ratio, 1.15)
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
    job = _job(bench, MINILM)
    wanted, check = _expected(bench, peer, MINILM)

    def ours(_: float) -> list[float]:
        without, empty = stopwatch(bench.serve)()
        empty.stop()
        with_model, server = stopwatch(partial(bench.serve, "--models", job.model.parent))()
        first_call, answer = _call(server, MINILM, job.inputs)()
        server.stop()
        check("loading", answer, wanted)
        return [with_model + first_call - without]

    def theirs(_: float) -> list[float]:
        return [peer.call(f"{PEER}:creation_time", job)]

    contenders = {OURS: Contender(ours), ONNXRUNTIME: Contender(theirs, (peer,))}
    series = bench.compare("loading", contenders, 0, MOST_ROUNDS)
    ratio = series[OURS].median / series[ONNXRUNTIME].median
    row = {"Measure": "Loading", **timings(series, MILLISECOND), "Ratio": times(ratio)}
    return [[row]], [at_most("MiniLM: loading, against ONNX Runtime's session creation", ratio, 5)]


def _job(bench: Bench, model: Model) -> ModelJob:
    return ModelJob(model.name, model.file(), model.samples()[0], bench.options.threads)


def _expected(bench: Bench, peer: Worker, model: Model) -> tuple[np.ndarray, reference.Check]:
    """ONNX Runtime's answer in float32, and how to hold a contender's against it."""
    theirs = peer.call(f"{PEER}:answer", _job(bench, model))
    if not model.quantised_from:
        return theirs, partial(reference.check_within, TOLERANCE * np.abs(theirs).max())
    exact = peer.call(f"{PEER}:answer", _job(bench, MODELS[model.quantised_from]))
    # The largest error is a matter of luck. tests/models holds the typical one to a tight bound.
    return exact, partial(reference.check_within, 3 * np.abs(theirs - exact).max())


def _call(server: Server, model: Model, inputs: Arrays) -> Timed:
    def call() -> np.ndarray:
        (output,) = server.client.run_model(model.name, inputs).outputs.values()
        return output

    return stopwatch(call)

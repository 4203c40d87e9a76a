"""Models whose sizes depend on data, over inputs that neither engine has seen."""

from collections.abc import Sequence

import numpy as np

from benchmarks import reference
from benchmarks.bench import OURS, Bench, Contender
from benchmarks.cases import SHAPES, Arrays
from benchmarks.models import Model
from benchmarks.models.computed_sizes import DETECTOR, KOKORO, PIPER
from benchmarks.report import Section, at_least, times, timings
from benchmarks.timing import Series
from benchmarks.whole_models import ONNXRUNTIME, PEER, job_of, round_trip
from benchmarks.worker import Worker

SIZES = SHAPES["computed_sizes"]
METHOD = """
    Milliseconds a call. A new server and a new session each answer one call, and are then timed
    over inputs that all differ, so nearly every call has sizes that are new. kernelserve's time is
    the SDK's whole round trip, and ONNX Runtime runs in process. Speed is its total time over
    kernelserve's. piper's noise is off. The detector has random weights, and its images one size.
"""
GOALS = {PIPER.name: 1.0, KOKORO.name: 0.9}
PIPER_TOLERANCE = 1e-3
MOST_NEW_SERVERS = 3
MILLISECOND = 1000


def run(bench: Bench) -> Section | None:
    if not (models := [each for each in (PIPER, KOKORO, DETECTOR) if bench.selects(each.name)]):
        return None
    peer, rows, targets = bench.worker("onnxruntime", "onnxruntime"), [], []
    for model in models:
        name, requests = _requests(model)
        series = _compare(bench, peer, model, requests)
        speed = series[ONNXRUNTIME].samples.sum() / series[OURS].samples.sum()
        cells = timings(series, MILLISECOND)
        rows.append({"Model": model.name, "Inputs": name, **cells, "Speed": times(speed)})
        if goal := GOALS.get(model.name):
            measure = f"{model.name}: speed against ONNX Runtime in process, over new sentences"
            targets.append(at_least(measure, speed, goal))
    return Section("Sizes that depend on data", METHOD, [rows], targets)


def _requests(model: Model) -> tuple[str, list[Arrays]]:
    rng, count = np.random.default_rng(0), SIZES[model.name]["requests"]
    if model is DETECTOR:
        ((name, image),) = model.samples()[0].items()
        requests = [{name: rng.standard_normal(image.shape, np.float32)} for _ in range(count)]
        return f"{count} images of {image.shape[2]}x{image.shape[3]}", requests
    shortest, longest = SIZES[model.name]["lengths"]
    unseen = np.setdiff1d(range(shortest, longest + 1), model.shapes[0][1])
    requests = [model.inputs(1, length) for length in rng.choice(unseen, count, replace=False)]
    return f"{count} sentences of {shortest} to {longest} phonemes", requests


def _compare(
    bench: Bench, peer: Worker, model: Model, requests: Sequence[Arrays]
) -> dict[str, Series]:
    job, answers = job_of(bench, model), {}

    def record(name: str, calls: list[tuple[float, np.ndarray]]) -> list[float]:
        answers[name] = [answer for _, answer in calls]
        return [took for took, _ in calls]

    def ours(_: float) -> list[float]:
        with bench.new_server("--models", job.model.parent) as server:
            round_trip(server, model.name, job.inputs)()
            return record(OURS, [round_trip(server, model.name, each)() for each in requests])

    def theirs(_: float) -> list[float]:
        return record(ONNXRUNTIME, peer.call(f"{PEER}:stream", job, "exported, spinning", requests))

    contenders = {OURS: Contender(ours), ONNXRUNTIME: Contender(theirs, (peer,))}
    series = bench.compare(model.name, contenders, 0, MOST_NEW_SERVERS)
    for actual, wanted in zip(answers[OURS], answers[ONNXRUNTIME], strict=True):
        if model is DETECTOR:  # boxes with nearly equal scores may change places
            reference.check_model(model.name, np.sort(actual, 0), np.sort(wanted, 0))
        else:  # Kokoro's waveform is chaotic, so here only its length and its range are checked
            allowed = PIPER_TOLERANCE if model is PIPER else 4 * np.abs(wanted).max()
            reference.check_within(allowed, model.name, actual, wanted)
    return series

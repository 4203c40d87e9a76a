"""What the suites of whole models share: the peers, the right answers and a timed call."""

from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks.bench import OURS, Bench
from benchmarks.cases import Arrays
from benchmarks.models import Model
from benchmarks.peers import ModelJob
from benchmarks.server import Server
from benchmarks.timing import Ratio, Series, Timed, stopwatch
from benchmarks.worker import Worker

ONNXRUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"
PEER = "benchmarks.peers.onnxruntime_models"
VARIANTS = {ONNXRUNTIME: f"{PEER}:variants", OPENVINO: "benchmarks.peers.openvino:model_variants"}


def start_peers(bench: Bench) -> dict[str, Worker]:
    packages = {ONNXRUNTIME: "onnxruntime", OPENVINO: "openvino"}
    return {name: bench.worker(package, package) for name, package in packages.items()}


def job_of(bench: Bench, model: Model, inputs: Arrays | None = None) -> ModelJob:
    return ModelJob(model.name, model.file(), inputs or model.samples()[0], bench.options.threads)


def right_answers(
    bench: Bench, onnxruntime: Worker, model: Model, requests: Sequence[Arrays]
) -> list[np.ndarray]:
    return onnxruntime.call(f"{PEER}:answers", job_of(bench, model), requests)


def round_trip(server: Server, name: str, inputs: Arrays) -> Timed:
    def call() -> np.ndarray:
        (output,) = server.client.run_model(name, inputs).outputs.values()
        return output

    return stopwatch(call)


def speed(series: Mapping[str, Series], ours: str = OURS) -> Ratio:
    """The faster peer's time over ours."""
    return min(series[name].over(series[ours]) for name in VARIANTS if name in series)

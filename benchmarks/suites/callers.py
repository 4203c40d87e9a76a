"""Many callers of one model, against the most that an engine in process can make of them."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.bench import OURS, Bench, Contender
from benchmarks.cases import Arrays
from benchmarks.load import CALLERS, crowd
from benchmarks.models import MODELS, Model
from benchmarks.peers import CrowdJob
from benchmarks.reference import check_model
from benchmarks.report import Panel, Results, Section, at_least, rates, times
from benchmarks.whole_models import (
    ONNXRUNTIME,
    OPENVINO,
    PEER,
    right_answers,
    speed,
    start_peers,
)
from benchmarks.worker import Worker
from kernelserve_client import AsyncClient

METHOD = f"""
    Calls a second, with the spread of the rounds. {CALLERS} callers, as tasks of one `AsyncClient`
    on the server's own CPUs, each send one sentence or image and send again at once. The peers have
    the same requests ready in process, with no callers to pay for. Each runs in its fastest set-up,
    given as streams by batch size; a batch is padded, in the order of arrival. Padding would change
    the tagger's answers, so it has no batches. Speed is against the faster peer.
"""
VARIANTS = {
    ONNXRUNTIME: f"{PEER}:crowd_variants",
    OPENVINO: "benchmarks.peers.openvino:crowd_variants",
}
LENGTHS = np.random.default_rng(0).permutation(np.linspace(5, 32, 32).round().astype(int)).tolist()
TURN_SECONDS, MOST_ROUNDS = 0.6, 5


@dataclass(frozen=True)
class Workload:
    model: Model
    sizes: list[int]  # of each request
    batch_sizes: tuple[int, ...]  # that the peers try
    goal: float | None = None


WORKLOADS = {
    "minilm, 5 to 32 tokens": Workload(MODELS["minilm"], LENGTHS, (1, 4, 8), goal=1.25),
    "tagger, 5 to 32 tokens": Workload(MODELS["tagger"], LENGTHS, (1,)),
    "resnet50, 224x224": Workload(MODELS["resnet50"], [224] * 4, (1, 4), goal=1.1),
}


def run(bench: Bench) -> Section | None:
    if not (selected := {row: each for row, each in WORKLOADS.items() if bench.selects(row)}):
        return None
    peers = start_peers(bench)
    results: Results = {}
    rows, targets = [], []
    for row, workload in selected.items():
        contenders = _contenders(bench, peers, workload)
        results[row] = series = bench.compare(row, contenders, TURN_SECONDS, MOST_ROUNDS)
        contenders[OURS].processes[0].stop()
        cells = rates(series)
        cells |= {name: f"{cells[name]}, {contenders[name].set_up}" for name in peers}
        rows.append({"Model": row, **cells, "Speed": times(speed(series))})
        if workload.goal:
            measure = f"{CALLERS} callers: speed against the faster peer in process, {row}"
            targets.append(at_least(measure, speed(series), workload.goal))
    title = f"{CALLERS} callers of one model"
    return Section(title, METHOD, [rows], targets, Panel(title, results, as_rates=True))


def _contenders(bench: Bench, peers: dict[str, Worker], workload: Workload) -> dict[str, Contender]:
    model = workload.model
    requests = [model.inputs(1, size) for size in workload.sizes]
    wanted = right_answers(bench, peers[ONNXRUNTIME], model, requests)
    shapes, threads = [each.shape for each in wanted], bench.options.threads
    job = CrowdJob(
        model.name, model.file(), requests, shapes, threads, CALLERS, workload.batch_sizes
    )
    server = bench.serve("--models", job.model.parent)
    contenders = {
        OURS: crowd(model.name, server, partial(_call, model), requests, wanted, check_model)
    }
    for name, peer in peers.items():
        everything = np.concatenate(wanted, axis=None)
        contenders[name] = bench.tuned(VARIANTS[name], job, everything, peer, check=check_model)
    return contenders


async def _call(model: Model, client: AsyncClient, inputs: Arrays) -> np.ndarray:
    (output,) = (await client.run_model(model.name, inputs)).outputs.values()
    return output

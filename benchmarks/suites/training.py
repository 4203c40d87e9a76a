"""A whole training step's round trip and memory, against PyTorch in process."""

import uuid
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks import reference, workloads
from benchmarks.bench import OURS, Bench, contender
from benchmarks.processes import Process
from benchmarks.report import Section, at_most, times, timings
from benchmarks.server import Server
from benchmarks.suites.kernels import PYTORCH_TUNING
from benchmarks.timing import stopwatch
from benchmarks.worker import Worker
from benchmarks.workloads import HEADS, LEARNING_RATE, WORKLOADS, Workload
from kernelserve_client import Program, Symbol, Variable

STEPS, TOLERANCE = 4, 1e-4
METHOD = f"""
    The loss, its gradients and Adam, in float32 and in milliseconds. kernelserve's time is the
    SDK's whole round trip. PyTorch runs eagerly in process, with its fused Adam, and with a dense
    or a sparse embedding, whichever is faster. The first {STEPS} losses must agree to {TOLERANCE}.
    Memory is the rise in a new process's peak over those steps, from what it has resident after
    training a tiny network of the same kind. So it includes the weights and Adam's moments.
"""
PYTORCH, PEER = "PyTorch", "benchmarks.peers.pytorch_training"
TURN_SECONDS = 0.8
MILLISECOND, MIB = 1000, 1 << 20


def language_model(p: Program, weights: dict[str, Variable], ids: Symbol, labels: Symbol) -> Symbol:
    x = p.embedding(weights["table"], ids)
    hidden = p.lstm(x, weights["weight_x"], weights["weight_h"], weights["bias"]).hidden
    logits = p.matmul(hidden, weights["head"], weights["head_bias"])
    return p.reduce_mean(p.softmax_cross_entropy(logits, labels))


def transformer_block(p: Program, weights: dict[str, Variable], x: Symbol) -> Symbol:
    def linear(x: Symbol, name: str) -> Symbol:
        return x @ weights[name] + weights[f"{name}_bias"]

    def norm(x: Symbol, name: str) -> Symbol:
        return p.layer_norm(x, weights[name], weights[f"{name}_bias"])

    normal, swap = norm(x, "first_norm"), partial(p.transpose, axes=[0, 2, 1, 3])
    heads = (
        swap(p.reshape(linear(normal, name), shape=["rows", "columns", HEADS, -1]))
        for name in ("query", "key", "value")
    )
    attended = swap(p.attention(*heads, is_causal=True))
    x = x + linear(p.reshape(attended, shape=["rows", "columns", -1]), "out")
    x = x + linear(p.gelu(linear(norm(x, "second_norm"), "up")), "down")
    return p.reduce_mean(x * x)


LOSSES: dict[object, Callable[..., Symbol]] = {
    workloads.language_model: language_model,
    workloads.transformer_block: transformer_block,
}


def run(bench: Bench) -> Section | None:
    if not (chosen := [each for each in WORKLOADS if bench.selects(each.name)]):
        return None
    peer = bench.worker("pytorch", "torch", env=PYTORCH_TUNING)
    check = partial(reference.check_within, TOLERANCE)
    durations, memories, targets = [], [], []
    for workload in chosen:
        name, job = workload.name, (workload, bench.options.threads)
        server = bench.serve()
        losses, memory = _first_steps(server, workload, partial(_losses, server))
        with Worker("pytorch") as new:
            wanted, theirs = _first_steps(new, workload, partial(_peer_losses, bench, new))
        check(name, losses, wanted)

        contenders = {
            OURS: contender(stopwatch(_step(server, workload)), server),
            PYTORCH: bench.tuned(f"{PEER}:variants", job, wanted[0], peer, check=check),
        }
        series = bench.compare(name, contenders, TURN_SECONDS)
        server.stop()

        ratio = series[OURS].over(series[PYTORCH])
        durations.append({"Time": name, **timings(series, MILLISECOND), "Ratio": times(ratio)})
        sizes = {OURS: f"{memory / MIB:.0f} MiB", PYTORCH: f"{theirs / MIB:.0f} MiB"}
        memories.append({"Memory": name, **sizes, "Ratio": times(memory / theirs)})
        targets += [
            at_most(f"Training step's time against PyTorch: {name}", ratio, workload.goal),
            at_most(f"Training step's memory against PyTorch: {name}", memory / theirs, 1.25),
        ]
    return Section("Training", METHOD, [durations, memories], targets)


def _first_steps(
    process: Process, workload: Workload, losses: Callable[[Workload], list[float]]
) -> tuple[np.ndarray, int]:
    """Their losses, and the memory that they took."""
    losses(workload.tiny())
    before = process.memory()
    return np.array(losses(workload)), process.memory("VmHWM") - before


def _peer_losses(bench: Bench, peer: Worker, workload: Workload) -> list[float]:
    return peer.call(f"{PEER}:losses", (workload, bench.options.threads), STEPS)


def _losses(server: Server, workload: Workload) -> list[float]:
    step = _step(server, workload)
    return [step() for _ in range(STEPS)]


def _step(server: Server, workload: Workload) -> Callable[[], float]:
    arrays, batch = workload.arrays()
    ks, p = server.client, Program()
    weights = {name: ks.variable(f"{name}-{uuid.uuid4().hex}", x) for name, x in arrays.items()}
    inputs = {k: p.input(k, x.dtype, ["rows", "columns", *x.shape[2:]]) for k, x in batch.items()}
    loss = LOSSES[workload.network](p, weights, **inputs)
    for weight, grad in zip(weights.values(), p.gradients(loss, weights.values()), strict=True):
        p.adam(weight, grad, learning_rate=LEARNING_RATE)
    p.output(loss=loss)
    return lambda: float(ks.run(p, batch).loss)

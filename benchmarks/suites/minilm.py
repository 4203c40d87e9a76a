"""A whole model in one request, against its steps sent singly and against ONNX Runtime."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from benchmarks import ROOT, reference
from benchmarks.bench import Bench, Contender, checked
from benchmarks.cases import SHAPES, Arrays
from benchmarks.report import Row, Section, Target, at_most, times, timings
from benchmarks.server import Server
from benchmarks.timing import stopwatch
from benchmarks.worker import Worker

SIZES = SHAPES["minilm"]
METHOD = """
    all-MiniLM-L6-v2 in float32, in milliseconds. kernelserve's time is the SDK's whole round trip
    to the model from `examples/minilm`. ONNX Runtime runs in process on Xenova's export, with or
    without its transformer optimiser, whichever was faster. Step by step sends the same program
    one operator a request, with resident weights. The second table times a stream of single
    sentences of random lengths, from a server that has just become ready and from a session that
    has just been created; neither start-up is counted. The ratio is one request over ONNX Runtime.
"""
MODEL, PEER = "minilm", "benchmarks.peers.minilm"
WHOLE, STEPWISE, ONNXRUNTIME = "One request", "Step by step", "ONNX Runtime"
WORD_IDS = 1000, 30_000
TURN_SECONDS = 0.3
MOST_ROUNDS, MOST_COLD_ROUNDS = 5, 2
QUICK_REQUESTS = 60
MILLISECOND = 1000

Finding = tuple[Row, Target]


def run(bench: Bench) -> Section | None:
    batches = [batch for batch in SIZES["batches"] if bench.selects(f"batch {batch}")]
    from_cold = bench.selects("from cold")
    if not batches and not from_cold:
        return None
    models = bench.scratch / "models"
    convert = ROOT / "examples" / "minilm" / "convert.py"
    subprocess.run([sys.executable, convert, models / MODEL], check=True, stdout=sys.stderr)
    peer = bench.worker("onnxruntime", "onnxruntime")
    server = bench.serve("--models", models) if batches else None
    warm = [_warm(bench, peer, server, models, batch) for batch in batches]
    cold = [_from_cold(bench, peer, models)] if from_cold else []
    tables = [[row for row, _ in findings] for findings in (warm, cold)]
    return Section("A whole model", METHOD, tables, [target for _, target in warm + cold])


def _warm(bench: Bench, peer: Worker, server: Server, models: Path, batch: int) -> Finding:
    inputs, threads = _tokens(batch, SIZES["length"]), bench.options.threads
    wanted = peer.call(f"{PEER}:answer", inputs, threads)
    stepwise = partial(_StepByStep(server, models / MODEL).run, inputs)
    contenders = {
        WHOLE: checked(WHOLE, stopwatch(partial(_embed, server, inputs)), wanted, server),
        STEPWISE: checked(STEPWISE, stopwatch(stepwise), wanted, server),
        ONNXRUNTIME: bench.tuned(f"{PEER}:variants", (inputs, threads), wanted, peer),
    }
    name = f"batch {batch}, {SIZES['length']} tokens"
    series = bench.compare(name, contenders, TURN_SECONDS, MOST_ROUNDS)
    ratio = series[WHOLE].median / series[ONNXRUNTIME].median
    row = {"Input": name, **timings(series, MILLISECOND), "Ratio": times(ratio)}
    return row, at_most(f"MiniLM: time against ONNX Runtime in process, {name}", ratio, 1.15)


def _from_cold(bench: Bench, peer: Worker, models: Path) -> Finding:
    count = QUICK_REQUESTS if bench.options.quick else SIZES["requests"]
    shortest, longest = SIZES["lengths"]
    lengths = np.random.default_rng(0).integers(shortest, longest, count, endpoint=True)
    requests = [_tokens(1, length) for length in lengths]
    threads, typical = bench.options.threads, _tokens(1, SIZES["length"])
    wanted = peer.call(f"{PEER}:answer", typical, threads)
    with bench.alone(peer):
        variant = peer.tune(
            f"{PEER}:variants", (typical, threads), wanted, bench.scaled(TURN_SECONDS)
        )
    answers: dict[str, np.ndarray] = {}

    def record(name: str, calls: list[tuple[float, np.ndarray]]) -> list[float]:
        answers[name] = np.concatenate([embedding for _, embedding in calls])
        return [took for took, _ in calls]

    def ours(_: float) -> list[float]:
        with bench.new_server("--models", models) as server:
            return record(WHOLE, [stopwatch(partial(_embed, server, r))() for r in requests])

    def theirs(_: float) -> list[float]:
        return record(ONNXRUNTIME, peer.call(f"{PEER}:from_cold", requests, threads, variant))

    name = f"{count} requests of {shortest} to {longest} tokens, from cold"
    contenders = {WHOLE: Contender(ours), ONNXRUNTIME: Contender(theirs, (peer,))}
    series = bench.compare(name, contenders, 0, MOST_COLD_ROUNDS)
    reference.check(name, answers[WHOLE], answers[ONNXRUNTIME])
    totals = {who: one.samples.sum() / len(one.rounds) for who, one in series.items()}
    ratio = totals[WHOLE] / totals[ONNXRUNTIME]
    row = {"Input": name, **timings(series, MILLISECOND)}
    row["Totals"] = " against ".join(f"{total / 1e6:.2f} s" for total in totals.values())
    row["Ratio of totals"] = times(ratio)
    return row, at_most(f"MiniLM: time against ONNX Runtime in process, {name}", ratio, 1.3)


def _tokens(batch: int, length: int) -> Arrays:
    ids = np.random.default_rng(length).integers(*WORD_IDS, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _embed(server: Server, inputs: Arrays) -> np.ndarray:
    return server.client.run_model(MODEL, inputs)["embedding"]


class _StepByStep:
    """Runs a model folder's program from the client, with a request for each step."""

    def __init__(self, server: Server, folder: Path) -> None:
        self._client = server.client
        self._steps = json.loads((folder / "model.json").read_text())["steps"]
        self._weights = server.resident(load_file(folder / "weights.safetensors"))
        # A careful caller drops each value after its last use, so that its memory is used again.
        self._last_use = {
            source: step
            for step in self._steps
            for source in step["inputs"].values()
            if isinstance(source, str)
        }

    def run(self, inputs: Arrays) -> np.ndarray:
        values = self._weights | inputs
        sizes = dict(zip(("batch", "seq"), inputs["input_ids"].shape, strict=True))
        for step in self._steps:
            sources = step["inputs"]
            operands = {name: values.get(source, source) for name, source in sources.items()}
            attrs = {name: _sized(value, sizes) for name, value in step.get("attrs", {}).items()}
            result = self._client.call(step["op"], operands, attrs, list(step["outputs"]))
            for source in sources.values():
                if self._last_use.get(source) is step:
                    values.pop(source, None)
            values |= {name: result[output] for output, name in step["outputs"].items()}
        return values["embedding"]


def _sized(attribute: Any, sizes: dict[str, int]) -> Any:
    """The attribute, with numbers for the names of dimensions."""
    if isinstance(attribute, list):
        return [sizes.get(entry, entry) for entry in attribute]
    return attribute

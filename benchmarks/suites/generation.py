"""Generation over HTTP, against the engines that generate in process."""

import itertools
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from benchmarks.bench import OURS, Bench, Contender
from benchmarks.models import generating
from benchmarks.peers.generation import Run
from benchmarks.report import (
    Panel,
    Results,
    Row,
    Section,
    Target,
    at_least,
    rates,
    share_at_most,
    times,
    timings,
)
from benchmarks.server import Server
from benchmarks.timing import Series
from benchmarks.worker import Worker

PROMPT, NEW, CALLERS = 128, 48, 8
METHOD = f"""
    Tokens a second for SmolLM2-135M, with the spread of the rounds. Each caller sends a new prompt
    of {PROMPT} random tokens and takes {NEW} greedy ones. Our decoding time is that of those calls,
    less that of the same number of calls for one token. The peers run in process, {CALLERS} callers
    as one batch, and speed is against the best. Whisper and T5 are in milliseconds for the whole
    call. The gap is the longest in a stream while a prompt of 1,000 tokens joins.
"""
PEER = "benchmarks.peers.generation"
GENAI, OPENVINO, LLAMA = "ONNX Runtime GenAI", "OpenVINO GenAI", "llama.cpp"
LLAMA_FLOAT16 = "llama.cpp from float16"  # shown beside float32, and not counted
# Each peer's name in PEER, its environment and its package.
PEERS = {
    GENAI: ("genai", "genai", "onnxruntime-genai"),
    OPENVINO: ("openvino", "openvino-genai", "openvino-genai"),
    LLAMA: ("llama", "llama", "llama-cpp-python"),
    LLAMA_FLOAT16: ("llama", "llama", "llama-cpp-python"),
}
ONE, MANY, FIRST = "one caller", f"{CALLERS} callers in all", f"a prompt of {PROMPT} tokens"
MOST_ROUNDS = 5
SPEECH = (
    "A server can keep the state of a model between calls, so a caller sends only what is new. "
    "It can also serve many callers at once, and read each weight one time for all of them. "
    "This recording is thirty seconds long, which is as much as the model hears at a time. "
    "The weather today is cold and clear, with a light wind from the north. "
    "Tomorrow will bring some rain in the morning, and the sun will return in the afternoon."
)


class Weights(NamedTuple):
    model: str
    precision: str
    files: dict[str, str]  # for each peer, a model or a file in one
    goals: dict[str, float]


WEIGHTS = {
    "float32": Weights(
        "smollm2",
        "float32",
        {
            GENAI: "smollm2-genai",
            OPENVINO: "smollm2-openvino",
            LLAMA: "smollm2-gguf/f32.gguf",
            LLAMA_FLOAT16: "smollm2-gguf/f16.gguf",
        },
        {ONE: 1.5, MANY: 1.4, FIRST: 1},
    ),
    "int8": Weights(
        "smollm2",
        "int8",
        {
            GENAI: "smollm2-genai-int8",
            OPENVINO: "smollm2-openvino-int8",
            LLAMA: "smollm2-gguf/q8_0.gguf",
        },
        {ONE: 1.2, MANY: 2, FIRST: 1.3},
    ),
    "GenAI's 4-bit file": Weights(
        "smollm2-genai-int4", "float32", {GENAI: "smollm2-genai-int4"}, {ONE: 1, MANY: 1.5}
    ),
}
_random = np.random.default_rng(0)


def run(bench: Bench) -> Section | None:
    results: Results = {}
    decoders, others, targets = [], [], []
    for name, weights in WEIGHTS.items():
        for row, series, goal in _decoder(bench, name, weights) if bench.selects(name) else ():
            peers = (each for peer, each in series.items() if peer not in (OURS, LLAMA_FLOAT16))
            speed = min(each.over(series[OURS]) for each in peers)
            results[row] = {who: each for who, each in series.items() if who != LLAMA_FLOAT16}
            decoders.append({"SmolLM2": row, **rates(series), "Speed": times(speed)})
            targets.append(at_least(f"Generation against the best peer, {row}", speed, goal))
    for row, measure in ("whisper-tiny", _whisper), ("t5-small", _t5), ("gap", _gap):
        if bench.selects(row):
            cells, target = measure(bench)
            others.append(cells)
            targets.append(target)
    if not targets:
        return None
    panel = Panel("Tokens a second, SmolLM2-135M", results, as_rates=True)
    return Section("Generation", METHOD, [decoders, others], targets, panel)


def _prompts(count: int, length: int = PROMPT) -> np.ndarray:
    return _random.integers(100, 30_000, (count, length))


def _serve(bench: Bench, model: str, precision: str = "float32") -> Server:
    folder = bench.scratch / precision / model
    if not folder.exists():
        folder.mkdir(parents=True)
        for file in generating.folder(model).iterdir():
            (folder / file.name).symlink_to(file)
        options = {"format_version": 2, "precision": precision}
        (folder / "model.json").write_text(json.dumps(options))
    return bench.serve("--models", folder)


def _ours(server: Server, model: str, prompts: np.ndarray, count: int) -> Run:
    def timed(prompts: np.ndarray, count: int) -> tuple[np.ndarray, float]:
        call = partial(server.client.generate, model, max_new_tokens=count, stop_tokens=[])
        with ThreadPoolExecutor(len(prompts)) as pool:
            started = perf_counter()
            results = list(pool.map(lambda ids: call({"input_ids": ids}), prompts))
            seconds = perf_counter() - started
        assert not any(each.cached_tokens for each in results)
        return np.stack([each.tokens for each in results]), seconds

    (_, first), (tokens, whole) = timed(prompts[:, ::-1].copy(), 1), timed(prompts, count)
    return Run(tokens, first, whole - first)


def _decoder(
    bench: Bench, name: str, weights: Weights
) -> Iterator[tuple[str, dict[str, Series], float]]:
    paths = {peer: _path(file) for peer, file in weights.files.items()}
    server, threads = _serve(bench, weights.model, weights.precision), bench.options.threads
    processes: dict[str, Server | Worker] = {OURS: server}
    runs: dict[str, Callable[..., Run]] = {OURS: partial(_ours, server, weights.model)}
    for peer, path in paths.items():
        key, environment, package = PEERS[peer]
        processes[peer] = worker = bench.worker(environment, package)
        runs[peer] = partial(worker.call, f"{PEER}:run", key, path, threads)
    for who, each in runs.items():
        with bench.alone(processes[who]):
            _check(who, each(_counting(), 8).tokens[0])

    for callers, row in (1, ONE), (CALLERS, MANY):
        prompting: dict[str, Series] = {who: Series() for who in runs}

        def turn(
            who: str, _: float, callers: int = callers, firsts: dict[str, Series] = prompting
        ) -> list[float]:
            done = [runs[who](_prompts(callers), NEW) for _ in range(3 if callers == 1 else 1)]
            firsts[who].rounds.append([each.first * 1e6 / PROMPT for each in done])
            return [each.rest * 1e6 / callers / (NEW - 1) for each in done]

        contenders = {who: Contender(partial(turn, who), (processes[who],)) for who in runs}
        yield (
            f"{name}, {row}",
            bench.compare(f"{name}, {row}", contenders, 0, MOST_ROUNDS),
            weights.goals[row],
        )
        if callers == 1 and FIRST in weights.goals:
            yield f"{name}, {FIRST}", prompting, weights.goals[FIRST]
    for each in processes.values():
        each.stop()


def _path(file: str) -> Path:
    model, _, name = file.partition("/")
    return generating.folder(model) / name


@cache
def _tokenizer(model: str = "smollm2") -> object:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(generating.folder(model) / "tokenizer.json"))


def _counting() -> np.ndarray:
    """A prompt that any working decoder continues alike, however its weights were rounded."""
    return np.array([_tokenizer().encode("one two three four five " * 8 + "one two").ids])


def _check(who: str, tokens: np.ndarray) -> None:
    if (text := _tokenizer().decode(tokens.tolist())) != " three four five one two three four five":
        raise AssertionError(f"{who} generated {text!r}")


def _whisper(bench: Bench) -> tuple[Row, Target]:
    inputs = {"input_features": generating.spoken(SPEECH)}
    return _encoder_decoder(
        bench, "whisper-tiny", "30 s of speech", inputs, [50258, 50259, 50359, 50363]
    )


def _t5(bench: Bench) -> tuple[Row, Target]:
    ids = np.array(
        [_tokenizer("t5-small").encode(f"translate English to German: {SPEECH[:180]}").ids]
    )
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return _encoder_decoder(bench, "t5-small", f"{ids.size} tokens", inputs, [0])


def _encoder_decoder(
    bench: Bench, model: str, what: str, inputs: dict[str, np.ndarray], start: list[int]
) -> tuple[Row, Target]:
    server, peer = _serve(bench, model), bench.worker("onnxruntime", "onnxruntime")
    call = partial(server.client.generate, model, inputs | {"decoder_input_ids": start})
    wanted = call().tokens.tolist()
    job = generating.folder(model), bench.options.threads, inputs, start, len(wanted) + 1

    def ours() -> float:
        started = perf_counter()
        call()
        return (perf_counter() - started) * 1e6

    def theirs() -> float:
        microseconds, tokens = peer.call(f"{PEER}:encode_and_decode", *job)
        assert tokens[:-1] == wanted, f"{model}: ONNX Runtime gives {tokens}, and we {wanted}"
        return microseconds

    contenders = {
        name: Contender(lambda _, each=each: [each() for _ in range(4)][1:], (process,))
        for name, each, process in [(OURS, ours, server), ("ONNX Runtime", theirs, peer)]
    }
    row = f"{model}, {what} to {len(wanted)} tokens"
    series = bench.compare(row, contenders, 0, MOST_ROUNDS)
    server.stop()
    speed = series["ONNX Runtime"].over(series[OURS])
    cells = {"Workload": row, **timings(series, 1000), "Ratio": times(speed)}
    return cells, at_least(f"Speed against a loop over ONNX Runtime, {row}", speed, 1.3)


def _gap(bench: Bench) -> tuple[Row, Target]:
    server = _serve(bench, "smollm2")
    ask = partial(server.client.generate, "smollm2", max_new_tokens=1)

    def longest_gap() -> float:
        stream = server.client.stream(
            "smollm2", {"input_ids": _prompts(1)}, max_new_tokens=4000, stop_tokens=[]
        )
        joining = threading.Thread(target=ask, args=({"input_ids": _prompts(1, 1000)},))
        next(stream)
        joining.start()
        arrivals = [perf_counter()]
        arrivals += (
            perf_counter() for _ in itertools.takewhile(lambda _: joining.is_alive(), stream)
        )
        stream.close()
        return float(np.diff([*arrivals, perf_counter()]).max())

    with bench.alone(server):
        longest_gap()  # which builds the plans
        alone = np.median([ask({"input_ids": _prompts(1, 1000)}).timing.total_us for _ in range(3)])
        gap = np.median([longest_gap() for _ in range(3)]) * 1e6
    server.stop()
    row = "the longest gap while a prompt joins, against that prompt alone"
    cells = {
        "Workload": row,
        OURS: f"{gap / 1000:.0f} of {alone / 1000:.0f}",
        "Ratio": f"{gap / alone:.0%}",
    }
    return cells, share_at_most(f"A stream: {row}", gap / alone, 0.2)

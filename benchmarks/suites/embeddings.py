"""Text in and vectors out, for many callers, against FastAPI over ONNX Runtime."""

import asyncio
import base64
import json
import pydoc_data.topics
import re
import sys
import time
from collections.abc import Iterator

import numpy as np

from benchmarks import LOOPBACK
from benchmarks.bench import OURS, Bench, Contender
from benchmarks.load import CALLERS, passes
from benchmarks.processes import Process, free_port
from benchmarks.reference import check_model
from benchmarks.report import Section, at_least, number, times

METHOD = f"""
    Texts a second from all-MiniLM-L6-v2 through `/v1/embeddings`, as base64, with the spread of the
    rounds. {CALLERS} callers on the servers' own CPUs each send again at once. The texts are
    English, of 4 to 100 words, evenly spread and shuffled. The peer tokenises with the same library
    and pads a batch to its longest text. It runs in its fastest set-up, given as streams by calls
    in a batch. With one text in a call and one call in a batch, it has no padding.
"""
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PEER = "FastAPI and ONNX Runtime"
TEXTS = 128
# The texts in a call, the calls that the peer tries in a batch, and the goal.
ROWS = {
    "8 texts a call": (8, (1,), 1.5),
    "1 text a call, in padded batches": (1, (4, 8), 1.5),
    "1 text a call, each alone": (1, (1,), None),
}
TURN_SECONDS, MOST_ROUNDS = 1.0, 5


def run(bench: Bench) -> Section | None:
    if not (selected := {row: each for row, each in ROWS.items() if bench.selects(row)}):
        return None
    server = bench.serve("--models", f"hf://{REPOSITORY}", "--pooling", "mean")
    threads, port = bench.options.threads, free_port()
    command = sys.executable, "-m", "benchmarks.peers.fastapi_embeddings", REPOSITORY, threads, port
    env = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    peer = bench.start(Process(command, env | {"TOKENIZERS_PARALLELISM": "false"}))
    peer.wait_until_ready(port, "/docs")
    rows, targets = [], []
    for row, (size, batches, goal) in selected.items():
        calls = _texts().reshape(-1, size).tolist()
        wanted = asyncio.run(_answers(port, "1 1", calls, iter(range(len(calls)))))
        set_ups = {
            f"{streams}x{batch}": _crowd(PEER, peer, port, f"{streams} {batch}", calls, wanted)
            for streams in {1, threads}
            for batch in batches
        }
        with bench.alone(peer):
            best = min(set_ups, key=lambda name: min(set_ups[name].turn(0)[0] for _ in range(2)))
        ours = _crowd(OURS, server, server.port, REPOSITORY.partition("/")[2], calls, wanted)
        with bench.alone(server):
            ours.turn(0)  # which plans each length
        series = bench.compare(row, {OURS: ours, PEER: set_ups[best]}, TURN_SECONDS, MOST_ROUNDS)
        cells = {n: f"{number(size * 1e6 / s.median)} ({s.spread:.0%})" for n, s in series.items()}
        speed = series[PEER].over(series[OURS])
        rows.append({"Calls": row, **cells, PEER: f"{cells[PEER]}, {best}", "Speed": times(speed)})
        if goal:
            targets.append(at_least(f"Embeddings: against {PEER}, {row}", speed, goal))
    return Section(f"Embeddings for {CALLERS} callers", METHOD, [rows], targets)


def _texts() -> np.ndarray:
    words = re.findall(r"[A-Za-z]+[,.]?", pydoc_data.topics.topics["execmodel"])
    random = np.random.default_rng(0)
    counts = random.permutation(np.linspace(4, 100, TEXTS).round().astype(int))
    starts = random.integers(len(words) - 100, size=TEXTS)
    return np.array([" ".join(words[at : at + n]) for at, n in zip(starts, counts, strict=True)])


def _crowd(
    name: str,
    server: Process,
    port: int,
    model: str,
    calls: list[list[str]],
    wanted: list[tuple[int, np.ndarray]],
) -> Contender:
    """A turn's single sample is the time for each call completed. Every answer is checked."""
    right = dict(wanted)

    def turn(seconds: float) -> list[float]:
        start = time.perf_counter()
        answers = asyncio.run(_answers(port, model, calls, passes(len(calls), start + seconds)))
        elapsed = time.perf_counter() - start
        for call, vectors in answers:
            check_model(name, vectors, right[call])
        return [elapsed * 1e6 / len(answers)]

    return Contender(turn, (server,))


async def _answers(
    port: int, model: str, calls: list[list[str]], order: Iterator[int]
) -> list[tuple[int, np.ndarray]]:
    """On bare sockets, since a full client would take a large share of the servers' CPUs."""
    answers = []

    async def caller() -> None:
        reader, writer = await asyncio.open_connection(LOOPBACK, port)
        for call in order:
            body = json.dumps({"model": model, "input": calls[call], "encoding_format": "base64"})
            head = (
                f"POST /v1/embeddings HTTP/1.1\r\nHost: {LOOPBACK}\r\nContent-Length: {len(body)}"
            )
            writer.write(f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode())
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            reply = await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
            if not headers.startswith(b"http/1.1 200"):
                raise RuntimeError(f"{model} refused a call: {reply!r}")
            data = b"".join(base64.b64decode(x["embedding"]) for x in json.loads(reply)["data"])
            answers.append((call, np.frombuffer(data, np.float32)))
        writer.close()

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return answers

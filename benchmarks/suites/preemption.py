"""Short calls beside long work: how long they wait, and what they cost it."""

import random
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from benchmarks.bench import Bench, Contender
from benchmarks.models import MODELS, Model
from benchmarks.reference import check_model
from benchmarks.report import Row, Section, Target, number, share_at_most
from benchmarks.server import Server
from benchmarks.timing import Series, Timed, stopwatch
from benchmarks.whole_models import right_answers, round_trip
from benchmarks.worker import Worker

LONG_CALLERS, TOKENS, PAUSE_SECONDS = 2, 12, 0.05
METHOD = f"""
    {LONG_CALLERS} callers send the long call without a break. A third sends in turn a sentence of
    {TOKENS} tokens and an `add` of 16 numbers, with random pauses of {PAUSE_SECONDS * 1000:.0f} ms
    on average, and no priority. The sentence goes to the same model, or beside ResNet-50 to MiniLM.
    Times are round trips in milliseconds, and a share is of one long call on an idle server. The
    loss is in the long callers' throughput, against rounds without the third caller.
"""
ALONE, UNDISTURBED, DISTURBED = "one alone", "undisturbed", "disturbed"
GOALS, MOST_LOST = {"Sentence": 0.1, "add": 0.02}, 0.1
TURN_SECONDS, MOST_ROUNDS = 1, 5
MILLISECOND = 1000


@dataclass(frozen=True)
class Workload:
    model: Model
    shape: tuple[int, int]
    sentence_model: Model
    has_goals: bool = False


WORKLOADS = {
    "minilm 32x128": Workload(MODELS["minilm"], (32, 128), MODELS["minilm"], has_goals=True),
    "tagger 32x128": Workload(MODELS["tagger"], (32, 128), MODELS["tagger"]),
    "resnet50 8x224x224": Workload(MODELS["resnet50"], (8, 224), MODELS["minilm"]),
}


class Call(NamedTuple):
    timed: Timed
    wanted: np.ndarray

    def checked(self) -> float:
        took, answer = self.timed()
        check_model("preemption", answer, self.wanted)
        return took


def run(bench: Bench) -> Section | None:
    if not (selected := {row: each for row, each in WORKLOADS.items() if bench.selects(row)}):
        return None
    for model in {m for each in selected.values() for m in (each.model, each.sentence_model)}:
        (bench.scratch / model.name).symlink_to(model.file().parent)
    peer, server = bench.worker("onnxruntime"), bench.serve("--models", bench.scratch)
    found = [_measure(bench, peer, server, row, each) for row, each in selected.items()]
    targets = [target for _, targets in found for target in targets]
    return Section("Short calls beside long work", METHOD, [[row for row, _ in found]], targets)


def _measure(
    bench: Bench, peer: Worker, server: Server, row: str, workload: Workload
) -> tuple[Row, list[Target]]:
    def call_of(model: Model, *shape: int) -> Call:
        (wanted,) = right_answers(bench, peer, model, [inputs := model.inputs(*shape)])
        return Call(round_trip(server, model.name, inputs), wanted)

    x = np.arange(16, dtype=np.float32)
    long = call_of(workload.model, *workload.shape)
    short = {
        "Sentence": call_of(workload.sentence_model, 1, TOKENS),
        "add": Call(stopwatch(lambda: server.client.add(x, x).out), x + x),
    }
    for call in long, *short.values():
        call.checked()
    waits: dict[str, list[float]] = {name: [] for name in short}
    turns = {
        ALONE: lambda _: [long.checked()],
        UNDISTURBED: partial(_turn, long, {}, waits),
        DISTURBED: partial(_turn, long, short, waits),
    }
    contenders = {name: Contender(turn, (server,)) for name, turn in turns.items()}
    series = bench.compare(row, contenders, TURN_SECONDS, MOST_ROUNDS)
    cells, targets = _findings(row, series, waits)
    return cells, targets if workload.has_goals else []


def _turn(
    long: Call, short: Mapping[str, Call], waits: dict[str, list[float]], seconds: float
) -> list[float]:
    """The time for each long call completed. The short calls' times are added to `waits`."""
    start, unsent = time.perf_counter(), set(short)

    def long_caller() -> tuple[list[np.ndarray], float]:
        answers = [long.timed()[1]]
        while time.perf_counter() < start + seconds or unsent:
            answers.append(long.timed()[1])
        return answers, time.perf_counter()

    with ThreadPoolExecutor(LONG_CALLERS) as pool:
        callers = [pool.submit(long_caller) for _ in range(LONG_CALLERS)]
        try:
            for name, call in cycle(short.items()):
                time.sleep(random.uniform(0, 2 * PAUSE_SECONDS))
                if not (busy := sum(not caller.done() for caller in callers)):
                    break
                took = call.checked()
                unsent.discard(name)
                if busy == LONG_CALLERS:
                    waits[name].append(took)
        finally:
            unsent.clear()
    answers = [answer for caller in callers for answer in caller.result()[0]]
    for answer in answers:
        check_model("preemption", answer, long.wanted)
    return [(max(caller.result()[1] for caller in callers) - start) * 1e6 / len(answers)]


def _findings(
    row: str, series: Mapping[str, Series], waits: Mapping[str, list[float]]
) -> tuple[Row, list[Target]]:
    alone = series[ALONE].median
    cells, targets = {"Long call": row, "Alone": number(alone / MILLISECOND)}, []
    for name, samples in waits.items():
        p90 = float(np.percentile(samples, 90))
        cells[f"{name}, p90"] = f"{number(p90 / MILLISECOND)} ({p90 / alone:.1%})"
        measure = f"Beside {row}: p90 against one such call, {name.lower()}"
        targets.append(share_at_most(measure, p90 / alone, GOALS[name]))
    kept = series[UNDISTURBED].over(series[DISTURBED])
    cells["Short calls"] = str(sum(map(len, waits.values())))
    cells["Loss"] = "level" if kept.is_level else f"{1 - kept:.0%}"
    targets.append(share_at_most(f"Beside {row}: what the long callers lose", 1 - kept, MOST_LOST))
    return cells, targets

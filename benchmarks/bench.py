"""What a suite works with: its processes, the rows it was asked for, and alternating rounds."""

import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from benchmarks import reference
from benchmarks.cases import Case, cases
from benchmarks.peers import Job
from benchmarks.processes import Process
from benchmarks.server import Server
from benchmarks.timing import Series, Timed, sample
from benchmarks.worker import Worker

OURS = "kernelserve"
QUICK_SHARE = 0.3  # of a full turn
TRIAL_SECONDS = 0.1

P = TypeVar("P", bound=Process)


@dataclass(frozen=True)
class Options:
    threads: int
    rounds: int
    quick: bool
    rows: re.Pattern[str]
    baseline: str  # a git revision, or an interpreter that has kernelserve


@dataclass
class Contender:
    """`turn(seconds)` takes samples. Every process but `processes` is frozen meanwhile."""

    turn: Callable[[float], list[float]]
    processes: tuple[Process, ...] = ()
    set_up: str = ""  # that a peer was fastest in


def contender(timed: Timed, *processes: Process) -> Contender:
    return Contender(partial(sample, timed), processes)


def checked(
    name: str, timed: Timed, wanted: np.ndarray, *processes: Process, dtype: str = "float32"
) -> Contender:
    """A contender that has given the right answer, both cold and warm."""
    for _ in range(2):
        reference.check(name, timed()[1], wanted, dtype)
    return contender(timed, *processes)


class Bench(ExitStack):
    """Stops its processes and removes its scratch folder on exit."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self.versions: dict[str, str] = {}
        self.left_out = False
        self._processes: list[Process] = []

    def selects(self, row: str) -> bool:
        found = bool(self.options.rows.search(row))
        self.left_out |= not found
        return found

    def cases(self, suite: str) -> list[Case]:
        return [case for case in cases(suite) if self.selects(case.name)]

    def start(self, process: P) -> P:
        self._processes.append(self.enter_context(process))
        return process

    def new_server(self, *flags: object, env: Mapping[str, str] | None = None) -> Server:
        """For a `with` block. `serve` gives one that lasts as long as the suite."""
        return Server("--threads", self.options.threads, *flags, env=env)

    def serve(self, *flags: object, env: Mapping[str, str] | None = None) -> Server:
        return self.start(self.new_server(*flags, env=env))

    def worker(self, name: str, *packages: str, env: Mapping[str, str] | None = None) -> Worker:
        """A process in a peer's environment. The report gives the versions of `packages`."""
        worker = self.start(Worker(name, env))
        self.versions |= worker.versions(*packages)
        return worker

    def jobs(self, selected: Iterable[Case]) -> list[Job]:
        """The cases with their data, each also written to the scratch folder as an ONNX model."""
        jobs = [
            Job(case, case.arrays(), self.options.threads, self.scratch / f"{case.slug}.onnx")
            for case in selected
        ]
        with Worker("onnxruntime") as exporter:
            for job in jobs:
                exporter.call("benchmarks.peers.onnx_export:export", job)
        return jobs

    def tuned(
        self,
        variants: str,
        job: object,
        wanted: np.ndarray,
        worker: Worker,
        *servers: Process,
        check: reference.Check = reference.check,
    ) -> Contender | None:
        """A peer in its fastest set-up, or None if it cannot do the job."""
        with self.alone(worker, *servers):
            best = worker.tune(variants, job, wanted, self.scaled(TRIAL_SECONDS), check)
        return Contender(worker.sample, (worker, *servers), best) if best else None

    def compare(
        self, row: str, contenders: Mapping[str, Contender], seconds: float, most_rounds: int = 99
    ) -> dict[str, Series]:
        """Gives each contender a turn in every round. Who goes first rotates."""
        names = list(contenders)
        series = {name: Series() for name in names}
        for number in range(min(self.options.rounds, most_rounds)):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                with self.alone(*contenders[name].processes):
                    series[name].rounds.append(contenders[name].turn(self.scaled(seconds)))
        medians = ", ".join(f"{name} {series[name].median:,.0f}" for name in names)
        print(f"  {row}: {medians}", file=sys.stderr)
        return series

    def scaled(self, seconds: float) -> float:
        return seconds * (QUICK_SHARE if self.options.quick else 1)

    @contextmanager
    def alone(self, *awake: Process) -> Iterator[None]:
        with ExitStack() as stack:
            for process in self._processes:
                if process not in awake:
                    stack.enter_context(process.frozen())
            yield

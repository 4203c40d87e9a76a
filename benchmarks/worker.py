"""Runs code in a peer's environment: `Worker` is the near end, and this module's main the far."""

import importlib.metadata
import pkgutil
import statistics
import sys
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import environments, reference
from benchmarks.processes import Process
from benchmarks.timing import FEWEST_CALLS, Timed, paused, repeat, sample

# The ways in which a peer can be set up for one job. None at all means that it lacks the operator.
Variants = dict[str, Callable[[], Timed]]

# So many get a second trial, so that one burst of noise cannot cost a peer its best set-up.
FINALISTS = 3


class Worker(Process):
    def __init__(self, environment: str | Path, env: Mapping[str, str] | None = None) -> None:
        """`environment` is the name of a peer's, or an interpreter."""
        python = environments.python(environment) if isinstance(environment, str) else environment
        self._pipe, theirs = Pipe()
        with theirs:
            command = [python, "-m", __name__, theirs.fileno()]
            super().__init__(command, env, pass_fds=[theirs.fileno()])

    def call(self, function: str, *args: Any) -> Any:
        """Calls "module:function" over there."""
        return self._ask("call", function, *args)

    def tune(
        self,
        variants: str,
        job: Any,
        wanted: np.ndarray,
        seconds: float,
        check: reference.Check = reference.check,
    ) -> str | None:
        """Checks and times each of `variants(job)`, keeps the fastest and returns its name."""
        return self._ask("tune", variants, job, wanted, seconds, check)

    def sample(self, seconds: float, pause: float = 0) -> list[float]:
        """Times the variant that was kept, sleeping for `pause` seconds before each call."""
        return self._ask("sample", seconds, pause)

    def versions(self, *packages: str) -> dict[str, str]:
        return self._ask("versions", *packages)

    def _ask(self, *request: Any) -> Any:
        try:
            self._pipe.send(request)
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self.failure("failed") from None


class _FarEnd:
    _fastest: Timed | None = None

    def call(self, function: str, *args: Any) -> Any:
        return pkgutil.resolve_name(function)(*args)

    def tune(
        self, function: str, job: Any, wanted: np.ndarray, seconds: float, check: reference.Check
    ) -> str | None:
        # One variant lives at a time, since each may have a pool of spinning threads.
        self._fastest = None
        variants: Variants = self.call(function, job)

        def trial(name: str) -> float:
            timed = variants[name]()
            check(f"{function} ({name})", timed()[1], wanted)
            return statistics.median(repeat(timed, seconds, FEWEST_CALLS))

        if not variants:
            return None
        first = sorted((trial(name), name) for name in variants)[:FINALISTS]
        _, best = min(*first, *((trial(name), name) for _, name in first))
        self._fastest = variants[best]()
        return best

    def sample(self, seconds: float, pause: float) -> list[float]:
        assert self._fastest is not None
        return sample(paused(self._fastest, pause) if pause else self._fastest, seconds)

    def versions(self, *packages: str) -> dict[str, str]:
        return {package: importlib.metadata.version(package) for package in packages}


def _serve(pipe: Connection) -> None:
    far_end = _FarEnd()
    while True:
        method, *args = pipe.recv()
        pipe.send(getattr(far_end, method)(*args))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))

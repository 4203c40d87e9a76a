"""Taking samples, and summing them up. All times are in microseconds."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Makes one call, and returns the time it took and its result.
Timed = Callable[[], tuple[float, Any]]

WARM_UP_SHARE = 0.25
FEWEST_CALLS = 2


def stopwatch(call: Callable[[], Any]) -> Timed:
    def timed() -> tuple[float, Any]:
        start = time.perf_counter()
        result = call()
        return (time.perf_counter() - start) * 1e6, result

    return timed


def paused(timed: Timed, seconds: float) -> Timed:
    def after_a_pause() -> tuple[float, Any]:
        time.sleep(seconds)
        return timed()

    return after_a_pause


def time_between(timed: Timed) -> Timed:
    """Times the part of each call that `timed` leaves out."""
    whole = stopwatch(timed)

    def rest() -> tuple[float, Any]:
        total, (counted, result) = whole()
        return total - counted, result

    return rest


def sample(timed: Timed, seconds: float) -> list[float]:
    """One turn: call for `seconds`, once threads and caches have been woken by untimed calls."""
    _repeat(timed, seconds * WARM_UP_SHARE, 1)
    return _repeat(timed, seconds, FEWEST_CALLS)


def _repeat(timed: Timed, seconds: float, fewest: int) -> list[float]:
    end = time.perf_counter() + seconds
    times: list[float] = []
    while len(times) < fewest or time.perf_counter() < end:
        times.append(timed()[0])
    return times


@dataclass
class Series:
    """One contender's samples, round by round."""

    rounds: list[list[float]] = field(default_factory=list)

    @property
    def samples(self) -> np.ndarray:
        return np.concatenate(self.rounds)

    @property
    def median(self) -> float:
        return float(np.median(self.samples))

    @property
    def p99(self) -> float:
        return float(np.percentile(self.samples, 99))

    @property
    def spread(self) -> float:
        """The range of the rounds' medians, as a share of the median."""
        return float(np.ptp([np.median(samples) for samples in self.rounds])) / self.median

"""Taking samples, and summing them up. All times are in microseconds."""

import math
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

# Makes one call, and returns the time it took and its result.
Timed = Callable[[], tuple[float, Any]]

WARM_UP_SHARE = 0.25
FEWEST_CALLS = 2
# Two copies of one server differ by about this much, however steady their rounds are.
LEAST_NOISE = 0.03
MOST_LEVEL = 0.15  # a larger difference is not called level, however noisy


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
    repeat(timed, seconds * WARM_UP_SHARE, 1)
    return repeat(timed, seconds, FEWEST_CALLS)


def repeat(timed: Timed, seconds: float, fewest: int) -> list[float]:
    end = time.perf_counter() + seconds
    times: list[float] = []
    while len(times) < fewest or time.perf_counter() < end:
        times.append(timed()[0])
    return times


class Ratio(float):
    """A ratio of times, with the standard error of its logarithm."""

    def __new__(cls, value: float, error: float = 0) -> Self:
        ratio = super().__new__(cls, value)
        ratio.error = error
        return ratio

    @property
    def is_within_noise(self) -> bool:
        return abs(math.log(self)) <= max(2 * self.error, LEAST_NOISE)

    @property
    def is_level(self) -> bool:
        return self.is_within_noise and abs(math.log(self)) <= MOST_LEVEL


def geometric_mean(ratios: Collection[Ratio]) -> Ratio:
    error = math.hypot(*(ratio.error for ratio in ratios)) / len(ratios)
    return Ratio(statistics.geometric_mean(ratios), error)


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
        return float(np.ptp(self._medians)) / self.median

    def over(self, other: Self) -> Ratio:
        """This time over the other: the median of the ratios within each round."""
        logs = np.log(self._medians / other._medians)
        middle = np.median(logs)
        # The median's standard error, from a deviation that one disturbed round does not move.
        error = 1.253 * 1.483 * np.median(np.abs(logs - middle)) / math.sqrt(len(logs))
        return Ratio(math.exp(middle), float(error))

    @property
    def _medians(self) -> np.ndarray:
        return np.array([np.median(samples) for samples in self.rounds])

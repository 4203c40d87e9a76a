"""What the scheduler needs to know about a piece of work."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from kernelserve._native import Cancellation
from kernelserve.messages import Caller

T = TypeVar("T")

EVERY_VARIABLE = "*"


class Holds(NamedTuple):
    """The variables that a job keeps from start to end. Readers share; a writer is alone."""

    reads: Set[str] = frozenset()
    writes: Set[str] = frozenset()

    @classmethod
    def of_writer(cls, caller: Caller, reads: Set[str], writes: Set[str]) -> Holds:
        """It holds its idempotency key too, so that a retry finds the first attempt's record."""
        key = caller.idempotency_key
        return cls(reads, {*writes, f"key:{key}"} if key else writes)

    def conflicts(self, other: Holds) -> bool:
        return self._disturbs(other) or other._disturbs(self)

    def _disturbs(self, other: Holds) -> bool:
        return bool(self.writes) and not (
            EVERY_VARIABLE not in other.reads
            and self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
        )


NO_HOLDS = Holds()


class Company(NamedTuple):
    """Waiting jobs with equal keys may run as a group, up to this much work in all."""

    key: Hashable
    most_work: float


class Job(Generic[T]):
    __slots__ = ("caller", "memory", "work")

    needs_lane: ClassVar[bool] = True  # whether it runs kernels, and so can pause

    def __init__(self, caller: Caller, work: float, memory: int = 0) -> None:
        self.caller = caller
        self.work = work
        self.memory = memory

    def holds(self) -> Holds:
        return NO_HOLDS

    def company(self) -> Company | None:
        return None

    def admit(self) -> None:
        """Called as the job's turn comes. It may refuse the job."""

    def run(self, stop: Cancellation | None) -> T:
        raise NotImplementedError

    def run_group(self, jobs: Sequence[tuple[Any, Cancellation | None]]) -> list[T | Exception]:
        """How each of the jobs ended. This one is among them."""
        raise NotImplementedError


class Task(Job[T]):
    """A job that is just a function."""

    __slots__ = ("_function", "_holds")

    needs_lane = False

    def __init__(
        self, function: Callable[[], T], caller: Caller, work: float, holds: Holds = NO_HOLDS
    ) -> None:
        super().__init__(caller, work)
        self._function = function
        self._holds = holds

    def holds(self) -> Holds:
        return self._holds

    def run(self, stop: Cancellation | None) -> T:
        return self._function()

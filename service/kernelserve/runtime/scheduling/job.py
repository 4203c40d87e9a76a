"""What the scheduler needs to know about a piece of work."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from kernelserve._native import Cancellation, Cancelled
from kernelserve.interruption import Interrupted, interruptible
from kernelserve.messages import Caller

T = TypeVar("T")

EVERY_VARIABLE = "*"


class LockSet(NamedTuple):
    """What a job locks from start to end, such as variables by their names. Readers share a lock,
    and a writer has it alone."""

    reads: Set[Hashable] = frozenset()
    writes: Set[Hashable] = frozenset()
    # Whether the jobs that waited for these locks then go to the back of the queue, so that a
    # backlog behind one lock does not keep a thread from everyone else.
    takes_turns: bool = False

    @classmethod
    def of_writer(cls, caller: Caller, reads: Set[str], writes: Set[str]) -> LockSet:
        """It locks its idempotency key too, so that a retry finds the first attempt's record."""
        key = caller.idempotency_key
        return cls(reads, {*writes, f"key:{key}"} if key else writes)

    def conflicts(self, other: LockSet) -> bool:
        return self._disturbs(other) or other._disturbs(self)

    def _disturbs(self, other: LockSet) -> bool:
        return bool(self.writes) and not (
            EVERY_VARIABLE not in other.reads
            and self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
        )


NO_LOCKS = LockSet()


class BatchKey(NamedTuple):
    """Waiting jobs with the same `weight` may run as one batch, of up to this much work in all."""

    weight: Hashable
    most_work: float


class Job(Generic[T]):
    __slots__ = ("caller", "memory", "reply_bytes", "work")

    needs_lane: ClassVar[bool] = True  # whether it runs kernels, and so can be preempted

    def __init__(self, caller: Caller, work: float, memory: int = 0, reply_bytes: int = 0) -> None:
        self.caller = caller
        self.work = work
        self.memory = memory
        self.reply_bytes = reply_bytes

    def locks(self) -> LockSet:
        return NO_LOCKS

    def batch_key(self) -> BatchKey | None:
        return None

    def admit(self) -> None:
        """Called as the job's turn comes. It is refused if there is no room for its reply."""
        if self.reply_bytes:
            self.caller.reserve(self.reply_bytes)

    def run(self, stop: Cancellation | None) -> T:
        raise NotImplementedError

    def run_batch(self, jobs: Sequence[tuple[Any, Cancellation | None]]) -> list[T | Exception]:
        """How each of the jobs ended. This one is among them."""
        raise NotImplementedError


class Task(Job[T]):
    """A job that is a function. If its caller goes, it stops at its next `check_interrupted`."""

    __slots__ = ("_function", "_locks")

    needs_lane = False

    def __init__(
        self, function: Callable[[], T], caller: Caller, work: float, locks: LockSet = NO_LOCKS
    ) -> None:
        super().__init__(caller, work)
        self._function = function
        self._locks = locks

    def locks(self) -> LockSet:
        return self._locks

    def run(self, stop: Cancellation | None) -> T:
        try:
            with interruptible(stop.is_requested if stop else bool):
                return self._function()
        except Interrupted:
            pass
        raise Cancelled  # outside the handler, so that no traceback keeps what the work had made

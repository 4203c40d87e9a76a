"""Gives jobs their turn, one at a time.

Kernels, variable updates and snapshots all take turns here. That is why an update is never lost,
and why nobody sees half of one.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from kernelserve import _native
from kernelserve.errors import ServiceError

from .messages import Caller

T = TypeVar("T")

# Handing a job to the compute thread and back takes two wake-ups, as long as many a kernel.
# Work up to about 2 ms is therefore done on the event loop, if nothing else is under way.
_SHORT_WORK = 3e8
# Below about 20 µs, it is not even worth looking for other callers to merge with.
_TINY_WORK = 2e6
_LARGEST_BATCH = 64


class Job(Generic[T]):
    __slots__ = ("caller", "future", "work")

    future: asyncio.Future[T]

    def __init__(self, caller: Caller, work: float) -> None:
        self.caller = caller
        self.work = work

    def run(self) -> T:
        raise NotImplementedError

    def batch_key(self) -> Hashable | None:
        """Waiting jobs with equal keys are offered to `run_batch`."""
        return None

    def run_batch(self, jobs: Sequence[Any]) -> list[T] | None:
        """A result for each job, or None if they must run one by one after all."""
        return None


class Task(Job[T]):
    """A job that is just a function."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[[], T], caller: Caller, work: float) -> None:
        super().__init__(caller, work)
        self._function = function

    def run(self) -> T:
        return self._function()


class Scheduler:
    def __init__(self, max_queue: int, *, batching: bool) -> None:
        self._max_queue = max_queue
        self._batching = batching
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Job[Any]] = deque()
        self._changed = threading.Condition()
        # These two belong to the event loop.
        self._unfinished = 0  # jobs handed to the compute thread
        self._arriving = 0  # short jobs that are looking for company
        threading.Thread(target=self._serve, name="compute", daemon=True).start()

    @property
    def depth(self) -> int:
        return len(self._queue)

    async def run(self, job: Job[T], *, bounded: bool = True) -> T:
        if job.work <= _SHORT_WORK and not self._unfinished:
            if job.work > _TINY_WORK:
                await self._let_others_arrive()
            if not self._unfinished and not self._arriving:
                _check_wanted(job.caller)
                return job.run()

        if bounded and self.depth >= self._max_queue and not self._drop_unwanted():
            message = f"{self.depth} requests are already waiting (max_queue). Try again shortly."
            raise ServiceError("queue_full", message)
        job.future = self._loop.create_future()
        self._unfinished += 1
        with self._changed:
            self._queue.append(job)
            self._changed.notify()
        return await self._outcome(job)

    async def _let_others_arrive(self) -> None:
        """Lets the requests that have already been read get this far. It waits for no new one."""
        self._arriving += 1
        try:
            await asyncio.sleep(0)
        finally:
            self._arriving -= 1

    async def _outcome(self, job: Job[T]) -> T:
        if job.caller.deadline is None:
            return await job.future
        # The caller hears of a passed deadline at once, not when the job ahead has finished.
        delay = job.caller.deadline - time.perf_counter()
        timer = self._loop.call_later(max(delay, 0) + 0.001, self._drop_unwanted)
        try:
            return await job.future
        finally:
            timer.cancel()

    def _drop_unwanted(self) -> bool:
        with self._changed:
            dropped = [(job, error) for job in self._queue if (error := _unwanted(job.caller))]
            for job, _ in dropped:
                self._queue.remove(job)
        self._settle(dropped)
        return bool(dropped)

    def _serve(self) -> None:
        _native.keep_workers_away()
        while True:
            outcomes = self._run_all(self._take())
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._settle, outcomes)
            del outcomes  # or the buffers would stay until the next job

    def _take(self) -> list[Job[Any]]:
        """The oldest job, and those waiting that may run with it."""
        with self._changed:
            self._changed.wait_for(self._queue.__len__)
            jobs = [self._queue.popleft()]
            if self._batching and self._queue and (key := jobs[0].batch_key()) is not None:
                jobs += [job for job in self._queue if job.batch_key() == key][: _LARGEST_BATCH - 1]
                for job in jobs[1:]:
                    self._queue.remove(job)
        return jobs

    def _run_all(self, jobs: list[Job[Any]]) -> list[tuple[Job[Any], Any]]:
        outcomes: dict[Job[Any], Any] = {job: _unwanted(job.caller) for job in jobs}
        wanted = [job for job in jobs if outcomes[job] is None]
        results = _attempt(wanted[0].run_batch, wanted) if len(wanted) > 1 else None
        if not isinstance(results, list):  # then each caller gets its own result, or its own error
            results = [_attempt(job.run) for job in wanted]
        outcomes.update(zip(wanted, results, strict=True))
        return list(outcomes.items())

    def _settle(self, outcomes: Sequence[tuple[Job[Any], Any]]) -> None:
        self._unfinished -= len(outcomes)
        for job, outcome in outcomes:
            if job.future.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)


def _attempt(function: Callable[..., T], *arguments: Any) -> T | Exception:
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _unwanted(caller: Caller) -> ServiceError | None:
    if caller.deadline is not None and time.perf_counter() > caller.deadline:
        return ServiceError("deadline_exceeded", "the deadline passed before the work could start")
    if caller.gone is not None and caller.gone():
        return ServiceError("caller_gone", "the caller left before the work could start")
    return None


def _check_wanted(caller: Caller) -> None:
    if error := _unwanted(caller):
        raise error

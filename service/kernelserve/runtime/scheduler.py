"""Gives jobs their turn, one at a time.

Kernels, variable updates and snapshots all take turns here. That is why an update is never lost,
and why nobody sees half of one.
"""

from __future__ import annotations

import asyncio
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from kernelserve import _native
from kernelserve._native import Cancellation
from kernelserve.errors import ServiceError
from kernelserve.messages import Caller

T = TypeVar("T")

_log = logging.getLogger(__name__)

# Handing a job to the compute thread and back takes two wake-ups, as long as many a kernel.
# Work up to about 2 ms is therefore done on the event loop, if nothing else is under way.
_SHORT_WORK = 3e8
# Below about 20 µs, it is not even worth looking for other callers to merge with.
_TINY_WORK = 2e6
_LARGEST_BATCH = 64
# While the compute thread is busy, deadlines and callers are checked this often.
_WATCH_SECONDS = 0.01


class Job(Generic[T]):
    __slots__ = ("caller", "future", "work")

    future: asyncio.Future[T]

    def __init__(self, caller: Caller, work: float) -> None:
        self.caller = caller
        self.work = work

    def admit(self) -> None:
        """Called as the job's turn comes. It may refuse the job."""

    def run(self, stop: Cancellation | None) -> T:
        raise NotImplementedError

    def batch_key(self) -> Hashable | None:
        """Waiting jobs with equal keys are offered to `run_batch`."""
        return None

    def run_batch(self, jobs: Sequence[Any], stop: Cancellation) -> list[T]:
        """A result for each job. If it fails, they run one by one."""
        raise NotImplementedError


class Task(Job[T]):
    """A job that is just a function."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[[], T], caller: Caller, work: float) -> None:
        super().__init__(caller, work)
        self._function = function

    def run(self, stop: Cancellation | None) -> T:
        return self._function()


class Scheduler:
    def __init__(self, max_queue: int, *, batching: bool = False, name: str = "compute") -> None:
        self.failed_merges = 0
        self._max_queue = max_queue
        self._batching = batching
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Job[Any]] = deque()
        self._changed = threading.Condition()
        self._running: tuple[Sequence[Job[Any]], Cancellation] = ((), Cancellation())
        # These belong to the event loop.
        self._watching = False
        self._unfinished = 0  # jobs handed to the compute thread
        self._arriving = 0  # short jobs that are looking for company
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    @property
    def depth(self) -> int:
        return len(self._queue)

    async def run(self, job: Job[T], *, bounded: bool = True) -> T:
        if job.work <= _SHORT_WORK and not self._unfinished:
            if job.work > _TINY_WORK:
                await self._let_others_arrive()
            if not self._unfinished and not self._arriving:
                if error := _unwanted(job.caller):
                    raise error
                job.admit()
                return job.run(None)

        if bounded and self.depth >= self._max_queue and not self._drop_unwanted():
            message = f"{self.depth} requests are already waiting (max_queue). Try again shortly."
            raise ServiceError("queue_full", message)
        job.future = self._loop.create_future()
        self._unfinished += 1
        with self._changed:
            self._queue.append(job)
            self._changed.notify()
        if not self._watching:
            self._watch_later()
        return await job.future

    async def idle(self) -> None:
        """Returns once the jobs that are here now have had their turn."""
        await self.run(Task(lambda: None, Caller(), math.inf), bounded=False)

    async def _let_others_arrive(self) -> None:
        """Lets the requests that have already been read get this far. It waits for no new one."""
        self._arriving += 1
        try:
            await asyncio.sleep(0)
        finally:
            self._arriving -= 1

    def _watch_later(self) -> None:
        self._watching = True
        self._loop.call_later(_WATCH_SECONDS, self._watch)

    def _watch(self) -> None:
        """So a caller hears of a passed deadline at once, and one that has gone holds nobody up."""
        self._watching = False
        if self._unfinished:
            self._watch_later()
            self._drop_unwanted()
            jobs, stop = self._running
            if jobs and all(job.future.cancelled() or _is_gone(job.caller) for job in jobs):
                stop.request()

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
            with self._changed:
                self._changed.wait_for(self._queue.__len__)
                jobs = [self._queue.popleft()]
            try:
                self._add_company(jobs)
                outcomes = self._run_all(jobs)
            except Exception as error:  # a bug, or no memory: its callers hear, and we go on
                outcomes = [(job, error) for job in jobs]
            self._running = ((), self._running[1])
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._settle, outcomes)
            del jobs, outcomes  # or the buffers would stay until the next job

    def _add_company(self, jobs: list[Job[Any]]) -> None:
        """Takes from the queue the jobs that may run with the first."""
        if not (self._batching and self._queue) or (key := jobs[0].batch_key()) is None:
            return
        with self._changed:
            jobs += [job for job in self._queue if job.batch_key() == key][: _LARGEST_BATCH - 1]
            for job in jobs[1:]:
                self._queue.remove(job)

    def _run_all(self, jobs: list[Job[Any]]) -> list[tuple[Job[Any], Any]]:
        outcomes: dict[Job[Any], Any] = {
            job: _unwanted(job.caller) or _attempt(job.admit) for job in jobs
        }
        wanted = [job for job in jobs if outcomes[job] is None]
        results = self._run_merged(wanted) if len(wanted) > 1 else None
        if results is None:  # then each caller gets its own result, or its own error
            results = [_attempt(job.run, self._start([job])) for job in wanted]
        outcomes.update(zip(wanted, results, strict=True))
        return list(outcomes.items())

    def _run_merged(self, jobs: list[Job[Any]]) -> list[Any] | None:
        try:
            return jobs[0].run_batch(jobs, self._start(jobs))
        except _native.Cancelled:
            return [_stopped() for _ in jobs]
        except Exception as error:
            self.failed_merges += 1
            _log.warning(
                "a batch failed, so its calls run one by one",
                exc_info=not isinstance(error, ServiceError),
                extra={"fields": {"calls": len(jobs), "error": str(error)[:500]}},
            )
            return None

    def _start(self, jobs: Sequence[Job[Any]]) -> Cancellation:
        self._running = jobs, Cancellation()
        return self._running[1]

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
    except _native.Cancelled:
        return _stopped()
    except Exception as error:
        return error


def _stopped() -> ServiceError:
    return ServiceError("caller_gone", "the caller left, so the work was stopped")


def _is_gone(caller: Caller) -> bool:
    return caller.gone is not None and caller.gone()


def _unwanted(caller: Caller) -> ServiceError | None:
    if caller.deadline is not None and time.perf_counter() > caller.deadline:
        return ServiceError("deadline_exceeded", "the deadline passed before the work could start")
    if _is_gone(caller):
        return ServiceError("caller_gone", "the caller left before the work could start")
    return None

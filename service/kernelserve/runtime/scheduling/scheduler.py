"""Runs jobs on threads, in the order that the queue gives, and answers those who wait for them.

Each lane has a thread that leads it. To preempt a job, that thread pauses its plan and runs the
other job further up its own stack. Other threads do the jobs that run no kernels.
"""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.messages import Caller

from .job import NO_LOCKS, Job
from .queue import SHORT_WORK, Queue, Ticket, Turn

T = TypeVar("T")
_Outcomes = Sequence[tuple[Ticket, Any]]

# Below about 20 µs, a job is not worth batching, and holds nobody up.
_TINY_WORK = 2e6
_MOST_NESTED_TURNS = 4
# While there is work, deadlines, callers and pauses are checked this often.
_WATCH_SECONDS = 0.01


class _Worker:
    def __init__(self, lock: threading.Lock) -> None:
        self.leader: _native.Leader | None = None  # if it has a lane
        self.wanted = threading.Condition(lock)
        self.turns: list[Turn] = []  # all but the last are paused


class Scheduler:
    def __init__(
        self, name: str, max_queue: int, *, threads: int = 1, lanes: int = 0, batches: bool = False
    ) -> None:
        self._max_queue = max_queue
        self._batches = batches
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._queue = Queue(math.inf)
        self._lanes = [_Worker(self._lock) for _ in range(lanes)]
        self._others = [_Worker(self._lock) for _ in range(threads)]
        # These belong to the event loop.
        self._watching = False
        self._unfinished: set[Ticket] = set()
        self._drained = asyncio.Event()
        self._arriving = 0  # short jobs that are looking for a batch

        for number, lane in enumerate(self._lanes):
            lane.leader = _native.Leader(number, partial(self._on_pause, lane))
            self._start_thread(lane, f"lane {number}")
        for worker in self._others:
            self._start_thread(worker, name)

    @property
    def depth(self) -> int:
        return len(self._queue.waiting)

    def limit_memory(self, nbytes: int) -> None:
        self._queue.max_memory = nbytes

    async def run(self, job: Job[T], *, bounded: bool = True) -> T:
        # Handing a job to a thread and back takes two wake-ups, as long as many a kernel.
        if job.work <= _TINY_WORK:
            runs_here = not self._unfinished or self._is_free(job)
        else:
            runs_here = job.work <= SHORT_WORK and not self._unfinished and await self._is_alone()
        if runs_here:
            if error := unwanted(job.caller):
                raise error
            job.admit()
            return job.run(None)

        if bounded and self.depth >= self._max_queue and not self._drop_unwanted():
            message = f"{self.depth} requests are already waiting (max_queue). Try again shortly."
            raise ServiceError("queue_full", message)
        future: asyncio.Future[T] = self._loop.create_future()
        ticket = Ticket(job, future, job.batch_key() if self._batches else None)
        self._unfinished.add(ticket)
        with self._lock:
            self._queue.add(ticket)
            self._dispatch()
        if not self._watching:
            self._watch_later()
        return await future

    async def idle(self) -> None:
        while self._unfinished:
            self._drained.clear()
            await self._drained.wait()

    # On the event loop.

    def _is_free(self, job: Job[Any]) -> bool:
        locks = job.locks()
        return locks is NO_LOCKS or not any(locks.conflicts(t.locks) for t in self._unfinished)

    async def _is_alone(self) -> bool:
        """Lets the requests that have already been read get this far. It waits for no new one."""
        self._arriving += 1
        try:
            await asyncio.sleep(0)
        finally:
            self._arriving -= 1
        return not self._unfinished and not self._arriving

    def _watch_later(self) -> None:
        self._watching = True
        self._loop.call_later(_WATCH_SECONDS, self._watch)

    def _watch(self) -> None:
        """Refuses the waiting jobs whose deadlines have passed, and stops those whose callers have
        gone."""
        self._watching = False
        if self._unfinished:
            self._watch_later()
            self._drop_unwanted()
            for ticket in self._unfinished:
                if ticket.future.cancelled() or _is_gone(ticket.job.caller):
                    ticket.stop.request()

    def _drop_unwanted(self) -> bool:
        with self._lock:
            waiting = self._queue.waiting
            dropped = [(each, error) for each in waiting if (error := unwanted(each.job.caller))]
            for ticket, _ in dropped:
                waiting.remove(ticket)
            self._dispatch()
        self._settle(dropped)
        return bool(dropped)

    def _settle(self, outcomes: _Outcomes) -> None:
        for ticket, outcome in outcomes:
            self._unfinished.remove(ticket)
            if ticket.future.cancelled():
                continue
            if isinstance(outcome, _native.Cancelled):
                outcome = ServiceError("caller_gone", "the caller left, so the work was stopped")
            if isinstance(outcome, Exception):
                ticket.future.set_exception(outcome)
            else:
                ticket.future.set_result(outcome)
        if not self._unfinished:
            self._drained.set()

    # Under the lock, on any thread.

    def _dispatch(self) -> None:
        """Wakes whoever can start a job, or else pauses a plan that one may preempt."""
        queue = self._queue
        if not queue.waiting:
            return
        other = next((each for each in self._others if not each.turns), None)
        if other and queue.first(needs_lane=False):
            other.wanted.notify()
        if (idle := self._idle_lanes()) and queue.first(needs_lane=True):
            idle[0].wanted.notify()
            return
        for lane in self._lanes:
            if lane.leader and self._preemptor(lane):
                lane.leader.request_pause()
                return

    def _idle_lanes(self) -> list[_Worker]:
        return [lane for lane in self._lanes if not lane.turns]

    def _preemptor(self, lane: _Worker) -> Ticket | None:
        can_pause = 0 < len(lane.turns) < _MOST_NESTED_TURNS
        return self._queue.preemptor(lane.turns[-1]) if can_pause else None

    def _begin(self, worker: _Worker, turn: Turn) -> None:
        worker.turns.append(turn)
        self._dispatch()

    # On a worker's thread.

    def _start_thread(self, worker: _Worker, name: str) -> None:
        threading.Thread(target=self._serve, args=(worker,), name=name, daemon=True).start()

    def _serve(self, worker: _Worker) -> None:
        if worker.leader:
            worker.leader.attach()
        while True:
            self._await_turn(worker)
            self._take_turn(worker)

    def _await_turn(self, worker: _Worker) -> None:
        with self._lock:
            while not (first := self._queue.first(needs_lane=worker.leader is not None)):
                worker.wanted.wait()
            self._begin(worker, self._queue.start(first, idle_lanes=len(self._idle_lanes()) or 1))

    def _on_pause(self, lane: _Worker) -> None:
        since = perf_counter()
        with self._lock:
            if not (first := self._preemptor(lane)):
                return
            self._begin(lane, self._queue.start(first, paused=lane.turns[-1]))
        self._take_turn(lane, since)

    def _take_turn(self, worker: _Worker, paused_since: float = 0) -> None:
        turn = worker.turns[-1]
        try:
            outcomes = _run_all(turn.tickets)
        except Exception as error:  # a bug, or no memory: its callers hear, and we go on
            outcomes = [(ticket, error) for ticket in turn.tickets]
        with self._lock:
            self._queue.end(worker.turns.pop())
            if worker.turns:
                worker.turns[-1].was_paused(turn, paused_since)
            self._dispatch()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._settle, outcomes)


def _run_all(tickets: list[Ticket]) -> _Outcomes:
    outcomes: dict[Ticket, Any] = {
        ticket: _refusal(ticket.job.caller, ticket.stop.is_requested())
        or _attempt(ticket.job.admit)
        for ticket in tickets
    }
    wanted = [ticket for ticket in tickets if outcomes[ticket] is None]
    if len(wanted) > 1:
        results = wanted[0].job.run_batch([(ticket.job, ticket.stop) for ticket in wanted])
    else:
        results = [_attempt(ticket.job.run, ticket.stop) for ticket in wanted]
    outcomes.update(zip(wanted, results, strict=True))
    return list(outcomes.items())


def _attempt(function: Callable[..., T], *arguments: Any) -> T | Exception:
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _is_gone(caller: Caller) -> bool:
    return caller.gone is not None and caller.gone()


def unwanted(caller: Caller) -> ServiceError | None:
    return _refusal(caller, _is_gone(caller))


def _refusal(caller: Caller, is_gone: bool) -> ServiceError | None:
    if caller.is_late:
        return ServiceError("deadline_exceeded", "the deadline passed before the work could start")
    if is_gone:
        return ServiceError("caller_gone", "the caller left before the work could start")
    return None

"""Decides who runs next, with whom, and who may preempt. It has no threads, and takes no lock."""

from __future__ import annotations

import asyncio
import math
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from kernelserve._native import Cancellation

from .job import NO_LOCKS, BatchKey, Job, LockSet

# About 3 ms. Less is not worth pausing, nor the 0.2 ms of handing it to another thread.
SHORT_WORK = 6e8
# Work that differs by more than this factor preempts, and work that differs by less is batched.
_MUCH = 8
_LARGEST_BATCH = 64
_USUAL_PRIORITY = 2
# Doubling a call's priority number is like arriving this much later, so every call's turn comes.
_PRIORITY_SECONDS = 2.0


class Ticket:
    """A job's place in the queue."""

    __slots__ = ("batch_key", "future", "job", "locks", "priority", "rank", "stop")

    def __init__(
        self, job: Job[Any], future: asyncio.Future[Any], batch_key: BatchKey | None
    ) -> None:
        self.job = job
        self.future = future
        self.batch_key = batch_key
        self.locks = job.locks()
        self.stop = Cancellation()
        self.priority = job.caller.priority or _USUAL_PRIORITY
        self.rank = _rank(self.priority)

    def is_like(self, other: Ticket) -> bool:
        mine, theirs = self.batch_key, other.batch_key
        return mine is not None and theirs is not None and mine.weight == theirs.weight


@dataclass(slots=True, eq=False)
class Turn:
    """Jobs that run together."""

    tickets: list[Ticket]
    # Kept, since every arrival asks each waiting job whether it may preempt.
    work: float = field(init=False)
    longest: float = field(init=False)
    # After a preemption, the turn runs undisturbed for as long as it was paused. Each entry has
    # the end of that time, and the work of the job that preempted it.
    _owed: list[tuple[float, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        works = [ticket.job.work for ticket in self.tickets]
        self.work, self.longest = sum(works), max(works)

    def was_paused(self, by: Turn, since: float) -> None:
        now = perf_counter()
        self._owed = [each for each in self._owed if each[0] > now]
        self._owed.append((2 * now - since, by.longest))

    def yields_to(self, ticket: Ticket) -> bool:
        first, work = self.tickets[0], ticket.job.work
        if self.work <= SHORT_WORK or ticket.priority > first.priority:
            return False
        is_owed = bool(self._owed) and any(
            until > perf_counter() and work * _MUCH >= last for until, last in self._owed
        )
        if ticket.priority < first.priority:
            return ticket.rank < first.rank or not is_owed
        # Against a batch's total, each call would preempt its own kind, and no batch would form.
        return work * _MUCH < (self.longest if ticket.is_like(first) else self.work) and not is_owed


class Queue:
    """`max_memory` bounds all the turns that are under way, paused ones included."""

    def __init__(self, max_memory: float) -> None:
        self.max_memory = max_memory
        self.waiting: list[Ticket] = []
        self.running: list[Ticket] = []

    def add(self, ticket: Ticket) -> None:
        insort(self.waiting, ticket, key=lambda each: each.rank)

    def first(self, *, needs_lane: bool) -> Ticket | None:
        """A job that waits for memory keeps its place, or it might never find enough."""
        ticket = next((each for each in self._ready() if each.job.needs_lane == needs_lane), None)
        return ticket if ticket and ticket.job.memory <= self._free_memory() else None

    def preemptor(self, turn: Turn) -> Ticket | None:
        wanting = (each for each in self._ready() if each.job.needs_lane and turn.yields_to(each))
        return next((each for each in wanting if each.job.memory <= self._free_memory()), None)

    def start(self, first: Ticket, *, idle_lanes: int = 1, paused: Turn | None = None) -> Turn:
        """Takes `first` out, with this lane's share of the jobs that can join its batch."""
        tickets = [first]
        if first.batch_key and len(self.waiting) > 1:
            others = [
                each
                for each in self._ready()
                if each is not first
                and _suits(first, each)
                and (not paused or paused.yields_to(each))
            ]
            work, memory = first.batch_key.most_work, min(self._free_memory(), self.max_memory)
            work, memory = work - first.job.work, memory - first.job.memory
            for ticket in others[: min(len(others) // idle_lanes, _LARGEST_BATCH - 1)]:
                work, memory = work - ticket.job.work, memory - ticket.job.memory
                if work < 0 or memory < 0:
                    break
                tickets.append(ticket)
        for ticket in tickets:
            self.waiting.remove(ticket)
        self.running += tickets
        return Turn(tickets)

    def end(self, turn: Turn) -> None:
        for ticket in turn.tickets:
            self.running.remove(ticket)
            if ticket.locks.takes_turns:
                self._send_back(ticket.locks)

    def _send_back(self, locks: LockSet) -> None:
        for ticket in self.waiting:
            if ticket.locks.conflicts(locks):
                ticket.rank = _rank(ticket.priority)
        self.waiting.sort(key=lambda each: each.rank)

    def _free_memory(self) -> float:
        """Unlimited while nothing runs, since each job was checked against the limit by itself."""
        used = sum(ticket.job.memory for ticket in self.running)
        return self.max_memory - used if used else math.inf

    def _ready(self) -> Iterator[Ticket]:
        """The waiting jobs whose locks are free. Jobs that conflict keep their order."""
        ahead = [ticket.locks for ticket in self.running if ticket.locks is not NO_LOCKS]
        for ticket in self.waiting:
            if not ahead or not any(map(ticket.locks.conflicts, ahead)):
                yield ticket
            if ticket.locks is not NO_LOCKS:
                ahead.append(ticket.locks)


def _rank(priority: int) -> float:
    return perf_counter() + _PRIORITY_SECONDS * math.log2(priority)


def _suits(first: Ticket, other: Ticket) -> bool:
    least, most = sorted((first.job.work, other.job.work))
    is_near = most <= max(least * _MUCH, SHORT_WORK)
    return is_near and other.priority == first.priority and other.is_like(first)

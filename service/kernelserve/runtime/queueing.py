"""Decides who runs next, with whom, and who may overtake. It has no threads, and takes no lock."""

from __future__ import annotations

import asyncio
import math
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from kernelserve._native import Cancellation

from .jobs import NO_HOLDS, Company, Job

# About 2 ms. Less is not worth pausing, nor handing to another thread.
SHORT_WORK = 3e8
# Work that differs by more than this factor overtakes, and work that differs by less merges.
_MUCH = 8
_LARGEST_GROUP = 64
_USUAL_PRIORITY = 2
# Doubling a call's priority number is like arriving this much later, so every call's turn comes.
_PRIORITY_SECONDS = 2.0


class Ticket:
    """A job's place in the queue."""

    __slots__ = ("company", "future", "holds", "job", "priority", "rank", "stop")

    def __init__(self, job: Job[Any], future: asyncio.Future[Any], company: Company | None) -> None:
        self.job = job
        self.future = future
        self.company = company
        self.holds = job.holds()
        self.stop = Cancellation()
        self.priority = job.caller.priority or _USUAL_PRIORITY
        self.rank = perf_counter() + _PRIORITY_SECONDS * math.log2(self.priority)

    def is_like(self, other: Ticket) -> bool:
        mine, theirs = self.company, other.company
        return mine is not None and theirs is not None and mine.key == theirs.key


@dataclass(slots=True, eq=False)
class Turn:
    """Jobs that run together."""

    tickets: list[Ticket]
    # After a pause it is owed as long a time: until when, and the work of the job that overtook.
    _owed: list[tuple[float, float]] = field(default_factory=list)

    @property
    def work(self) -> float:
        return sum(ticket.job.work for ticket in self.tickets)

    @property
    def longest(self) -> float:
        return max(ticket.job.work for ticket in self.tickets)

    def was_paused(self, by: Turn, since: float) -> None:
        now = perf_counter()
        self._owed = [each for each in self._owed if each[0] > now]
        self._owed.append((2 * now - since, by.longest))

    def yields_to(self, ticket: Ticket) -> bool:
        first, work, now = self.tickets[0], ticket.job.work, perf_counter()
        if self.work <= SHORT_WORK or ticket.priority > first.priority:
            return False
        is_owed = any(until > now and work * _MUCH >= last for until, last in self._owed)
        if ticket.priority < first.priority:
            return ticket.rank < first.rank or not is_owed
        # Against a group's total, each call would overtake its own kind, and no group would form.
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
        """One that lacks memory is not passed, or it might never find enough."""
        ticket = next((each for each in self._ready() if each.job.needs_lane == needs_lane), None)
        return ticket if ticket and ticket.job.memory <= self._free_memory() else None

    def overtaker(self, turn: Turn) -> Ticket | None:
        free = self._free_memory()
        fitting = (
            each for each in self._ready() if each.job.needs_lane and each.job.memory <= free
        )
        return next(filter(turn.yields_to, fitting), None)

    def start(self, first: Ticket, *, idle_lanes: int = 1, paused: Turn | None = None) -> Turn:
        """With its share of the jobs that may run beside it."""
        turn = Turn([first])
        if first.company and len(self.waiting) > 1:
            others = [
                each
                for each in self._ready()
                if each is not first
                and _suits(first, each)
                and (not paused or paused.yields_to(each))
            ]
            work, memory = first.company.most_work, min(self._free_memory(), self.max_memory)
            work, memory = work - first.job.work, memory - first.job.memory
            for ticket in others[: min(len(others) // idle_lanes, _LARGEST_GROUP - 1)]:
                work, memory = work - ticket.job.work, memory - ticket.job.memory
                if work < 0 or memory < 0:
                    break
                turn.tickets.append(ticket)
        for ticket in turn.tickets:
            self.waiting.remove(ticket)
        self.running += turn.tickets
        return turn

    def end(self, turn: Turn) -> None:
        for ticket in turn.tickets:
            self.running.remove(ticket)

    def _free_memory(self) -> float:
        """A job that runs alone has been checked already."""
        used = sum(ticket.job.memory for ticket in self.running)
        return self.max_memory - used if used else math.inf

    def _ready(self) -> Iterator[Ticket]:
        """Those whose variables are free. Jobs that conflict keep their order."""
        ahead = [ticket.holds for ticket in self.running if ticket.holds is not NO_HOLDS]
        for ticket in self.waiting:
            if not any(map(ticket.holds.conflicts, ahead)):
                yield ticket
            if ticket.holds is not NO_HOLDS:
                ahead.append(ticket.holds)


def _suits(first: Ticket, other: Ticket) -> bool:
    least, most = sorted((first.job.work, other.job.work))
    is_near = most <= max(least * _MUCH, SHORT_WORK)
    return is_near and other.priority == first.priority and other.is_like(first)

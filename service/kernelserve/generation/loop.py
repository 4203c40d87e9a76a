"""Continuous batching: a lane takes a step for all of a model's generations at once."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, cast

import numpy as np

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.plan import Plan
from kernelserve.messages import Caller
from kernelserve.models.state import SUPPLIED, StatePorts
from kernelserve.models.stepping import LISTED, PAST_LENGTH, SAMPLING, Stepper
from kernelserve.passes.kv_cache import CACHE, PAST
from kernelserve.runtime.binding.binding import Buffer
from kernelserve.runtime.plans.invocation import refusal
from kernelserve.runtime.scheduling.job import Job
from kernelserve.runtime.scheduling.queue import SHORT_WORK
from kernelserve.runtime.scheduling.scheduler import Scheduler
from kernelserve.state.kv_cache import KvCache
from kernelserve.wire import NUMPY_DTYPES

from .generation import Generation
from .prompts import IDS

CHUNK = 128  # prompt tokens in one step, for all the callers together
# A turn that has preempted a long job gives it back the lane after this long.
_TURN_SECONDS = 0.05
_REMEMBERED_BYTES = 8 << 20
_INT64 = struct.Struct("<q")


class Masks:
    """Runs a step's first stage. In a generation its results follow from the sizes alone, so those
    of single tokens are remembered."""

    def __init__(self, stepper: Stepper, limits: Limits) -> None:
        self._stage = stepper.masks
        self._limits = limits
        self._is_pure = set(self._stage.inputs) <= set(SUPPLIED)
        self._known: dict[Hashable, dict[str, Buffer]] = {}
        self._bytes = 0

    def of(
        self, dims: Mapping[str, int], count: int, feed: Callable[[str], Buffer]
    ) -> dict[str, Buffer]:
        stage = self._stage
        key = tuple((own := stage.dims(dims)).values())
        if not stage.outputs or key in self._known:
            return self._known.get(key, {})
        plan = stage.planner.plan(own, {}, self._limits)
        try:
            outputs, *_ = plan.executable.run([*map(feed, stage.inputs), *plan.own_inputs], None)
        except _native.StepFailed as failure:
            raise refusal(plan, failure) from None
        if count > 1 or not self._is_pure or self._bytes > _REMEMBERED_BYTES:
            return dict(zip(stage.outputs, outputs, strict=True))
        self._bytes += sum(len(each) + 256 for each in outputs)
        self._known[key] = dict(zip(stage.outputs, map(bytes, outputs), strict=True))
        return self._known[key]


class Member:
    """A generation with all that a lane needs for its steps. `steps` has the dimensions and the
    plan for each number of tokens that it will take at once, and `fixed` the encoder's
    results."""

    def __init__(
        self,
        generation: Generation,
        ports: StatePorts,
        stepper: Stepper,
        masks: Masks,
        cache: KvCache,
        steps: Mapping[int, tuple[dict[str, int], Plan]],
        fixed: Mapping[str, Buffer],
    ) -> None:
        self.generation = generation
        self.cache = cache
        self.left = asyncio.get_running_loop().create_future()  # once no lane touches it any more
        self.memory = max(cast(int, plan.cost.memory) for _, plan in steps.values())
        self._ports, self._stepper, self._masks, self._steps = ports, stepper, masks, steps
        self._fixed = {**fixed, CACHE: cache.data}
        self._chunk = max(steps)
        self._ids_dtype = NUMPY_DTYPES[ports.signature.inputs[IDS]["dtype"]]

    @property
    def count(self) -> int:
        """How many tokens its next step takes."""
        return min(len(self.generation.tokens) - self.generation.seen, self._chunk)

    @property
    def plan(self) -> Plan:
        return self._steps[self.count][1]

    @property
    def work(self) -> int:
        attending = self.count * self.generation.seen * self._stepper.pair_work
        return cast(int, self.plan.cost.work) + attending

    def call(self) -> tuple[_native.Executable, list[Buffer], None]:
        generation, count = self.generation, self.count
        past, (dims, plan) = generation.seen, self._steps[count]
        feeds = dict(self._fixed)
        feeds[IDS] = np.array(generation.tokens[past : past + count], self._ids_dtype).tobytes()
        feeds[PAST] = _INT64.pack(past)
        feeds[SAMPLING], feeds[LISTED] = generation.sampling(count)

        def feed(name: str) -> Buffer:
            return (
                feeds[name]
                if name in feeds
                else self._ports.supplied(name, 1, past, count).tobytes()
            )

        feeds |= self._masks.of(dims | {PAST_LENGTH: past}, count, feed)
        return plan.executable, [*map(feed, self._stepper.step.inputs), *plan.own_inputs], None

    def commit(self, outcome: Any, microseconds: float, batch_size: int) -> None:
        generation, result = self.generation, self.generation.result
        if isinstance(outcome, Exception):
            generation.error = refusal(self.plan, outcome)
            return
        generation.advance(self.count, *_INT64.unpack(outcome[0][0]))
        self.cache.length = generation.seen
        result.compute_us += microseconds
        result.batch_size = max(result.batch_size, batch_size)


class Loop:
    """Callers join and leave between steps. Use it on the event loop."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.members: list[Member] = []
        self._scheduler = scheduler
        self._turn: _Turn | None = None
        self._driver: asyncio.Task[None] | None = None

    async def run(self, member: Member) -> None:
        """Returns when its generation has ended, or is no longer wanted."""
        self.members.append(member)
        if self._turn:
            self._turn.has_newcomers = True
        self._driver = self._driver or asyncio.create_task(self._drive())
        await member.left

    async def _drive(self) -> None:
        while self.members:
            self._turn = turn = _Turn(self.members, self._scheduler, self._notice)
            try:
                await self._scheduler.run(turn, bounded=False)
            except Exception as error:  # a bug, or no memory
                for member in turn.members:
                    member.generation.error = error
                self._notice([], turn.members)
        self._turn = self._driver = None

    def _notice(self, advanced: Sequence[Generation], left: Sequence[Member]) -> None:
        for generation in advanced:
            generation.wake()
        for member in left:
            self.members.remove(member)
            if not member.left.done():
                member.left.set_result(None)


class _Turn(Job[None]):
    """Steps, until another job or caller wants its turn."""

    __slots__ = ("_loop", "_notice", "_scheduler", "has_newcomers", "members")

    def __init__(
        self,
        members: Sequence[Member],
        scheduler: Scheduler,
        notice: Callable[[Sequence[Generation], Sequence[Member]], None],
    ) -> None:
        super().__init__(Caller(), 0, sum(member.memory for member in members))
        self.members = list(members)
        self.has_newcomers = False
        self._loop, self._scheduler, self._notice = asyncio.get_running_loop(), scheduler, notice
        self._choose()

    def run(self, stop: _native.Cancellation | None) -> None:
        until = perf_counter() + _TURN_SECONDS
        while True:
            self._step()
            must_yield = self.has_newcomers or self._scheduler.depth or perf_counter() > until
            if must_yield or not self.members:
                return

    def _choose(self) -> list[Member]:
        """All who decode, and those whose prompts fit one chunk, in the order that they came."""
        chosen, room = [], CHUNK
        for member in self.members:
            if (count := member.count) == 1 or count <= room:
                chosen.append(member)
            room -= count if count > 1 else 0
        # Never so short that it would run on the event loop. Preemption goes by one step's work.
        self.work = max(sum(member.work for member in chosen), 2 * SHORT_WORK)
        return chosen

    def _step(self) -> None:
        calls = {}
        for member in self._choose():
            try:
                if member.generation.is_wanted:
                    calls[member] = member.call()
            except ServiceError as error:
                member.generation.error = error
        outcomes, microseconds, _ = _native.run_together(list(calls.values()))
        for member, outcome in zip(calls, outcomes, strict=True):
            member.commit(outcome, microseconds, len(calls))

        streams = [each.generation for each in calls if each.generation.is_streamed]
        left = [m for m in self.members if m.generation.has_ended or not m.generation.is_wanted]
        self.members = [member for member in self.members if member not in left]
        if streams or left:
            with suppress(RuntimeError):  # the event loop has closed
                self._loop.call_soon_threadsafe(self._notice, streams, left)

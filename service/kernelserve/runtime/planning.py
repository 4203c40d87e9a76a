"""Gets a bound call its plan, ahead of a run or in one that misses the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from itertools import islice
from time import perf_counter
from typing import TypeVar
from weakref import WeakValueDictionary

from kernelserve.errors import ServiceError
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.plan import Plan
from kernelserve.messages import Caller
from kernelserve.models.binder import Bound, bind
from kernelserve.models.compiler import Compiler
from kernelserve.models.model import Model
from kernelserve.models.served import ServedModel
from kernelserve.models.stage import Stage
from kernelserve.models.stepping import Stepper, stepper

from .binding.binding import Binding
from .binding.key import PlanKey
from .plans import invocation
from .plans.cache import PlanCache
from .plans.invocation import Invocation
from .scheduling.job import LockSet, Task
from .scheduling.plan_jobs import Warming
from .scheduling.scheduler import Scheduler

T = TypeVar("T")

# A longer program takes long enough to plan that the event loop should not.
_FEW_STEPS = 16
_NODES_PER_DIFFERENTIATED_STEP = 6  # roughly
# A new revision is warmed for this many of the shapes that the last one served.
_RECENT_SHAPES = 8


class _Build:
    """One for all who wait for the same plan. Whoever gets a turn first does the work."""

    def __init__(self, planning: Planning, bound: Bound, limits: Limits) -> None:
        self._planning = planning
        self._bound = bound
        self._limits = limits
        self._outcome: Plan | ServiceError | None = None

    def finish(self) -> tuple[Plan, float]:
        """The plan, and the seconds that this caller spent on it."""
        started = perf_counter()
        try:
            self._outcome = self._outcome or self._planning.compile(self._bound, self._limits)
        except ServiceError as error:
            self._outcome = error.with_traceback(None)
        if isinstance(self._outcome, ServiceError):
            raise self._outcome.copy()
        return self._outcome, perf_counter() - started


class Planning:
    """With no `caller`, the work is the server's own, and a full queue does not refuse it."""

    def __init__(self, cache: PlanCache, limits: Limits, lanes: Scheduler, pool: Scheduler) -> None:
        self.limits = limits
        self._cache = cache
        self._compiler = Compiler()
        self._lanes = lanes
        self._pool = pool
        self._builds = WeakValueDictionary[PlanKey, _Build]()

    def compile(self, bound: Bound, limits: Limits) -> Plan:
        plan = self._compiler.compile(bound, limits)
        self._cache.add(bound.key, plan, is_fleeting=bound.is_fleeting)
        return plan

    async def build(
        self, bound: Bound, limits: Limits, caller: Caller | None
    ) -> tuple[Plan, float]:
        """The plan, and the seconds that it took. A long build goes to another thread, where it
        waits only for those of the same model, and serves all who wait for it."""
        started, key = perf_counter(), bound.key
        if _is_short(bound):
            return self.compile(bound, limits), perf_counter() - started
        planner, is_late = self._compiler.find(bound), caller is not None and caller.is_late
        is_quick = planner and planner.is_quick and key not in self._builds and not is_late
        if planner and is_quick and (plan := planner.from_template(bound.dims or {}, limits)):
            self._cache.add(key, plan, is_fleeting=bound.is_fleeting)
            return plan, perf_counter() - started

        build = self._builds.setdefault(key, _Build(self, bound, limits))
        locks: Set[Hashable] = {planner} if planner else {*key.revisions} or {key.steps}
        # A first build makes the planner, so those who wait for it may hold different locks.
        return await self.in_pool(build.finish, {build, *locks}, caller)

    async def find_or_build(
        self, bound: Bound, limits: Limits, caller: Caller | None
    ) -> tuple[Plan, bool]:
        """Also says whether it was built."""
        known = self._cache.find(bound.key)
        return known or (await self.build(bound, limits, caller))[0], known is None

    async def admit(self, bound: Bound, caller: Caller) -> tuple[Invocation, float]:
        """The call with its plan, and the seconds that building that took."""
        if plan := self._cache.find(bound.key):
            return invocation.admit(plan, bound.binding, "hit", self.limits), 0
        plan, seconds = await self.build(bound, self.limits, caller)
        return invocation.admit(plan, bound.binding, "miss", self.limits), seconds

    async def stepper(
        self, model: Model, outputs: tuple[str, ...], caller: Caller | None
    ) -> Stepper | None:
        """The model's step for these outputs, if it can write its key-value cache in place."""
        assert model.state
        make = partial(stepper, model.definition, model.state, outputs)
        find = partial(model.steppers.get, outputs, make)
        if outputs in model.steppers:
            return find()
        return await self.in_pool(find, {model.revision}, caller)

    async def step_plan(
        self, model: Model, stage: Stage, dims: Mapping[str, int], caller: Caller | None
    ) -> tuple[Plan, bool]:
        """Also says whether it was built. The past's length is not in its key."""
        own, planner = stage.dims(dims), stage.planner
        key = PlanKey((planner, *own.values()), (), revisions=(model.revision or "",))

        def find_or_build() -> tuple[Plan, bool]:
            if not (plan := self._cache.find(key)):
                self._cache.add(key, built := planner.plan(own, {}, self.limits))
                return built, True
            return plan, False

        if plan := self._cache.find(key):
            return plan, False
        if planner.is_quick and (plan := planner.from_template(own, self.limits)):
            self._cache.add(key, plan)
            return plan, True
        return await self.in_pool(find_or_build, {planner}, caller)

    async def in_pool(
        self, work: Callable[[], T], locks: Set[Hashable], caller: Caller | None
    ) -> T:
        task = Task(work, caller or Caller(), math.inf, LockSet(writes=locks, takes_turns=True))
        return await self._pool.run(task, bounded=caller is not None)

    async def warm(
        self, calls: Iterable[Bound], limits: Limits, caller: Caller | None = None
    ) -> bool:
        """Builds their plans, folds their constants and packs their weights, which takes one turn
        on a lane for all of them. Says whether any plan is new."""
        plans, is_new = [], False
        for bound in calls:
            plan, was_built = await self.find_or_build(bound, limits, caller)
            plans.append((plan, bound.binding))
            is_new |= was_built
        await self.pack(plans, caller)
        return is_new

    async def warm_model(self, served: ServedModel, limits: Limits, replaced: Model | None) -> None:
        """Its declared shapes must work within `limits`. Those that are only likely may not."""
        await self.warm(map(served.bind_sizes, served.warmup), limits)
        keys = self._cache.keys_of(replaced.revision or "") if replaced else []
        plans = []
        for inputs, outputs in islice(served.likely_calls(replaced, keys), _RECENT_SHAPES):
            with suppress(ServiceError):
                bound = bind(served.model, inputs, outputs)
                plan, _ = await self.find_or_build(bound, self.limits, None)
                plans.append((plan, bound.binding))
        with suppress(ServiceError):
            await self.pack(plans, None)

    async def pack(self, plans: Sequence[tuple[Plan, Binding]], caller: Caller | None) -> None:
        if plans:
            await self._lanes.run(Warming(plans, caller or Caller()), bounded=False)


def _is_short(bound: Bound) -> bool:
    if not (whole := bound.whole):
        return True
    nodes = whole.steps * (_NODES_PER_DIFFERENTIATED_STEP if whole.gradients else 1)
    return nodes <= _FEW_STEPS and not whole.has_onnx

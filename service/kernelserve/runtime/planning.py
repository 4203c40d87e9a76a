"""Gets a bound request its plan ahead of a run, or in a run that misses the cache."""

from __future__ import annotations

import math
from contextlib import suppress
from weakref import WeakValueDictionary

from kernelserve.errors import ServiceError
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.plan import Plan
from kernelserve.messages import Caller, ModelShapes

from .binding import Bound
from .cache import PlanCache
from .execution import Build, Warming
from .jobs import Task
from .key import PlanKey
from .models import Model
from .scheduler import Scheduler

# A longer program takes long enough to plan that the event loop should not.
_FEW_STEPS = 16
# A new revision is warmed for this many of the shapes that the last one served.
_RECENT_SHAPES = 8


class Planning:
    """With no `caller`, the work is the server's own, and a full queue does not refuse it."""

    def __init__(
        self, cache: PlanCache, compute: Scheduler, planner: Scheduler, builder: Scheduler
    ) -> None:
        self._cache = cache
        self._compute = compute
        self._planner = planner
        self._builder = builder
        self._builds = WeakValueDictionary[PlanKey, Build]()

    async def build(
        self, bound: Bound, limits: Limits, caller: Caller | None
    ) -> tuple[Plan, float]:
        """A long build takes a turn in a queue, and serves all who wait for it."""
        build = Build(self._cache, bound, limits)
        if bound.steps <= _FEW_STEPS and not bound.imported:
            return build.finish()
        task = Task(self._builds.setdefault(bound.key, build).finish, caller or Caller(), math.inf)
        scheduler = self._builder if bound.imported else self._planner
        return await scheduler.run(task, bounded=caller is not None)

    async def warm(self, bound: Bound, limits: Limits, caller: Caller | None = None) -> bool:
        """Builds a plan, folds its constants and packs its weights. Says whether it is new."""
        known = self._cache.find(bound.key)
        plan = known or (await self.build(bound, limits, caller))[0]
        await self._compute.run(Warming(plan, bound.binding, caller or Caller()), bounded=False)
        return known is None

    async def warm_model(self, model: Model, limits: Limits, replaced: Model | None) -> None:
        """Its declared shapes must work within `limits`. Those that are only likely may not."""
        for dims in model.warmup:
            await self.warm(model.bind(ModelShapes(model.name, dims)), limits)
        keys = self._cache.keys_of(replaced.content.revision) if replaced else []
        for request in model.likely_requests(keys)[:_RECENT_SHAPES]:
            with suppress(ServiceError):
                await self.warm(model.bind(request), self._cache.limits)

"""Runs a model that has parts, with no server around it."""

from __future__ import annotations

from typing import TypeVar, cast

from kernelserve.lowering.cost import Limits
from kernelserve.runtime.parts import PartRunner
from kernelserve.runtime.planning import Planning
from kernelserve.runtime.plans.cache import PlanCache
from kernelserve.runtime.scheduling.job import Job
from kernelserve.runtime.scheduling.plan_jobs import Shared
from kernelserve.runtime.scheduling.scheduler import Scheduler

T = TypeVar("T")

_MOST_PLANS, _MOST_BYTES = 1000, 1 << 30


class _OnThisThread:
    """In place of a scheduler, since there is only one caller."""

    async def run(self, job: Job[T], *, bounded: bool = True) -> T:
        return job.run(None)


def lone_runner(limits: Limits) -> PartRunner:
    here = cast(Scheduler, _OnThisThread())
    planning = Planning(PlanCache(_MOST_PLANS, _MOST_BYTES), limits, here, here)
    return PartRunner(planning, here, cast(Shared, None))  # which only batches and writes use

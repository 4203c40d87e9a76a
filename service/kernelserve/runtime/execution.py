"""The jobs of a bound request: building its plan, warming that, and running it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import NamedTuple

from kernelserve._native import Cancellation
from kernelserve.errors import ServiceError
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.plan import Plan
from kernelserve.messages import Caller, Result
from kernelserve.state.idempotency import AppliedWrites
from kernelserve.state.store import Store, not_found

from . import batching, runs
from .binding import Binding, Bound
from .cache import PlanCache
from .scheduler import Job


class Shared(NamedTuple):
    cache: PlanCache
    store: Store
    applied: AppliedWrites


class Build:
    """One for all who wait for the same plan. Whoever gets a turn first does the work."""

    def __init__(self, cache: PlanCache, bound: Bound, limits: Limits) -> None:
        self._cache = cache
        self._arguments = bound, limits
        self._outcome: Plan | ServiceError | None = None

    def finish(self) -> tuple[Plan, float]:
        """The plan, and the seconds that this caller spent on it."""
        started = perf_counter()
        try:
            self._outcome = self._outcome or self._cache.build(*self._arguments)
        except ServiceError as error:
            self._outcome = error.with_traceback(None)
        if isinstance(self._outcome, ServiceError):
            raise self._outcome.copy()
        return self._outcome, perf_counter() - started


class Warming(Job[None]):
    __slots__ = ("_binding", "_plan")

    def __init__(self, plan: Plan, binding: Binding, caller: Caller) -> None:
        super().__init__(caller, math.inf)
        self._plan = plan
        self._binding = binding

    def run(self, stop: Cancellation | None) -> None:
        _read_variables(self._binding)
        runs.prepare(self._plan, self._binding, stop)


class Execution(Job[Result]):
    __slots__ = ("_binding", "_bound", "_cache", "_plan", "_share", "_shared")

    _share: batching.Share | None  # worked out when another job is found waiting

    def __init__(
        self, shared: Shared, plan: Plan, bound: Bound, cache: str, caller: Caller
    ) -> None:
        super().__init__(caller, runs.admit(plan, bound.binding, shared.cache.limits))
        self._shared = shared
        self._plan = plan
        self._bound = bound
        self._binding = bound.binding
        self._cache = cache

    def admit(self) -> None:
        if self.caller.admit_reply:
            self.caller.admit_reply(runs.extents(self._plan, self._binding))

    def run(self, stop: Cancellation | None) -> Result:
        plan, binding = self._plan, self._binding
        profile = bool(self.caller.profile) if self._bound.imported else self.caller.profile
        if not binding.variables:
            return runs.run(plan, binding, self._cache, stop, profile)

        # The first attempt may have had its turn while this retry waited.
        if plan.writes and (replayed := self._shared.applied.replay(self.caller)):
            return replayed
        _read_variables(binding)
        with self._shared.store.training(binding.variables[feed] for feed, _ in plan.trained):
            result = runs.run(plan, binding, self._cache, stop, profile)
        for variable in {binding.variables[feed] for feed in plan.writes}:
            self._shared.store.note_write(variable)
        self._stamp(result)
        if plan.writes:
            result.wrote = True
            self._shared.applied.note_result(self.caller, result)
        return result

    def batch_key(self) -> Hashable | None:
        if self.caller.profile:
            return None
        if not hasattr(self, "_share"):
            self._share = batching.share_of(self._plan, self._bound, self._cache)
        return self._share and self._share.key

    def run_batch(self, jobs: Sequence[Execution], stop: Cancellation) -> list[Result]:
        for job in jobs:
            _read_variables(job._binding)
        shares = [job._share for job in jobs if job._share]
        results = batching.run(shares, self._shared.cache, stop)
        for job, result in zip(jobs, results, strict=True):
            job._stamp(result)
        return results

    def _stamp(self, result: Result) -> None:
        result.variables = {each.name: each.stamp() for each in self._binding.variables.values()}


def _read_variables(binding: Binding) -> None:
    """Takes the variables as they are now, which may not be as they were when the call came."""
    for feed, variable in binding.variables.items():
        if variable.deleted:
            raise not_found(variable.name)
        binding.buffers[feed] = variable.resident

"""One bound request, waiting for its turn to run its plan."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from kernelserve._native import Cancellation
from kernelserve.messages import Caller, Result
from kernelserve.state.idempotency import AppliedWrites
from kernelserve.state.store import Store, not_found

from . import batching
from .binding import Binding
from .cache import PlanCache
from .plan import Plan
from .scheduler import Job


class Shared(NamedTuple):
    cache: PlanCache
    store: Store
    applied: AppliedWrites


class Execution(Job[Result]):
    __slots__ = ("_binding", "_cache", "_plan", "_share", "_shared")

    _share: batching.Share | None  # worked out when another job is found waiting

    def __init__(
        self, shared: Shared, plan: Plan, binding: Binding, cache: str, caller: Caller
    ) -> None:
        super().__init__(caller, plan.admit(binding, shared.cache.limits))
        self._shared = shared
        self._plan = plan
        self._binding = binding
        self._cache = cache

    def admit(self) -> None:
        if self.caller.admit_reply:
            self.caller.admit_reply(self._plan.extents(self._binding))

    def run(self, stop: Cancellation | None) -> Result:
        plan, binding = self._plan, self._binding
        if not binding.variables:
            return plan.run(binding, self._cache, stop)

        # The first attempt may have had its turn while this retry waited.
        if plan.updated and (replayed := self._shared.applied.replay(self.caller)):
            return replayed
        read_variables(binding)
        result = plan.run(binding, self._cache, stop)
        for variable in plan.written(binding):
            self._shared.store.note_write(variable)
        self._stamp(result)
        if plan.updated:
            result.wrote = True
            self._shared.applied.note_result(self.caller, result)
        return result

    def batch_key(self) -> Hashable | None:
        if not hasattr(self, "_share"):
            self._share = batching.share_of(self._plan, self._binding, self._cache)
        return self._share and self._share.key

    def run_batch(self, jobs: Sequence[Execution], stop: Cancellation) -> list[Result]:
        for job in jobs:
            read_variables(job._binding)
        shares = [job._share for job in jobs if job._share]
        results = batching.run(shares, self._shared.cache, stop)
        for job, result in zip(jobs, results, strict=True):
            job._stamp(result)
        return results

    def _stamp(self, result: Result) -> None:
        result.variables = {each.name: each.stamp() for each in self._binding.variables.values()}


def read_variables(binding: Binding) -> None:
    """Takes the variables as they are now, which may not be as they were when the call came."""
    for feed, variable in binding.variables.items():
        if variable.deleted:
            raise not_found(variable.name)
        binding.buffers[feed] = variable.resident

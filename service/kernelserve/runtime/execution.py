"""The jobs of a bound request: building its plan, warming that, and running it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

from kernelserve._native import Cancellation
from kernelserve.errors import ServiceError
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.plan import Plan
from kernelserve.messages import Caller, Result
from kernelserve.state.idempotency import AppliedWrites
from kernelserve.state.store import Store, not_found
from kernelserve.wire import ITEM_SIZES

from . import reports, runs
from .binding import Binding, Bound
from .cache import PlanCache
from .jobs import NO_HOLDS, Company, Holds, Job
from .merging import Merger, company_of
from .padding import Split
from .runs import Outcome, Part


class Shared(NamedTuple):
    merger: Merger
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

    def holds(self) -> Holds:
        return Holds({each.name for each in self._binding.variables.values()})

    def run(self, stop: Cancellation | None) -> None:
        _read_variables(self._binding)
        runs.prepare(self._plan, self._binding, stop)


class Execution(Job[Result]):
    """`profile` is the caller's, or the default for what it runs."""

    __slots__ = ("_part", "_profile", "_shared")

    def __init__(self, shared: Shared, part: Part, caller: Caller, profile: bool | None) -> None:
        super().__init__(caller, part.work, part.memory)
        self._shared = shared
        self._part = part
        self._profile = profile

    def holds(self) -> Holds:
        plan, variables = self._part.plan, self._part.binding.variables
        if not variables:
            return NO_HOLDS
        reads = {each.name for each in variables.values()}
        writes = {variables[feed].name for feed in plan.writes}
        return Holds.of_writer(self.caller, reads, writes) if writes else Holds(reads)

    def company(self) -> Company | None:
        """A profile is of one call, and a write must be the only one."""
        return None if self._profile or self._part.plan.writes else company_of(self._part)

    def admit(self) -> None:
        if self.caller.admit_reply:
            self.caller.admit_reply(runs.extents(self._part.plan, self._part.binding))

    def run(self, stop: Cancellation | None) -> Result:
        part = self._part
        if part.plan.writes:
            return self._write(stop)
        if part.binding.variables:
            _read_variables(part.binding)
        return self._finish(part, runs.run(part, stop))

    def run_group(
        self, jobs: Sequence[tuple[Execution, Cancellation | None]]
    ) -> list[Result | Exception]:
        ended: dict[Execution, Result | Exception] = {}
        for job, _ in jobs:
            try:
                for part in job._parts():
                    _read_variables(part.binding)
            except ServiceError as error:
                ended[job] = error
        running = [(job, stop) for job, stop in jobs if job not in ended]
        calls = [(part, stop) for job, stop in running for part in job._parts()]
        outcomes, packing_us, compute_us = self._shared.merger.run(calls)
        remaining = iter(outcomes)
        for job, _ in running:
            own = [next(remaining) for _ in job._parts()]
            try:
                ended[job] = result = job._collect(own)
            except Exception as error:
                ended[job] = error
            else:
                result.kernels = reports.stretched(result.kernels, compute_us)
                result.prepare_us, result.compute_us = packing_us, compute_us
                result.batch_size = min(result.batch_size, len(running))  # a call's rows are one
        return [ended[job] for job, _ in jobs]

    def _parts(self) -> Sequence[Part]:
        return [self._part]

    def _collect(self, outcomes: Sequence[Outcome | Exception]) -> Result:
        return self._finish(self._part, _result(self._part, outcomes[0]))

    def _write(self, stop: Cancellation | None) -> Result:
        # The first attempt may have had its turn while this retry waited.
        if replayed := self._shared.applied.replay(self.caller):
            return replayed
        part = self._part
        plan, binding = part.plan, part.binding
        _read_variables(binding)
        with self._shared.store.training(binding.variables[feed] for feed, _ in plan.trained):
            result = runs.run(part, stop)
        for variable in {binding.variables[feed] for feed in plan.writes}:
            self._shared.store.note_write(variable)
        result.wrote = True
        self._shared.applied.note_result(self.caller, self._finish(part, result))
        return result

    def _finish(self, part: Part, result: Result) -> Result:
        if self._profile:
            result.kernels = reports.profiled(result.kernels, part.plan, part.binding)
        elif self._profile is not None:
            result.kernels = reports.by_kind(result.kernels)
        if variables := part.binding.variables:
            result.variables = {each.name: each.stamp() for each in variables.values()}
        return result


class SplitExecution(Execution):
    """A call whose batch was cut into rows, which run as a group and are then put together."""

    __slots__ = ("_rows", "_split")

    def __init__(self, shared: Shared, split: Split, rows: Sequence[Part], caller: Caller) -> None:
        super().__init__(shared, rows[0], caller, bool(caller.profile))
        self.work = sum(row.work for row in rows)
        self.memory = sum(row.memory for row in rows)
        self.memory += sum(each.elements * ITEM_SIZES[each.dtype] for each in split.extents)
        self._split = split
        self._rows = rows

    def admit(self) -> None:
        if self.caller.admit_reply:
            self.caller.admit_reply(self._split.extents)

    def run(self, stop: Cancellation | None) -> Result:
        (result,) = self.run_group([(self, stop)])
        if isinstance(result, Exception):
            raise result
        return result

    def _parts(self) -> Sequence[Part]:
        return self._rows

    def _collect(self, outcomes: Sequence[Outcome | Exception]) -> Result:
        rows = zip(self._rows, outcomes, strict=True)
        results = [self._finish(row, _result(row, outcome)) for row, outcome in rows]
        kernels = reports.end_to_end([each.kernels for each in results])
        return replace(
            results[0],
            outputs=self._split.join([each.outputs for each in results]),
            kernels=kernels if self._profile else reports.by_kind(kernels),
            batch_size=max(each.batch_size for each in results),
        )


def _result(part: Part, outcome: Outcome | Exception) -> Result:
    if isinstance(outcome, Exception):
        raise runs.refusal(part.plan, outcome)
    return runs.result(part, outcome)


def _read_variables(binding: Binding) -> None:
    """Takes the variables as they are now, which may not be as they were when the call came."""
    for feed, variable in binding.variables.items():
        if variable.deleted:
            raise not_found(variable.name)
        binding.buffers[feed] = variable.resident

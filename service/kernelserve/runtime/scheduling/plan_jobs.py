"""The jobs that a lane does with a plan: warming it, and running a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from kernelserve._native import Cancellation, Resident
from kernelserve.errors import ServiceError
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.lowering.plan import Plan
from kernelserve.messages import Caller, Extent, Result
from kernelserve.runtime.binding.binding import Binding
from kernelserve.runtime.plans import invocation, reports
from kernelserve.runtime.plans.invocation import Invocation, Outcome
from kernelserve.state.idempotency import AppliedWrites
from kernelserve.state.store import Store, not_found
from kernelserve.wire import ITEM_SIZES, Sparse, Tensor

from .batching import Batcher, batch_key_of
from .job import NO_LOCKS, BatchKey, Job, LockSet
from .queue import SHORT_WORK

_Outputs: TypeAlias = dict[str, Tensor | Sparse]


class Shared(NamedTuple):
    batcher: Batcher
    store: Store
    applied: AppliedWrites


class Warming(Job[None]):
    """Folds the constants of some plans, and packs their weights."""

    __slots__ = ("_plans",)

    def __init__(self, plans: Sequence[tuple[Plan, Binding]], caller: Caller) -> None:
        inputs = (each for plan, binding in plans for each in (*binding.buffers, *plan.own_inputs))
        nbytes = sum(each.nbytes for each in {each for each in inputs if type(each) is Resident})
        # Never short, since generating code and folding take time that no size shows.
        super().__init__(caller, max(nbytes * ELEMENT_WORK, 2 * SHORT_WORK))
        self._plans = plans

    def locks(self) -> LockSet:
        return LockSet({v.name for _, binding in self._plans for v in binding.variables.values()})

    def run(self, stop: Cancellation | None) -> None:
        for plan, binding in self._plans:
            _read_variables(binding)
            invocation.prepare(plan, binding, stop)


class Execution(Job[Result]):
    """Runs one call. `profile` is the caller's, or the default for its model. `extents` are the
    reply's, if they are not the plan's."""

    __slots__ = ("_call", "_profile", "_shared", "_working_bytes")

    def __init__(
        self,
        shared: Shared,
        call: Invocation,
        caller: Caller,
        profile: bool | None,
        extents: Sequence[Extent] | None = None,
    ) -> None:
        extents = invocation.extents(call.plan, call.binding) if extents is None else extents
        super().__init__(caller, call.work, call.memory, caller.reply_bytes(extents))
        self._shared = shared
        self._call = call
        self._profile = profile
        self._working_bytes = call.memory

    def locks(self) -> LockSet:
        plan, variables = self._call.plan, self._call.binding.variables
        if not variables:
            return NO_LOCKS
        reads = {each.name for each in variables.values()}
        writes = {variables[feed].name for feed in plan.steps.writes}
        return LockSet.of_writer(self.caller, reads, writes) if writes else LockSet(reads)

    def batch_key(self) -> BatchKey | None:
        """A profile is of one call, and a write must be the only one."""
        return None if self._profile or self._call.plan.steps.writes else batch_key_of(self._call)

    def run(self, stop: Cancellation | None) -> Result:
        call = self._call
        if call.plan.steps.writes:
            return self._write(stop)
        if call.binding.variables:
            _read_variables(call.binding)
        return self._finish(call, invocation.run(call, stop))

    def run_batch(
        self, jobs: Sequence[tuple[Execution, Cancellation | None]]
    ) -> list[Result | Exception]:
        ended: dict[Execution, Result | Exception] = {}
        for job, _ in jobs:
            try:
                for call in job._calls():
                    _read_variables(call.binding)
            except ServiceError as error:
                ended[job] = error
        running = [(job, stop) for job, stop in jobs if job not in ended]
        calls = [(call, stop) for job, stop in running for call in job._calls()]
        most_bytes = sum(job._working_bytes for job, _ in running)
        outcomes, packing_us, compute_us = self._shared.batcher.run(calls, most_bytes)
        remaining = iter(outcomes)
        for job, _ in running:
            own = [next(remaining) for _ in job._calls()]
            try:
                ended[job] = result = job._collect(own)
            except Exception as error:
                ended[job] = error
            else:
                result.kernels = reports.stretched(result.kernels, compute_us)
                result.prepare_us, result.compute_us = packing_us, compute_us
                result.batch_size = min(result.batch_size, len(running))  # a call's rows are one
        return [ended[job] for job, _ in jobs]

    def _calls(self) -> Sequence[Invocation]:
        return [self._call]

    def _collect(self, outcomes: Sequence[Outcome | Exception]) -> Result:
        return self._finish(self._call, _result(self._call, outcomes[0]))

    def _write(self, stop: Cancellation | None) -> Result:
        # The first attempt may have had its turn while this retry waited.
        if replayed := self._shared.applied.replay(self.caller):
            return replayed
        call = self._call
        plan, binding = call.plan, call.binding
        _read_variables(binding)
        with self._shared.store.training(binding.variables[feed] for feed, _ in plan.steps.trained):
            result = invocation.run(call, stop)
        for variable in {binding.variables[feed] for feed in plan.steps.writes}:
            self._shared.store.note_write(variable)
        result.wrote = True
        self._shared.applied.note_result(self.caller, self._finish(call, result))
        return result

    def _finish(self, call: Invocation, result: Result) -> Result:
        if self._profile:
            result.kernels = reports.profiled(result.kernels, call.plan, call.binding)
        elif self._profile is not None:
            result.kernels = reports.by_kind(result.kernels)
        if variables := call.binding.variables:
            result.variables = {each.name: each.stamp() for each in variables.values()}
        return result


class SplitExecution(Execution):
    """A call whose batch was cut into rows, which run as a batch and are then put together."""

    __slots__ = ("_join", "_rows")

    def __init__(
        self,
        shared: Shared,
        rows: Sequence[Invocation],
        extents: Sequence[Extent],
        join: Callable[[Sequence[_Outputs]], _Outputs],
        caller: Caller,
    ) -> None:
        super().__init__(shared, rows[0], caller, bool(caller.profile), extents)
        self.work = sum(row.work for row in rows)
        self._working_bytes = shared.batcher.memory_for(rows)
        # The rows' outputs are all held until they have been copied into the whole ones.
        outputs = (each for row in rows for each in invocation.extents(row.plan, row.binding))
        nbytes = (each.elements * ITEM_SIZES[each.dtype] for each in (*outputs, *extents))
        self.memory = self._working_bytes + sum(nbytes)
        self._join = join
        self._rows = rows

    def run(self, stop: Cancellation | None) -> Result:
        (result,) = self.run_batch([(self, stop)])
        if isinstance(result, Exception):
            raise result
        return result

    def _calls(self) -> Sequence[Invocation]:
        return self._rows

    def _collect(self, outcomes: Sequence[Outcome | Exception]) -> Result:
        rows = zip(self._rows, outcomes, strict=True)
        results = [self._finish(row, _result(row, outcome)) for row, outcome in rows]
        kernels = reports.end_to_end([each.kernels for each in results])
        return replace(
            results[0],
            outputs=self._join([each.outputs for each in results]),
            kernels=kernels if self._profile else reports.by_kind(kernels),
            batch_size=max(each.batch_size for each in results),
        )


def _result(call: Invocation, outcome: Outcome | Exception) -> Result:
    if isinstance(outcome, Exception):
        raise invocation.refusal(call.plan, outcome)
    return invocation.result(call, outcome)


def _read_variables(binding: Binding) -> None:
    """Takes the variables as they are now, which may not be as they were when the call came."""
    for feed, variable in binding.variables.items():
        if variable.deleted:
            raise not_found(variable.name)
        binding.buffers[feed] = variable.resident

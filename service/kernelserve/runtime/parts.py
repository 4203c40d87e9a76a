"""Runs a model whose sizes or branches depend on data, a part at a time. Call it on the event loop.

Each part is a job like any other, so it batches, pauses and stops. It is admitted once the parts
before it have given its sizes. No part writes anything, so a refusal at any point changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import cast

from kernelserve.errors import ServiceError
from kernelserve.ir.graph import Value
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.lowering.plan import Plan
from kernelserve.messages import Caller, Extent, Result, Stamp
from kernelserve.models.binder import Bound
from kernelserve.models.model import Model
from kernelserve.models.parts import Part, Parts, Start
from kernelserve.models.served import ServedModel
from kernelserve.models.signature import dimensions
from kernelserve.state.persistence import copy_of
from kernelserve.state.store import Variable, not_found
from kernelserve.wire import Tensor

from .binding import literals
from .binding.binding import Binding, Buffer
from .planning import Planning
from .plans import invocation, reports
from .plans.invocation import Invocation
from .scheduling.job import LockSet, Task
from .scheduling.plan_jobs import Execution, Shared
from .scheduling.scheduler import Scheduler

_LIKELY_SIZE = 16  # of each computed dimension, in a warm-up


@dataclass(slots=True)
class Progress:
    """A call whose parts have run, up to the last."""

    caller: Caller
    results: list[Result] = field(default_factory=list)  # without their outputs
    variables: dict[str, Stamp] = field(default_factory=dict)
    seconds: float = 0  # that planning took

    def completed(self, last: Result) -> Result:
        """The last part's result, with the reports and the times of all."""
        results = [*self.results, last]
        kernels = reports.end_to_end([each.kernels for each in results])
        return replace(
            last,
            kernels=kernels if self.caller.profile else reports.by_kind(kernels),
            variables=self.variables,
            prepare_us=sum(each.prepare_us for each in results) + self.seconds * 1e6,
            compute_us=sum(each.compute_us for each in results),
            batch_size=max(each.batch_size for each in results),
        )


class PartRunner:
    def __init__(self, planning: Planning, scheduler: Scheduler, shared: Shared) -> None:
        self._planning = planning
        self._scheduler = scheduler
        self._shared = shared

    async def run(self, bound: Bound, caller: Caller) -> Result:
        call, progress = await self.admit_last(bound, caller)
        return await self.finish(cast(Model, bound.model), call, progress, None)

    async def finish(
        self, model: Model, call: Invocation, progress: Progress, extents: Sequence[Extent] | None
    ) -> Result:
        """Runs the last part. `extents` are the reply's, if they are not the plan's."""
        result = await self._run(call, progress, extents)
        result.revision = model.revision
        return progress.completed(result)

    async def _run(
        self, call: Invocation, progress: Progress, extents: Sequence[Extent] | None
    ) -> Result:
        """A call that has begun is not turned away by a full queue."""
        caller = progress.caller
        job = Execution(self._shared, call, caller, bool(caller.profile), extents)
        return await self._scheduler.run(job, bounded=not progress.results)

    async def admit_last(self, bound: Bound, caller: Caller) -> tuple[Invocation, Progress]:
        """Runs all the parts but the last, which has the call's outputs."""
        model, limits, progress = cast(Model, bound.model), self._planning.limits, Progress(caller)
        inputs = await self._inputs(bound, progress)
        start, dims = _first(bound)
        held: dict[Value, memoryview] = {}
        work = 0
        while True:
            started = perf_counter()
            part, plan, is_new = await self._plan(model, start, dims, progress.caller)
            binding = model.definition.feeds.copy()
            binding.buffers = [held[x] if x in held else inputs[x.name] for x in part.inputs]
            call = invocation.admit(plan, binding, "miss" if is_new else "hit", limits)
            # The limits are the whole call's: the work so far, and what earlier parts have left.
            call = call._replace(memory=call.memory + sum(map(len, held.values())))
            limits.check(call.memory, work := work + call.work)
            progress.seconds += perf_counter() - started
            if not part.cut:
                return call, progress

            result = await self._run(call, progress, ())
            outputs = cast("dict[str, Tensor]", result.outputs)
            start = part.read(outputs, dims)
            held = {
                x: held[x] if x in held else outputs[part.outputs[x]].data for x in part.cut.held
            }
            if caller.share:  # while it waits for its next turn, no job counts them
                caller.share.hold(sum(map(len, held.values())))
            progress.results.append(replace(result, outputs={}))
            progress.caller = replace(caller, deadline=None)  # which is for starting

    async def warm(self, bound: Bound, caller: Caller | None) -> bool:
        """Plans the first part, and the later ones at a likely size, and packs their weights.
        Says whether any plan is new."""
        model, (first, dims) = cast(Model, bound.model), _first(bound)
        pending: list[Start] = [first]
        plans: list[tuple[Plan, Binding]] = []
        is_any_new = False
        while pending:
            try:
                part, plan, is_new = await self._plan(model, start := pending.pop(), dims, caller)
            except ServiceError:
                if start is first:
                    raise
                continue  # the guess does not suit it
            binding = model.definition.feeds.copy()
            binding.buffers = [None] * len(part.inputs)
            plans.append((plan, binding))
            is_any_new |= is_new
            if part.cut:
                dims |= {each.dimension: _LIKELY_SIZE for each in part.cut.readings}
                pending += (each for each in part.likely() if _parts(model).find(each, dims))
        await self._planning.pack(plans, caller)
        return is_any_new

    async def warm_model(self, served: ServedModel) -> None:
        """Its declared shapes must work. Without any, it tries the smallest."""
        for dims in served.warmup:
            await self.warm(served.bind_sizes(dims), None)
        if not served.warmup:
            with suppress(ServiceError):
                smallest = dict.fromkeys(dimensions(served.model.signature.inputs), 1)
                await self.warm(served.bind_sizes(smallest), None)

    async def _plan(
        self, model: Model, start: Start, dims: Mapping[str, int], caller: Caller | None
    ) -> tuple[Part, Plan, bool]:
        """Also says whether the plan was built."""
        parts, planning = _parts(model), self._planning
        part = parts.find(start, dims) or await planning.in_pool(
            partial(parts.get, start, dims), {parts}, caller
        )
        try:
            return part, *await planning.step_plan(model, part.stage, dims, caller)
        except ServiceError as error:
            if error.code not in ("shape_mismatch", "invalid_attribute"):
                raise
        # The passes change layouts and fuse nodes, so let the file's own nodes say it.
        part = await planning.in_pool(partial(parts.for_sizes, start, dims), {parts}, caller)
        return part, *await planning.step_plan(model, part.stage, dims, caller)

    async def _inputs(self, bound: Bound, progress: Progress) -> dict[str, Buffer]:
        """In their declared dtypes. Variables are copied, so that every part sees one version."""
        binding, signature = bound.binding, cast(Model, bound.model).signature
        buffers = list(binding.buffers)
        if variables := binding.variables:
            locks = LockSet({each.name for each in variables.values()})
            nbytes = sum(len(each.data) for each in variables.values())
            self._planning.limits.check(nbytes, 0)
            copy = partial(_copy, variables, buffers, progress.variables)
            await self._scheduler.run(Task(copy, progress.caller, nbytes * ELEMENT_WORK, locks))
        inputs = {}
        for name, feed in _feeds(bound):
            (dtype, shape), inputs[name] = binding.feeds[feed], buffers[feed]
            if (buffer := buffers[feed]) is None:
                raise ServiceError("missing_input", f"the input {name!r} has no data")
            if dtype == "int32" and signature.dtype_of(name) == "int64":
                self._planning.limits.check(8 * math.prod(shape), 0)
                inputs[name] = literals.widened(
                    Tensor(dtype, shape, memoryview(buffer)), "int64"
                ).data
        return inputs


def _parts(model: Model) -> Parts:
    return cast(Parts, model.definition.parts)


def _feeds(bound: Bound) -> Iterator[tuple[str, int]]:
    return iter(cast("Sequence[tuple[str, int]]", bound.key.inputs))


def _first(bound: Bound) -> tuple[Start, dict[str, int]]:
    shapes = {name: bound.binding.shape(feed) for name, feed in _feeds(bound)}
    return _parts(cast(Model, bound.model)).first(bound.key.outputs, shapes, bound.dims)


def _copy(variables: Mapping[int, Variable], into: list[Buffer], stamps: dict[str, Stamp]) -> None:
    for feed, variable in variables.items():
        if variable.deleted:
            raise not_found(variable.name)
        into[feed], stamps[variable.name] = copy_of(variable).data, variable.stamp()

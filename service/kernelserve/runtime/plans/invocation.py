"""A plan and one call's binding: checking the call, running it, and reading its results."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.operator import not_a_variable
from kernelserve.lowering.cost import ELEMENT_WORK, Limits
from kernelserve.lowering.plan import Plan
from kernelserve.lowering.slots import SparseSlots
from kernelserve.messages import Extent, Reports, Result
from kernelserve.runtime.binding.binding import Binding, Buffer
from kernelserve.wire import ITEM_SIZES, Sparse, Tensor

from .reports import with_fused

Outcome: TypeAlias = "_native._Outcome"


class Invocation(NamedTuple):
    """One run of a plan. A call has one, unless its batch was cut into rows."""

    plan: Plan
    binding: Binding
    cache: str
    work: int
    memory: int

    def buffers(self) -> list[Buffer]:
        return [*self.binding.buffers, *self.plan.own_inputs]


def admit(plan: Plan, binding: Binding, cache: str, limits: Limits) -> Invocation:
    """Checks what the key does not prove."""
    for feed, (step, write) in plan.steps.writes.items():
        if feed not in binding.variables:
            raise not_a_variable(write).within(plan.steps.names[step])
    if len(plan.steps.trained) > 1:
        _check_trained_once(plan, binding)
    rows = binding.row_sizes() if binding.rows else {}
    memory, work = sizes.evaluate(plan.cost.memory, rows), sizes.evaluate(plan.cost.work, rows)
    for feed in plan.steps.copied:
        if variable := binding.variables.get(feed):
            memory += math.prod(variable.shape) * ITEM_SIZES[variable.dtype]
    limits.check(memory, work)
    if plan.steps.has_folds:  # the steps whose results are kept will not run
        work -= int(plan.executable.folded_work([*binding.buffers, *plan.own_inputs]))
    for feed, _ in plan.steps.trained:
        if not (variable := binding.variables[feed]).adam:  # even a sparse step clears them all
            work += 2 * math.prod(variable.shape) * ELEMENT_WORK
    return Invocation(plan, binding, cache, work, memory)


def _check_trained_once(plan: Plan, binding: Binding) -> None:
    first: dict[str, int] = {}
    for feed, step in plan.steps.trained:
        if first.setdefault(name := binding.variables[feed].name, step) != step:
            message = (
                f"{plan.steps.names[first[name]]} already updates the variable {name!r}, and a "
                "run is one step of Adam. Add the gradients with sum, and update it once."
            )
            raise ServiceError("invalid_program", message).within(plan.steps.names[step])


def extents(plan: Plan, binding: Binding) -> list[Extent]:
    return plan.extents(binding.row_sizes()) if binding.rows else plan.fixed_extents


def prepare(plan: Plan, binding: Binding, stop: _native.Cancellation | None) -> None:
    """Folds constants and packs weights."""
    try:
        plan.executable.prepare([*binding.buffers, *plan.own_inputs], stop)
    except (_native.StepFailed, MemoryError) as failure:
        raise refusal(plan, failure) from None


def run(call: Invocation, stop: _native.Cancellation | None) -> Result:
    try:
        return result(call, call.plan.executable.run(call.buffers(), stop))
    except (_native.StepFailed, MemoryError) as failure:
        raise refusal(call.plan, failure) from None


def result(call: Invocation, outcome: Outcome) -> Result:
    buffers, impls, times, packing_us, compute_us, batch_size = outcome
    if fused := call.plan.steps.fused:
        impls = with_fused(impls, fused)
    kernels = Reports(call.plan.steps.ops, impls, call.cache, memoryview(times).cast("d"))
    outputs = _outputs(call.plan, buffers, call.binding)
    return Result(outputs, kernels, {}, packing_us, compute_us, batch_size)


def _outputs(plan: Plan, buffers: list[memoryview], binding: Binding) -> dict[str, Tensor | Sparse]:
    results: dict[str, Tensor | Sparse] = {}
    remaining = iter(buffers)
    for name, output in plan.outputs.items():
        if isinstance(output, SparseSlots):
            rows = next(remaining)
            count = len(rows) // ITEM_SIZES[output.rows.dtype]
            values = Tensor(output.dtype, (count, *output.shape[1:]), next(remaining))
            results[name] = Sparse(Tensor(output.rows.dtype, (count,), rows), values, output.height)
        else:
            results[name] = Tensor(output.dtype, binding.shape_of(output), next(remaining))
    return results


def refusal(plan: Plan, failure: Exception) -> Exception:
    """What the caller is told of a native failure."""
    if isinstance(failure, MemoryError):
        return ServiceError("too_large", "the server has too little memory for this")
    if isinstance(failure, _native.StepFailed):
        step, message = failure.args
        return ServiceError("invalid_value", message).within(plan.steps.names[step])
    return failure

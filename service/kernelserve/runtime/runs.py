"""A plan and one call's binding: checking the call, running it, and reading its results."""

from __future__ import annotations

import math

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.operator import not_a_variable
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.plan import Plan
from kernelserve.lowering.slots import Slot, SparseSlots
from kernelserve.messages import Extent, Reports, Result
from kernelserve.wire import ITEM_SIZES, Sparse, Tensor

from . import reports
from .binding import Binding


def admit(plan: Plan, binding: Binding, limits: Limits) -> int:
    """Checks what the key does not prove, and returns this call's work."""
    for feed, (step, write) in plan.writes.items():
        if feed not in binding.variables:
            raise not_a_variable(write).within(plan.names[step])
    if len(plan.trained) > 1:
        _check_trained_once(plan, binding)
    rows = binding.row_sizes() if binding.rows else {}
    memory, work = sizes.evaluate(plan.cost.memory, rows), sizes.evaluate(plan.cost.work, rows)
    for slot in plan.copied:
        if slot.index in binding.variables:
            memory += sizes.evaluate(slot.elements, rows) * ITEM_SIZES[slot.dtype]
    limits.check(memory, work)
    return work


def _check_trained_once(plan: Plan, binding: Binding) -> None:
    first: dict[str, int] = {}
    for feed, step in plan.trained:
        if first.setdefault(name := binding.variables[feed].name, step) != step:
            message = (
                f"{plan.names[first[name]]} already updates the variable {name!r}, and a run is "
                "one step of Adam. Add the gradients with sum, and update it once."
            )
            raise ServiceError("invalid_program", message).within(plan.names[step])


def extents(plan: Plan, binding: Binding) -> list[Extent]:
    return plan.extents(binding.row_sizes()) if binding.rows else plan.fixed_extents


def prepare(plan: Plan, binding: Binding, stop: _native.Cancellation | None) -> None:
    """Folds constants and packs weights."""
    try:
        plan.executable.prepare([*binding.buffers, *plan.numbers], stop)
    except (_native.StepFailed, MemoryError) as failure:
        raise _refusal(plan, failure) from None


def run(
    plan: Plan,
    binding: Binding,
    cache: str,
    stop: _native.Cancellation | None,
    profile: bool | None = None,
) -> Result:
    try:
        buffers, impls, times, packing_us, compute_us = plan.executable.run(
            [*binding.buffers, *plan.numbers], stop
        )
    except (_native.StepFailed, MemoryError) as failure:
        raise _refusal(plan, failure) from None
    kernels = Reports(plan.ops, impls, cache, memoryview(times).cast("d"))
    if profile is not None:
        kernels = reports.profiled(kernels, plan, binding) if profile else reports.by_kind(kernels)
    return Result(outputs(plan, buffers, binding), kernels, {}, packing_us, compute_us)


def outputs(plan: Plan, buffers: list[memoryview], binding: Binding) -> dict[str, Tensor | Sparse]:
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


def bytes_in(binding: Binding, output: Slot) -> int:
    return math.prod(binding.shape_of(output)) * ITEM_SIZES[output.dtype]


def _refusal(plan: Plan, failure: Exception) -> ServiceError:
    if isinstance(failure, MemoryError):
        return ServiceError("too_large", "the server has too little memory for this")
    step, message = failure.args
    return ServiceError("invalid_value", message).within(plan.names[step])

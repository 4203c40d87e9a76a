"""A native plan, with what it takes to check a call and to make a result of its buffers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.lowering.builder import Cost, Limits, Slot, SparseSlots
from kernelserve.lowering.context import Slots
from kernelserve.messages import Extent, KernelReport, Result
from kernelserve.state.store import Variable
from kernelserve.wire import ITEM_SIZES, Sparse, Tensor

from .binding import Binding, Buffer
from .key import PlanKey, place_of


@dataclass(slots=True, frozen=True)
class Plan:
    native: _native.Executable
    plan_key: PlanKey
    constants: list[Buffer]
    outputs: dict[str, Slots]
    updated: dict[int, tuple[int, str]]  # feeds written in place: the step, and its name for each
    copied: list[Slot]  # feeds that an update copies if they are variables
    cost: Cost
    held_bytes: int

    def admit(self, binding: Binding, limits: Limits) -> int:
        """Checks what the key does not prove, and returns this call's work."""
        for feed, (step, name) in self.updated.items():
            if feed not in binding.variables:
                message = f'in_place needs {name} to be a variable, as in {{"ref": "table"}}'
                raise ServiceError("invalid_request", message).within(self._place(step))
        memory, work = self.cost
        rows = binding.sizes() if binding.rows else {}
        memory, work = sizes.evaluate(memory, rows), sizes.evaluate(work, rows)
        for var in self.copied:
            if var.slot in binding.variables:
                memory += sizes.evaluate(var.elements, rows) * ITEM_SIZES[var.dtype]
        limits.check(memory, work)
        return work

    def extents(self, binding: Binding) -> list[Extent]:
        """The most that this call returns."""
        rows = binding.sizes()
        return [
            Extent(name, var.dtype, sizes.evaluate(var.elements, rows))
            for name, output in self.outputs.items()
            for var in parts_of(output)
        ]

    def prepare(self, binding: Binding) -> None:
        self.native.prepare(binding.buffers + self.constants)

    def run(self, binding: Binding, cache: str, stop: _native.Cancellation | None) -> Result:
        try:
            buffers, reports, packing_us = self.native.run(binding.buffers + self.constants, stop)
        except _native.StepFailed as failure:
            step, message = failure.args
            raise ServiceError("invalid_value", message).within(self._place(step)) from None
        except MemoryError:
            raise ServiceError("too_large", "the server has too little memory for this") from None

        kernels: list[KernelReport] = []
        compute_us = 0.0
        for step, (impl, spent) in zip(self.plan_key.steps, reports, strict=True):
            impl = impl or "kernelserve:no_work"
            kernels.append({"op": step.op, "impl": impl, "cache": cache, "compute_us": spent})
            compute_us += spent
        return Result(self.results(buffers, binding), kernels, {}, packing_us, compute_us)

    def results(self, buffers: list[memoryview], binding: Binding) -> dict[str, Tensor | Sparse]:
        results: dict[str, Tensor | Sparse] = {}
        remaining = iter(buffers)
        for name, output in self.outputs.items():
            if isinstance(output, SparseSlots):
                rows = next(remaining)
                count = len(rows) // ITEM_SIZES[output.rows.dtype]
                values = Tensor(output.dtype, (count, *output.shape[1:]), next(remaining))
                results[name] = Sparse(
                    Tensor(output.rows.dtype, (count,), rows), values, output.height
                )
            else:
                results[name] = Tensor(output.dtype, shape_in(binding, output), next(remaining))
        return results

    def written(self, binding: Binding) -> set[Variable]:
        return {binding.variables[feed] for feed in self.updated}

    def _place(self, step: int) -> str:
        return place_of(
            self.plan_key.steps[step].op, None if self.plan_key.outputs is None else step
        )


def parts_of(operand: Slots) -> tuple[Slot, ...]:
    return (operand.rows, operand.values) if isinstance(operand, SparseSlots) else (operand,)


def shape_in(binding: Binding, output: Slot) -> tuple[int, ...]:
    """A ragged dense result has as many rows as the call's one ragged input."""
    return (*binding.rows.values(), *output.shape[1:]) if output.ragged else output.shape


def bytes_in(binding: Binding, output: Slot) -> int:
    return math.prod(shape_in(binding, output)) * ITEM_SIZES[output.dtype]

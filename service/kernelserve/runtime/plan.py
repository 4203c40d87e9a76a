"""A native plan, with what it takes to check a call and to make a result of its buffers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kernelserve import _native
from kernelserve.errors import ServiceError, too_large_for_json
from kernelserve.ops.graph import Cost, Limits, SparseVar, Var
from kernelserve.ops.node import Operand
from kernelserve_client._values import ITEM_SIZES, Sparse, Tensor

from .binding import Binding, Buffer
from .messages import KernelReport, Result
from .recipe import Recipe, place_of
from .store import Variable


@dataclass(slots=True, frozen=True)
class Plan:
    native: _native.Plan
    recipe: Recipe
    constants: list[Buffer]
    outputs: dict[str, Operand]
    updated: dict[int, tuple[int, str]]  # feeds written in place: the step, and its name for each
    cost: Cost
    rows: int  # ragged rows in the call that `cost` is for
    held_bytes: int

    def admit(self, binding: Binding, limits: Limits) -> int:
        """Checks what the key does not prove, and returns this call's work."""
        for feed, (step, name) in self.updated.items():
            if feed not in binding.variables:
                message = f'in_place needs {name} to be a variable, as in {{"ref": "table"}}'
                raise ServiceError("invalid_request", message).within(self._place(step))
        if not binding.rows:
            return self.cost.work
        cost, extra = self.cost, sum(binding.rows.values()) - self.rows
        work = cost.work + extra * cost.row_work
        limits.check(cost.memory + extra * cost.row_memory, work)
        return work

    def admit_as_text(self, binding: Binding, limits: Limits, bytes_per_element: int) -> None:
        """Checked ahead, since a refusal after the run would leave its updates standing."""
        elements = sum(
            output.values.size
            if isinstance(output, SparseVar)
            else math.prod(shape_in(binding, output))
            for output in self.outputs.values()
        )
        if elements * bytes_per_element > limits.memory:
            raise too_large_for_json(elements, limits.memory)

    def prepare(self, binding: Binding) -> None:
        self.native.prepare(binding.buffers + self.constants)

    def run(self, binding: Binding, cache: str) -> Result:
        try:
            buffers, reports, packing_us = self.native.run(binding.buffers + self.constants)
        except _native.StepFailed as failure:
            step, message = failure.args
            raise ServiceError("invalid_value", message).within(self._place(step)) from None
        except MemoryError:
            raise ServiceError("too_large", "the server has too little memory for this") from None

        kernels: list[KernelReport] = []
        compute_us = 0.0
        for step, (impl, spent) in zip(self.recipe.steps, reports, strict=True):
            impl = impl or "kernelserve:no_work"
            kernels.append({"op": step.op, "impl": impl, "cache": cache, "compute_us": spent})
            compute_us += spent
        return Result(self.results(buffers, binding), kernels, {}, packing_us, compute_us)

    def results(self, buffers: list[memoryview], binding: Binding) -> dict[str, Tensor | Sparse]:
        results: dict[str, Tensor | Sparse] = {}
        remaining = iter(buffers)
        for name, output in self.outputs.items():
            if isinstance(output, SparseVar):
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
        return place_of(self.recipe.steps[step].op, None if self.recipe.outputs is None else step)


def shape_in(binding: Binding, output: Var) -> tuple[int, ...]:
    """A ragged dense result has as many rows as the call's one ragged input."""
    return (*binding.rows.values(), *output.shape[1:]) if output.ragged else output.shape


def bytes_in(binding: Binding, output: Var) -> int:
    return math.prod(shape_in(binding, output)) * ITEM_SIZES[output.dtype]

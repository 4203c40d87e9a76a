"""What an operator's `lower` is given, and where it leaves its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from kernelserve.ir.arguments import Arguments
from kernelserve.ir.operator import Types
from kernelserve.ir.schema import Schema
from kernelserve.ir.shapes import Concrete

from . import blocks
from .builder import PlanBuilder
from .formula import Expression, evaluate
from .slots import Slot, Slots, SparseSlots


class LoweringContext(Arguments[Slot, SparseSlots]):
    """Every size is known, and `infer` has made the checks and given the wanted outputs' types."""

    def __init__(
        self,
        schema: Schema,
        inputs: Mapping[str, Sequence[Slots]],
        attrs: Mapping[str, Any],
        types: Types,
        builder: PlanBuilder,
    ) -> None:
        super().__init__(schema, inputs, attrs, types)
        self.types = types
        self.builder = builder
        self.results: dict[str, Slots] = {}

    def form(self, output: str = "out") -> tuple[str, Concrete]:
        """The dtype and the shape of an output."""
        return self.types[output].dtype, cast(Concrete, self.types[output].shape)

    def compute(self, value: Expression, output: str = "out", *, exact: bool = False) -> None:
        """Makes a formula's value an output."""
        dtype, shape = self.form(output)
        self.results[output] = evaluate(self.builder, value, shape, dtype, exact=exact)

    def give(self, slot: Slot, output: str = "out") -> None:
        """Makes a tensor an output, in the dtype and the shape that it should have."""
        dtype, shape = self.form(output)
        self.results[output] = blocks.cast(self.builder, slot, dtype).view(shape)

    def floats(self, name: str) -> Slot | None:
        """An optional input as float32."""
        return blocks.cast(self.builder, self.get(name), "float32")

    def operand(self, name: str) -> Slot:
        """An input, as float64 if the operator computes in that."""
        return blocks.cast(self.builder, self[name], "float64") if self.is_float64 else self[name]

    def indices(self, name: str) -> Slot:
        return blocks.cast(self.builder, self[name], "int64")

    def runtime(self, name: str, dtype: str | None = None) -> Slot | None:
        """A run-time attribute, of rank 0 if it is one number. None if it is not given."""
        x, dtype = self.get(name), dtype or ("float64" if self.is_float64 else "float32")
        return x and blocks.cast(self.builder, x.view(() if x.size == 1 else x.shape), dtype)

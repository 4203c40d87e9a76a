"""Where a tensor will be while a plan runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from kernelserve.ir.shapes import Concrete
from kernelserve.ir.sizes import Size
from kernelserve.ir.types import SparseType, TensorType
from kernelserve.wire import ITEM_SIZES


@dataclass(frozen=True, slots=True)
class Slot(TensorType):
    shape: Concrete  # in the call that is being planned
    index: int
    rows: Size | None = None  # the most that the first dimension is, if that changes with the call
    may_be_resident: bool = False  # and so to have packs

    def __hash__(self) -> int:
        return self.index  # not the shape, whose sizes may be traced

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_SIZES[self.dtype]

    @property
    def ragged(self) -> bool:
        return self.rows is not None

    @property
    def height(self) -> Size:
        """The first dimension, in any call."""
        return self.shape[0] if self.rows is None else self.rows

    @property
    def elements(self) -> Size:
        """The size, in any call."""
        return self.size if self.rows is None else self.rows * math.prod(self.shape[1:])

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape, bare=self.bare)

    @property
    def parts(self) -> tuple[Slot, ...]:
        return (self,)

    def view(self, shape: Sequence[int]) -> Slot:
        """The same elements under another shape, which costs nothing."""
        return Slot(self.dtype, tuple(shape), self.index, None, self.may_be_resident)

    def at(self, index: int) -> Slot:
        return Slot(self.dtype, self.shape, index, self.rows, self.may_be_resident, bare=self.bare)


@dataclass(frozen=True, slots=True)
class SparseSlots(SparseType):
    rows: Slot
    values: Slot
    height: int

    @property
    def shape(self) -> Concrete:
        return (self.height, *self.values.shape[1:])

    @property
    def type(self) -> SparseType:
        return SparseType(self.rows.type, self.values.type, self.height)

    @property
    def parts(self) -> tuple[Slot, ...]:
        return (self.rows, self.values)


Slots: TypeAlias = Slot | SparseSlots


def with_parts(slots: Slots, parts: Sequence[Slot]) -> Slots:
    if isinstance(slots, SparseSlots):
        return SparseSlots(parts[0], parts[1], slots.height)
    return parts[0]

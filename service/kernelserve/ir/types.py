"""What is known about a value before it is computed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from . import sizes
from .shapes import Shape
from .sizes import Size


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: str
    shape: Shape
    # Sent as a bare number, so it leaves the result's dtype to the other operands.
    bare: bool = field(default=False, kw_only=True)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    def __str__(self) -> str:
        return str(list(self.shape))


@dataclass(frozen=True, slots=True)
class SparseType:
    """Some rows of a tensor with `height` rows: at most as many as `rows` has elements."""

    rows: TensorType
    values: TensorType
    height: Size

    @property
    def dtype(self) -> str:
        return self.values.dtype

    @property
    def shape(self) -> Shape:
        """The shape of the dense tensor that the rows are part of."""
        return (self.height, *self.values.shape[1:])

    def __str__(self) -> str:
        return f"{list(self.shape)} (sparse rows with values {self.values})"


Type: TypeAlias = TensorType | SparseType

"""What converters work with: tensors, and the kinds of their parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from numpy.typing import NDArray

from kernelserve.ir.formula import Arithmetic, Formula
from kernelserve.ir.graph import Value
from kernelserve.ir.shapes import Shape
from kernelserve.ir.sizes import Size, Symbolic, product
from kernelserve.wire import FLOAT_DTYPES

from .errors import invalid

Operand: TypeAlias = "Term | Formula | float"
Entries: TypeAlias = NDArray[Any]  # of objects, each a Size


@dataclass(slots=True, eq=False)
class Term(Arithmetic):
    """A tensor. Shape arithmetic has only `entries`, until a node comes to read it."""

    dtype: str
    shape: Shape
    value: Value | None = None
    entries: Entries | None = None

    @classmethod
    def of(cls, value: Value) -> Term:
        return cls(value.type.dtype, value.type.shape, value)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_DTYPES

    @property
    def real_dtype(self) -> str:
        """The float that holds its values between two steps."""
        return "float64" if self.dtype in ("float64", "int32", "int64") else "float32"

    def axis(self, axis: int, *, added: int = 0) -> int:
        """Counted from the front, in a tensor that has `added` more dimensions."""
        if not -self.rank - added <= axis < self.rank + added:
            raise invalid(f"the axis {axis} is out of range for {self}")
        return axis % (self.rank + added)

    def axes(self, axes: list[int], *, added: int = 0) -> list[int]:
        counted = [self.axis(axis, added=added) for axis in axes]
        if len(set(counted)) < len(counted):
            raise invalid(f"the axes {axes} repeat an axis of {self}")
        return counted

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


# A parameter of one of these kinds needs its input's value, and not just its type. All but the
# first may also come as an attribute, as they did in older opsets.
Known: TypeAlias = Annotated[Term, "known"]  # the converter reads it itself
Sizes: TypeAlias = Annotated[list[int | Symbolic], "sizes"]
Ints: TypeAlias = Annotated[list[int], "numbers"]
Floats: TypeAlias = Annotated[list[float], "numbers"]

"""The values that cross the wire, as both the SDK and the service hold them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

ITEM_SIZES = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float64": 8,
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
    "bool": 1,
}
FLOAT_DTYPES = frozenset({"float32", "bfloat16", "float16", "float64"})
CONSTANT_PREFIX = "sha256:"


@dataclass(slots=True)
class Tensor:
    """Row-major, little-endian elements. `data` is a flat view of exactly their bytes."""

    dtype: str
    shape: tuple[int, ...]
    data: memoryview


@dataclass(slots=True)
class TensorSpec:
    """A tensor without its data, which is all that a warm-up needs."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(slots=True)
class Ref:
    """A resident tensor. A constant's may bring the tensor along; a variable's may pin an epoch."""

    name: str
    tensor: Tensor | None = None
    epoch: int | None = None


@dataclass(slots=True)
class Sparse:
    """Some rows of a tensor with `height` rows. Duplicates add up."""

    rows: Tensor | TensorSpec | Ref | list[Any]
    values: Tensor | TensorSpec | Ref | list[Any]
    height: int


# A list holds nested numbers, or the values of a list input such as sum's xs.
Value: TypeAlias = Tensor | TensorSpec | Ref | Sparse | float | int | list[Any]

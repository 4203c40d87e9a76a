"""Arithmetic on shapes, whose sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TypeAlias, TypeVar, overload

from . import sizes
from .sizes import Size

Shape: TypeAlias = tuple[Size, ...]
Concrete: TypeAlias = tuple[int, ...]

S = TypeVar("S", bound=Size)


@overload
def broadcast(a: Concrete, b: Concrete) -> Concrete | None: ...
@overload
def broadcast(a: Shape, b: Shape) -> Shape | None: ...
def broadcast(a: Shape, b: Shape) -> Shape | None:
    """NumPy's broadcast of two shapes; None if they surely clash."""
    stretched = []
    for x, y in zip_longest(reversed(a), reversed(b), fillvalue=1):
        if (size := sizes.broadcast(x, y)) is None:
            return None
        stretched.append(size)
    return tuple(reversed(stretched))


def broadcast_all(shapes: Iterable[Shape]) -> Shape | None:
    result: Shape | None = ()
    for shape in shapes:
        result = None if result is None else broadcast(result, shape)
    return result


def keeps_order(shape: Shape, axes: Sequence[int]) -> bool:
    """Whether this transpose moves only axes of size 1, and so no element."""
    order = [axis for axis in axes if shape[axis] != 1]
    return order == sorted(order)


def may_stretch(shape: Shape, target: Shape) -> bool:
    """False if `shape` surely does not broadcast to `target`."""
    return len(shape) <= len(target) and not any(
        sizes.differ(size, 1) and sizes.differ(size, wanted)
        for size, wanted in zip(reversed(shape), reversed(target), strict=False)
    )


def differ(a: Shape, b: Shape) -> bool:
    """Whether the shapes surely differ."""
    return len(a) != len(b) or any(map(sizes.differ, a, b))


def strides_of(shape: Sequence[int]) -> Concrete:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def padded(shape: tuple[S, ...], rank: int) -> tuple[S | int, ...]:
    return (1,) * (rank - len(shape)) + shape


def inverse(permutation: Sequence[int]) -> Concrete:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))

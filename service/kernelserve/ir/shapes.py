"""Arithmetic on shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest

from kernelserve.lowering.builder import Shape


def broadcast(a: Shape, b: Shape) -> Shape | None:
    """NumPy's broadcast of two shapes; None if they clash."""
    sizes = []
    for x, y in zip_longest(reversed(a), reversed(b), fillvalue=1):
        if x != y and 1 not in (x, y):
            return None
        sizes.append(y if x == 1 else x)
    return tuple(reversed(sizes))


def strides_of(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def inverse(permutation: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))

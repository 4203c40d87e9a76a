"""The small steps that many operators are made of."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, overload

from kernelserve import _native
from kernelserve.ir.shapes import padded, strides_of

from .builder import ELEMENT_WORK, ROW_WORK, PlanBuilder, Shape, Slot
from .formula import Expression, evaluate, of


class Placement(NamedTuple):
    """Where a block of `shape` elements is read and written, counted in elements."""

    shape: Shape
    from_offset: int
    from_strides: Shape
    to_offset: int
    to_strides: Shape


@overload
def cast(builder: PlanBuilder, x: Slot, dtype: str) -> Slot: ...
@overload
def cast(builder: PlanBuilder, x: Slot | None, dtype: str) -> Slot | None: ...
def cast(builder: PlanBuilder, x: Slot | None, dtype: str) -> Slot | None:
    """As ndarray.astype, and free if there is nothing to change."""
    if x is None or x.dtype == dtype:
        return x
    out = builder.new(dtype, x.shape, rows=x.rows)
    if out.size or out.ragged:
        builder.emit(partial(_native.cast, x.dtype, dtype), [x], [out])
    return out


def copy(
    builder: PlanBuilder, parts: Sequence[tuple[Slot, Placement]], dtype: str, shape: Shape
) -> Slot:
    """A tensor put together from `parts`, and zero wherever they leave it uncovered."""
    parts = [(cast(builder, x, dtype), place) for x, place in parts if 0 not in place.shape]
    out = builder.new(dtype, shape)
    if out.size:
        build = partial(_native.copy, tuple(place for _, place in parts), dtype, out.size)
        work = sum(_copying_work(place) for _, place in parts)
        builder.emit(build, [x for x, _ in parts], [out], work=work)
    return out


def _copying_work(place: Placement) -> int:
    """A copy goes a matrix at a time, and is quick only along long contiguous rows."""
    lengths = [size for size in place.shape if size > 1] or [1]
    in_rows = lengths[-1] >= 8 and place.from_strides[-1:] == place.to_strides[-1:] == (1,)
    count, matrix = math.prod(lengths), lengths[-1] * min(lengths[:-1], default=1)
    return count // matrix * ROW_WORK + (0 if in_rows else count * 4 * ELEMENT_WORK)


def transpose(builder: PlanBuilder, x: Slot, axes: Sequence[int]) -> Slot:
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return x.view(shape)
    strides = strides_of(x.shape)
    place = Placement(shape, 0, tuple(strides[axis] for axis in axes), 0, strides_of(shape))
    return copy(builder, [(x, place)], x.dtype, shape)


def sum_axes(builder: PlanBuilder, x: Slot, axes: Collection[int]) -> Slot:
    """Sums in float32, and leaves the summed dimensions as 1."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if x.size == 0:
        return evaluate(builder, 0, shape, "float32")
    dimensions = [(axis in axes, size) for axis, size in enumerate(x.shape) if size != 1]
    runs = [
        (summed, math.prod(size for _, size in run))
        for summed, run in groupby(dimensions, key=lambda dimension: dimension[0])
    ]
    # Outer runs go first: their rows are the longest, and they leave less for the others.
    outer, inner = 1, x.size
    for summed, size in runs:
        inner //= size
        if not summed:
            outer *= size
            continue
        out = builder.new("float32", (outer * inner,))
        build = partial(_native.sum, outer, size, inner, x.dtype)
        work = x.size * ELEMENT_WORK + outer * 2 * ROW_WORK
        builder.emit(build, [x], [out], work=work, scratch_bytes=x.size // 64 * 4)  # partial sums
        x = out
    return x.view(shape)


def sum_to(
    builder: PlanBuilder, value: Expression, shape: Shape, target: Shape, dtype: str
) -> Slot:
    """Undoes a broadcast from `target` to `shape` by summing, as a gradient must."""
    axes = [axis for axis, size in enumerate(padded(target, len(shape))) if size != shape[axis]]
    if not axes:
        return evaluate(builder, value, shape, dtype).view(target)
    plain = of(value).plain
    full = plain if plain and plain.shape == shape else evaluate(builder, value, shape, "float32")
    total = sum_axes(builder, full, axes)
    return evaluate(builder, total, total.shape, dtype).view(target)

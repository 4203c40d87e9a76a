"""The small steps that many operators are made of."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, overload

from kernelserve import _native
from kernelserve.ir.formula import apply, of
from kernelserve.ir.shapes import Concrete, keeps_order, padded, strides_of
from kernelserve.wire import FLOAT_DTYPES, ITEM_SIZES

from .builder import PlanBuilder
from .cost import ELEMENT_WORK, ROW_WORK
from .formula import Expression, evaluate, exact_dtype
from .slots import Slot

# A kernel cannot pause within a row that it takes whole, so a longer one is computed in steps.
LONG_ROW = 1 << 21


class Placement(NamedTuple):
    """Where a block of `shape` elements is read and written, counted in elements."""

    shape: Concrete
    from_offset: int
    from_strides: Concrete
    to_offset: int
    to_strides: Concrete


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
    builder: PlanBuilder, parts: Sequence[tuple[Slot, Placement]], dtype: str, shape: Concrete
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


def broadcast(builder: PlanBuilder, x: Slot, dtype: str, shape: Concrete) -> Slot:
    """As numpy.broadcast_to, of `x` cast to `dtype`."""
    if (given := padded(x.shape, len(shape))) == shape:
        return cast(builder, x, dtype)
    along = zip(given, strides_of(given), strict=True)
    strides = tuple(0 if size == 1 else stride for size, stride in along)
    return copy(builder, [(x, Placement(shape, 0, strides, 0, strides_of(shape)))], dtype, shape)


def transpose(builder: PlanBuilder, x: Slot, axes: Sequence[int]) -> Slot:
    shape = tuple(x.shape[axis] for axis in axes)
    if keeps_order(x.shape, axes):
        return x.view(shape)
    strides = strides_of(x.shape)
    place = Placement(shape, 0, tuple(strides[axis] for axis in axes), 0, strides_of(shape))
    return copy(builder, [(x, place)], x.dtype, shape)


def pad(
    builder: PlanBuilder, x: Slot, before: Concrete, shape: Concrete, mode: str, value: Slot | None
) -> Slot:
    """`x`, placed in `shape` from `before` on. What falls outside is cropped."""
    after = tuple(n - low - size for n, low, size in zip(shape, before, x.shape, strict=True))
    if not (changed := [axis for axis in range(x.rank) if before[axis] or after[axis]]):
        return x
    out, last = builder.new(x.dtype, shape), changed[-1]
    if out.size:
        edges = 0 if mode == "constant" else max(before[last], 0) + max(after[last], 0)
        builder.emit(
            partial(_native.pad, x.shape, before, after, mode, x.dtype),
            [x, cast(builder, value, x.dtype)],
            [out],
            work=math.prod(shape[:last]) * (1 + last + edges) * ROW_WORK // 2,
        )
    return out


def to_channels_last(builder: PlanBuilder, x: Slot, channels_last: bool) -> Slot:
    return x if channels_last else transpose(builder, x, (0, *range(2, x.rank), 1))


def from_channels_last(builder: PlanBuilder, x: Slot, channels_last: bool) -> Slot:
    return x if channels_last else transpose(builder, x, (0, x.rank - 1, *range(1, x.rank - 1)))


def where(
    builder: PlanBuilder, condition: Slot, x: Slot, y: Slot, shape: Concrete, dtype: str
) -> Slot:
    """As numpy.where, of `x` and `y` cast to `dtype`. No element loses a digit."""
    x, y = cast(builder, x, dtype), cast(builder, y, dtype)
    chosen = apply("where", cast(builder, condition, "bool"), x, y)
    return evaluate(builder, chosen, shape, dtype, exact=dtype not in FLOAT_DTYPES)


def sum_axes(builder: PlanBuilder, x: Slot, axes: Collection[int], *, exact: bool = False) -> Slot:
    """Sums in float32, or if `exact` in int64 or float64, and leaves the summed dimensions as 1.

    A lone element is left in its own dtype. An exact sum that does not fit saturates.
    """
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if exact and x.dtype == "int64" and x.size:
        return _wide_sum(builder, x, axes).view(shape)
    # No tensor holds enough of the narrower integers to wrap.
    function = "wrapping_add" if _arithmetic(x, exact) == "int64" else "add"
    return reduce_axes(builder, function, x, axes, exact=exact)


def reduce_axes(
    builder: PlanBuilder, function: str, x: Slot, axes: Collection[int], *, exact: bool = False
) -> Slot:
    """As sum_axes, by maximum, minimum or multiply, or exact integers also by wrapping_add or
    wrapping_multiply. NaN passes on, and nothing at all gives the function's identity."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if x.size == 0:
        dtype = _arithmetic(x, exact)
        identity = _identity(function, x.dtype, dtype == "int64")
        return evaluate(builder, identity, shape, dtype, exact=dtype == "int64")
    return _reduce(builder, function, x, axes, exact).view(shape)


def _arithmetic(x: Slot, exact: bool) -> str:
    return exact_dtype(x) if exact else "float32"


def _identity(function: str, dtype: str, exact: bool) -> float:
    """The ends of int64 become those of any integer when they are stored, but not of bool."""
    low, high = (-(2**63), 2**63 - 1) if exact else (-math.inf, math.inf)
    if dtype == "bool":
        low, high = 0, 1
    return {"maximum": low, "minimum": high, "add": 0, "wrapping_add": 0}.get(function, 1)


def arg_extreme(
    builder: PlanBuilder, function: str, x: Slot, axis: int, *, last: bool = False
) -> Slot:
    """Where along `axis` the maximum or minimum, or else a NaN, first or last lies. It is int64,
    and leaves the axis, which must not be empty, as 1."""
    assert x.shape[axis] > 0
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if x.size == 0 or x.shape == shape:
        return evaluate(builder, 0, shape, "int64")
    extremes = _reduce(
        builder, function, x, [axis], x.dtype == "float64" or x.dtype not in FLOAT_DTYPES
    )
    out = builder.new("int64", shape)
    build = partial(_native.find, *around(x, axis), x.dtype, last)
    work = (x.size + 8 * out.size) * 8 * ELEMENT_WORK + math.prod(shape[:axis]) * ROW_WORK
    builder.emit(build, [x, extremes], [out], work=work)
    return out


def cumsum(
    builder: PlanBuilder,
    x: Slot,
    axis: int,
    *,
    exact: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
) -> Slot:
    """Running sums: of floats float32, or float64 if `exact`, and else int64, which wraps."""
    x = cast(builder, x, _arithmetic(x, exact or x.dtype not in FLOAT_DTYPES))
    out = builder.new(x.dtype, x.shape)
    if out.size:
        build = partial(_native.cumsum, *around(x, axis), x.dtype, exclusive, reverse)
        work = x.size * 8 * ELEMENT_WORK + math.prod(x.shape[:axis]) * ROW_WORK
        builder.emit(build, [x], [out], work=work)
    return out


def around(x: Slot, axis: int) -> tuple[int, int, int]:
    """x's shape as three sizes, with `axis` in the middle."""
    return math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])


def _runs(x: Slot, axes: Collection[int]) -> list[tuple[int, int, int]]:
    """[outer, run, inner] for each run of neighbouring `axes`, once those before it are reduced.

    Outer runs go first: their rows are the longest, and they leave less for the others.
    """
    dimensions = [(axis in axes, size) for axis, size in enumerate(x.shape) if size != 1]
    runs, outer, inner = [], 1, x.size
    for reduced, run in groupby(dimensions, key=lambda dimension: dimension[0]):
        size = math.prod(size for _, size in run)
        inner //= size
        if reduced:
            runs.append((outer, size, inner))
        else:
            outer *= size
    return runs


def _reduce(
    builder: PlanBuilder, function: str, x: Slot, axes: Collection[int], exact: bool
) -> Slot:
    for outer, size, inner in _runs(x, axes):
        out = builder.new(_arithmetic(x, exact), (outer * inner,))
        build = partial(_native.reduce, function, outer, size, inner, x.dtype, out.dtype)
        work = x.size * ELEMENT_WORK * (4 if exact else 1) + outer * 2 * ROW_WORK
        partial_sums = x.size // 64 * ITEM_SIZES[out.dtype]
        builder.emit(build, [x], [out], work=work, scratch_bytes=partial_sums)
        x = out
    return x


def _wide_sum(builder: PlanBuilder, x: Slot, axes: Collection[int]) -> Slot:
    """One pass, since a partial sum might not fit where the total does."""
    match _runs(x, axes):
        case []:
            return x
        case [(outer, size, inner)]:
            out = builder.new("int64", (outer * inner,))
            build = partial(_native.wide_sum, outer, size, inner)
            builder.emit(build, [x], [out], work=x.size * 4 * ELEMENT_WORK + outer * ROW_WORK)
            return out
        case _:
            order = sorted(range(x.rank), key=lambda axis: axis in axes)
            return _wide_sum(
                builder, transpose(builder, x, order), range(x.rank - len(axes), x.rank)
            )


def sum_to(
    builder: PlanBuilder, value: Expression, shape: Concrete, target: Concrete, dtype: str
) -> Slot:
    """Undoes a broadcast from `target` to `shape` by summing, as a gradient must."""
    axes = [axis for axis, size in enumerate(padded(target, len(shape))) if size != shape[axis]]
    if not axes:
        return evaluate(builder, value, shape, dtype).view(target)
    plain, wide = of(value).plain, "float64" if dtype == "float64" else "float32"
    full = plain if plain and plain.shape == shape else evaluate(builder, value, shape, wide)
    total = sum_axes(builder, full, axes, exact=wide == "float64")
    return evaluate(builder, total, total.shape, dtype).view(target)

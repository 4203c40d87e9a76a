"""Moving elements along a time axis, by a length or a position for each of a batch."""

from __future__ import annotations

from typing import Literal

from kernelserve.ir import shapes, sizes
from kernelserve.ir.formula import apply

from ..builder import Builder
from ..errors import require
from ..terms import Term


def ReverseSequence(
    b: Builder,
    x: Term,
    sequence_lens: Term,
    *,
    batch_axis: Literal[0, 1] = 1,
    time_axis: Literal[0, 1] = 0,
) -> Term:
    require(batch_axis != time_axis, "its batch_axis and time_axis must differ")
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    lengths = b.emit("bounded", x=sequence_lens, limit=[steps + 1], what="sequence_lens")
    lengths = b.along(b.reshape(lengths, [batch]), batch_axis, 2)
    time, row = (
        b.along(b.positions(steps), time_axis, 2),
        b.along(b.positions(batch), batch_axis, 2),
    )
    source = apply("where", time < lengths, lengths - 1 - time, time)
    major, minor = (row, source) if time_axis else (source, row)
    places = b.compute(major * b.known(x.shape[1]) + minor)
    flat = b.reshape(x, (batch * steps, *x.shape[2:]))
    return b.emit("gather", x.dtype, x=flat, indices=places, axis=0)


def TensorScatter(
    b: Builder,
    cache: Term,
    update: Term,
    write_indices: Term | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Term:
    require(axis := cache.axis(axis), "its axis cannot be the batch's")
    capacity, count = cache.shape[axis], update.shape[axis]
    expected = (*cache.shape[:axis], count, *cache.shape[axis + 1 :])
    fits = not shapes.differ(update.shape, expected) and not sizes.exceeds(count - capacity, 0)
    require(fits, "the update {} does not fit the cache {}", update, cache)
    b.assume_natural(capacity - count)
    starts = b.reshape(write_indices, cache.shape[:1]) if write_indices else b.known([0])
    if mode == "linear":
        starts = b.emit("bounded", x=starts, limit=[capacity - count + 1], what="write_indices")
    wrapped = apply("mod", b.along(starts, 0, axis + 1), b.known(capacity))
    lines = b.reshape(b.positions(sizes.product(cache.shape[:axis])), (*cache.shape[:axis], 1))
    within = apply("mod", wrapped + b.positions(count), b.known(capacity))
    places = b.reshape(b.compute(lines * b.known(capacity) + within), (*expected[: axis + 1], 1))
    flat = b.reshape(cache, (sizes.product(cache.shape[: axis + 1]), *cache.shape[axis + 1 :]))
    written = b.emit("scatter_nd", cache.dtype, x=flat, indices=places, updates=update)
    return b.reshape(written, cache.shape)

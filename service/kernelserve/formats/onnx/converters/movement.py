"""Operators that move elements."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Literal

from kernelserve.ir import shapes, sizes
from kernelserve.ir.formula import apply
from kernelserve.ir.sizes import NeedsSizes

from ..builder import Builder, is_concrete
from ..errors import invalid, require
from ..terms import Ints, Sizes, Term

_PAD_MODES = {"edge": "replicate", "wrap": "circular"}


def Reshape(b: Builder, x: Term, shape: Sizes, *, allowzero: int = 0) -> Term:
    for size in shape if b.measures and not allowzero else ():
        if b.measures and b.measures.is_read(size):  # a 0 would mean the input's size
            b.assume_natural(size - 1)
    copied = [x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)]
    return b.reshape(x, copied)


def Flatten(b: Builder, x: Term, *, axis: int = 1) -> Term:
    axis = axis if axis == x.rank else x.axis(axis)
    return b.reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


def Squeeze(b: Builder, x: Term, axes: Ints | None = None) -> Term:
    if not axes and not is_concrete(x.shape):
        raise NeedsSizes
    dropped = x.axes(axes) if axes else [axis for axis, size in enumerate(x.shape) if size == 1]
    for axis in dropped:
        require(not sizes.differ(x.shape[axis], 1), "the axis {} of {} is not of size 1", axis, x)
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def Unsqueeze(b: Builder, x: Term, axes: Ints) -> Term:
    added, kept = set(x.axes(axes, added=len(axes))), iter(x.shape)
    return b.reshape(x, [1 if axis in added else next(kept) for axis in range(x.rank + len(axes))])


def Transpose(b: Builder, x: Term, *, perm: list[int] | None = None) -> Term:
    return b.transpose(x, range(x.rank)[::-1] if perm is None else x.axes(perm))


def Concat(b: Builder, *xs: Term, axis: int) -> Term:
    return b.concat(xs, axis)


def Expand(b: Builder, x: Term, shape: Sizes) -> Term:
    if (stretched := shapes.broadcast(x.shape, tuple(shape))) is None:
        raise invalid(f"{x} does not broadcast with {shape}")
    return b.broadcast(x, stretched)


def Tile(b: Builder, x: Term, repeats: Sizes) -> Term:
    for axis, (size, count) in enumerate(zip(x.shape, repeats, strict=True)):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if size == 1:
            x = b.broadcast(x, (*before, count, *after))
        elif count != 1:
            outer, inner = sizes.product(before), size * sizes.product(after)
            copies = b.broadcast(b.reshape(x, (outer, 1, inner)), (outer, count, inner))
            x = b.reshape(copies, (*before, count * size, *after))
    return x


def Slice(
    b: Builder,
    x: Term,
    starts: Sizes,
    ends: Sizes,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Term:
    axes = x.axes(list(range(len(starts))) if axes is None else axes)
    steps = [1] * len(starts) if steps is None else steps
    # Going backwards from before the first element, ONNX takes that one, and Python none.
    starts = [
        start if step > 0 or start == -1 else sizes.maximum(start, -x.shape[axis])
        for axis, start, step in zip(axes, starts, steps, strict=True)
    ]
    return b.slices(x, axes, starts, ends, steps)


def Split(
    b: Builder, x: Term, split: Sizes | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Term]:
    length, count = x.shape[axis := x.axis(axis)], len(b.outputs)
    require((len(split or ()) or num_outputs) in (0, count), f"it cannot make {count} parts")
    if not split:
        part = (length + count - 1) // count
        split = [*[part] * (count - 1), length - part * (count - 1)]
    fits = not sizes.differ(sizes.total(split), length)
    require(fits and not any(sizes.exceeds(-n, 0) for n in split), "{} does not split {}", split, x)
    if not is_concrete([length]) and sizes.total(split) != length:  # this fails unless they add up
        x = b.reshape(x, (*x.shape[:axis], sizes.total(split), *x.shape[axis + 1 :]))
    for size in split:
        b.assume_natural(size)
    return [b.slice(x, axis, start, end) for start, end in pairwise([0, *accumulate(split)])]


def Pad(
    b: Builder,
    x: Term,
    pads: Sizes,
    value: Term | float | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Term:
    padded = range(x.rank) if axes is None else x.axes(axes)
    pairs = zip(pads[: len(padded)], pads[len(padded) :], strict=True)
    around = dict(zip(padded, pairs, strict=True))
    pad = [size for axis in reversed(range(x.rank)) for size in around.get(axis, (0, 0))]
    if all(size == 0 for size in pad):
        return x
    fill = b.literal(value, x.dtype) if isinstance(value, float) else value
    fill = fill if mode == "constant" and fill and fill.size != 0 else None
    return b.emit("pad", x.dtype, x=x, value=fill, pad=pad, mode=_PAD_MODES.get(mode, mode))


def DepthToSpace(
    b: Builder, x: Term, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Term:
    require(blocksize > 0, "its blocksize must be positive")
    (batch, depth, height, width), block = x.shape, (blocksize, blocksize)
    channels = depth // blocksize**2
    split = (*block, channels) if mode == "DCR" else (channels, *block)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    moved = b.transpose(b.reshape(x, (batch, *split, height, width)), order)
    return b.reshape(moved, (batch, channels, height * blocksize, width * blocksize))


def SpaceToDepth(
    b: Builder, x: Term, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Term:
    require(blocksize > 0, "its blocksize must be positive")
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    moved = b.transpose(b.reshape(x, (batch, channels, rows, blocksize, columns, blocksize)), order)
    return b.reshape(moved, (batch, channels * blocksize**2, rows, columns))


def Trilu(b: Builder, x: Term, k: Term | None = None, *, upper: int = 1) -> Term:
    rows, columns = x.shape[-2:]
    above = b.positions(columns) - b.along(b.positions(rows), 0, 2)
    diagonal = b.reshape(k, ()) if k else 0
    is_kept = apply("less_equal", *((diagonal, above) if upper else (above, diagonal)))
    zero = b.literal(0, x.dtype)
    return b.emit("where", x.dtype, condition=b.compute(is_kept, "bool"), x=x, y=zero)

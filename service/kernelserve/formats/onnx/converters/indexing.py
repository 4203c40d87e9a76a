"""Gathering and scattering."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from kernelserve.ir.sizes import NeedsSizes

from ..builder import Builder, is_concrete, is_few
from ..errors import require
from ..terms import Term

_Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]


def Gather(b: Builder, x: Term, indices: Term, *, axis: int = 0) -> Term:
    axis, entries = x.axis(axis), b.entries(x)
    picks = None if entries is None else b.entries(indices)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if entries is None or picks is None or not is_concrete(list(picks.flat)) or not is_few(shape):
        return b.emit("gather", x.dtype, x=x, indices=indices, axis=axis)
    length = entries.shape[axis]
    for pick in picks.flat:
        require(-length <= pick < length, "the index {} is out of range for {}", pick, x)
    return b.known(np.take(entries, picks.astype(np.int64), axis), x.dtype)


def GatherElements(b: Builder, x: Term, indices: Term, *, axis: int = 0) -> Term:
    return b.emit("gather_elements", x.dtype, x=x, indices=indices, axis=axis)


def GatherND(b: Builder, x: Term, indices: Term, *, batch_dims: int = 0) -> Term:
    _need_tuple_size(indices)
    return b.emit("gather_nd", x.dtype, x=x, indices=indices, batch_dims=batch_dims)


def ScatterElements(
    b: Builder,
    x: Term,
    indices: Term,
    updates: Term,
    *,
    axis: int = 0,
    reduction: _Reduction = "none",
) -> Term:
    inputs = {"x": x, "indices": indices, "updates": updates}
    return b.emit("scatter_elements", x.dtype, **inputs, axis=axis, reduction=reduction)


Scatter = ScatterElements  # its name before opset 11


def ScatterND(
    b: Builder, x: Term, indices: Term, updates: Term, *, reduction: _Reduction = "none"
) -> Term:
    _need_tuple_size(indices)
    return b.emit("scatter_nd", x.dtype, x=x, indices=indices, updates=updates, reduction=reduction)


def _need_tuple_size(indices: Term) -> None:
    """The size of an index tuple must be known, since the result's rank depends on it."""
    if not is_concrete(indices.shape[-1:]):
        raise NeedsSizes

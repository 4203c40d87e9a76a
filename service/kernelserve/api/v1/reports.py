"""Encodes a reply's `kernels`, which for a long program could take longer than running it."""

from __future__ import annotations

import functools
from itertools import repeat

import msgspec
import numpy as np
from numpy.typing import NDArray

from kernelserve.messages import Reports

_FEW_STEPS = 32
_TIME = np.dtype(">f8")  # as msgpack has it


class _Entry(msgspec.Struct, gc=False):
    op: str
    impl: str
    cache: str
    compute_us: float  # last, so that it ends the entry's bytes


class _Profiled(_Entry, gc=False):
    name: str
    shapes: list[tuple[int, ...]]


def entries(reports: Reports) -> list[_Entry]:
    ops, impls, cache, times, names, shapes = reports
    columns = ops, impls.split("\n"), repeat(cache), times
    return list(map(_Profiled, *columns, names, shapes) if names else map(_Entry, *columns))


def as_msgpack(reports: Reports) -> bytes | bytearray:
    ops, impls, cache, times, names, _ = reports
    if len(ops) <= _FEW_STEPS or names:
        return msgspec.msgpack.encode(entries(reports))
    blank, offsets = _without_times(ops, impls, cache)
    filled = bytearray(blank)
    at_any_byte = np.ndarray(len(filled) - _TIME.itemsize + 1, _TIME, filled, strides=(1,))
    at_any_byte[offsets] = times
    return filled


@functools.lru_cache(maxsize=16)
def _without_times(ops: tuple[str, ...], impls: str, cache: str) -> tuple[bytes, NDArray[np.int64]]:
    """The entries as msgpack with times of zero, and the offset of each time in those bytes."""
    listed = entries(Reports(ops, impls, cache, [0.0] * len(ops)))
    blank = msgspec.msgpack.encode(listed)
    ends = np.cumsum([len(msgspec.msgpack.encode(each)) for each in listed])
    return blank, len(blank) - ends[-1] + ends - _TIME.itemsize

"""A key-value cache, laid out as native/kernels/attention/kv_cache.cpp writes it."""

from __future__ import annotations

import mmap
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from kernelserve.wire import Tensor, from_array, to_array


class KvCache:
    """Room for `capacity` positions, of which the first `length` count. A step writes after those,
    and is committed by raising the length. `heads` has each tensor's count and size of heads."""

    def __init__(self, heads: Mapping[str, tuple[int, int]], batch: int, capacity: int) -> None:
        self.heads = heads
        self.batch = batch
        self.capacity = capacity
        self.length = 0
        # Small pages that are mapped as they are written, so unused capacity takes no memory.
        try:
            pages = mmap.mmap(-1, capacity * batch * position_bytes(heads), mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError from None
        with suppress(OSError, AttributeError):  # the system has no huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        self.data = memoryview(pages)

    @property
    def written_bytes(self) -> int:
        """The most that its positions so far take. Each head ends inside a page."""
        pages = 2 * mmap.PAGESIZE * sum(count for count, _ in self.heads.values())
        return min(self.batch * (self.length * position_bytes(self.heads) + pages), len(self.data))

    def arrays(self, length: int) -> dict[str, NDArray[np.float32]]:
        """Views of the first positions."""
        flat, start, arrays = np.frombuffer(self.data, np.float32), 0, {}
        for name, (count, size) in self.heads.items():
            end = start + self.batch * count * self.capacity * size
            arrays[name] = flat[start:end].reshape(self.batch, count, -1, size)[:, :, :length]
            start = end
        return arrays

    def tensors(self) -> dict[str, Tensor]:
        return {name: from_array(each.copy()) for name, each in self.arrays(self.length).items()}

    def fill(self, source: KvCache | Mapping[str, Tensor], length: int) -> None:
        """Starts with the first positions of another cache, or of a model's outputs."""
        if isinstance(source, KvCache):
            given = source.arrays(length)
        else:
            given = {name: to_array(each) for name, each in source.items()}
        for name, own in self.arrays(length).items() if length else ():
            own[...] = given[name]
        self.length = length


def position_bytes(heads: Mapping[str, tuple[int, int]]) -> int:
    return sum(4 * count * size for count, size in heads.values())

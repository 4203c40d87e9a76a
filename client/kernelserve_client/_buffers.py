"""Memory for replies. Fresh pages cost a fault each, more than receiving into them does."""

from __future__ import annotations

import weakref
from collections import deque

import numpy as np

ALIGNMENT = 64
POOLED_FROM = 64 << 10
KEPT_BYTES = 256 << 20
KEPT_BLOCKS = 32


class BufferPool:
    """Lends aligned memory, and takes it back when the last array on it is gone.

    Blocks come back on any thread and inside the garbage collector, where a lock could deadlock.
    So each block changes hands through one atomic operation of a deque.
    """

    def __init__(self) -> None:
        self._free: deque[memoryview] = deque(maxlen=KEPT_BLOCKS)

    def lend(self, size: int) -> memoryview:
        if size < POOLED_FROM:
            return memoryview(bytearray(size))
        block = self._reuse(size) or _allocate(size)
        # NumPy skips intermediate arrays when it records a view's owner, but it cannot see
        # through a memoryview. So every view of the loan keeps the loan itself alive.
        loan = np.frombuffer(block, np.uint8, size)
        weakref.finalize(loan, self._take_back, block).atexit = False
        return loan.data

    def clear(self) -> None:
        self._free.clear()

    def _reuse(self, size: int) -> memoryview | None:
        for _ in range(len(self._free)):
            try:
                block = self._free.pop()
            except IndexError:
                break
            if size <= len(block) <= size + size // 2:
                return block
            self._free.appendleft(block)
        return None

    def _take_back(self, block: memoryview) -> None:
        self._free.append(block)
        try:
            while sum(map(len, tuple(self._free))) > KEPT_BYTES:
                self._free.popleft()
        except IndexError:
            pass


def _allocate(size: int) -> memoryview:
    # Replies to the same call differ by a few bytes. Pages that are never touched cost nothing.
    size += size // 16
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory.data[start : start + size]

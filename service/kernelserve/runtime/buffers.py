"""Memory from the pool that the kernels use, so that a warm request meets no page faults."""

from __future__ import annotations

from collections.abc import Sequence

from kernelserve._native import allocate

__all__ = ["allocate", "joined"]


def joined(parts: Sequence[memoryview]) -> memoryview:
    """A copy of the parts, one after another."""
    whole, offset = allocate(sum(map(len, parts))), 0
    for part in parts:
        whole[offset : offset + len(part)] = part
        offset += len(part)
    return whole

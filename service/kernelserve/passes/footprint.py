"""The memory that one model holds, counted before it is taken."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from kernelserve import _native
from kernelserve.errors import ServiceError

_STEP_BYTES = 256 << 10  # a model has many small tensors, which need not each be admitted


class Footprint:
    """A model's tensors, its folded values and its pinned packs, for as long as each is alive.

    `admit` takes the bytes that it holds, and those that it needs for good and briefly. It raises
    ServiceError if they do not fit.
    """

    def __init__(self, admit: Callable[[int, int, int], None] = lambda *_: None) -> None:
        self._admit = admit
        self.holdings = _native.Holdings()
        self._other_bytes = 0
        self._pack_limit = 0
        self._admitted = 0

    @property
    def nbytes(self) -> int:
        packs = max(self.holdings.pack_bytes, self._pack_limit)
        return self.holdings.tensor_bytes + packs + self._other_bytes

    def expect(self, lasting: int = 0, brief: int = 0) -> None:
        """Raises ServiceError unless there is room for this much more."""
        if (total := self.nbytes + lasting) + brief > self._admitted + _STEP_BYTES:
            self._admit(self.nbytes, lasting, brief)
            self._admitted = total

    def add(self, nbytes: int) -> None:
        """Counts memory that is in no pinned tensor."""
        self.expect(nbytes)
        self._other_bytes += nbytes

    def reserve_packs(self, nbytes: int) -> None:
        """Sets memory aside for the packs that calls will make. Packs beyond it go to the pack
        cache, as all do if there is no room for the reservation."""
        self._admit(self.nbytes, 0, 0)
        self._pack_limit = self.holdings.pack_bytes
        with suppress(ServiceError):
            self._admit(self.nbytes, nbytes, 0)
            self._pack_limit += nbytes
        self._admitted = self.nbytes
        self.holdings.limit_packs(self._pack_limit)

"""Counts what sequences and generations hold, against max_state_bytes. Use it on the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from kernelserve.errors import ServiceError

T = TypeVar("T")


class StateMemory:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.leased = 0
        self.spares: list[Spares[object]] = []  # which give way in this order

    @property
    def used(self) -> int:
        return self.leased + sum(each.nbytes for each in self.spares)

    def make_room(self, nbytes: int) -> bool:
        if self.leased + nbytes > self.limit:
            return False
        for spares in self.spares:
            while spares and self.used + nbytes > self.limit:
                spares.drop_oldest()
        return True

    def refusal(self, nbytes: int) -> ServiceError:
        """For state of this size, which found no room."""
        needs = f"this needs {nbytes:,} bytes of state, and max_state_bytes is {self.limit:,}"
        if nbytes > self.limit:
            return ServiceError("too_large", needs)
        return ServiceError("state_full", f"{needs}, of which others hold too much. Try again.")


class Lease:
    """The bytes that one sequence or generation holds. Nothing takes them away."""

    def __init__(self, memory: StateMemory) -> None:
        self._memory = memory
        self.nbytes = 0
        self.reserved = 0  # it never shrinks below this

    def try_resize(self, nbytes: int) -> bool:
        more = max(nbytes, self.reserved) - self.nbytes
        if more > 0 and not self._memory.make_room(more):
            return False
        self._memory.leased += more
        self.nbytes += more
        return True

    def resize(self, nbytes: int) -> None:
        if not self.try_resize(nbytes):
            raise self._memory.refusal(nbytes)

    def release(self) -> None:
        self.reserved = 0
        self.resize(0)


class _Spare(NamedTuple, Generic[T]):
    value: T
    nbytes: int
    timer: asyncio.TimerHandle


class Spares(Generic[T]):
    """Values that are worth keeping for a while, if no lease needs their memory."""

    def __init__(self, memory: StateMemory, most: int, most_bytes: int, seconds: float) -> None:
        self.nbytes = 0
        self._memory = memory
        self._most, self._most_bytes, self._seconds = most, most_bytes, seconds
        self._kept: dict[Hashable, _Spare[T]] = {}  # the oldest first
        memory.spares.append(self)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, key: Hashable) -> T | None:
        return self._kept[key].value if key in self._kept else None

    def items(self) -> list[tuple[Hashable, T]]:
        return [(key, each.value) for key, each in self._kept.items()]

    def keep(self, key: Hashable, value: T, nbytes: int) -> None:
        self.drop(key)
        if nbytes > self._most_bytes or not self._memory.make_room(nbytes):
            return
        while len(self) >= self._most or self.nbytes + nbytes > self._most_bytes:
            self.drop_oldest()
        timer = asyncio.get_running_loop().call_later(self._seconds, self.drop, key)
        self._kept[key] = _Spare(value, nbytes, timer)
        self.nbytes += nbytes

    def drop(self, key: Hashable) -> None:
        if spare := self._kept.pop(key, None):
            spare.timer.cancel()
            self.nbytes -= spare.nbytes

    def drop_oldest(self) -> None:
        self.drop(next(iter(self._kept)))

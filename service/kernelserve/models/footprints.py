"""Where a model finds room as it grows: an upload in the store, and any other in the budget."""

from __future__ import annotations

import gc
import threading
from weakref import WeakSet

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.passes.footprint import Footprint
from kernelserve.runtime.budget import Budget
from kernelserve.state.store import Store


def upload_footprint(store: Store, name: str) -> Footprint:
    """What it needs only briefly is a request's memory, and not the store's."""
    return Footprint(lambda held, lasting, _: store.resize_upload(name, held + lasting))


class ServedFootprints:
    """Of all the revisions from --models that are alive, whether loading, served or replaced."""

    def __init__(self, budget: Budget, store: Store) -> None:
        self._budget = budget
        self._store = store
        self._alive = WeakSet[Footprint]()
        self._lock = threading.Lock()

    def new(self) -> Footprint:
        footprint = Footprint(lambda _, lasting, brief: self._make_room(lasting + brief))
        with self._lock:
            self._alive.add(footprint)
        return footprint

    def _make_room(self, nbytes: int) -> None:
        """Constants and uploads give way, since their callers send them again."""
        store = self._store.stats()
        variables = store["max_bytes"] - store["bytes_for_constants"]
        if self._room() - variables < nbytes:
            gc.collect()  # a traceback may hold a revision that has gone
        if (left := self._room() - variables - nbytes) < 0:
            raise ServiceError(
                "too_large",
                f"it needs at least {-left:,} bytes more than the server, its variables and its "
                f"other models leave of max_memory, which is {self._budget.total:,}",
            )
        left = max(left - _native.pack_stats()[1], 0)
        if store["bytes"] - variables > left:
            self._store.make_room(store["bytes_for_constants"] - left)

    def _room(self) -> int:
        with self._lock:
            return self._budget.resident_bytes - sum(each.nbytes for each in self._alive)

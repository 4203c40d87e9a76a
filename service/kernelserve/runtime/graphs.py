"""Graphs that have been through the passes, kept so that a new shape needs only a plan."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Graphs(Generic[T]):
    def __init__(self, most: int) -> None:
        self._most = most
        # Least recently used first, each with the revisions of the models whose weights it holds.
        self._kept: OrderedDict[Hashable, tuple[T, Sequence[str]]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T], revisions: Sequence[str] = ()) -> T:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key][0]
        graph = make()
        with self._lock:
            self._kept[key] = graph, revisions
            if len(self._kept) > self._most:
                self._kept.popitem(last=False)
        return graph

    def drop(self, revision: str) -> None:
        with self._lock:
            for key in [key for key, (_, held) in self._kept.items() if revision in held]:
                del self._kept[key]

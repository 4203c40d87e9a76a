"""A few of a model's graphs, or of what is worked out from them, by what they were made for."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Graphs(Generic[T]):
    def __init__(self, most: int) -> None:
        self._most = most
        self._kept: OrderedDict[Hashable, T] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        self.making = threading.Lock()  # a model's graphs share its evaluator and its tensors

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
        with self.making:
            with self._lock:
                if key in self._kept:  # another thread has made it meanwhile
                    return self._kept[key]
            graph = make()
            with self._lock:
                self._kept[key] = graph
                if len(self._kept) > self._most:
                    self._kept.popitem(last=False)
        return graph

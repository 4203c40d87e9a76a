"""The warm cache: plans by their keys, bounded by entries and by bytes."""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict

from kernelserve import _native
from kernelserve.lowering.plan import Plan, Shared
from kernelserve.runtime.binding.key import PlanKey

# While shapes keep changing, evicted plans leave holes in the heap and the pool gathers blocks of
# sizes that are no longer asked for. Giving both back takes about as long as building a few plans.
_EVICTIONS_PER_RELEASE = 256


class PlanCache:
    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries = max_entries
        self.max_bytes = max_bytes
        self._plans: OrderedDict[PlanKey, Plan] = OrderedDict()  # least recently used first
        self._sharers = Counter[Shared]()  # what plans share counts once, while any is kept
        self._bytes = self._hits = self._misses = self._evictions = 0
        self._lock = threading.Lock()

    def find(self, key: PlanKey) -> Plan | None:
        with self._lock:
            if plan := self._plans.get(key):
                self._plans.move_to_end(key)
                self._hits += 1
            return plan

    def add(self, key: PlanKey, plan: Plan, *, is_fleeting: bool = False) -> None:
        """Counts a miss. A fleeting plan is not kept, nor one larger than the whole cache."""
        with self._lock:
            self._misses += 1
            is_too_large = plan.held_bytes + plan.shared.nbytes > self.max_bytes
            if is_fleeting or is_too_large or key in self._plans:
                return
            self._plans[key] = plan
            self._bytes += plan.held_bytes + plan.shared.nbytes * (plan.shared not in self._sharers)
            self._sharers[plan.shared] += 1
            while len(self._plans) > self._max_entries or self._bytes > self.max_bytes:
                self._remove(next(iter(self._plans)))
                self._evictions += 1
                if self._evictions % _EVICTIONS_PER_RELEASE == 0:
                    _native.release_freed_memory()

    def keys_of(self, revision: str) -> list[PlanKey]:
        """Those that run a model, the most recently used first."""
        with self._lock:
            return [key for key in reversed(self._plans) if revision in key.revisions]

    def drop(self, revision: str) -> None:
        """A model's plans hold its weights."""
        with self._lock:
            for key in [key for key in self._plans if revision in key.revisions]:
                self._remove(key)

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()
            self._sharers.clear()
            self._bytes = 0

    def stats(self) -> dict[str, int]:
        packed_weights, packed_bytes, packings = _native.pack_stats()
        return {
            "entries": len(self._plans),
            "bytes": self._bytes,
            "hits": self._hits,
            "misses": self._misses,
            "evictions": self._evictions,
            "max_entries": self._max_entries,
            "max_bytes": self.max_bytes,
            "packed_weights": packed_weights,
            "packed_bytes": packed_bytes,
            "packings": packings,
        }

    def _remove(self, key: PlanKey) -> None:
        plan = self._plans.pop(key)
        self._bytes -= plan.held_bytes
        self._sharers[plan.shared] -= 1
        if not self._sharers[plan.shared]:
            del self._sharers[plan.shared]
            self._bytes -= plan.shared.nbytes

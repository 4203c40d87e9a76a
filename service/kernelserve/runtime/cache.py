"""The warm cache: plans by their keys, bounded by entries and by bytes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import replace

from kernelserve import _native
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.plan import Plan
from kernelserve.lowering.planner import build_plan

from .binding import Bound
from .key import PlanKey

# While shapes keep changing, evicted plans leave holes in the heap and the pool gathers blocks of
# sizes that are no longer asked for. Giving both back takes about as long as building a few plans.
_EVICTIONS_PER_RELEASE = 256


class PlanCache:
    def __init__(self, max_entries: int, max_bytes: int, limits: Limits) -> None:
        self.limits = limits
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._plans: OrderedDict[PlanKey, Plan] = OrderedDict()  # least recently used first
        self._bytes = self._hits = self._misses = self._evictions = 0
        self._lock = threading.Lock()

    def find(self, key: PlanKey) -> Plan | None:
        with self._lock:
            if plan := self._plans.get(key):
                self._plans.move_to_end(key)
                self._hits += 1
            return plan

    def build(self, bound: Bound, limits: Limits) -> Plan:
        key = bound.key
        prepared, slots, weights = bound.prepare()
        plan = build_plan(prepared, bound.binding.for_planning(bound.dims, slots), limits)
        if weights:
            plan = replace(plan, numbers=[*weights, *plan.numbers])
        with self._lock:
            self._misses += 1
            if plan.held_bytes <= self._max_bytes and key not in self._plans:
                self._plans[key] = plan
                self._bytes += plan.held_bytes
            while len(self._plans) > self._max_entries or self._bytes > self._max_bytes:
                self._bytes -= self._plans.popitem(last=False)[1].held_bytes
                self._evictions += 1
                if self._evictions % _EVICTIONS_PER_RELEASE == 0:
                    _native.release_freed_memory()
        return plan

    def keys_of(self, revision: str) -> list[PlanKey]:
        """Those that run a model, the most recently used first."""
        with self._lock:
            return [key for key in reversed(self._plans) if revision in key.revisions]

    def drop(self, revision: str) -> None:
        """A model's plans hold its weights."""
        with self._lock:
            for key in [key for key in self._plans if revision in key.revisions]:
                self._bytes -= self._plans.pop(key).held_bytes

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()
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
            "max_bytes": self._max_bytes,
            "packed_weights": packed_weights,
            "packed_bytes": packed_bytes,
            "packings": packings,
        }

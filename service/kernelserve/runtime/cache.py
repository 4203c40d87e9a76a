"""The warm cache: plans by plan_key, bounded by entries and by bytes."""

from __future__ import annotations

import threading
from collections import OrderedDict

from kernelserve import _native
from kernelserve.lowering.builder import Limits

from .binding import Binding
from .key import PlanKey
from .plan import Plan
from .planner import build_plan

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

    def find(self, plan_key: PlanKey) -> Plan | None:
        with self._lock:
            if plan := self._plans.get(plan_key):
                self._plans.move_to_end(plan.plan_key)
                self._hits += 1
            return plan

    def build(self, plan_key: PlanKey, binding: Binding, limits: Limits) -> Plan:
        plan = build_plan(plan_key, binding, limits)
        with self._lock:
            self._misses += 1
            if plan.held_bytes <= self._max_bytes and plan_key not in self._plans:
                self._plans[plan_key] = plan
                self._bytes += plan.held_bytes
            while len(self._plans) > self._max_entries or self._bytes > self._max_bytes:
                self._bytes -= self._plans.popitem(last=False)[1].held_bytes
                self._evictions += 1
                if self._evictions % _EVICTIONS_PER_RELEASE == 0:
                    _native.release_freed_memory()
        return plan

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

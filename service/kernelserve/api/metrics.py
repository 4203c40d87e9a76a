"""The Prometheus metrics. docs/operations.md lists them."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kernelserve.runtime.engine import Engine

from .in_flight import InFlight

PHASES = ("receive", "decode", "queue", "prepare", "compute", "encode", "total")
CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5)]
_BATCH_SIZES = [1 << power for power in range(8)]


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        family.add_metric(labels, buckets, self._sum)


class Metrics(Collector):
    """Only the event loop counts, so it needs none of the locks in the library's own metrics."""

    def __init__(self, engine: Engine, in_flight: InFlight, active: Callable[[], int]) -> None:
        self._engine = engine
        self._in_flight = in_flight
        self._active = active
        self._requests = Counter[tuple[str, str, int]]()
        self._errors = Counter[str]()
        self._phases = [_Histogram(_SECONDS) for _ in PHASES]
        self._batch_size = _Histogram(_BATCH_SIZES)
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)

    def count_request(self, route: str, target: str, status: int) -> None:
        self._requests[route, target, status] += 1

    def count_error(self, code: str) -> None:
        self._errors[code] += 1

    def observe(self, phases: Sequence[int], batch_size: int) -> None:
        """For a request that computed. `phases` are in nanoseconds."""
        for histogram, nanoseconds in zip(self._phases, phases, strict=True):
            histogram.observe(nanoseconds / 1e9)
        self._batch_size.observe(batch_size)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def resident_bytes(self) -> int:
        return int(self._registry.get_sample_value("process_resident_memory_bytes") or 0)

    def collect(self) -> Iterator[Metric]:
        yield from self._recorded()
        yield from self._current()

    def _recorded(self) -> list[Metric]:
        requests = CounterMetricFamily(
            "kernelserve_requests", "Requests answered", labels=["route", "target", "status"]
        )
        for (route, target, status), count in self._requests.items():
            requests.add_metric([route, target, str(status)], count)
        errors = CounterMetricFamily("kernelserve_errors", "Requests refused", labels=["code"])
        for code, count in self._errors.items():
            errors.add_metric([code], count)
        phases = HistogramMetricFamily(
            "kernelserve_phase_seconds",
            "Time in each phase of a request that computed",
            labels=["phase"],
        )
        for phase, histogram in zip(PHASES, self._phases, strict=True):
            histogram.add_to(phases, phase)
        batch_size = HistogramMetricFamily(
            "kernelserve_batch_size", "Requests in the batch that a request ran in"
        )
        self._batch_size.add_to(batch_size)
        return [requests, errors, phases, batch_size]

    def _current(self) -> Iterator[Metric]:
        """What the service and the engine count for themselves, read when scraped."""
        engine = self._engine
        cache, store = engine.cache_stats(), engine.store_stats()
        gauges: dict[str, tuple[str, float]] = {
            "queue_depth": ("Requests waiting for a lane or a variable", engine.queue_depth),
            "requests_in_flight": ("Requests being served, this one included", self._active()),
            "in_flight_bytes": ("Bodies and replies held", self._in_flight.total),
            "cache_entries": ("Plans in the cache", cache["entries"]),
            "cache_bytes": ("Memory of the cached plans", cache["bytes"]),
            "packed_bytes": ("Memory of the packed weights", cache["packed_bytes"]),
            "models_failing": ("Models whose files did not load", engine.repository.failing),
            "store_constants": ("Resident constants", store["constants"]),
            "store_variables": ("Variables", store["variables"]),
            "store_bytes": ("Memory of the resident tensors", store["bytes"]),
            "store_max_bytes": ("Limit on the resident tensors", store["max_bytes"]),
        }
        counters: dict[str, tuple[str, float]] = {
            "cache_hits": ("Plans found in the cache", cache["hits"]),
            "cache_misses": ("Plans built", cache["misses"]),
            "cache_evictions": ("Plans evicted", cache["evictions"]),
            "failed_merges": ("Batches that failed, and ran call by call", engine.failed_merges),
            "packings": ("Weights packed", cache["packings"]),
            "store_evictions": ("Constants evicted", store["evictions"]),
        }
        if saves := engine.checkpoint_stats():
            gauges["checkpoint_age_seconds"] = ("Time since the last checkpoint", saves["age"])
            counters["checkpoint_failures"] = ("Checkpoints that failed", saves["failures"])
        for family, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (meaning, value) in values.items():
                yield family(f"kernelserve_{name}", meaning, value=value)

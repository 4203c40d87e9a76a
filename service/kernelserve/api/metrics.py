"""The Prometheus metrics. docs/operations.md lists them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kernelserve.runtime.engine import Engine

from .in_flight import InFlight

PHASES = ("receive", "decode", "queue", "prepare", "compute", "encode", "total")
CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5)]
_BATCH_SIZES = [1 << power for power in range(8)]

# They would add a series to each counter and histogram.
prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics(Collector):
    def __init__(self, engine: Engine, in_flight: InFlight, active: Callable[[], int]) -> None:
        self._engine = engine
        self._in_flight = in_flight
        self._active = active
        self._registry = registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "kernelserve_requests",
            "Requests answered",
            ["route", "target", "status"],
            registry=registry,
        )
        self._errors = prometheus.Counter(
            "kernelserve_errors", "Requests refused", ["code"], registry=registry
        )
        phases = prometheus.Histogram(
            "kernelserve_phase_seconds",
            "Time in each phase of a request that computed",
            ["phase"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._phases = [phases.labels(phase) for phase in PHASES]
        self._batch_size = prometheus.Histogram(
            "kernelserve_batch_size",
            "Requests in the batch that a request ran in",
            buckets=_BATCH_SIZES,
            registry=registry,
        )
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)

    def count_request(self, route: str, target: str, status: int) -> None:
        self._requests.labels(route, target, status).inc()

    def count_error(self, code: str) -> None:
        self._errors.labels(code).inc()

    def observe(self, phases: Sequence[int], batch_size: int) -> None:
        """For a request that computed. `phases` are in nanoseconds."""
        for histogram, nanoseconds in zip(self._phases, phases, strict=True):
            histogram.observe(nanoseconds / 1e9)
        self._batch_size.observe(batch_size)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """What the service and the engine count for themselves, read when scraped."""
        engine = self._engine
        cache, store = engine.cache_stats(), engine.store_stats()
        gauges: dict[str, tuple[str, float]] = {
            "queue_depth": ("Requests waiting for the compute thread", engine.queue_depth),
            "requests_in_flight": ("Requests being served, this one included", self._active()),
            "in_flight_bytes": ("Bodies and replies held", self._in_flight.total),
            "cache_entries": ("Plans in the cache", cache["entries"]),
            "cache_bytes": ("Memory of the cached plans", cache["bytes"]),
            "packed_bytes": ("Memory of the packed weights", cache["packed_bytes"]),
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

"""The Prometheus metrics. docs/operations.md lists them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from .exchange import Exchange
    from .service import Service

PHASES = ("receive", "decode", "queue", "prepare", "compute", "encode", "total")
CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5)]
_BATCH_SIZES = [1 << power for power in range(8)]


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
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
        self._batch_size = prometheus.Histogram(
            "kernelserve_batch_size",
            "Requests in the batch that a request ran in",
            buckets=_BATCH_SIZES,
            registry=registry,
        )
        # Finding a child by its labels costs more than using it.
        self._phases = [phases.labels(phase) for phase in PHASES]
        self._counters: dict[tuple[str, str, int], prometheus.Counter] = {}
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)

    def record(self, exchange: Exchange) -> None:
        labels = (exchange.route, exchange.target, exchange.status)
        if labels not in self._counters:
            self._counters[labels] = self._requests.labels(*labels)
        self._counters[labels].inc()
        if exchange.error:
            self._errors.labels(exchange.error.code).inc()
        elif exchange.phases:
            for histogram, nanoseconds in zip(self._phases, exchange.phases, strict=True):
                histogram.observe(nanoseconds / 1e9)
            self._batch_size.observe(exchange.batch_size)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """What the service and the engine count for themselves, read when scraped."""
        service, engine = self._service, self._service.engine
        cache, store = engine.cache_stats(), engine.store_stats()
        gauges = {
            "queue_depth": ("Requests waiting for the compute thread", engine.queue_depth),
            "requests_in_flight": ("Requests being served, this one included", service.active),
            "in_flight_bytes": ("Bodies and replies held", service.bytes_in_flight),
            "cache_entries": ("Plans in the cache", cache["entries"]),
            "cache_bytes": ("Memory of the cached plans", cache["bytes"]),
            "packed_bytes": ("Memory of the packed weights", cache["packed_bytes"]),
            "store_constants": ("Resident constants", store["constants"]),
            "store_variables": ("Variables", store["variables"]),
            "store_bytes": ("Memory of the resident tensors", store["bytes"]),
            "store_max_bytes": ("Limit on the resident tensors", store["max_bytes"]),
        }
        counters = {
            "cache_hits": ("Plans found in the cache", cache["hits"]),
            "cache_misses": ("Plans built", cache["misses"]),
            "cache_evictions": ("Plans evicted", cache["evictions"]),
            "packings": ("Weights packed", cache["packings"]),
            "store_evictions": ("Constants evicted", store["evictions"]),
        }
        for family, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (meaning, value) in values.items():
                yield family(f"kernelserve_{name}", meaning, value=value)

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

from kernelserve.in_flight import InFlight
from kernelserve.runtime.engine import Engine
from kernelserve.wire import CONSTANT_PREFIX

from .usage import PHASES, BySubject, Subject

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_NANOSECONDS = [digits * 10**power for power in range(3, 10) for digits in (10, 25, 50)]
_BATCH_SIZES = [1 << power for power in range(8)]
_UPLOADS = Subject("model", CONSTANT_PREFIX)


class _Histogram:
    """It counts whole numbers, by default nanoseconds, and shows `unit` of them as 1."""

    __slots__ = ("_unit", "bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[int] = _NANOSECONDS, unit: int = 10**9) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0
        self._unit = unit

    def observe(self, value: int) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        bounds = [*map(floatToGoString, (each / self._unit for each in self.bounds)), "+Inf"]
        buckets = list(zip(bounds, accumulate(self.counts), strict=True))
        family.add_metric(labels, buckets, self.sum / self._unit)


class ModelSeries:
    """Of one version of a model, or of all uploads."""

    def __init__(self) -> None:
        self.latency = _Histogram()
        self.first_token = _Histogram()
        self.errors = Counter[str]()  # by code


class Metrics(Collector):
    """Only the event loop counts, so it needs none of the locks in the library's own metrics."""

    def __init__(self, engine: Engine, in_flight: InFlight, active: Callable[[], int]) -> None:
        self._engine = engine
        self._in_flight = in_flight
        self._active = active
        self.requests = Counter[tuple[str, str, int]]()  # by route, target and status
        self.errors = Counter[str]()  # by code
        self._phases = [_Histogram() for _ in PHASES]
        self._batch_size = _Histogram(_BATCH_SIZES, unit=1)
        self._models = BySubject(engine.registry, ModelSeries)
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)

    def observe(self, phases: Sequence[int], batch_size: int) -> None:
        """Records a request that computed. `phases` are in nanoseconds."""
        # Inline, since every call pays for this loop.
        for histogram, nanoseconds in zip(self._phases, phases, strict=True):
            histogram.counts[bisect_left(_NANOSECONDS, nanoseconds)] += 1
            histogram.sum += nanoseconds
        self._batch_size.observe(batch_size)

    def of_model(self, subject: Subject) -> ModelSeries:
        return self._models[subject if subject.version or not subject.is_upload else _UPLOADS]

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def resident_bytes(self) -> int:
        return int(self._registry.get_sample_value("process_resident_memory_bytes") or 0)

    def collect(self) -> Iterator[Metric]:
        yield from self._recorded()
        yield from self._by_model()
        yield from self._current()

    def _recorded(self) -> list[Metric]:
        requests = CounterMetricFamily(
            "kernelserve_requests", "Requests answered", labels=["route", "target", "status"]
        )
        for (route, target, status), count in self.requests.items():
            requests.add_metric([route, target, str(status)], count)
        errors = CounterMetricFamily("kernelserve_errors", "Requests refused", labels=["code"])
        for code, count in self.errors.items():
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

    def _by_model(self) -> list[Metric]:
        labels = ["model", "version"]
        latency = HistogramMetricFamily(
            "kernelserve_model_seconds", "Time in the server of a model's results", labels=labels
        )
        first_token = HistogramMetricFamily(
            "kernelserve_first_token_seconds", "Time to a generation's first token", labels=labels
        )
        errors = CounterMetricFamily(
            "kernelserve_model_errors",
            "Calls of a model that were refused",
            labels=[*labels, "code"],
        )
        # A version's series start at zero, so that a rate shows its first calls.
        generating = {
            self.of_model(Subject("model", each.name, each.version)): each.model.generates
            for each in self._engine.registry.named.values()
        }
        for subject, series in self._models.items():
            series.latency.add_to(latency, subject.label, subject.version)
            if generating.get(series) or series.first_token.sum:
                series.first_token.add_to(first_token, subject.label, subject.version)
            for code, count in series.errors.items():
                errors.add_metric([subject.label, subject.version, code], count)
        return [latency, first_token, errors]

    def _current(self) -> Iterator[Metric]:
        """What the service and the engine count for themselves, read when scraped."""
        engine = self._engine
        cache, store = engine.cache.stats(), engine.store.stats()
        state = engine.state_stats()
        gauges: dict[str, tuple[str, float]] = {
            "queue_depth": ("Requests waiting for a lane or a variable", engine.scheduler.depth),
            "requests_in_flight": ("Requests being served, this one included", self._active()),
            "in_flight_bytes": ("Bodies and replies held", self._in_flight.total),
            "cache_entries": ("Plans in the cache", cache["entries"]),
            "cache_bytes": ("Memory of the cached plans and their graphs", cache["bytes"]),
            "packed_bytes": ("Memory of the packed weights", cache["packed_bytes"]),
            "models_failing": ("Models whose files did not load", len(engine.repository.problems)),
            "sequences": ("Sequences that have not ended", state["sequences"]),
            "generations": ("Generations that are running or waiting", state["generations"]),
            "state_bytes": ("Memory that those two hold or have reserved", state["bytes"]),
            "store_constants": ("Resident constants", store["constants"]),
            "store_variables": ("Variables", store["variables"]),
            "store_bytes": ("Memory of the resident tensors", store["bytes"]),
            "store_max_bytes": ("Limit on the resident tensors", store["max_bytes"]),
        }
        counters: dict[str, tuple[str, float]] = {
            "cache_hits": ("Plans found in the cache", cache["hits"]),
            "cache_misses": ("Plans built", cache["misses"]),
            "cache_evictions": ("Plans evicted", cache["evictions"]),
            "failed_merges": ("Batches that failed, and ran call by call", engine.batcher.failures),
            "generated_tokens": ("New tokens of finished generations", state["generated_tokens"]),
            "packings": ("Weights packed", cache["packings"]),
            "store_evictions": ("Constants evicted", store["evictions"]),
        }
        if saves := engine.persistence and engine.persistence.stats():
            gauges["checkpoint_age_seconds"] = ("Time since the last checkpoint", saves["age"])
            counters["checkpoint_failures"] = ("Checkpoints that failed", saves["failures"])
        for family, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (meaning, value) in values.items():
                yield family(f"kernelserve_{name}", meaning, value=value)

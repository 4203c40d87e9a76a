"""Call counts and times by model and operator, for the status page and V2's statistics."""

from __future__ import annotations

import functools
import operator
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from kernelserve.messages import Reports
from kernelserve.models.registry import Registry
from kernelserve.models.served import PIN, pinned
from kernelserve.wire import CONSTANT_PREFIX

T = TypeVar("T")

PHASES = ("receive", "decode", "queue", "prepare", "compute", "encode", "total")

_RECENT_CALLS = 1000
_MOST_UPLOADS = 128  # Uploads are unbounded, so the least recently called are forgotten.
_MOST_RETIRED = 32  # So are versions, over a server's life.


class Subject(NamedTuple):
    """What a request calls."""

    kind: Literal["model", "operator", "program"]
    name: str = ""
    version: str = ""  # of a model of --models, once `Usage.resolved` has found it

    @property
    def is_upload(self) -> bool:
        return self.name.startswith(CONSTANT_PREFIX)

    @property
    def label(self) -> str:
        """The metrics' `target`. Uploads share one, so that the number of series stays small."""
        return "upload" if self.name.startswith(CONSTANT_PREFIX) else self.name


@functools.lru_cache(maxsize=1024)  # quicker than making one
def _model(name: str, version: str) -> Subject:
    return Subject("model", name, version)


class BySubject(dict[Subject, T]):
    """Makes an entry at its first use. Keeps only the latest few of versions that have gone."""

    def __init__(self, registry: Registry, make: Callable[[], T]) -> None:
        self._registry = registry
        self._make = make

    def __missing__(self, subject: Subject) -> T:
        retired = [each for each in self if self._is_retired(each)]
        for each in retired[:-_MOST_RETIRED]:
            del self[each]
        made = self[subject] = self._make()
        return made

    def _is_retired(self, subject: Subject) -> bool:
        if subject.kind != "model" or subject.is_upload:
            return False
        name = pinned(subject.name, subject.version) if subject.version else subject.name
        return name not in self._registry.named


@dataclass(slots=True)
class Times:
    """Calls, and their nanoseconds in each phase."""

    count: int = 0
    phases: tuple[int, ...] = (0,) * len(PHASES)

    def of(self, *phases: str) -> int:
        return sum(self.phases[PHASES.index(phase)] for phase in phases)


@dataclass(slots=True)
class Totals:
    last_call: float = 0  # seconds since the epoch
    last_kernels: Reports | None = None
    by_batch_size: dict[int, Times] = field(default_factory=dict)
    failures: int = 0
    failure_ns: int = 0


class Usage:
    """Totals by subject, and the most recent calls. Only the event loop uses it."""

    def __init__(self, registry: Registry) -> None:
        self.calls = self.misses = 0  # that succeeded, and of those that had to build a plan
        self.refusals = Counter[tuple[str, int]]()  # by code and status
        self._registry = registry
        self.recent = deque[tuple[Subject, tuple[int, ...]]](maxlen=_RECENT_CALLS)
        self._totals = BySubject(registry, Totals)
        self._uploads: dict[Subject, Totals] = {}

    def resolved(self, subject: Subject, version: str) -> Subject:
        """A model under its own name and version, however it was called. `version` is the one that
        took the call, if it got so far."""
        if subject.kind != "model":
            return subject
        if served := self._registry.named.get(subject.name):
            return _model(served.name, version or served.version)
        name, _, pin = subject.name.partition(PIN)
        return subject if subject.is_upload else Subject("model", name, version or pin)

    def of(self, subject: Subject) -> Totals:
        return self._totals.get(subject) or self._uploads.get(subject) or Totals()

    def succeeded(
        self, subject: Subject, phases: tuple[int, ...], batch_size: int, kernels: Reports
    ) -> None:
        totals = self._called(subject)
        totals.last_kernels = kernels
        self.calls += 1
        if kernels.cache == "miss":
            self.misses += 1
        if (times := totals.by_batch_size.get(batch_size)) is None:
            times = totals.by_batch_size[batch_size] = Times()
        times.count += 1
        times.phases = tuple(map(operator.add, times.phases, phases))
        self.recent.append((subject, phases))

    def failed(self, subject: Subject, nanoseconds: int) -> None:
        totals = self._called(subject)
        totals.failures += 1
        totals.failure_ns += nanoseconds

    def _called(self, subject: Subject) -> Totals:
        if (totals := self._totals.get(subject)) is None:
            totals = self._upload(subject) if subject.is_upload else self._totals[subject]
        totals.last_call = time.time()
        return totals

    def _upload(self, subject: Subject) -> Totals:
        known = self._uploads.pop(subject, None)
        totals = self._uploads[subject] = known or Totals()
        if len(self._uploads) > _MOST_UPLOADS:
            del self._uploads[next(iter(self._uploads))]
        return totals

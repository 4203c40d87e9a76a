"""What each model and operator has been asked, for the status page and V2's statistics."""

from __future__ import annotations

import operator
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kernelserve.messages import Reports
from kernelserve.wire import CONSTANT_PREFIX

from .metrics import PHASES

_RECENT_CALLS = 1000
_MOST_UPLOADS = 128  # Callers choose their names, so those called longest ago are forgotten.


class Subject(NamedTuple):
    kind: Literal["model", "operator", "program"]
    name: str = ""

    @property
    def is_upload(self) -> bool:
        return self.name.startswith(CONSTANT_PREFIX)

    @property
    def label(self) -> str:
        """For the metrics, which have few."""
        return "upload" if self.is_upload else self.name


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
    """Only the event loop touches it."""

    def __init__(self) -> None:
        self.recent = deque[tuple[Subject, tuple[int, ...]]](maxlen=_RECENT_CALLS)
        self._lasting: dict[Subject, Totals] = {}
        self._uploads: dict[Subject, Totals] = {}

    def of(self, subject: Subject) -> Totals:
        return self._lasting.get(subject) or self._uploads.get(subject) or Totals()

    def succeeded(
        self, subject: Subject, phases: tuple[int, ...], batch_size: int, kernels: Reports
    ) -> None:
        totals = self._called(subject)
        totals.last_kernels = kernels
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
        if (totals := self._lasting.get(subject)) is None:
            totals = self._uploads.pop(subject, None) or Totals()
            (self._uploads if subject.is_upload else self._lasting)[subject] = totals
            if len(self._uploads) > _MOST_UPLOADS:
                del self._uploads[next(iter(self._uploads))]
        totals.last_call = time.time()
        return totals

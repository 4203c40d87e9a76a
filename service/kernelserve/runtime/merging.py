"""Runs several calls' plans together, so that they share each pass over a weight."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

from kernelserve import _native

from .jobs import Company
from .runs import Outcome, Part

_log = logging.getLogger(__name__)

# At this much work for each byte of weights, about 500 rows, reading them no longer shows.
_WORK_PER_BYTE = 256
# Whatever the weights, a group of this much work, about 10 ms, holds none of its calls up.
_SMALL_GROUP_WORK = 2e9


def company_of(part: Part) -> Company | None:
    """Calls with the same largest weight are taken to share the others, which costs nothing if
    they do not."""
    binding = part.binding
    weights = [
        (buffer.nbytes, binding.variables.get(feed) or buffer)
        for feed, buffer in enumerate(part.buffers())
        if type(buffer) is _native.Resident
    ]
    if not weights:
        return None
    _, largest = max(weights, key=lambda weight: weight[0])
    nbytes = sum(nbytes for nbytes, _ in weights)
    return Company(largest, max(_WORK_PER_BYTE * nbytes, _SMALL_GROUP_WORK))


class Merger:
    def __init__(self) -> None:
        self.failures = 0

    def run(
        self, calls: Sequence[tuple[Part, _native.Cancellation | None]]
    ) -> tuple[list[Outcome | Exception], float, float]:
        """How each ended, and the microseconds that all took to pack and to compute."""
        outcomes: list[Outcome | Exception] = []
        microseconds = 0.0
        for group in _groups([part for part, _ in calls]):
            ended, taken, failure = _native.run_together(
                [(part.plan.executable, part.buffers(), stop) for part, stop in calls[group]]
            )
            outcomes, microseconds = outcomes + ended, microseconds + taken
            if failure:
                self._note_failure(len(ended), failure)
        packing = sum(each[3] for each in outcomes if not isinstance(each, Exception))
        return outcomes, packing, microseconds - packing

    def _note_failure(self, calls: int, failure: str) -> None:
        self.failures += 1
        fields = {"calls": calls, "error": failure[:500]}
        _log.warning("a merged step failed, so its calls ran it alone", extra={"fields": fields})


def _groups(parts: Sequence[Part]) -> Iterator[slice]:
    """Parts that are too many for one group run as several."""
    company = company_of(parts[0]) if parts else None
    most_work = company.most_work if company else _SMALL_GROUP_WORK
    start = work = 0
    for at, part in enumerate(parts):
        work += part.work
        if at > start and work > most_work:
            yield slice(start, at)
            start, work = at, part.work
    yield slice(start, None)

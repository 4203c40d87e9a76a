"""Dynamic batching: several calls' plans run together, and share each pass over a weight."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterator, Sequence

from kernelserve import _native
from kernelserve.runtime.plans.invocation import Invocation, Outcome

from .job import BatchKey

_log = logging.getLogger(__name__)

# At this much work for each byte of weights, about 500 rows, the time to read them is negligible.
_WORK_PER_BYTE = 256
# Whatever the weights, a batch of this much work, about 10 ms, holds none of its calls up.
_SMALL_BATCH_WORK = 2e9


def batch_key_of(call: Invocation) -> BatchKey | None:
    """Calls are batched by their largest weight. They are taken to share the others too, which
    costs nothing if they do not."""
    binding = call.binding
    largest: Hashable
    largest, most, nbytes = call.plan.own_weights
    for feed, buffer in enumerate(binding.buffers):
        if type(buffer) is _native.Resident:
            nbytes += (size := buffer.nbytes)
            if size > most:
                largest, most = binding.variables.get(feed) or buffer, size
    if largest is None:
        return None
    return BatchKey(largest, max(_WORK_PER_BYTE * nbytes, _SMALL_BATCH_WORK))


class Batcher:
    def __init__(self, max_request_bytes: int) -> None:
        self.failures = 0
        self._row_bytes = max_request_bytes // 2  # which leaves room for the rows' outputs

    def memory_for(self, rows: Sequence[Invocation]) -> int:
        """What the rows of one call may take at once. They run a batch at a time within it."""
        memory = [row.memory for row in rows]
        return min(sum(memory), max(self._row_bytes, *memory))

    def run(
        self, calls: Sequence[tuple[Invocation, _native.Cancellation | None]], most_bytes: int
    ) -> tuple[list[Outcome | Exception], float, float]:
        """How each ended, and the microseconds that all took to pack and to compute."""
        outcomes: list[Outcome | Exception] = []
        microseconds = 0.0
        for batch in _batches_of([call for call, _ in calls], most_bytes):
            ended, taken, failure = _native.run_together(
                [(call.plan.executable, call.buffers(), stop) for call, stop in calls[batch]]
            )
            outcomes, microseconds = outcomes + ended, microseconds + taken
            if failure:
                self._note_failure(len(ended), failure)
        packing = sum(each[3] for each in outcomes if not isinstance(each, Exception))
        return outcomes, packing, microseconds - packing

    def _note_failure(self, calls: int, failure: str) -> None:
        self.failures += 1
        fields = {"calls": calls, "error": failure[:500]}
        _log.warning("a batched step failed, so its calls ran it alone", extra={"fields": fields})


def _batches_of(calls: Sequence[Invocation], most_bytes: int) -> Iterator[slice]:
    """Calls that are too many for one batch run as several."""
    batch_key = batch_key_of(calls[0]) if calls else None
    most_work = batch_key.most_work if batch_key else _SMALL_BATCH_WORK
    start = work = memory = 0
    for at, call in enumerate(calls):
        work, memory = work + call.work, memory + call.memory
        if at > start and (work > most_work or memory > most_bytes):
            yield slice(start, at)
            start, work, memory = at, call.work, call.memory
    yield slice(start, None)

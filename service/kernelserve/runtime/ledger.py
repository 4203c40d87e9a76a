"""Remembers which writes were applied, so that a retried one is answered and not applied again."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from kernelserve.errors import ServiceError
from kernelserve_client._values import Sparse, Tensor

from .messages import Caller, Result

_MOST_KEYS = 65536
_MOST_KEYS_SAVED = 4096  # in a checkpoint
_MOST_RESULT_BYTES = 64 << 20
_REPORT_BYTES = 512


@dataclass(slots=True, frozen=True)
class Record:
    fingerprint: str
    summary: dict[str, Any]  # plain data, which a checkpoint keeps


class Ledger:
    def __init__(self) -> None:
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._results: OrderedDict[str, Result] = OrderedDict()  # of the newest records
        self._result_bytes = 0
        self._lock = threading.Lock()

    def summary(self, caller: Caller) -> dict[str, Any] | None:
        """What was noted when this very request was applied, if it was."""
        record = self._records.get(caller.idempotency_key) if caller.idempotency_key else None
        if record and record.fingerprint != caller.fingerprint:
            message = "this Idempotency-Key was used for a different request. Give each its own."
            raise ServiceError("idempotency_key_reused", message)
        return record.summary if record else None

    def replay(self, caller: Caller) -> Result | None:
        """The result that this very request had, if it was applied."""
        if not caller.idempotency_key or (summary := self.summary(caller)) is None:
            return None
        if result := self._results.get(caller.idempotency_key):
            return replace(result, prepare_us=0.0, compute_us=0.0)
        if summary["had_outputs"]:
            message = "this request was applied before, and its outputs are no longer kept"
            raise ServiceError("already_applied", message, variables=summary["variables"])
        impl = "kernelserve:replay"
        return Result(
            outputs={},
            kernels=[{"op": summary["op"], "impl": impl, "cache": "hit", "compute_us": 0.0}],
            variables=summary["variables"],
            prepare_us=0.0,
            compute_us=0.0,
        )

    def note(self, caller: Caller, summary: dict[str, Any]) -> None:
        if caller.idempotency_key:
            with self._lock:
                self._records[caller.idempotency_key] = Record(caller.fingerprint, summary)
                if len(self._records) > _MOST_KEYS:
                    self._forget_result(self._records.popitem(last=False)[0])

    def note_result(self, caller: Caller, result: Result) -> None:
        if not caller.idempotency_key:
            return
        op, had_outputs = result.kernels[-1]["op"], bool(result.outputs)
        with self._lock:
            self._results[caller.idempotency_key] = result
            self._result_bytes += _size(result)
            # The newest stays whatever its size: it is the likeliest to be asked for again.
            while self._result_bytes > _MOST_RESULT_BYTES and len(self._results) > 1:
                self._forget_result(next(iter(self._results)))
        # Last, since a retry on the event loop that finds the record must find the result too.
        self.note(caller, {"op": op, "had_outputs": had_outputs, "variables": result.variables})

    def export(self) -> list[Any]:
        with self._lock:
            newest = list(islice(reversed(self._records.items()), _MOST_KEYS_SAVED))
        return [[key, record.fingerprint, record.summary] for key, record in reversed(newest)]

    def restore(self, exported: list[Any]) -> None:
        for key, fingerprint, summary in exported:
            self._records[key] = Record(fingerprint, summary)

    def _forget_result(self, key: str) -> None:
        if result := self._results.pop(key, None):
            self._result_bytes -= _size(result)


def _size(result: Result) -> int:
    parts = [
        part
        for output in result.outputs.values()
        for part in ((output.rows, output.values) if isinstance(output, Sparse) else (output,))
    ]
    data = sum(len(part.data) for part in parts if isinstance(part, Tensor))
    return data + _REPORT_BYTES * (len(result.kernels) + len(parts) + 1)

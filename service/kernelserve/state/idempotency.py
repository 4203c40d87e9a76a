"""Remembers which writes were applied, so that a retried one is answered and not applied again.

There are three tiers, each with a bound of its own, and each forgets its oldest first. A record,
of fixed size, proves that a write was applied. Its detail gives the versions that it wrote. Its
result gives the outputs.
"""

from __future__ import annotations

import json
import sys
import threading
import zlib
from array import array
from base64 import b64decode, b64encode
from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from operator import add, sub
from typing import Any

import msgspec
import xxhash

from kernelserve.errors import ServiceError
from kernelserve.messages import Caller, Reports, Result, Stamp, dense_parts

_MOST_KEYS = 65536  # about 18 MiB of records
_MOST_KEYS_SAVED = 4096  # in a checkpoint
_MOST_DETAIL_BYTES = 18 << 20
# What Python's objects take beyond their data.
_DETAIL_BYTES, _ROSTER_BYTES, _REPORT_BYTES = 48, 320, 512


@dataclass(slots=True, eq=False)
class _Roster:
    """The variables that a write used. A training job's steps share one roster. Each keeps only
    how far the versions have advanced from `first`, which compresses to a few bytes."""

    members: bytes  # JSON: the names, and the epochs
    first: array[int]
    users: int = 0

    @property
    def size(self) -> int:
        return len(self.members) + self.first.itemsize * len(self.first) + _ROSTER_BYTES

    def pack(self, versions: list[int]) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(list(map(sub, versions, self.first))), wbits=-9)

    def unpack(self, packed: bytes) -> dict[str, Stamp]:
        advances = msgspec.msgpack.decode(zlib.decompress(packed, wbits=-9))
        rows = zip(*json.loads(self.members), map(add, self.first, advances), strict=True)
        return {name: {"epoch": epoch, "version": version} for name, epoch, version in rows}


@dataclass(slots=True, eq=False)
class _Record:
    fingerprint: int
    op: str
    had_outputs: bool
    detail: bytes = b""  # packed by the roster or, without one, a summary as msgpack
    roster: _Roster | None = None


class AppliedWrites:
    def __init__(self, max_output_bytes: int = 64 << 20) -> None:
        self._max_output_bytes = max_output_bytes
        self._records: OrderedDict[int, _Record] = OrderedDict()  # by the key's digest
        self._detailed: deque[_Record] = deque()
        self._rosters: dict[bytes, _Roster] = {}
        self._results: OrderedDict[int, Result] = OrderedDict()
        self._detail_bytes = self._result_bytes = 0
        self._lock = threading.Lock()

    def summary(self, caller: Caller) -> dict[str, Any] | None:
        """The reply that `note` kept for this PUT or DELETE, or None if it was not applied."""
        if (found := self._find(caller)) is None:
            return None
        record, _ = found
        if record.had_outputs and not record.detail:
            raise _already_applied({})
        return msgspec.msgpack.decode(record.detail, type=dict) if record.detail else {}

    def replay(self, caller: Caller) -> Result | None:
        """The result that `note_result` kept for this call, or None if it was not applied."""
        if (found := self._find(caller)) is None:
            return None
        record, result = found
        variables = record.roster.unpack(record.detail) if record.roster else {}
        if result:
            return replace(result, variables=variables, prepare_us=0.0, compute_us=0.0)
        if record.had_outputs:
            raise _already_applied(variables)
        kernels = Reports((record.op,), "kernelserve:replay", "hit", [0.0])
        return Result({}, kernels, variables, prepare_us=0.0, compute_us=0.0)

    def note(self, caller: Caller, summary: dict[str, Any]) -> None:
        if caller.idempotency_key:
            detail = msgspec.msgpack.encode(summary)
            record = _Record(_digest(caller.fingerprint), "", bool(summary), detail)
            with self._lock:
                self._add(_digest(caller.idempotency_key), record)

    def note_result(self, caller: Caller, result: Result) -> None:
        if not caller.idempotency_key:
            return
        key, op = _digest(caller.idempotency_key), result.kernels.ops[-1]
        with self._lock:
            self._add_step(key, caller.fingerprint, op, bool(result.outputs), result.variables)
            if (size := _size(result)) <= self._max_output_bytes:
                self._results[key] = replace(result, variables={})
                self._result_bytes += size
            while self._result_bytes > self._max_output_bytes:
                self._forget_result(next(iter(self._results)))

    def export(self) -> dict[str, Any]:
        """The latest records as plain data. docs/architecture.md describes the form."""
        places: dict[_Roster, int] = {}
        with self._lock:
            newest = list(islice(reversed(self._records.items()), _MOST_KEYS_SAVED))
            records = [
                [
                    f"{key:032x}",
                    f"{record.fingerprint:032x}",
                    record.op,
                    record.had_outputs,
                    b64encode(record.detail).decode(),
                    record.roster and places.setdefault(record.roster, len(places)),
                ]
                for key, record in reversed(newest)
            ]
        rosters = [[each.members.decode(), each.first.tolist()] for each in places]
        return {"rosters": rosters, "records": records}

    def restore(self, exported: dict[str, Any] | list[Any]) -> None:
        if isinstance(exported, list):
            self._restore_format_1(exported)
            return
        rosters = [_Roster(text.encode(), array("q", first)) for text, first in exported["rosters"]]
        for key, fingerprint, op, had_outputs, detail, place in exported["records"]:
            roster = None if place is None else rosters[place]
            record = _Record(int(fingerprint, 16), op, had_outputs, b64decode(detail), roster)
            self._add(int(key, 16), record)

    def _restore_format_1(self, exported: list[Any]) -> None:
        for key, fingerprint, summary in exported:
            if "had_outputs" in summary:
                self._add_step(_digest(key), fingerprint, **summary)
            else:
                self.note(Caller(idempotency_key=key, fingerprint=fingerprint), summary)

    def _find(self, caller: Caller) -> tuple[_Record, Result | None] | None:
        if not caller.idempotency_key:
            return None
        key = _digest(caller.idempotency_key)
        with self._lock:
            if (record := self._records.get(key)) is None:
                return None
            if record.fingerprint != _digest(caller.fingerprint):
                message = (
                    "this Idempotency-Key was used for a different request. Give each its own."
                )
                raise ServiceError("idempotency_key_reused", message)
            return replace(record), self._results.get(key)  # a copy, which keeps its detail

    def _add_step(
        self, key: int, fingerprint: str, op: str, had_outputs: bool, variables: Mapping[str, Stamp]
    ) -> None:
        stamps = variables.values()
        members = msgspec.json.encode([list(variables), [stamp["epoch"] for stamp in stamps]])
        versions = [stamp["version"] for stamp in stamps]
        roster = self._rosters.get(members) or _Roster(_trimmed(members), array("q", versions))
        detail = roster.pack(versions)
        self._add(key, _Record(_digest(fingerprint), sys.intern(op), had_outputs, detail, roster))

    def _add(self, key: int, record: _Record) -> None:
        self._records[key] = record
        self._detailed.append(record)
        record.detail = _trimmed(record.detail)
        self._detail_bytes += len(record.detail) + _DETAIL_BYTES
        if roster := record.roster:
            if not roster.users:
                self._rosters[roster.members] = roster
                self._detail_bytes += roster.size
            roster.users += 1
        if len(self._records) > _MOST_KEYS:
            self._forget_result(self._records.popitem(last=False)[0])
        while self._detail_bytes > _MOST_DETAIL_BYTES or len(self._detailed) > _MOST_KEYS:
            self._forget_detail(self._detailed.popleft())

    def _forget_detail(self, record: _Record) -> None:
        self._detail_bytes -= len(record.detail) + _DETAIL_BYTES
        if roster := record.roster:
            roster.users -= 1
            if not roster.users:
                del self._rosters[roster.members]
                self._detail_bytes -= roster.size
        record.detail, record.roster = b"", None

    def _forget_result(self, key: int) -> None:
        if result := self._results.pop(key, None):
            self._result_bytes -= _size(result)


def _digest(text: str) -> int:
    return xxhash.xxh3_128_intdigest(text.encode())


def _trimmed(encoded: bytes) -> bytes:
    """A copy, since an encoder's result may keep the spare room that it grew into."""
    return bytes(memoryview(encoded))


def _already_applied(variables: dict[str, Stamp]) -> ServiceError:
    message = "this request was applied before, and its outputs are no longer kept"
    return ServiceError("already_applied", message, variables=variables)


def _size(result: Result) -> int:
    parts = [part for output in result.outputs.values() for part in dense_parts(output)]
    data = sum(len(part.data) for part in parts)
    names = sum(map(sys.getsizeof, result.outputs))
    return data + names + _REPORT_BYTES * (len(result.kernels.ops) + len(parts) + 1)

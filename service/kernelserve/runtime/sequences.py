"""The sequences that callers have started, by their ids. Call it on the event loop."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple, cast

import xxhash

from kernelserve.errors import ServiceError
from kernelserve.messages import Caller, ModelRun, Reports, Result, SequenceStep
from kernelserve.models.served import ServedModel
from kernelserve.state.memory import Lease, Spares, StateMemory
from kernelserve.wire import Ref, Sparse, Tensor, brief

from .stateful import State, Stateful, extent_bytes, kept

_MOST_ENDED = 4096  # whose last replies are kept for a retry
_ENDED_BYTES = 1024  # of each, beside its outputs


_Key = tuple[str, str | int]  # the model's name, and the id


class _Reply(NamedTuple):
    """The answer to a numbered step, for a repeat of it."""

    step: int
    digest: bytes  # of the call
    result: Result
    version: str

    @property
    def nbytes(self) -> int:
        return extent_bytes(self.result.extents())


class Progress(NamedTuple):
    """A sequence, without its id or its data."""

    model: str
    version: str
    steps: int
    nbytes: int
    seconds: float  # since it started


class _Sequence:
    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.state: State | None = None  # until its first step has succeeded
        self.version = ""  # of the state's model
        self.started = perf_counter()
        self.next_step = 0
        self.reply: _Reply | None = None
        self.timer: asyncio.TimerHandle | None = None


class Sequences:
    def __init__(
        self,
        stateful: Stateful,
        memory: StateMemory,
        find: Callable[[str], ServedModel],
        timeout: float,
        replay_bytes: int,
    ) -> None:
        self._stateful = stateful
        self._memory = memory
        self._find = find
        self._timeout = timeout
        self._open: dict[_Key, _Sequence] = {}
        self._counts = Counter[str]()  # of those, by model
        self._ended = Spares[_Reply](memory, _MOST_ENDED, replay_bytes, timeout)

    def __len__(self) -> int:
        return len(self._open)

    def under_way(self) -> list[Progress]:
        """Oldest first."""
        now = perf_counter()
        return [
            Progress(name, each.version, each.next_step, each.state.nbytes, now - each.started)
            for (name, _), each in self._open.items()
            if each.state
        ]

    def has_any_of(self, model: str) -> bool:
        return model in self._counts

    async def run(self, request: ModelRun, place: SequenceStep, caller: Caller) -> Result:
        """The steps of one sequence run in the order in which they come."""
        key = request.name, place.id
        digest = b"" if place.step is None else _digest(request)
        while True:
            if not (sequence := self._open.get(key)):
                if result := _repeated(self._ended.get(key), place, digest, caller):
                    return result
                if not place.start:
                    raise self._not_found(place)
                sequence = self._open[key] = _Sequence()
                self._counts[request.name] += 1
            async with sequence.turn:
                if self._open.get(key) is sequence:  # or else it ended while this call waited
                    try:
                        return await self._step(key, sequence, request, digest, caller)
                    finally:
                        self._settle(key, sequence)

    async def _step(
        self, key: _Key, sequence: _Sequence, request: ModelRun, digest: bytes, caller: Caller
    ) -> Result:
        place = cast(SequenceStep, request.sequence)
        if sequence.timer:
            sequence.timer.cancel()
        if result := _repeated(sequence.reply, place, digest, caller):
            return result
        state, caller.notes.version = sequence.state, sequence.version
        if place.start or not state:
            served = self._find(request.name)
            state, caller.notes.version = State(served.model, Lease(self._memory)), served.version
            if state.model.padding:
                message = "a sequence cannot use skip_padding, which cuts a call into rows"
                raise ServiceError("invalid_request", message)
        elif place.step not in (None, sequence.next_step):
            message = f"the sequence {brief(place.id)} is at step {sequence.next_step}"
            message += f", and this call is step {place.step} but no repeat of the last one"
            raise ServiceError("step_conflict", message, step=sequence.next_step)

        keeps_reply = place.step is not None and not place.end
        try:
            if place.end and not request.inputs and not place.start:
                result = Result(
                    {}, Reports((), "", "hit", []), {}, 0, 0, revision=state.model.revision
                )
            else:
                result = await self._stateful.step(
                    state, request.inputs, request.outputs, caller, keeps_reply=keeps_reply
                )
        except BaseException:
            if state is not sequence.state:
                state.lease.release()
            raise
        if sequence.state and state is not sequence.state:
            sequence.state.lease.release()
        number = place.step if place.step is not None else 0 if place.start else sequence.next_step
        sequence.state, sequence.next_step, sequence.reply = state, number + 1, None
        sequence.version = caller.notes.version
        if place.step is not None:
            own = {n: kept(x) if isinstance(x, Tensor) else x for n, x in result.outputs.items()}
            sequence.reply = _Reply(number, digest, replace(result, outputs=own), sequence.version)
        self._ended.drop(key)
        if place.end:
            self._end(key)
            if reply := sequence.reply:
                self._ended.keep(key, reply, reply.nbytes + _ENDED_BYTES)
        return result

    def _settle(self, key: _Key, sequence: _Sequence) -> None:
        """After a step, whatever came of it."""
        if not (state := sequence.state):
            if key in self._open:
                self._end(key)
            return
        state.lease.try_resize(state.nbytes + (sequence.reply.nbytes if sequence.reply else 0))
        sequence.timer = asyncio.get_running_loop().call_later(self._timeout, self._end, key)

    def _end(self, key: _Key) -> None:
        sequence = self._open.pop(key)
        self._counts -= Counter([key[0]])
        if sequence.state:
            sequence.state.lease.release()
        sequence.state = None

    def _not_found(self, place: SequenceStep) -> ServiceError:
        return ServiceError(
            "sequence_not_found",
            f"there is no sequence {brief(place.id)}. It was never started here, or has ended, or "
            f"was idle for {self._timeout:g} s (sequence_timeout), or the server has restarted.",
        )


def _repeated(
    reply: _Reply | None, place: SequenceStep, digest: bytes, caller: Caller
) -> Result | None:
    if not reply or (reply.step, reply.digest) != (place.step, digest):
        return None
    caller.notes.version = reply.version
    caller.reserve(caller.reply_bytes(reply.result.extents()))
    return replace(reply.result, prepare_us=0, compute_us=0)


def _digest(request: ModelRun) -> bytes:
    """Of what a call means. Its constants may be attached to one attempt and not to another."""
    digest = xxhash.xxh3_128(repr((request.sequence, request.outputs)).encode())

    def add(value: Any) -> None:
        if isinstance(value, Tensor):
            digest.update(repr((value.dtype, value.shape)).encode())
            digest.update(value.data)
        elif isinstance(value, Sparse):
            for part in value.rows, value.values, value.height:
                add(part)
        else:
            digest.update(repr(value.name if isinstance(value, Ref) else value).encode())

    for name in sorted(request.inputs):
        add(name)
        add(request.inputs[name])
    return digest.digest()

"""A run of calls to one model, whose state stays on the server."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Names
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from ._calls import Call
from ._errors import KernelserveError
from ._models import Model
from ._operands import Operand
from ._results import Result
from ._transport import Transport
from ._waits import Waiting, run_async, run_blocking

R = TypeVar("R")

_CLOSING_SECONDS = 5.0


class Sequence(Generic[R]):
    """From `Client.sequence`. Use it in a `with`, or an `async with`, which ends it."""

    def __init__(
        self, transport: Transport, drive: Callable[[Waiting[Any]], Any], model: Model | str
    ) -> None:
        self.id = os.urandom(16).hex()
        self.steps = 0  # that have succeeded
        self._transport = transport
        self._drive = drive
        self._model = model
        self._was_used = self._is_closed = False
        self._running = threading.Lock()

    def run(self, inputs: Mapping[str, Operand], outputs: Names[str] | None = None) -> R:
        """The next step. State inputs may be left out, and state outputs come only if named.

        After a time-out the step may have been applied. Repeating it is safe either way.
        """
        return self._drive(self._step(Call.of_model(self._model, inputs, outputs)))  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run_blocking(self._close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await run_async(self._close())

    def _step(self, call: Call) -> Waiting[Result]:
        if not self._running.acquire(blocking=False):
            raise RuntimeError("a sequence takes one step at a time, and the last has not ended")
        try:
            self._was_used, is_first = True, not self.steps and not self._is_closed
            result = yield from self._send(call, start=is_first, step=self.steps)
            self.steps += 1
            return result
        finally:
            self._running.release()

    def _close(self) -> Waiting[None]:
        """If the server cannot be told, its time-out ends the sequence."""
        self._is_closed = True
        if self._was_used:
            call = Call.of_model(self._model, {}, None)
            call.operands, call.deadline = {}, time.monotonic() + _CLOSING_SECONDS
            with suppress(KernelserveError):
                yield from self._send(call, end=True)

    def _send(self, call: Call, **place: object) -> Waiting[Result]:
        call.fields["sequence"] = {"id": self.id, **place}
        call.more_headers = f"Kernelserve-Sequence: {self.id}\r\n"
        return call.run(self._transport)

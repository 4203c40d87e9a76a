"""Asks a server to generate, and reads its tokens whole or as they come."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import msgpack
import numpy as np

from ._calls import Call, read
from ._errors import ServerError, refusal
from ._models import Model
from ._results import Generated, read_generated
from ._transport import Transport
from ._waits import Token, Waiting


class Sampling(TypedDict, total=False):
    """The options of `generate` and `stream`. None leaves one at its default."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop_tokens: Iterable[int] | None


def generate(transport: Transport, call: Call) -> Waiting[Generated]:
    body, _ = yield from call.send(transport)
    return read(read_generated, body)


def stream(transport: Transport, call: Call) -> Waiting[None]:
    call.fields["stream"], call.sink = True, (messages := _Messages(transport))
    body, _ = yield from call.send(transport)
    yield from messages.take(body)  # all of them, from a proxy that has buffered the reply
    if not messages.is_complete:
        raise ServerError("the stream ended before its result")


def call_of(model: Model | str, inputs: Mapping[str, Any], options: Sampling) -> Call:
    if unknown := sorted(options.keys() - Sampling.__annotations__):
        raise TypeError(f"there is no option {unknown[0]!r}, only {list(Sampling.__annotations__)}")
    call = Call.of_model(model, dict(inputs), None)
    call.path += "/generate"
    for name, value in options.items():
        listed = list(value) if isinstance(value, Iterable) and name == "stop_tokens" else value
        call.fields[name] = np.asarray(listed).tolist()  # NumPy's numbers become Python's
    return call


class _Messages:
    def __init__(self, transport: Transport) -> None:
        self.has_started = self.is_complete = False
        self._transport = transport
        self._unpacker = msgpack.Unpacker()

    def take(self, chunk: memoryview) -> Waiting[float]:
        self.has_started = True
        self._unpacker.feed(chunk)
        for message in read(lambda _: list(map(dict, self._unpacker)), chunk):
            if error := message.get("error"):
                raise refusal(error.pop("status"), error)
            yield from map(Token, message.get("tokens", ()))
            self.is_complete = "finish_reason" in message
        return self._transport.deadline()

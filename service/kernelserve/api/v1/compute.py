"""The routes that compute: an operator, a program and a model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from typing import Any

import msgspec

from kernelserve import wire
from kernelserve.api.http import encoding
from kernelserve.api.http.request import Header, Reply, Request
from kernelserve.api.metrics.usage import PHASES, Subject
from kernelserve.errors import ServiceError
from kernelserve.formats import requests
from kernelserve.formats.program import Program
from kernelserve.messages import Call, ModelRun, Result
from kernelserve.ops import find_operator

from . import reports
from .uploads import read_with_models

_TIMING_KEYS = tuple(f"{phase}_us" for phase in PHASES)
_SERVER_TIMING = ", ".join(f"{phase};dur=%.6f" for phase in PHASES).encode()
_LAST_NULLS = b"\xc0\xa6timing\xc0"  # how `"kernels": nil, "timing": nil` ends in msgpack


async def call_operator(request: Request, op: str) -> Reply:
    request.subject = Subject("operator", find_operator(op).name)
    return await _answer(request, partial(requests.read_call, op))


async def run_program(request: Request) -> Reply:
    request.subject = Subject("program")
    return await _answer(request, partial(requests.read_run, request.service.settings))


async def run_model(request: Request, name: str) -> Reply:
    # An upload is looked up later, since the retry of a write is answered even after an eviction.
    # A sequence outlives its model's name too.
    engine = request.service.engine
    is_known = name in engine.registry.named or name.startswith(wire.CONSTANT_PREFIX)
    if not is_known and not engine.has_sequences_of(name):
        engine.model(name)
    request.subject = Subject("model", name[:160])
    return await _answer(request, partial(requests.read_model_run, name))


async def _answer(request: Request, read: Callable[[Any], Call | Program | ModelRun]) -> Reply:
    work, caller = await read_with_models(request, read)
    decoded = perf_counter_ns()
    result = await request.service.engine.execute(work, caller)
    try:
        return await _encode(request, result, decoded)
    except MemoryError:
        if not result.wrote:
            raise
    # The usual refusal would tell the caller that nothing has changed.
    message = "this request was applied, but the server lacks the memory for its reply"
    raise ServiceError("already_applied", message, variables=result.variables)


async def _encode(request: Request, result: Result, decoded: int) -> Reply:
    executed = perf_counter_ns()
    stamps: dict[str, object] = {"variables": result.variables} if result.variables else {}
    if result.revision:
        stamps["revision"] = result.revision
    # The timing covers the encoding, so it is encoded last, in place of this null.
    if request.reply_as is encoding.MSGPACK:
        buffers = wire.pack({"outputs": result.outputs, **stamps, "kernels": None, "timing": None})
        kernels = reports.as_msgpack(result.kernels)
        timing, header = close_timing(request, result, decoded, executed)
        start = buffers[-1][: -len(_LAST_NULLS)]
        buffers[-1] = b"".join((start, kernels, _LAST_NULLS[1:-1], msgspec.msgpack.encode(timing)))
    else:
        entries = msgspec.Raw(msgspec.json.encode(reports.entries(result.kernels)))
        document = {"outputs": result.outputs, "kernels": entries, **stamps, "timing": None}
        text = await encoding.dump_json(document, result.outputs.values())
        timing, header = close_timing(request, result, decoded, executed)
        buffers = finish_json(text, timing)
    return Reply(request.reply_as, buffers, header)


def finish_json(pieces: list[encoding.Body], last_value: object) -> list[encoding.Body]:
    """The object in `pieces`, with `last_value` in place of the null that ends it."""
    *others, last = pieces
    return [*others, memoryview(last)[: -len(b"null}")], msgspec.json.encode(last_value) + b"}"]


def close_timing(
    request: Request, result: Result, decoded: int, executed: int
) -> tuple[dict[str, float], Header]:
    """Stops the clock. Each phase starts where the last one ended, so they add up to the total."""
    prepare, compute = int(result.prepare_us * 1e3 + 0.5), int(result.compute_us * 1e3 + 0.5)
    parts = (
        request.received - request.started,
        decoded - request.received,
        max(executed - decoded - prepare - compute, 0),
        prepare,
        compute,
        perf_counter_ns() - executed,
    )
    request.phases = phases = (*parts, sum(parts))
    request.batch_size, request.kernels = result.batch_size, result.kernels
    timing = {key: phase / 1e3 for key, phase in zip(_TIMING_KEYS, phases, strict=True)}
    return timing, (b"server-timing", _SERVER_TIMING % tuple([phase / 1e6 for phase in phases]))

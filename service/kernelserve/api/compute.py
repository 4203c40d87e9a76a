"""The routes that compute: an operator, a program and a model."""

from __future__ import annotations

from functools import partial
from time import perf_counter_ns
from typing import Any

import msgspec

from kernelserve import wire
from kernelserve.errors import ServiceError, unknown_name
from kernelserve.formats import requests
from kernelserve.formats.program import Program
from kernelserve.messages import Call, ModelRun, Result
from kernelserve.ops import OPERATORS

from . import encoding
from .metrics import PHASES
from .request import Exchange, Header, Reply

_TIMING_KEYS = tuple(f"{phase}_us" for phase in PHASES)
_SERVER_TIMING = ", ".join(f"{phase};dur=%.6f" for phase in PHASES).encode()


async def call_operator(exchange: Exchange, op: str) -> Reply:
    if op not in OPERATORS:
        raise unknown_name("operator_not_found", "operator", op, OPERATORS)
    exchange.target = op
    return await _answer(exchange, await exchange.read(partial(requests.read_call, op)))


async def run_program(exchange: Exchange) -> Reply:
    read = partial(requests.read_run, exchange.service.settings)
    return await _answer(exchange, await exchange.read(read))


async def run_model(exchange: Exchange, name: str) -> Reply:
    if name not in exchange.service.models:
        raise unknown_name("model_not_found", "model", name, exchange.service.models)
    exchange.target = name
    return await _answer(exchange, await exchange.read(partial(requests.read_model_run, name)))


async def _answer(exchange: Exchange, request: Call | Program | ModelRun) -> Reply:
    caller = exchange.caller()
    decoded = perf_counter_ns()
    result = await exchange.service.engine.execute(request, caller)
    try:
        return await _encode(exchange, result, decoded)
    except MemoryError:
        if not result.wrote:
            raise
    # The usual refusal would tell the caller that nothing has changed.
    message = "this request was applied, but the server lacks the memory for its reply"
    raise ServiceError("already_applied", message, variables=result.variables)


async def _encode(exchange: Exchange, result: Result, decoded: int) -> Reply:
    executed = perf_counter_ns()
    document: dict[str, Any] = {
        "outputs": result.outputs,
        "kernels": msgspec.to_builtins(result.kernels),
    }
    if result.variables:
        document["variables"] = result.variables
    # The timing covers the encoding, so it is encoded last, in place of this null.
    document["timing"] = None
    if exchange.reply_as is encoding.MSGPACK:
        buffers = wire.pack(document)
        timing, header = close_timing(exchange, result, decoded, executed)
        buffers[-1] = bytes(buffers[-1][:-1]) + msgspec.msgpack.encode(timing)
    else:
        text = await encoding.dump_json(document, result.outputs.values())
        timing, header = close_timing(exchange, result, decoded, executed)
        buffers = finish_json(text, timing)
    return Reply(exchange.reply_as, buffers, header)


def finish_json(pieces: list[encoding.Body], last_value: object) -> list[encoding.Body]:
    """The object in `pieces`, with `last_value` in place of the null that ends it."""
    *others, last = pieces
    return [*others, memoryview(last)[: -len(b"null}")], msgspec.json.encode(last_value) + b"}"]


def close_timing(
    exchange: Exchange, result: Result, decoded: int, executed: int
) -> tuple[dict[str, float], Header]:
    """Stop the clock. Each phase starts where the last one ended, so they add up to the total."""
    prepare, compute = int(result.prepare_us * 1e3 + 0.5), int(result.compute_us * 1e3 + 0.5)
    parts = (
        exchange.received - exchange.started,
        decoded - exchange.received,
        max(executed - decoded - prepare - compute, 0),
        prepare,
        compute,
        perf_counter_ns() - executed,
    )
    exchange.phases = phases = (*parts, sum(parts))
    exchange.batch_size = result.batch_size
    timing = {key: phase / 1e3 for key, phase in zip(_TIMING_KEYS, phases, strict=True)}
    return timing, (b"server-timing", _SERVER_TIMING % tuple([phase / 1e6 for phase in phases]))

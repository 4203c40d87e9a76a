"""The route that generates, whole or as a stream."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from functools import partial
from time import perf_counter_ns
from typing import Any

import msgspec

from kernelserve import wire
from kernelserve.api.http.request import Header, Reply, Request
from kernelserve.api.metrics.usage import Subject
from kernelserve.errors import ServiceError
from kernelserve.formats import requests
from kernelserve.generation.generation import Generation

from . import reports
from .compute import close_timing
from .uploads import read_with_models


async def generate(request: Request, name: str) -> Reply:
    engine = request.service.engine
    if not name.startswith(wire.CONSTANT_PREFIX):  # an upload may come with the call
        engine.model(name)
    request.subject = Subject("model", name[:160])
    work, caller = await read_with_models(request, partial(requests.read_generate, name))
    decoded, generation = perf_counter_ns(), engine.generate(work, caller)
    try:
        # A stream starts with its first token, so that an early refusal has its own status.
        await generation.tokens_after(0 if work.stream else work.max_new_tokens)
    except ServiceError as error:
        raise error.within("" if request.subject.is_upload else name) from None
    except BaseException:
        generation.cancel()
        raise
    if not work.stream:
        document, header = _result(request, generation, decoded)
        return request.reply(document, header)
    return request.stream(_messages(request, generation, decoded))


async def _messages(
    request: Request, generation: Generation, decoded: int
) -> AsyncGenerator[Any, None]:
    """A slow reader gets more tokens in each."""
    try:
        sent = 0
        while tokens := await generation.tokens_after(sent):
            sent += len(tokens)
            yield {"tokens": tokens}
        yield _result(request, generation, decoded)[0]
    finally:
        generation.cancel()


def _result(request: Request, generation: Generation, decoded: int) -> tuple[Any, Header]:
    result = generation.result
    timing, header = close_timing(request, result, decoded, perf_counter_ns())
    timing["first_token_us"] = max(generation.first_token_ns - request.started, 0) / 1e3
    document = {
        "outputs": result.outputs,
        "finish_reason": generation.finish_reason,
        "cached_tokens": generation.cached_tokens,
        "revision": result.revision,
        "kernels": msgspec.to_builtins(reports.entries(result.kernels)),
        "timing": timing,
    }
    return document, header

"""The routes that generate text: completions and chat, whole or as a stream."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator
from functools import partial
from time import perf_counter_ns
from typing import Any

import numpy as np

from kernelserve.api.http.request import Header, Reply, Request, event
from kernelserve.api.v1.compute import close_timing
from kernelserve.errors import ServiceError, within
from kernelserve.formats.requests import invalid
from kernelserve.formats.text import TextConfig
from kernelserve.generation.generation import Generation
from kernelserve.messages import Generate
from kernelserve.models.served import ServedModel
from kernelserve.wire import NUMPY_DTYPES, from_array

from . import bodies
from .bodies import Complete
from .detokenizing import Detokenizer
from .models import find, text_route
from .tokenizing import Row, Tokenizing

_DONE = object()
_MANY_TOKENS = 64  # More than this at once are decoded off the event loop.


@text_route
async def complete(request: Request) -> Reply:
    return await _answer(request, await request.read(bodies.read_completion))


@text_route
async def chat(request: Request) -> Reply:
    return await _answer(request, await request.read(bodies.read_chat))


class _Choice:
    """One prompt's generation, as text."""

    def __init__(self, generation: Generation, prompt: Row, text: Detokenizer) -> None:
        self.generation = generation
        self.prompt_tokens = len(prompt.ids)
        self.text = text

    @property
    def finish_reason(self) -> str | None:
        return "stop" if self.text.has_stopped else self.generation.finish_reason

    async def pieces(self) -> AsyncGenerator[str, None]:
        generation, text = self.generation, self.text
        while not text.has_stopped and (tokens := await generation.tokens_after(text.count)):
            is_long = len(tokens) > _MANY_TOKENS
            if piece := await asyncio.to_thread(text.add, tokens) if is_long else text.add(tokens):
                yield piece
        if text.has_stopped:
            await generation.stop()
        elif piece := text.finish():
            yield piece


async def _answer(request: Request, work: Complete) -> Reply:
    engine, caller = request.service.engine, request.caller()
    if len(work.prompts) > (most := engine.settings.max_queue):
        message = f"prompt has {len(work.prompts)} entries, and max_queue is {most}"
        raise ServiceError("too_large", message, param="prompt")
    served = None
    while served is not engine.registry.find(work.model):  # a reload may bring another tokenizer
        served, config = find(request, work.model)
        prompts = await engine.prepare(partial(_prompts, work, served, config), caller)
    decoded, choices = perf_counter_ns(), []
    try:
        for prompt in prompts:
            generation = engine.generate(_generate(work, served, config, prompt), caller)
            context = () if work.messages or served.model.decoder else prompt.ids
            text = Detokenizer(config.tokenizer, work.stop, context)
            choices.append(_Choice(generation, prompt, text))
        answer = _Answer(request, work, choices, decoded)
        with within(work.model):
            if not work.stream:
                return await answer.whole()
            await choices[0].generation.tokens_after(0)  # so that an early refusal has its status
    except BaseException:
        for choice in choices:
            choice.generation.cancel()
        raise
    reply = Reply(b"text/event-stream", [], (b"cache-control", b"no-cache"))
    reply.stream = answer.chunks(), lambda x: b"data: [DONE]\n\n" if x is _DONE else event(x)
    return reply


def _prompts(work: Complete, served: ServedModel, config: TextConfig) -> list[Row]:
    model = served.model
    if not model.generates:
        raise invalid(
            f"{served.name} cannot generate. A language model must be exported with its cache, "
            "by a task that ends in -with-past."
        )
    if model.decoder:  # the prompt is the encoder's
        tokenizing = Tokenizing(config, config.longest, work.truncate)
    else:
        longest = model.generation.longest or config.longest
        if longest and work.truncate:  # which leaves room for an answer
            longest -= max(min(work.max_tokens, longest // 2), 1)
        tokenizing = Tokenizing(config, longest, work.truncate, "left")
    if not work.messages:
        return tokenizing.rows("prompt", work.prompts)
    if not config.chat:
        why = config.chat_problem or "it has no chat template. Use /v1/completions."
        raise invalid(f"{served.name} cannot chat: {why}")
    return [tokenizing.chat(config.chat, work.messages)]


def _generate(work: Complete, served: ServedModel, config: TextConfig, prompt: Row) -> Generate:
    stop_tokens = list(served.model.generation.stop_tokens)
    # A chat model's turn ends with the tokenizer's end token, which its configuration may not list.
    if config.end_token is not None and (work.messages or not stop_tokens):
        stop_tokens.append(config.end_token)
    dtype = NUMPY_DTYPES[served.model.signature.inputs["input_ids"]["dtype"]]
    return Generate(
        work.model,
        {"input_ids": from_array(np.array(prompt.ids, dtype))},
        work.max_tokens,
        stop_tokens=stop_tokens,
        stream=work.stream or bool(work.stop),  # a stop string is looked for as the tokens come
        **work.sampling,
    )


class _Answer:
    """Writes the choices in OpenAI's forms."""

    def __init__(
        self, request: Request, work: Complete, choices: list[_Choice], decoded: int
    ) -> None:
        self._request, self._work, self._choices, self._decoded = request, work, choices, decoded
        chat = "chat.completion.chunk" if work.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if work.messages else 'cmpl'}-{request.id.decode()}",
            "object": chat if work.messages else "text_completion",
            "created": int(time.time()),
            "model": work.model,
        }

    async def whole(self) -> Reply:
        entries = []
        for index, choice in enumerate(self._choices):
            text = "".join([piece async for piece in choice.pieces()])
            entries.append(self._entry(index, choice.finish_reason, role="assistant", content=text))
        document = self._head | {"choices": entries, "usage": self._usage()}
        return self._request.reply(document, self._close())

    async def chunks(self) -> AsyncGenerator[Any, None]:
        """One choice after another, though they are generated together."""
        try:
            if self._work.messages:
                yield self._chunk(0, None, role="assistant", content="")
            for index, choice in enumerate(self._choices):
                async for piece in choice.pieces():
                    yield self._chunk(index, None, content=piece)
                yield self._chunk(index, choice.finish_reason)
            if self._work.include_usage:
                yield self._head | {"choices": [], "usage": self._usage()}
            self._close()
            yield _DONE
        finally:
            for choice in self._choices:
                choice.generation.cancel()

    def _chunk(self, index: int, finish_reason: str | None, **message: str) -> dict[str, Any]:
        return {**self._head, "choices": [self._entry(index, finish_reason, **message)]}

    def _entry(self, index: int, finish_reason: str | None, **message: str) -> dict[str, Any]:
        said: dict[str, Any] = {"delta" if self._work.stream else "message": message}
        if not self._work.messages:
            said = {"text": message.get("content", "")}
        return {"index": index, **said, "logprobs": None, "finish_reason": finish_reason}

    def _usage(self) -> dict[str, Any]:
        prompt = sum(each.prompt_tokens for each in self._choices)
        new = sum(each.text.count for each in self._choices)
        cached = sum(each.generation.cached_tokens for each in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _close(self) -> Header:
        result = self._choices[-1].generation.result
        return close_timing(self._request, result, self._decoded, perf_counter_ns())[1]

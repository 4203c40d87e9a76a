"""One caller's generation: its tokens so far, how the next is chosen, and when it ends."""

from __future__ import annotations

import asyncio
import random
import struct
from collections.abc import Sequence
from time import perf_counter_ns
from typing import cast

import numpy as np

from kernelserve.formats.generation import GenerationConfig
from kernelserve.messages import Caller, Generate, Reports, Result
from kernelserve.wire import from_array

from .prompts import Prompt

_pack_sampling = struct.Struct("<5d").pack  # as the operator `sample` takes them


class Generation:
    """A lane advances it, and only ever appends to its tokens. The event loop reads them."""

    def __init__(
        self, request: Generate, prompt: Prompt, config: GenerationConfig, caller: Caller
    ) -> None:
        self.caller = caller
        self.model_name = request.name
        self.started_ns = perf_counter_ns()
        self.is_streamed = request.stream
        self.tokens = prompt.tokens
        self.prompt_length = len(prompt.tokens)
        self.longest = prompt.longest
        self.seen = 0  # how many tokens the decoder has in its cache
        self.cached_tokens = 0  # how many of those came from an earlier prompt's cache
        self.finish_reason = "length" if self.longest == self.prompt_length else None
        self.error: Exception | None = None
        self.is_over = False  # and its memory has been returned
        self.first_token_ns = 0  # on the clock of time.perf_counter_ns
        self.result = Result({}, Reports((), "", "hit", []), {}, 0, 0)  # which gathers the times

        self._is_cancelled = False
        self._changed = asyncio.Event()
        self._config = config
        self._settings = request.temperature, request.top_k, request.top_p
        # Python would draw the same numbers for -1 as for 1.
        self._random = random.Random(None if request.seed is None else request.seed % 2**64)
        given = request.stop_tokens
        self._stop_tokens = frozenset(config.stop_tokens if given is None else given)
        self._suppressed = _packed(config.suppressed)

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def is_wanted(self) -> bool:
        return not self._is_cancelled and not (self.caller.gone and self.caller.gone())

    def cancel(self) -> None:
        self._is_cancelled = True

    def new_tokens(self, start: int = 0) -> list[int]:
        return cast("list[int]", self.tokens[self.prompt_length + start :])

    def sampling(self, count: int) -> tuple[bytes, bytes]:
        """The settings and the listed ids of `sample`, for a step of `count` more tokens. Each new
        token takes one random number, however the prompt was cut up."""
        config, at = self._config, self.seen + count
        if at < self.prompt_length:
            languages = config.languages if self.tokens[at] is None else ()
            return _pack_sampling(0, 0, 1, 0, bool(languages)), _packed(languages)
        listed, is_forced = self._suppressed, at == 1 and config.forced_first is not None
        if is_forced:
            listed = _packed([config.forced_first or 0])
        elif at == self.prompt_length:
            listed += _packed(config.suppressed_first)
        return _pack_sampling(*self._settings, self._random.random(), is_forced), listed

    def advance(self, count: int, token: int) -> None:
        """After a step of `count` tokens, which sampled `token`."""
        self.seen += count
        if self.seen < self.prompt_length:
            if self.tokens[self.seen] is None:
                self.tokens[self.seen] = token
            return
        if not self.first_token_ns:
            self.first_token_ns, notes = perf_counter_ns(), self.caller.notes
            notes.first_token_ns = notes.first_token_ns or self.first_token_ns
        if token in self._stop_tokens:
            self.finish_reason = "stop"
            return
        self.tokens.append(token)
        if len(self.tokens) == self.longest:
            self.finish_reason = "length"

    # On the event loop.

    def wake(self) -> None:
        self._changed.set()

    def close(self) -> None:
        self.is_over = True
        self.result.outputs = {"tokens": from_array(np.array(self.new_tokens(), np.int64))}
        self.wake()

    async def stop(self) -> None:
        """Ends it as a stop token would. Unlike `cancel`, this leaves its cache for reuse."""
        self.finish_reason = self.finish_reason or "stop"
        while not self.is_over:
            self._changed.clear()
            await self._changed.wait()

    async def tokens_after(self, count: int) -> list[int]:
        """Waits for new tokens beyond the first `count`. There are none once it is over."""
        while not (tokens := self.new_tokens(count)) and not self.is_over:
            self._changed.clear()
            await self._changed.wait()
        if self.error and not tokens:
            raise self.error
        return tokens


def _packed(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(ids)}q", *ids)

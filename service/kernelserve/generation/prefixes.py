"""Prefix caching: a prompt that starts as a recent one did copies that part of its cache."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kernelserve.state.kv_cache import KvCache
from kernelserve.state.memory import Spares, StateMemory

_MOST_KEPT = 32
_SHORTEST = 8  # tokens. Fewer are as quick to compute.


class Prefix(NamedTuple):
    revision: str | None
    tokens: Sequence[int | None]  # of which the cache has the first `cache.length`
    cache: KvCache


class Prefixes:
    """Finished generations' caches. They take at most a quarter of the memory for state."""

    def __init__(self, memory: StateMemory, seconds: float) -> None:
        self._kept = Spares[Prefix](memory, _MOST_KEPT, memory.limit // 4, seconds)

    def longest(
        self, revision: str | None, prompt: Sequence[int | None], running: Iterable[Prefix]
    ) -> tuple[KvCache, int] | None:
        """The cache that has the most of the prompt. The last token is left, to give the logits."""
        wanted = np.array(prompt[:-1])
        others = (*running, *(each for _, each in self._kept.items()))
        found = [
            (_shared(each, wanted), each.cache) for each in others if each.revision == revision
        ]
        length, cache = max(found, key=lambda each: each[0], default=(0, None))
        return (cache, length) if cache and length >= _SHORTEST else None

    def keep(self, finished: Prefix) -> None:
        """It replaces those that it begins with, such as a chat's last turn."""
        tokens = np.array(finished.tokens[: finished.cache.length])
        if len(tokens) < _SHORTEST:
            return
        for key, each in self._of(finished.revision):
            if _shared(each, tokens) == each.cache.length:
                self._kept.drop(key)
        self._kept.keep(finished.cache, finished, finished.cache.written_bytes)

    def forget(self, revision: str) -> None:
        for key, _ in self._of(revision):
            self._kept.drop(key)

    def _of(self, revision: str | None) -> list[tuple[Hashable, Prefix]]:
        return [(key, each) for key, each in self._kept.items() if each.revision == revision]


def _shared(prefix: Prefix, tokens: np.ndarray) -> int:
    length = min(prefix.cache.length, len(tokens))
    if not length or prefix.tokens[0] != tokens[0]:
        return 0
    differing = np.flatnonzero(np.array(prefix.tokens[:length]) != tokens[:length])
    return int(differing[0]) if len(differing) else length

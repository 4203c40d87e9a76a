"""Generations and sequences that are cancelled, timed out and reloaded under."""

import asyncio
import tempfile
from collections import Counter
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import reference
from benchmarks.reference import WrongAnswerError
from benchmarks.server import Server
from benchmarks.soak import CALLERS, Finding
from benchmarks.soak.carriers import write_decoder, write_recurrent
from benchmarks.soak.memory import level
from benchmarks.soak.revisions import WORDS, Answer
from benchmarks.soak.served import LONGEST_PATIENCE, Served, patience, under_reloads
from benchmarks.soak.tally import CANCELLED, REFUSED, RIGHT, Tally
from kernelserve_client import AsyncClient, InvalidRequest, NotFound, TimedOut

SECONDS, QUICK_SECONDS = 60, 20
SEQUENCE_TIMEOUT = 2.0
# So little memory that cached prefixes must give way, and new work may have to wait.
FLAGS = "--sequence-timeout", SEQUENCE_TIMEOUT, "--max-state-bytes", "3MiB"
BAD_SHARE, HASTY_SHARE = 0.05, 0.1
NEAR_TIE = 1e-4  # between two logits, either of which rounding may put first
OPENING = np.arange(40)  # of half of the prompts, for the prefix cache

Events = Counter[str]
# What must have come up, if the trial is to show anything.
FROM_A_PREFIX, LEFT, LATE = "from a cached prefix", "streams left early", "past their deadline"
REPEATED, BAD, OUTLIVED, EXPIRED = (
    "steps cancelled and repeated",
    "steps refused",
    "outlived their revision",
    "timed out",
)


class Generations:
    def __init__(self, client: AsyncClient, url: str, model: Served) -> None:
        self.events = Events()
        self._client, self._url, self._model = client, url, model

    async def whole(self, rng: np.random.Generator) -> None:
        (prompt, count), model, oldest = _request(rng), self._model, self._model.loaded
        timeout = rng.uniform(0.001, LONGEST_PATIENCE) if rng.random() < HASTY_SHARE else None
        try:
            async with AsyncClient(self._url, timeout=timeout, retry_for=0) as client:
                result = await client.generate(
                    model.name, {"input_ids": prompt}, max_new_tokens=count
                )
        except TimedOut:
            self.events[LATE] += 1
            raise TimeoutError from None
        self.events[FROM_A_PREFIX] += result.cached_tokens > 0
        if result.kernels[0].impl != "kernelserve:cached_attention":
            raise WrongAnswerError("the decoder's cache was not written in place")
        if not _is_greedy(model.answer(result.revision, oldest), prompt, [*result.tokens], count):
            raise WrongAnswerError("a generation's tokens are not the likeliest")

    async def streamed(self, rng: np.random.Generator) -> None:
        (prompt, count), model, oldest = _request(rng), self._model, self._model.loaded
        tokens, wanted = [], min(count, rng.integers(1, 4 * count))
        stream = self._client.stream(model.name, {"input_ids": prompt}, max_new_tokens=count)
        async with aclosing(stream):
            async for token in stream:
                tokens.append(token)
                if len(tokens) == wanted < count:
                    self.events[LEFT] += 1
                    break
        # The SDK's stream does not name its revision.
        if not any(_is_greedy(each, prompt, tokens, wanted) for each in model.since(oldest)):
            raise WrongAnswerError("a stream's tokens are not the likeliest")


class Sequences:
    def __init__(self, client: AsyncClient) -> None:
        self.events = Events()
        self._client = client

    async def run(
        self, model: Served, longest_step: int, rng: np.random.Generator, idles: bool = False
    ) -> None:
        sizes = rng.integers(1, longest_step + 1, rng.integers(1, 25))
        steps = [rng.integers(WORDS, size=(1, size)) for size in sizes]
        results, oldest = [], model.loaded
        async with self._client.sequence(model.name) as sequence:
            for ids in steps:
                if rng.random() < BAD_SHARE:
                    with suppress(InvalidRequest):
                        await sequence.run({"input_ids": ids + WORDS})
                        raise WrongAnswerError(f"{model.name}: an unknown word was not refused")
                    self.events[BAD] += 1
                step = partial(sequence.run, {"input_ids": ids})
                try:
                    results.append(await asyncio.wait_for(step(), patience(rng)))
                except TimeoutError:
                    self.events[REPEATED] += 1
                    results.append(await step())
            answer = model.answer(results[0].revision, oldest)
            self.events[OUTLIVED] += answer not in model.since(model.loaded)
            if idles:
                await asyncio.sleep(1.25 * SEQUENCE_TIMEOUT)
                with suppress(NotFound):
                    await step()
                    raise WrongAnswerError(f"{model.name}: an idle sequence went on")
                self.events[EXPIRED] += 1

        if len({each.revision for each in results}) > 1:
            raise WrongAnswerError(f"{model.name}: a sequence changed its revision")
        wanted = answer({"ids": np.hstack(steps)[0]})
        reference.check(model.name, np.hstack([each.logits for each in results])[0], wanted)


async def run(quick: bool) -> list[Finding]:
    with tempfile.TemporaryDirectory(prefix="soak-") as root:
        decoder = Served(Path(root, "decoder"), write_decoder)
        recurrent = Served(Path(root, "recurrent"), write_recurrent)
        with Server("--models", root, *FLAGS) as server:
            # Its retries are for the 429 that a sequence gets while generations hold the memory.
            async with AsyncClient(server.url) as client:
                seconds = QUICK_SECONDS if quick else SECONDS
                return await _soak(server, client, decoder, recurrent, seconds)


async def _soak(
    server: Server, client: AsyncClient, decoder: Served, recurrent: Served, seconds: float
) -> list[Finding]:
    generations, sequences = Generations(client, server.url, decoder), Sequences(client)
    generated, stepped = Tally(), Tally()
    roles = [
        (generated, generations.whole),
        (generated, generations.streamed),
        (stepped, partial(sequences.run, decoder, 4)),
        (stepped, partial(sequences.run, recurrent, 1)),
    ] * (CALLERS // 4)
    roles[-1] = stepped, partial(sequences.run, decoder, 4, idles=True)
    readings = await under_reloads(server, client, [decoder, recurrent], roles, seconds)
    await asyncio.sleep(1.5 * SEQUENCE_TIMEOUT)
    state = (await client.info())["state"]
    held = {name: state[name] for name in ("sequences", "generations", "bytes", "spare_bytes")}
    return [
        Finding(
            "A generation has the likeliest tokens of one revision, and never of a replaced one",
            f"{generated}; {_listed(generations.events)}; {decoder.loaded} reloads",
            generated.keys() - {REFUSED} == {RIGHT, CANCELLED}
            and all(generations.events[each] for each in (FROM_A_PREFIX, LEFT, LATE)),
        ),
        Finding(
            "A sequence keeps its revision, takes each step once, and is an error once it is lost",
            f"{stepped}; {_listed(sequences.events)}",
            stepped.only(RIGHT, CANCELLED)
            and all(sequences.events[each] for each in (REPEATED, BAD, OUTLIVED, EXPIRED)),
        ),
        Finding("No state is left after the time-out", _listed(held), not any(held.values())),
        level(readings[len(readings) // 4 :], "after the first quarter"),
    ]


def _request(rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """A prompt, sometimes of more than one chunk, and how many tokens to add."""
    own = rng.integers(WORDS, size=rng.integers(1, 200 if rng.random() < 0.1 else 24))
    return np.r_[OPENING, own] if rng.random() < 0.5 else own, int(rng.integers(1, 100))


def _is_greedy(answer: Answer, prompt: np.ndarray, tokens: list[int], count: int) -> bool:
    if len(tokens) != count:
        return False
    logits = answer({"ids": np.r_[prompt, tokens]})[len(prompt) - 1 : -1]
    return bool(np.all(logits[np.arange(count), tokens] >= logits.max(1) - NEAR_TIE))


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())

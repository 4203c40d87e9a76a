"""A model that keeps being replaced, and callers that give up on some of their calls."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks.reference import WrongAnswerError
from benchmarks.server import Server
from benchmarks.soak.revisions import Answer
from benchmarks.soak.tally import Tally
from kernelserve_client import AsyncClient

RELOAD_PAUSE = 0.4
CANCELLED_SHARE = 0.1
LONGEST_PATIENCE = 0.03  # seconds, of a call that is to be cancelled

Attempt = Callable[[np.random.Generator], Awaitable[None]]


class Served:
    """Its revisions are numbered from 0. `loaded` is the last that the server has confirmed."""

    def __init__(self, folder: Path, write: Callable[[Path, int], Answer]) -> None:
        self.name = folder.name
        self.loaded = 0
        self._write = partial(write, folder)
        self._answers: list[Answer] = [self._write(0)]
        self._numbers: dict[str, int] = {}  # by revision

    async def replace(self, server: Server, client: AsyncClient) -> None:
        (old,) = (each for each in await client.models() if each["name"] == self.name)
        self._numbers[old["revision"]] = self.loaded
        self._answers.append(await asyncio.to_thread(self._write, self.loaded + 1))
        await asyncio.to_thread(server.reload)
        self.loaded += 1

    def answer(self, revision: str, oldest: int) -> Answer:
        """The reference for a revision. `oldest` was loaded before the call began."""
        number = self._numbers.get(revision, len(self._answers) - 1)
        if number < oldest:
            raise WrongAnswerError(f"{self.name}: answered by a revision that had been replaced")
        return self._answers[number]

    def since(self, oldest: int) -> list[Answer]:
        return self._answers[oldest:]


async def under_reloads(
    server: Server,
    client: AsyncClient,
    models: Sequence[Served],
    roles: Sequence[tuple[Tally, Attempt]],
    seconds: float,
) -> list[int]:
    """Runs a caller for each role. Gives the server's memory before each reload."""
    end, readings = time.monotonic() + seconds, []
    async with asyncio.TaskGroup() as callers:
        for seed, (tally, attempt) in enumerate(roles):
            callers.create_task(_caller(tally, attempt, seed, end))
        for model in cycle(models):
            await asyncio.sleep(RELOAD_PAUSE)
            if time.monotonic() > end:
                break
            readings.append(server.memory())
            await model.replace(server, client)
    return readings


def patience(rng: np.random.Generator) -> float | None:
    return rng.uniform(0, LONGEST_PATIENCE) if rng.random() < CANCELLED_SHARE else None


async def _caller(tally: Tally, attempt: Attempt, seed: int, end: float) -> None:
    rng = np.random.default_rng(seed)
    while time.monotonic() < end:
        await tally.count(asyncio.wait_for(attempt(rng), patience(rng)))

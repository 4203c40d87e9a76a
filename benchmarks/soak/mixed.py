"""Two models, reloads, cancellations, bad inputs and training, all at once on one server."""

import asyncio
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks import reference
from benchmarks.reference import WrongAnswerError
from benchmarks.server import Server
from benchmarks.soak import CALLERS, Finding
from benchmarks.soak.memory import level
from benchmarks.soak.revisions import KINDS, WORDS, Answer
from benchmarks.soak.tally import CANCELLED, RIGHT, Tally
from kernelserve_client import AsyncClient, InvalidRequest, Program, Variable

SECONDS, QUICK_SECONDS = 60, 20
RELOAD_PAUSE = 0.4
CANCELLED_SHARE, BAD_SHARE = 0.1, 0.05
LONGEST_PATIENCE = 0.03  # seconds, of a call that is to be cancelled
TRAINERS, READERS = 2, 1
WIDTH, READER_ROWS, READER_STEPS = 256, 512, 16

Attempt = Callable[[np.random.Generator], Awaitable[None]]


class Served:
    """A model that keeps being replaced. Its generations are numbered from 0."""

    def __init__(self, name: str, root: Path) -> None:
        self.name = name
        self.loaded = 0
        self._write = partial(KINDS[name].write, root / name)
        self._answers: list[Answer] = [self._write(0)]
        self._generations: dict[str, int] = {}  # by revision

    async def replace(self, server: Server, client: AsyncClient) -> None:
        (old,) = (each for each in await client.models() if each["name"] == self.name)
        self._generations[old["revision"]] = self.loaded
        self._answers.append(await asyncio.to_thread(self._write, self.loaded + 1))
        await asyncio.to_thread(server.reload)
        self.loaded += 1

    async def call(self, client: AsyncClient, rng: np.random.Generator) -> None:
        inputs, oldest = KINDS[self.name].request(rng), self.loaded
        if rng.random() < BAD_SHARE:
            inputs["ids"].flat[0] = WORDS
            with suppress(InvalidRequest):
                await client.run_model(self.name, inputs)
                raise WrongAnswerError(f"{self.name}: an unknown word was not refused")
            return
        result = await client.run_model(self.name, inputs)
        generation = self._generations.get(result.revision, len(self._answers) - 1)
        if generation < oldest:
            raise WrongAnswerError(f"{self.name}: answered by a revision that had been replaced")
        reference.check(self.name, result.out, self._answers[generation](inputs))


class Training:
    """Each update takes the same whole numbers off a weight, so its version gives its value."""

    def __init__(self, weight: Variable, gradient: np.ndarray) -> None:
        self.weight = weight
        self.seen = Counter[int]()  # the versions that updates reported
        self._gradient = gradient
        self._first_version = weight.version

        self._step = p = Program()
        p.output(y=p.matmul(p.input("x", "float32", ["rows", WIDTH]), weight))
        p.sgd(weight, gradient, learning_rate=1, in_place=True)

        # Long work, which others overtake between its first read of the weight and its last.
        self._reading = p = Program()
        x = p.input("x", "float32", [READER_ROWS, WIDTH])
        products = [p.matmul(p.add(x, step), weight) for step in range(READER_STEPS)]
        p.output(y=p.concat([product[:1] for product in products]))

    def updates(self, version: int) -> int:
        return version - self._first_version

    def value(self, version: int) -> np.ndarray:
        return -self.updates(version) * self._gradient.astype(np.float64)

    async def update(self, client: AsyncClient, rng: np.random.Generator) -> None:
        x = rng.integers(-1, 2, (rng.integers(1, 9), WIDTH)).astype(np.float32)
        result = await client.run(self._step, {"x": x})
        version = result.variables[self.weight.name].version
        self.seen[version] += 1
        reference.check_within(0, "update", result.y, x @ self.value(version - 1))

    async def read(self, client: AsyncClient, rng: np.random.Generator) -> None:
        x = rng.integers(-1, 2, (READER_ROWS, WIDTH)).astype(np.float32)
        result = await client.run(self._reading, {"x": x})
        weight = self.value(result.variables[self.weight.name].version)
        reference.check_within(0, "read", result.y, (x[0] + np.c_[:READER_STEPS]) @ weight)


async def run(quick: bool) -> list[Finding]:
    with tempfile.TemporaryDirectory(prefix="soak-") as root:
        models = [Served(name, Path(root)) for name in KINDS]
        with Server("--models", root) as server:
            async with AsyncClient(server.url, retry_for=0) as client:
                return await _soak(server, client, models, QUICK_SECONDS if quick else SECONDS)


async def _soak(
    server: Server, client: AsyncClient, models: list[Served], seconds: float
) -> list[Finding]:
    gradient = np.random.default_rng(0).integers(-1, 2, (WIDTH, WIDTH)).astype(np.float32)
    training = Training(await client.variable("weight", 0 * gradient), gradient)
    calls, updates, reads, readings = Tally(), Tally(), Tally(), []
    roles = [(updates, training.update)] * TRAINERS + [(reads, training.read)] * READERS
    roles += [(calls, models[n % len(models)].call) for n in range(CALLERS - len(roles))]

    end = time.monotonic() + seconds
    async with asyncio.TaskGroup() as callers:
        for seed, (tally, attempt) in enumerate(roles):
            callers.create_task(_caller(tally, partial(attempt, client), seed, end))
        for model in cycle(models):
            await asyncio.sleep(RELOAD_PAUSE)
            if time.monotonic() > end:
                break
            readings.append(server.memory())
            await model.replace(server, client)

    reloads = " and ".join(str(model.loaded) for model in models)
    return [
        Finding(
            "Two models answer as the revision that they name, and never as a replaced one",
            f"{calls}; {reloads} reloads",
            calls.only(RIGHT, CANCELLED) and all(model.loaded > 1 for model in models),
        ),
        Finding(
            "A long program reads a variable as it was at one moment",
            str(reads),
            reads.only(RIGHT, CANCELLED),
        ),
        await _all_applied(training, updates),
        level(readings[len(readings) // 4 :], "after the first quarter"),
    ]


async def _caller(tally: Tally, attempt: Attempt, seed: int, end: float) -> None:
    rng = np.random.default_rng(seed)
    while time.monotonic() < end:
        patience = rng.uniform(0, LONGEST_PATIENCE) if rng.random() < CANCELLED_SHARE else None
        await tally.count(asyncio.wait_for(attempt(rng), patience))


async def _all_applied(training: Training, updates: Tally) -> Finding:
    value, version = await training.weight.read(), training.weight.version
    applied = training.updates(version)
    return Finding(
        "Each update is applied once, and a cancelled one whole or not at all",
        f"{updates}; {applied:,} applied",
        updates.only(RIGHT, CANCELLED)
        and updates[RIGHT] <= applied <= updates.total()
        and max(training.seen.values()) == 1
        and np.array_equal(value, training.value(version)),
    )

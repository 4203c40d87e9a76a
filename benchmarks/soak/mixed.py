"""Two models, reloads, cancellations, bad inputs and training, all at once on one server."""

import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import reference
from benchmarks.reference import WrongAnswerError
from benchmarks.server import Server
from benchmarks.soak import CALLERS, Finding
from benchmarks.soak.memory import level
from benchmarks.soak.revisions import KINDS, WORDS
from benchmarks.soak.served import Served, under_reloads
from benchmarks.soak.tally import CANCELLED, RIGHT, Tally
from kernelserve_client import AsyncClient, InvalidRequest, Program, Variable

SECONDS, QUICK_SECONDS = 60, 20
BAD_SHARE = 0.05
TRAINERS, READERS = 2, 1
WIDTH, READER_ROWS, READER_STEPS = 256, 512, 16


async def _call(client: AsyncClient, model: Served, rng: np.random.Generator) -> None:
    inputs, oldest = KINDS[model.name].request(rng), model.loaded
    if rng.random() < BAD_SHARE:
        inputs["ids"].flat[0] = WORDS
        with suppress(InvalidRequest):
            await client.run_model(model.name, inputs)
            raise WrongAnswerError(f"{model.name}: an unknown word was not refused")
        return
    result = await client.run_model(model.name, inputs)
    reference.check(model.name, result.out, model.answer(result.revision, oldest)(inputs))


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

        # Long work, which others preempt between its first read of the weight and its last.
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
        models = [Served(Path(root, name), kind.write) for name, kind in KINDS.items()]
        with Server("--models", root) as server:
            async with AsyncClient(server.url, retry_for=0) as client:
                return await _soak(server, client, models, QUICK_SECONDS if quick else SECONDS)


async def _soak(
    server: Server, client: AsyncClient, models: list[Served], seconds: float
) -> list[Finding]:
    gradient = np.random.default_rng(0).integers(-1, 2, (WIDTH, WIDTH)).astype(np.float32)
    training = Training(await client.variable("weight", 0 * gradient), gradient)
    calls, updates, reads = Tally(), Tally(), Tally()
    roles = [(updates, partial(training.update, client))] * TRAINERS
    roles += [(reads, partial(training.read, client))] * READERS
    others = range(CALLERS - len(roles))
    roles += [(calls, partial(_call, client, models[n % len(models)])) for n in others]
    readings = await under_reloads(server, client, models, roles, seconds)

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

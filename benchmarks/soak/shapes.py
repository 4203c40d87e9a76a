"""Far more distinct shapes than the cache holds: every answer is right, and memory levels off."""

import asyncio
import random
from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np

from benchmarks import reference
from benchmarks.cases import Case
from benchmarks.server import Server
from benchmarks.soak import CALLERS, Finding
from benchmarks.soak.memory import MIB, level
from benchmarks.soak.tally import RIGHT, Tally
from kernelserve_client import AsyncClient, Constant

SHAPES, QUICK_SHAPES = 20_000, 3000
QUICK_CACHE_ENTRIES = 256
READINGS = 40

# Resident weights come in few shapes, as a model's do, so the store is level early on.
PRODUCT_WEIGHTS = [(17, 33), (64, 64), (96, 200), (256, 31), (300, 128)]
LSTM_WIDTHS = [(5, 7), (16, 16), (24, 33)]
KINDS = [*reference.OPERATORS, "resident matmul", "matmul"]

Shapes = dict[str, list[int]]


async def run(quick: bool) -> list[Finding]:
    count = QUICK_SHAPES if quick else SHAPES
    work = enumerate(islice(_distinct_cases(), count))
    tally, constants, readings = Tally(), {}, []

    async def caller(client: AsyncClient) -> None:
        for number, case in work:
            if number % (count // READINGS) == 0:
                readings.append((server.memory(), (await client.cache())["evictions"]))
            arrays = case.arrays(seed=number)
            weights = {}
            for name, shape in case.weights.items():
                key = name, tuple(shape), case.dtype
                if key not in constants:
                    constants[key] = Constant(arrays[name])
                weights[name] = constants[key]
            wanted = reference.expected(case.op, arrays | _values(weights), **case.attrs)
            await tally.call(client, case, arrays | weights, wanted)

    with Server(*(["--cache-entries", QUICK_CACHE_ENTRIES] if quick else [])) as server:
        async with AsyncClient(server.url, retry_for=0) as client:
            await asyncio.gather(*(caller(client) for _ in range(CALLERS)))
            cache = await client.cache()

    bounded = cache["entries"] <= cache["max_entries"] and cache["bytes"] <= cache["max_bytes"]
    return [
        Finding(
            f"{count:,} distinct shapes from {CALLERS} callers all get the right answer",
            str(tally),
            tally.only(RIGHT),
        ),
        Finding(
            "The cache fills and stays within its bounds",
            f"{cache['entries']:,} plans in {cache['bytes'] / MIB:.1f} MiB, "
            f"after {cache['misses']:,} misses and {cache['evictions']:,} evictions",
            bounded and cache["evictions"] > 0,
        ),
        level([memory for memory, evictions in readings if evictions], "once the cache is full"),
    ]


def _values(constants: dict[str, Constant]) -> dict[str, np.ndarray]:
    return {name: np.asarray(constant) for name, constant in constants.items()}


def _distinct_cases() -> Iterator[Case]:
    """The kinds take turns. A mix that drifted towards costlier plans would look like a leak."""
    rng, seen = random.Random(0), set()
    for kind in cycle(KINDS):
        drawn = _random_shapes(kind, rng)
        while (shapes := f"{kind} {drawn}") in seen:
            drawn = _random_shapes(kind, rng)
        seen.add(shapes)
        op = kind.removeprefix("resident ")
        # An LSTM in bfloat16 may round its state, so one rounding does not bound its error.
        dtype = "bfloat16" if op != "lstm" and rng.random() < 0.25 else "float32"
        attrs = {"alpha": rng.randint(-16, 16) / 8} if op == "axpy" else {}
        yield Case(f"{shapes} in {dtype}", op, *drawn, attrs, dtype)


def _random_shapes(kind: str, rng: random.Random) -> tuple[Shapes, Shapes]:
    """The shapes of the inputs, and those of the resident weights."""
    size = rng.randint
    match kind:
        case "resident matmul":
            inner, columns = rng.choice(PRODUCT_WEIGHTS)
            return {"x": [size(1, 12), size(1, 200), inner]}, {"y": [inner, columns]}
        case "matmul":
            inner = size(1, 96)
            return {"x": [size(1, 96), inner], "y": [inner, size(1, 96)]}, {}
        case "lstm":
            features, width = rng.choice(LSTM_WIDTHS)
            gates = 4 * width
            weights = {"weight_x": [features, gates], "weight_h": [width, gates], "bias": [gates]}
            if rng.random() < 0.5:
                weights["peepholes"] = [3 * width]
            return {"x": [size(1, 32), size(1, 48), features]}, weights
        case "layer_norm":
            width = size(8, 400)
            return {"x": [size(1, 64), width], "scale": [width], "bias": [width]}, {}
        case "softmax":
            return {"x": [size(1, 64), size(1, 400)]}, {}
        case "axpy":
            shape = [size(1, 64), size(1, 400)]
            return {"x": shape, "y": shape}, {}
        case _:
            full = [size(1, 14) for _ in range(size(3, 4))]
            x, y = ([rng.choice([n, n, 1]) for n in full] for _ in range(2))
            return {"x": x, "y": y}, {}

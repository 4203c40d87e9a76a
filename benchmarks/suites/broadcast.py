"""Every kind of broadcast, against the same-shape operation with that output size."""

import numpy as np

from benchmarks import reference
from benchmarks.bench import Bench, Contender, checked
from benchmarks.cases import SHAPES
from benchmarks.report import Row, Section, at_most, number, times
from benchmarks.server import Server

METHOD = """
    `compute_us` of `subtract` with resident inputs. A cell gives the broadcast's median time over
    that of two operands shaped like the output, and then those two medians.
"""
DTYPES = ("float32", "bfloat16", "int8")
TURN_SECONDS = 0.03
ROUNDS = 5


def run(bench: Bench) -> Section | None:
    selected = [
        (pattern, dtype)
        for pattern in SHAPES["broadcast"]
        for dtype in DTYPES
        if bench.selects(f"{pattern} {dtype}")
    ]
    if not selected:
        return None
    server = bench.serve()
    rows: dict[str, Row] = {}
    worst: dict[str, tuple[float, str]] = {}
    for pattern, dtype in selected:
        x, y = SHAPES["broadcast"][pattern]
        full = list(np.broadcast_shapes(x, y))
        contenders = {
            "broadcast": _contender(server, x, y, dtype),
            "same shape": _contender(server, full, full, dtype),
        }
        series = bench.compare(f"{pattern} {dtype}", contenders, TURN_SECONDS, ROUNDS)
        broadcast, same = (one.median for one in series.values())
        ratio = series["broadcast"].over(series["same shape"])
        row = rows.setdefault(pattern, {"Pattern": pattern, "x, y": f"{_shape(x)} {_shape(y)}"})
        row[dtype] = f"{times(ratio)} ({number(broadcast)}, {number(same)})"
        worst[dtype] = max(worst.get(dtype, (0, "")), (ratio, pattern))
    targets = [
        at_most(f"Broadcast in {dtype}: time against the same shape, worst: {pattern}", ratio, 3)
        for dtype, (ratio, pattern) in worst.items()
    ]
    return Section("Broadcasts", METHOD, [list(rows.values())], targets)


def _shape(shape: list[int]) -> str:
    return f"`[{','.join(map(str, shape))}]`"


def _contender(server: Server, x: list[int], y: list[int], dtype: str) -> Contender:
    rng = np.random.default_rng(0)
    # Whole numbers this small, and their differences, are exact in all three dtypes.
    arrays = {
        name: rng.integers(-60, 60, shape, np.int8).astype(dtype)
        for name, shape in (("x", x), ("y", y))
    }
    timed = server.compute_time("subtract", server.resident(arrays))
    wanted = reference.expected("subtract", arrays)
    return checked(f"{x} - {y} in {dtype}", timed, wanted, server, dtype=dtype)

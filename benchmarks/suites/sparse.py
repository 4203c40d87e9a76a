"""Sparse `sgd` and `sum` against NumPy's `ufunc.at`, and `sgd` against the size of its table."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from benchmarks import reference
from benchmarks.bench import Bench, Contender, contender
from benchmarks.cases import SHAPES
from benchmarks.report import Row, Section, at_least, times, timings
from benchmarks.server import Server
from benchmarks.timing import stopwatch
from kernelserve_client import SparseRows

SIZES = SHAPES["sparse"]
ROWS, WIDTH = SIZES["rows"], SIZES["width"]
METHOD = f"""
    `compute_us` for {ROWS} resident rows of {WIDTH}, drawn at random with duplicates from a table
    of {SIZES["height"]:,}. `sgd` updates a variable in place, and `sum` merges two halves of the
    rows. NumPy is timed in float32 for the `ufunc.at` call alone: scaling the gradient and finding
    the unique rows are not counted against it. The last table repeats `sgd` on other tables.
"""
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
LEARNING_RATE = 0.125
TURN_SECONDS = 0.15


@dataclass
class Gradient:
    rows: np.ndarray
    values: np.ndarray
    height: int

    @classmethod
    def random(cls, height: int) -> "Gradient":
        """Its values are exact in bfloat16, so both dtypes have the same right answer."""
        rng = np.random.default_rng(0)
        values = rng.standard_normal((ROWS, WIDTH)).astype(ml_dtypes.bfloat16).astype(np.float32)
        return cls(rng.integers(height, size=ROWS), values, height)

    def resident(self, server: Server, dtype: str, part: slice = slice(None)) -> SparseRows:
        put = server.client.put
        return SparseRows(put(self.rows[part]), put(self.values[part].astype(dtype)), self.height)

    def merged(self) -> tuple[np.ndarray, np.ndarray]:
        unique, places = np.unique(self.rows, return_inverse=True)
        sums = np.zeros((len(unique), WIDTH))
        np.add.at(sums, places, self.values)
        return unique, sums


def run(bench: Bench) -> Section | None:
    ops = [op for op in OPERATORS if bench.selects(op)]
    by_height = bench.selects("table size")
    if not ops and not by_height:
        return None
    server = bench.serve()
    gradient = Gradient.random(SIZES["height"])
    rows, targets = [], []
    for op in ops:
        ours, numpy = OPERATORS[op]
        contenders = {dtype: ours(server, gradient, dtype) for dtype in DTYPES}
        series = bench.compare(op, contenders | {"NumPy": numpy(gradient)}, TURN_SECONDS)
        speed = series["NumPy"].over(series["float32"])
        narrow = series["float32"].over(series["bfloat16"])
        rows.append({"Operator": op, **timings(series), "Speed against NumPy": times(speed)})
        targets += [
            at_least(f"Sparse {op}: speed against `ufunc.at`", speed, 5),
            at_least(f"Sparse {op}: bfloat16's speed against float32", narrow, 1),
        ]
    tables = [rows, _by_height(bench, server) if by_height else []]
    return Section("Sparse rows", METHOD, tables, targets)


def _by_height(bench: Bench, server: Server) -> list[Row]:
    contenders = {
        f"{height:,}": _sgd(server, Gradient.random(height), "float32")
        for height in SIZES["heights"]
    }
    cells = timings(bench.compare("table size", contenders, TURN_SECONDS))
    return [{"Rows in the table": height, "sgd in place": cell} for height, cell in cells.items()]


def _sgd(server: Server, gradient: Gradient, dtype: str) -> Contender:
    client, name = server.client, f"table-{gradient.height}-{dtype}"
    zeros = np.zeros((gradient.height, WIDTH), dtype)
    table = client.variable(name, zeros)
    table.assign(zeros)  # An earlier row may have trained it.
    inputs = {"param": table, "grad": gradient.resident(server, dtype)}
    attrs = {"learning_rate": LEARNING_RATE, "in_place": True}
    timed = server.compute_time("sgd", inputs, attrs, output=None)
    timed()
    unique, sums = gradient.merged()
    touched = client.call("embedding", {"table": table, "ids": unique}).out
    reference.check(f"sgd in {dtype}", touched, -LEARNING_RATE * sums, dtype)
    return contender(timed, server)


def _sum(server: Server, gradient: Gradient, dtype: str) -> Contender:
    halves = slice(ROWS // 2), slice(ROWS // 2, None)
    timed = server.compute_time(
        "sum", {"xs": [gradient.resident(server, dtype, h) for h in halves]}
    )
    out = timed()[1]
    unique, sums = gradient.merged()
    reference.check("the rows of sum", out.rows, unique, "int64")
    reference.check(f"sum in {dtype}", out.values, sums, dtype)
    return contender(timed, server)


def _numpy_sgd(gradient: Gradient) -> Contender:
    table = np.ones((gradient.height, WIDTH), np.float32)
    step = LEARNING_RATE * gradient.values
    return contender(stopwatch(lambda: np.subtract.at(table, gradient.rows, step)))


def _numpy_sum(gradient: Gradient) -> Contender:
    unique, places = np.unique(gradient.rows, return_inverse=True)
    sums = np.zeros((len(unique), WIDTH), np.float32)
    return contender(stopwatch(lambda: np.add.at(sums, places, gradient.values)))


OPERATORS: dict[str, tuple[Callable[..., Contender], Callable[..., Contender]]] = {
    "sgd": (_sgd, _numpy_sgd),
    "sum": (_sum, _numpy_sum),
}

"""Times one operator's kernels inside a worker, with the private attributes that models use."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from ml_dtypes import bfloat16

from benchmarks.cases import Arrays
from benchmarks.timing import Timed
from benchmarks.worker import Variants
from kernelserve import _native
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.ops import ALL_OPERATORS
from kernelserve.passes import planner_of

LIMITS = Limits(memory=1 << 32, work=1e13, rank=8)
SCALE = np.float32(0.013)  # of a quantised tensor


@dataclass(frozen=True)
class Job:
    op: str
    shapes: Mapping[str, tuple[int, ...]]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    output: str = "out"
    threads: int = 1
    layers: int = 1  # calls take turns with so many copies of the weights, as a model's layers do
    x_dtype: str = "float32"  # uint8 comes with int8 weights
    narrow_weights: bool = False  # bfloat16 holds them exactly, as in a file made from such
    # A NaN in the middle of x, no variance, values halfway between quantised ones, or -8 to -4.
    edge: Literal["nan", "constant", "ties", "tail"] | None = None

    def arrays(self) -> Arrays:
        rng = np.random.default_rng(0)
        arrays = {
            name: rng.standard_normal(shape, np.float32) * np.float32(1 if name == "x" else 0.05)
            for name, shape in self.shapes.items()
        }
        if self.narrow_weights:
            arrays["y"] = arrays["y"].astype(bfloat16).astype(np.float32)
        if self.x_dtype == "uint8":
            arrays = {name: rng.integers(-128, 128, x.shape, np.int8) for name, x in arrays.items()}
        arrays["x"] = arrays["x"].astype(self.x_dtype)
        arrays |= {name: np.array(SCALE) for name in arrays if name.endswith("_scale")}
        if self.edge == "ties":
            arrays["x"] = (rng.integers(0, 255, self.shapes["x"]).astype(np.float32) + 0.5) * SCALE
        if self.edge == "tail":
            arrays["x"] = rng.uniform(-8, -4, self.shapes["x"]).astype(np.float32)
        if self.edge == "constant":
            return {name: np.full_like(each, 1000.1) for name, each in arrays.items()}
        if self.edge == "nan":
            arrays["x"][tuple(size // 2 for size in self.shapes["x"])] = np.nan
        return arrays


def answer(job: Job) -> np.ndarray:
    (make,) = variants(job).values()
    return np.array(make()()[1])


def variants(job: Job) -> Variants:
    """The one variant is named for the kernels that run. Every input is resident."""
    _native.configure(job.threads, 1 << 28)
    arrays, graph = job.arrays(), Graph()
    values = {name: Value(name, TensorType(x.dtype.name, x.shape)) for name, x in arrays.items()}
    graph.inputs = {value: (feed,) for feed, value in enumerate(values.values())}
    inputs = {name: (value,) for name, value in values.items()}
    if job.op == "concat":
        inputs = {"xs": tuple(values.values())}
    graph.outputs = dict(graph.add(ALL_OPERATORS[job.op], inputs, job.attrs, None, job.op).outputs)
    plan = planner_of(graph, name=job.op).plan({}, {}, LIMITS)
    layers = [
        [*(_native.Resident(x.tobytes(), False) for x in arrays.values()), *plan.own_inputs]
        for _ in range(job.layers)
    ]
    kernels = [plan.executable.run(buffers, None)[1] for buffers in layers]  # which packs them
    turns = itertools.cycle(layers)
    place, out = list(plan.outputs).index(job.output), plan.outputs[job.output]

    def timed() -> tuple[float, np.ndarray]:
        results, _, _, _, microseconds, _ = plan.executable.run(next(turns), None)
        return microseconds, np.frombuffer(results[place], out.dtype).reshape(out.shape)

    def make() -> Timed:
        return timed

    return {kernels[0].strip(): make}

"""Builds plans straight from the lowering's helpers, and runs them in this process."""

import numpy as np

from kernelserve.lowering.builder import PlanBuilder
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.slots import Slot

LIMITS = Limits(memory=1 << 30, work=1e12, rank=16)
INTEGERS = ["bool", "uint8", "int8", "int32", "int64"]
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def run_with_report(lower, *arrays):
    """The result of `lower(builder, *slots)`, and the names of the kernels that ran."""
    builder = PlanBuilder(LIMITS, {})
    out = builder.owned(
        lower(builder, *[builder.feed(Slot(x.dtype.name, x.shape, 0)) for x in arrays])
    )
    executable, numbers, _ = builder.finish([out]).build(LIMITS)
    (data,), kernels, *_ = executable.run([*(x.tobytes() for x in arrays), *numbers], None)
    return np.frombuffer(data, out.dtype).reshape(out.shape), kernels.strip()


def run(lower, *arrays):
    return run_with_report(lower, *arrays)[0]


def whole_range(shape, dtype, seed=0):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)


def unbounded(x):
    """As Python's integers, which never overflow."""
    return x.astype("int64").astype(object)


def saturated(x, dtype):
    x = np.asarray(x, object)
    if dtype == "bool":
        return np.asarray(x != 0)
    return np.asarray(np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)


def integer_edges():
    """Every pair of numbers around the sizes at which something overflows or rounds."""
    sizes = [0, 1, 2, 3, 5, 6, 7, 255, 2**24 + 1, 2**31, 2**32, 3037000499, 3037000500, 2**53 + 1]
    sizes += [2**62, HIGHEST - 1, HIGHEST]
    edges = np.array([LOWEST, *sizes, *(-size for size in sizes)])
    return np.meshgrid(edges, edges)

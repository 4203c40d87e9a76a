"""Random tensors. A node draws new numbers on each call, or with a seed always the same ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kernelserve.ir.formula import apply, of
from kernelserve.ir.sizes import Size
from kernelserve.wire import FLOAT_DTYPES, NUMPY_DTYPES

from ..builder import Builder
from ..errors import require
from ..terms import Term


def _uniform(
    b: Builder, shape: Sequence[Size], dtype: str, seed: float | None, stream: int = 0
) -> Term:
    """Numbers in [0, 1) with the digits that `dtype` needs. One seed has two separate streams."""
    require(dtype in FLOAT_DTYPES, "it cannot draw {}, but only floats", dtype)
    key = None if seed is None else 2 * int(np.float32(seed).view(np.uint32)) + stream
    return b.emit("uniform", dtype if dtype == "float64" else "float32", shape=(*shape,), seed=key)


def _between(
    b: Builder, shape: Sequence[Size], dtype: str, seed: float | None, low: float, high: float
) -> Term:
    value = _uniform(b, shape, dtype, seed) * (high - low) + low
    if low < high:  # which rounding must not reach
        with np.errstate(over="ignore"):
            bounds = np.array([high, low]).astype(NUMPY_DTYPES[dtype])
            value = apply("minimum", value, float(np.nextafter(*bounds)))
    return b.compute(value, dtype)


def _normal(
    b: Builder, shape: Sequence[Size], dtype: str, seed: float | None, mean: float, scale: float
) -> Term:
    """By the Box-Muller transform."""
    u, v = (_uniform(b, shape, dtype, seed, stream) for stream in (0, 1))
    radius = apply("sqrt", apply("log", of(1) - u) * -2)
    return b.compute(radius * apply("cos", v * math.tau) * scale + mean, dtype)


def RandomUniform(
    b: Builder,
    *,
    shape: list[int],
    dtype: str | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Term:
    return _between(b, shape, dtype or "float32", seed, low, high)


def RandomUniformLike(
    b: Builder,
    x: Term,
    *,
    dtype: str | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Term:
    return _between(b, x.shape, dtype or x.dtype, seed, low, high)


def RandomNormal(
    b: Builder,
    *,
    shape: list[int],
    dtype: str | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Term:
    return _normal(b, shape, dtype or "float32", seed, mean, scale)


def RandomNormalLike(
    b: Builder,
    x: Term,
    *,
    dtype: str | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Term:
    return _normal(b, x.shape, dtype or x.dtype, seed, mean, scale)


def Bernoulli(b: Builder, x: Term, *, dtype: str | None = None, seed: float | None = None) -> Term:
    return b.cast(b.emit("less", x=_uniform(b, x.shape, x.dtype, seed), y=x), dtype or x.dtype)


def Multinomial(
    b: Builder,
    logits: Term,
    *,
    dtype: str | None = None,
    sample_size: int = 1,
    seed: float | None = None,
) -> Term:
    require(dtype in (None, "int32", "int64"), "its dtype must be int32 or int64, not {}", dtype)
    (batch, classes), wide = logits.shape, b.cast(logits, "float64")
    largest = b.emit("reduce_max", "float64", x=wide, axis=[1], keepdims=True)
    sums = b.emit("cumsum", "float64", x=b.compute(apply("exp", wide - largest)), axis=1)
    sums = b.reshape(sums, (batch, 1, classes))
    # A sample's class is the number of running sums that its share of the total has passed.
    share = _uniform(b, (batch, sample_size, 1), "float64", seed)
    passed = b.compute(sums <= share * b.slice(sums, 2, classes - 1, classes), "bool")
    return b.emit("reduce_sum", dtype or "int32", x=passed, axis=[2])

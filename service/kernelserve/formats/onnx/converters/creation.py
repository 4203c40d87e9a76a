"""Operators that make a tensor from attributes and sizes, or change only its dtype."""

from __future__ import annotations

import math

from kernelserve.ir import sizes
from kernelserve.ir.formula import apply
from kernelserve.ir.graph import Value

from ..builder import Builder, is_few
from ..errors import require
from ..terms import Ints, Known, Sizes, Term


def Constant(
    b: Builder,
    *,
    value: Value | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Term:
    """No strings and no sparse tensors."""
    given = [v for v in (value, value_float, value_floats, value_int, value_ints) if v is not None]
    require(len(given) == 1, "it must have exactly one value")
    is_float = value_float is not None or value_floats is not None
    (only,) = given
    if isinstance(only, Value):
        return Term.of(only)
    return b.literal(only, "float32" if is_float else "int64")


def ConstantOfShape(b: Builder, shape: Sizes, *, value: Value | None = None) -> Term:
    return b.broadcast(b.reshape(Term.of(value), ()) if value else b.literal(0, "float32"), shape)


def Shape(b: Builder, x: Term, *, start: int = 0, end: int | None = None) -> Term:
    return b.known(x.shape[start:end])


def Size(b: Builder, x: Term) -> Term:
    return b.known(x.size)


def Range(b: Builder, start: Known, limit: Known, delta: Known) -> Term:
    (step,) = b.numbers(delta)
    require(step != 0, "its delta is 0")
    if start.is_float:
        count = _float_count(b, start, limit, step)
    else:
        (first,), (last,) = b.sizes(start), b.sizes(limit)
        span = last - first if step > 0 else first - last
        count = (span + abs(step) - 1) // abs(step)
        count = b.maximum(count, 0)
        if isinstance(count, int) and is_few([count]):
            return b.known([first + index * step for index in range(count)], start.dtype)
    return b.emit("range", start.dtype, start=start, step=delta, count=[count])


def _float_count(b: Builder, start: Term, limit: Term, step: float) -> sizes.Size:
    is_known = b.is_computable(start) and b.is_computable(limit)
    if not is_known and b.is_computable(start) and (b.numbers(start), step) == ([0], 1):
        # As `arange(n, dtype=float)` is exported. A float32 holds every likely size exactly.
        cast = b.producer(limit)
        whole = cast and cast.operator.name == "cast" and b.producer(Term.of(cast["x"]))
        if whole and whole.operator.name == "sizes" and limit.dtype in ("float32", "float64"):
            (size,) = whole.attr("values")
            return b.maximum(b.measures.fixed(size) if b.measures else size, 0)
    if is_known or not b.measures:
        (low,), (high,) = b.numbers(start), b.numbers(limit)
        return max(math.ceil((high - low) / step), 0)
    low, high = (b.reshape(b.cast(each, "float64"), ()) for each in (start, limit))
    steps = apply("ceil", (high - low) / b.literal(step, "float64"))
    bounded = apply("where", apply("less", 0, steps), apply("minimum", steps, sizes.LARGEST), 0)
    count = b.cast(b.compute(bounded, "float64"), "int64")
    return b.count(count, of=count)


def OneHot(b: Builder, indices: Term, depth: Known, values: Term, *, axis: int = -1) -> Term:
    (count,) = map(int, b.numbers(depth)) if depth.is_float else b.sizes(depth)
    axis = indices.axis(axis, added=1)
    require(values.shape == (2,), "its values must be two, but are {}", values)
    index = b.reshape(b.cast(indices, "int64"), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    classes = b.along(b.positions(count), axis, index.rank)
    counted = apply("where", index < 0, index + b.known(count), index) if b.opset >= 11 else index
    is_hot = b.compute(apply("equal", counted, classes), "bool")
    off, on = (b.pick(values, 0, each) for each in (0, 1))
    return b.emit("where", values.dtype, condition=is_hot, x=on, y=off)


def EyeLike(b: Builder, x: Term, *, dtype: str | None = None, k: int = 0) -> Term:
    rows, columns = x.shape
    above = b.positions(columns) - b.along(b.positions(rows), 0, 2)
    return b.cast(b.compute(apply("equal", above, k), "bool"), dtype or x.dtype)


def Cast(b: Builder, x: Term, *, to: str) -> Term:
    return b.cast(x, to)


def CastLike(b: Builder, x: Term, like: Term) -> Term:
    return b.cast(x, like.dtype)


def Identity(b: Builder, x: Term) -> Term:
    return x


def Dropout(
    b: Builder, x: Term, ratio: Term | float | None = None, training_mode: Ints | None = None
) -> list[Term | None]:
    """Not in training mode."""
    require(not any(training_mode or ()), "training mode is not supported")
    mask_dtype = "bool" if b.opset >= 10 else x.dtype
    return [x, b.broadcast(b.literal(1, mask_dtype), x.shape) if b.wants(1) else None]

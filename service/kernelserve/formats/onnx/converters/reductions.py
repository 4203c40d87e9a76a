"""Reductions, running sums and rankings."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import TypedDict, Unpack

from kernelserve.ir import sizes
from kernelserve.ir.formula import apply
from kernelserve.ir.sizes import Size

from ..builder import Builder, wrapped
from ..terms import Ints, Sizes, Term

_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "sum": operator.add,
    "product": operator.mul,
    "max": sizes.maximum,
    "min": sizes.minimum,
}


class _Options(TypedDict, total=False):
    keepdims: int
    noop_with_empty_axes: int


def _reduce(
    b: Builder,
    kind: str,
    x: Term,
    axes: list[int] | None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Term:
    if not axes and (noop_with_empty_axes or not x.rank):
        return x
    axes = x.axes(axes) if axes else list(range(x.rank))
    if kind in _ON_SIZES and x.rank == 1 and x.size and (entries := b.entries(x)) is not None:
        total = wrapped(reduce(_ON_SIZES[kind], entries), x.dtype)
        if isinstance(total, int) or sizes.is_simple(total):
            return b.known([total] if keepdims else total, x.dtype)
    return b.emit(f"reduce_{kind}", x.dtype, x=x, axis=axes, keepdims=bool(keepdims))


def _widened(b: Builder, x: Term) -> Term:
    """Squares and sums of halves would overflow on the way."""
    return b.cast(x, x.real_dtype) if x.is_float else x


def _plain(kind: str) -> Callable[..., Term]:
    def convert(b: Builder, x: Term, axes: Ints | None = None, **options: Unpack[_Options]) -> Term:
        return _reduce(b, kind, x, axes, **options)

    return convert


ReduceSum, ReduceMax, ReduceMin, ReduceProd = map(_plain, ("sum", "max", "min", "product"))


def ReduceMean(b: Builder, x: Term, axes: Ints | None = None, **options: Unpack[_Options]) -> Term:
    if x.is_float:
        return _reduce(b, "mean", x, axes, **options)
    total = _reduce(b, "sum", b.cast(x, "int64"), axes, **options)
    reduced = x.axes(axes) if axes else () if options.get("noop_with_empty_axes") else range(x.rank)
    count = b.known(sizes.product(x.shape[axis] for axis in reduced))
    return b.compute(apply("truncating_divide", total, count), x.dtype)


def ReduceL1(b: Builder, x: Term, axes: Ints | None = None, **options: Unpack[_Options]) -> Term:
    return _reduce(b, "sum", b.emit("abs", x.dtype, x=x), axes, **options)


def _sum_of_squares(
    b: Builder, x: Term, axes: list[int] | None, **options: Unpack[_Options]
) -> Term:
    x = _widened(b, x)
    return _reduce(b, "sum", b.emit("multiply", x.dtype, x=x, y=x), axes, **options)


def ReduceSumSquare(
    b: Builder, x: Term, axes: Ints | None = None, **options: Unpack[_Options]
) -> Term:
    return b.cast(_sum_of_squares(b, x, axes, **options), x.dtype)


def ReduceL2(b: Builder, x: Term, axes: Ints | None = None, **options: Unpack[_Options]) -> Term:
    total = _sum_of_squares(b, b.cast(x, x.real_dtype), axes, **options)
    # `keep` stops the root's infinite slope at 0, where PyTorch's norm has none.
    return b.cast(b.compute(apply("sqrt", apply("keep", total, total))), x.dtype)


def ReduceLogSum(
    b: Builder, x: Term, axes: Ints | None = None, **options: Unpack[_Options]
) -> Term:
    total = _reduce(b, "sum", _widened(b, x), axes, **options)
    return b.cast(b.emit("log", x.real_dtype, x=total), x.dtype)


def ReduceLogSumExp(
    b: Builder, x: Term, axes: Ints | None = None, **options: Unpack[_Options]
) -> Term:
    real = b.cast(x, x.real_dtype)
    largest = _reduce(b, "max", real, axes, 1, options.get("noop_with_empty_axes", 0))
    shift = b.compute(apply("where", apply("is_inf", largest), 0, largest))
    total = _reduce(b, "sum", b.compute(apply("exp", real - shift)), axes, **options)
    return b.cast(b.compute(apply("log", total) + b.reshape(shift, total.shape)), x.dtype)


def _place(name: str) -> Callable[..., Term]:
    def convert(
        b: Builder, x: Term, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Term:
        return b.emit(name, x=x, axis=axis, keepdims=bool(keepdims), last=bool(select_last_index))

    return convert


ArgMax, ArgMin = _place("argmax"), _place("argmin")


def CumSum(b: Builder, x: Term, axis: Ints, *, exclusive: int = 0, reverse: int = 0) -> Term:
    (along,) = x.axes(axis)
    flags = {"exclusive": bool(exclusive), "reverse": bool(reverse)}
    return b.emit("cumsum", x.dtype, x=x, axis=along, **flags)


def TopK(b: Builder, x: Term, k: Sizes | int, *, axis: int = -1, largest: int = 1) -> list[Term]:
    (count,) = [k] if isinstance(k, int) else k
    outputs = ["values", "indices"]
    return b.emit_all("top_k", outputs, x.dtype, x=x, k=[count], axis=axis, largest=bool(largest))

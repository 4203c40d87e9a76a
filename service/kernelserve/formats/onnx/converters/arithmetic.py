"""Arithmetic, comparisons and logic, which is also what exporters do to shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal

from kernelserve.ir import sizes
from kernelserve.ir.formula import apply
from kernelserve.ir.sizes import Size, Symbolic

from ..builder import Builder
from ..terms import Operand, Term


def _wrapping(b: Builder, function: str, *xs: Operand) -> Term:
    """Integers wrap in ONNX, where our own operators saturate."""
    dtype = next(x.dtype for x in xs if isinstance(x, Term))
    value = apply(function, *xs)
    return b.compute(value if dtype == "int64" else apply(f"wrap_{dtype}", value), dtype)


def _binary(
    b: Builder, name: str, on_integers: str, on_sizes: Callable[..., Size | None], x: Term, y: Term
) -> Term:
    if x.is_float:
        return b.emit(name, x.dtype, x=x, y=y)
    return b.fold(on_sizes, x.dtype, x, y) or _wrapping(b, on_integers, x, y)


def _truncated(x: int, y: int) -> int:
    return y and abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def Add(b: Builder, x: Term, y: Term) -> Term:
    return _binary(b, "add", "wrapping_add", operator.add, x, y)


def Sub(b: Builder, x: Term, y: Term) -> Term:
    return _binary(b, "subtract", "wrapping_subtract", operator.sub, x, y)


def Mul(b: Builder, x: Term, y: Term) -> Term:
    return _binary(b, "multiply", "wrapping_multiply", operator.mul, x, y)


def Div(b: Builder, x: Term, y: Term) -> Term:
    def on_sizes(x: Size, y: Size) -> Size:
        if isinstance(x, Symbolic) and y != 0 and b.is_natural(y):
            exact = x // y
            if b.is_natural(x) or exact * y == x:
                return exact
        return sizes.deferred(_truncated, x, y)

    return _binary(b, "divide", "truncating_divide", on_sizes, x, y)


def Mod(b: Builder, x: Term, y: Term, *, fmod: Literal[0, 1] = 0) -> Term:
    def on_sizes(x: Size, y: Size) -> Size | None:
        if y == 0:
            return None
        return x - y * (sizes.deferred(_truncated, x, y) if fmod else x // y)

    return b.fold(on_sizes, x.dtype, x, y) or b.compute(apply("fmod" if fmod else "mod", x, y))


def Pow(b: Builder, x: Term, y: Term) -> Term:
    if x.is_float or not y.is_float:
        return b.emit("pow", x.dtype, x=x, y=y)
    # A whole exponent gives an exact power, even if it comes as a float.
    whole = b.emit("pow", x.dtype, x=x, y=b.cast(y, "int64"))
    real = b.cast(b.emit("pow", x.real_dtype, x=x, y=y), x.dtype)
    return Where(b, b.compute(apply("equal", y, apply("floor", y)), "bool"), whole, real)


def Neg(b: Builder, x: Term) -> Term:
    if x.is_float:
        return b.compute(x * -1)
    return b.fold(operator.neg, x.dtype, x) or _wrapping(b, "wrapping_subtract", 0, x)


def Abs(b: Builder, x: Term) -> Term:
    folded = b.fold(lambda n: n if b.is_natural(n) else sizes.deferred(abs, n), x.dtype, x)
    return folded or (b.emit("abs", x.dtype, x=x) if x.is_float else _wrapping(b, "abs", x))


def Reciprocal(b: Builder, x: Term) -> Term:
    return b.emit("divide", x.dtype, x=b.literal(1, x.dtype), y=x)


def Max(b: Builder, *xs: Term) -> Term:
    return reduce(partial(_binary, b, "maximum", "maximum", b.maximum), xs)


def Min(b: Builder, *xs: Term) -> Term:
    return reduce(partial(_binary, b, "minimum", "minimum", b.minimum), xs)


def Sum(b: Builder, *xs: Term) -> Term:
    return reduce(partial(Add, b), xs)


def Mean(b: Builder, *xs: Term) -> Term:
    return b.compute(Sum(b, *xs) / len(xs))


def Clip(
    b: Builder, x: Term, min: Term | float | None = None, max: Term | float | None = None
) -> Term:
    low, high = (b.literal(v, x.dtype) if isinstance(v, float) else v for v in (min, max))
    low, high = (v and b.reshape(v, ()) for v in (low, high))
    if b.entries(x) is not None:
        return Min(b, Max(b, x, *filter(None, [low])), *filter(None, [high]))
    return b.emit("clip", x.dtype, x=x, min=low, max=high) if low or high else x


def _comparison(name: str, signs: set[int]) -> Callable[[Builder, Term, Term], Term]:
    """It holds where the sign of `x - y` is one of `signs`."""

    def convert(b: Builder, x: Term, y: Term) -> Term:
        def on_sizes(x: Size, y: Size) -> int | None:
            possible = _signs(b, x, y)
            return 1 if possible <= signs else None if possible & signs else 0

        return b.fold(on_sizes, "bool", x, y) or b.emit(name, x=x, y=y)

    return convert


def _signs(b: Builder, x: Size, y: Size) -> set[int]:
    """The signs that `x - y` may have."""

    def is_above(x: Size, y: Size) -> bool:
        return b.is_natural(x - y - 1) or (b.is_natural(x) and b.is_natural(-y - 1))

    if is_above(x, y) or is_above(y, x):
        return {1 if is_above(x, y) else -1}
    return {0} | {sign for sign in (1, -1) if not b.is_natural((y - x) * sign)}


Equal = _comparison("equal", {0})
Less = _comparison("less", {-1})
LessOrEqual = _comparison("less_equal", {-1, 0})
Greater = _comparison("greater", {1})
GreaterOrEqual = _comparison("greater_equal", {0, 1})


def IsNaN(b: Builder, x: Term) -> Term:
    return b.compute(apply("is_nan", x), "bool")


def IsInf(b: Builder, x: Term, *, detect_negative: int = 1, detect_positive: int = 1) -> Term:
    wanted = apply("where", x < 0, detect_negative, detect_positive)
    return b.compute(apply("keep", apply("is_inf", x), wanted), "bool")


def Not(b: Builder, x: Term) -> Term:
    return b.fold(lambda n: 1 - n, "bool", x) or b.compute(apply("equal", x, 0))


def And(b: Builder, x: Term, y: Term) -> Term:
    return b.fold(operator.and_, "bool", x, y) or b.compute(apply("minimum", x, y))


def Or(b: Builder, x: Term, y: Term) -> Term:
    return b.fold(operator.or_, "bool", x, y) or b.compute(apply("maximum", x, y))


def Xor(b: Builder, x: Term, y: Term) -> Term:
    return b.fold(operator.xor, "bool", x, y) or b.emit("not_equal", x=x, y=y)


def Where(b: Builder, condition: Term, x: Term, y: Term) -> Term:
    folded = b.fold(lambda holds, x, y: x if holds else y, x.dtype, condition, x, y)
    return folded or b.emit("where", x.dtype, condition=condition, x=x, y=y)

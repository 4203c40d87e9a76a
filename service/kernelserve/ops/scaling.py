"""Scales and zero points, as the rules for gradients see them."""

from __future__ import annotations

from kernelserve.ir.backward import Backward
from kernelserve.ir.formula import Formula, Operand, of
from kernelserve.ir.graph import Value


def factor(ctx: Backward, name: str, *, transposed: bool = False) -> Value | None:
    """A run-time attribute: one number, or one for each column."""
    if not (given := ctx.get(name)):
        return None
    is_single = all(size == 1 for size in given.shape)
    return ctx.reshape(given, () if is_single else (-1, 1) if transposed else (-1,))


def real(ctx: Backward, name: str, x: Value, *, transposed: bool = False) -> Formula:
    """The real values of `x`, by the attributes that start with `name`."""
    zero_point = factor(ctx, f"{name}_zero_point", transposed=transposed)
    return scaled(ctx, name, of(x) - zero_point if zero_point else x, transposed=transposed)


def scaled(ctx: Backward, name: str, x: Operand, *, transposed: bool = False) -> Formula:
    scale = factor(ctx, f"{name}_scale", transposed=transposed)
    return of(x) * scale if scale else of(x)


def real_grad(ctx: Backward) -> Formula:
    """The gradient of the result as it was before out_scale."""
    scale = factor(ctx, "out_scale")
    return of(ctx.grad) / scale if scale else of(ctx.grad)


def is_unscaled(ctx: Backward, name: str) -> bool:
    return not ctx.get(f"{name}_scale") and not ctx.get(f"{name}_zero_point")

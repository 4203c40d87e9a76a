"""8-bit tensors, and the products and convolutions of them."""

from __future__ import annotations

from typing import Literal, Unpack

from kernelserve.ir import shapes
from kernelserve.ir.formula import apply
from kernelserve.ir.sizes import NeedsSizes
from kernelserve.wire import to_array

from ..builder import Builder, is_concrete
from ..errors import require
from ..terms import Term
from .four_bits import as_blocks, has_block_kernel, widened
from .windows import Grouped, convolution

_BYTES = ("uint8", "int8")


def _is_single(x: Term | None) -> bool:
    if x and not is_concrete(x.shape):
        raise NeedsSizes
    return x is None or x.size == 1


def _zero_point(b: Builder, zero: Term | None) -> Term | None:
    """Most files spell out zeros, for which the kernels would do work."""
    is_constant = zero and zero.value and zero.value.constant
    return None if is_constant and not to_array(is_constant).any() else zero


def _spread(b: Builder, term: Term, x: Term, axis: int, block_size: int) -> Term:
    """A scale or a zero point, shaped to broadcast to x."""
    if term.size == 1:
        return b.reshape(term, ())
    axis = x.axis(axis)
    if not block_size:
        fits = not shapes.differ(term.shape, x.shape[axis : axis + 1])
        require(fits, "{} is not one for each position along axis {} of {}", term, axis, x)
        return b.along(term, axis, x.rank)
    require(block_size > 0 and term.rank == x.rank, "{} is not one for each block of {}", term, x)
    blocks = b.compute(apply("truncating_divide", b.positions(x.shape[axis]), block_size))
    return b.emit("gather", term.dtype, x=term, indices=blocks, axis=axis)


def _is_plain(scale: Term, zero: Term | None, x: Term, axis: int, block_size: int) -> bool:
    """Whether `quantize` and `dequantize` can take these."""
    if _is_single(scale) and _is_single(zero):
        return True
    return not block_size and x.axis(axis) == x.rank - 1


def QuantizeLinear(
    b: Builder,
    x: Term,
    scale: Term,
    zero: Term | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal["uint8", "int8", None] = None,
) -> Term:
    """To 8 bits."""
    dtype = zero.dtype if zero else output_dtype or "uint8"
    require(dtype in _BYTES, f"quantising to {dtype} is not supported")
    if _is_plain(scale, zero := _zero_point(b, zero), x, axis, block_size):
        return b.emit("quantize", dtype, x=x, out_scale=scale, out_zero_point=zero)
    steps = apply("round", x / _spread(b, scale, x, axis, block_size))
    return b.compute(steps + _spread(b, zero, x, axis, block_size) if zero else steps, dtype)


def DequantizeLinear(
    b: Builder,
    x: Term,
    scale: Term,
    zero: Term | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal["float32", "float16", "bfloat16", None] = None,
) -> Term:
    """Also of weights in int4 and uint4."""
    dtype = output_dtype or scale.dtype
    if block_size and has_block_kernel(x, scale, along := x.axis(axis), block_size):
        rows = b.emit("weight_columns", dtype, **as_blocks(b, x, scale, zero, along, block_size))
        return b.transpose(rows, (1 - along, along))
    x, zero = widened(b, x), zero and widened(b, zero)
    if _is_plain(scale, zero := _zero_point(b, zero), x, axis, block_size):
        return b.emit("dequantize", dtype, x=x, x_scale=scale, x_zero_point=zero)
    steps = x - _spread(b, zero, x, axis, block_size) if zero else x
    return b.compute(steps * _spread(b, scale, x, axis, block_size), dtype)


def DynamicQuantizeLinear(b: Builder, x: Term) -> list[Term]:
    return b.emit_all("dynamic_quantize", ["out", "scale", "zero_point"], x=x)


def _is_per_column(x: Term | None) -> bool:
    return _is_single(x) or (x is not None and x.rank == 1)


def _per_row(b: Builder, term: Term) -> Term:
    return b.along(term, 0, 2) if term.rank == 1 and term.size != 1 else term


def MatMulInteger(
    b: Builder, x: Term, y: Term, x_zero: Term | None = None, y_zero: Term | None = None
) -> Term:
    x_zero, y_zero = _zero_point(b, x_zero), _zero_point(b, y_zero)
    if _is_single(x_zero) and _is_per_column(y_zero):
        return b.emit("matmul", "int32", x=x, y=y, x_zero_point=x_zero, y_zero_point=y_zero)
    x = b.compute(x - _per_row(b, x_zero), "int32") if x_zero else x
    y = b.compute(y - y_zero, "int32") if y_zero else y
    return b.emit("matmul", "int32", x=x, y=y)


def QLinearMatMul(
    b: Builder,
    x: Term,
    x_scale: Term,
    x_zero: Term,
    y: Term,
    y_scale: Term,
    y_zero: Term,
    out_scale: Term,
    out_zero: Term,
) -> Term:
    if all(map(_is_single, (x_scale, out_scale))) and _is_per_column(y_scale):
        terms = _terms(b, x=(x_scale, x_zero), y=(y_scale, y_zero), out=(out_scale, out_zero))
        return b.emit("matmul", out_zero.dtype, x=x, y=y, **terms)
    real = MatMulInteger(b, x, y, x_zero, y_zero) * _per_row(b, x_scale) * y_scale
    steps = apply("round", real / _per_row(b, out_scale))
    return b.compute(steps + _per_row(b, out_zero), out_zero.dtype)


def _terms(b: Builder, **pairs: tuple[Term | None, Term | None]) -> dict[str, Term | None]:
    terms: dict[str, Term | None] = {}
    for name, (scale, zero) in pairs.items():
        terms |= {f"{name}_scale": scale, f"{name}_zero_point": _zero_point(b, zero)}
    return terms


def ConvInteger(
    b: Builder,
    x: Term,
    weight: Term,
    x_zero: Term | None = None,
    weight_zero: Term | None = None,
    **window: Unpack[Grouped],
) -> Term:
    """1 to 3 spatial dimensions."""
    terms = _terms(b, x=(None, x_zero), weight=(None, weight_zero))
    return b.emit("conv", "int32", **terms, **convolution(x, weight, window))


def QLinearConv(
    b: Builder,
    x: Term,
    x_scale: Term,
    x_zero: Term,
    weight: Term,
    weight_scale: Term,
    weight_zero: Term,
    out_scale: Term,
    out_zero: Term,
    bias: Term | None = None,
    **window: Unpack[Grouped],
) -> Term:
    """1 to 3 spatial dimensions."""
    terms = _terms(
        b, x=(x_scale, x_zero), weight=(weight_scale, weight_zero), out=(out_scale, out_zero)
    )
    bias = bias and b.compute(bias * (x_scale * weight_scale), "float32")
    return b.emit("conv", out_zero.dtype, bias=bias, **terms, **convolution(x, weight, window))

"""Emits matmuls, for operators that have already checked their shapes."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from kernelserve import _native
from kernelserve.ir.formula import Formula, apply, of
from kernelserve.ir.shapes import Concrete, broadcast, padded, strides_of

from .blocks import Placement, cast, copy, sum_axes
from .builder import PlanBuilder
from .cost import ELEMENT_WORK, ROW_WORK
from .formula import Expression, evaluate, exact_dtype
from .slots import Slot

# The largest K that goes to oneDNN whole. Its kernels count in 32 bits, a longer
# float32 sum drifts, and 255 * 128 * this only just fits the int32 of an integer product.
DEEPEST = 65536
_PART = 8192
# A matmul's precision that is int8 with a scale for each block along K, of x and of y.
INT8_BLOCKS = "int8_blocks"


class Blocks(NamedTuple):
    """How y is quantised in blocks. The defaults are for floats, which the kernel quantises."""

    bits: int = 0
    size: int = 0
    scales: str = "float32"  # the dtypes of these two
    zero_points: str | None = None


def arithmetic(precision: str, blocks: Blocks | None = None) -> tuple[str, Blocks | None]:
    """The two as the kernel takes them."""
    return ("int8", Blocks()) if precision == INT8_BLOCKS else (precision, blocks)


class Matrices(NamedTuple):
    """A tensor of rank 2 or more, seen as a batch of matrices that may be stored transposed."""

    slot: Slot
    transposed: bool = False

    @property
    def batch(self) -> Concrete:
        return self.slot.shape[:-2]

    @property
    def rows(self) -> int:
        return self.slot.shape[-1 if self.transposed else -2]

    @property
    def columns(self) -> int:
        return self.slot.shape[-2 if self.transposed else -1]

    def stacked(self) -> Matrices:
        """All the stored matrices as one tall one."""
        shape = self.slot.shape
        return Matrices(self.slot.view((math.prod(shape[:-1]), shape[-1])), self.transposed)


class Epilogue(NamedTuple):
    """activation(product + bias) + residual"""

    bias: Slot | None = None  # float32, one for each column
    activation: str | None = None
    residual: Slot | None = None  # as large as the result
    # For 8-bit factors: x_scale, x_zero_point, y_scale and y_zero_point, all float32. y's may be
    # one for each column.
    quantization: tuple[Slot | None, ...] = ()

    def applied(self, product: Expression) -> Formula:
        """As a formula, in which the bias and the residual may broadcast."""
        value = apply(self.activation, of(product) + self.bias if self.bias else product)
        return value + self.residual if self.residual else value


def product_shape(x: Matrices, y: Matrices) -> Concrete | None:
    batch = broadcast(x.batch, y.batch)
    return None if batch is None or x.columns != y.rows else (*batch, x.rows, y.columns)


def multiply(
    builder: PlanBuilder,
    x: Matrices,
    y: Matrices,
    dtype: str,
    epilogue: Epilogue | None = None,
    precision: str = "float32",
    blocks: Blocks | None = None,
) -> Slot:
    """Float operands are dynamically quantised, or rounded, to `precision` in the kernel.

    With `blocks`, y has the shape of the matrix that its codes stand for.
    """
    shape = product_shape(x, y)
    assert shape is not None
    epilogue = epilogue or Epilogue()
    bias, activation, residual, quantization = epilogue
    is_empty = x.columns == 0 or 0 in shape  # oneDNN would leave the result unwritten
    if is_empty or x.columns > DEEPEST:
        product = 0 if is_empty else _multiply_in_parts(builder, x, y, len(shape))
        rest = epilogue._replace(residual=residual and residual.view(shape))
        return evaluate(builder, rest.applied(product), shape, dtype)

    out = builder.new(dtype, shape)
    if math.prod(y.batch) == 1 and not x.transposed:
        x, y = x.stacked(), y.stacked()
    rank = max(len(x.batch), len(y.batch))
    precision, blocks = arithmetic(precision, blocks)
    build = partial(
        _native.matmul,
        x=(x.slot.dtype, padded(x.batch, rank), x.transposed),
        y=(y.slot.dtype, padded(y.batch, rank), y.transposed),
        m=x.rows,
        k=x.columns,
        n=y.columns,
        y_may_be_resident=y.slot.may_be_resident,
        precision=precision,
        blocks=blocks,
        activation=activation or "identity",
        residual=residual.dtype if residual else "float32",
        out=dtype,
    )
    # Calling a kernel takes as long as this much work, however small its matrices are.
    calls = out.size // (x.rows * y.columns) * 20_000
    work = 2 * out.size * x.columns + (x.slot.size + y.slot.size) * ELEMENT_WORK + calls
    work += out.size // y.columns * ROW_WORK // 2
    builder.emit(build, [x.slot, y.slot, bias, residual, *quantization], [out], work=work)
    return out


def multiply_exact(builder: PlanBuilder, x: Matrices, y: Matrices, dtype: str) -> Slot:
    """x @ y in float64 if either is floats, and else in int64, saturated to `dtype`."""
    if x.columns <= DEEPEST and {x.slot.dtype, y.slot.dtype} <= {"int8", "uint8", "bool"}:
        return multiply(builder, _as_bytes(builder, x), _as_bytes(builder, y), dtype)

    shape = product_shape(x, y)
    assert shape is not None
    if x.columns == 0 or 0 in shape:
        return evaluate(builder, 0, shape, dtype)
    out = builder.new(dtype, shape)
    wide = exact_dtype(x.slot, y.slot)
    left, right = ((wide, padded(side.batch, out.rank - 2), side.transposed) for side in (x, y))
    builder.emit(
        partial(_native.wide_matmul, left, right, x.rows, x.columns, y.columns, dtype),
        [cast(builder, x.slot, wide), cast(builder, y.slot, wide)],
        [out],
        work=out.size * (x.columns + 16) * (8 if wide == "int64" else 4) * ELEMENT_WORK,
    )
    return out


def _as_bytes(builder: PlanBuilder, x: Matrices) -> Matrices:
    return x._replace(slot=cast(builder, x.slot, "int8")) if x.slot.dtype == "bool" else x


def _multiply_in_parts(builder: PlanBuilder, x: Matrices, y: Matrices, rank: int) -> Slot:
    """Cuts K into a batch of matmuls, and sums them."""
    left = _cut(builder, x.slot.view(padded(x.slot.shape, rank)), rank - (2 if x.transposed else 1))
    right = _cut(
        builder, y.slot.view(padded(y.slot.shape, rank)), rank - (1 if y.transposed else 2)
    )
    parts = multiply(
        builder, Matrices(left, x.transposed), Matrices(right, y.transposed), "float32"
    )
    return sum_axes(builder, parts, [0]).view(parts.shape[1:])


def _cut(builder: PlanBuilder, slot: Slot, axis: int) -> Slot:
    """Stacks equal pieces of `axis` along a new first dimension. The last is padded with zeros."""
    whole, rest = divmod(slot.shape[axis], _PART)
    piece = (*slot.shape[:axis], _PART, *slot.shape[axis + 1 :])
    last = (*slot.shape[:axis], rest, *slot.shape[axis + 1 :])
    shape, strides = (whole + bool(rest), *piece), strides_of(slot.shape)
    step, to_strides = _PART * strides[axis], strides_of(shape)
    places = [
        Placement((whole, *piece), 0, (step, *strides), 0, to_strides),
        Placement(last, whole * step, strides, whole * to_strides[0], to_strides[1:]),
    ]
    return copy(builder, [(slot, place) for place in places], slot.dtype, shape)

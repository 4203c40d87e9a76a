"""ONNX Runtime's weights that are quantised in blocks."""

from __future__ import annotations

from typing import Literal

from ..builder import Builder
from ..errors import require
from ..terms import Term
from .four_bits import as_blocks, has_block_kernel, is_four_bits
from .quantization import DequantizeLinear

DOMAIN = "com.microsoft"


def MatMulNBits(
    b: Builder,
    x: Term,
    codes: Term,
    scales: Term,
    zero_points: Term | None = None,
    g_idx: Term | None = None,
    bias: Term | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Literal[4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Term:
    """4 or 8 bits, and no `g_idx`. An `accuracy_level` of 4 quantises the input to int8."""
    require(not g_idx, "the input g_idx is not supported")
    weight = {"y": codes, "scales": scales, "zero_points": zero_points}
    layout = {"k": K, "n": N, "bits": bits, "block_size": block_size}
    precision = "int8" if accuracy_level == 4 else "float32"
    return b.emit("block_matmul", x.dtype, x=x, **weight, bias=bias, **layout, precision=precision)


def GatherBlockQuantized(
    b: Builder,
    data: Term,
    indices: Term,
    scales: Term,
    zero_points: Term | None = None,
    *,
    bits: Literal[4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Term:
    """Data of int4 or uint4, or a uint8 matrix whose rows are whole blocks of 4 or 8 bits. An index
    out of range is an error."""
    gathered, blocked = data.axis(gather_axis), data.axis(quantize_axis)
    fits = not zero_points or zero_points.dtype == data.dtype
    require(fits, "the zero points {} do not suit {}", zero_points, data)
    if is_four_bits(data):
        require(bits == 4, "bits must be 4 for {}", data)
        return _gather(b, data, indices, scales, zero_points, gathered, blocked, block_size)
    is_matrix = data.rank == 2 and all(isinstance(size, int) for size in data.shape)
    require(is_matrix, "its data must be a matrix of a fixed size, but is {}", data)
    require((gathered, blocked) == (0, 1), "gather_axis must be 0 and quantize_axis 1 for {}", data)
    # A tied embedding is a reshape of MatMulNBits' codes, and then reads the same pack.
    weight = {"y": b.unreshaped(data), "scales": scales, "zero_points": zero_points}
    layout = {"k": data.shape[1] * 8 // bits, "n": data.shape[0], "bits": bits}
    return b.emit(
        "weight_columns", scales.dtype, indices=indices, **weight, **layout, block_size=block_size
    )


def _gather(
    b: Builder,
    data: Term,
    indices: Term,
    scales: Term,
    zero: Term | None,
    gathered: int,
    blocked: int,
    block_size: int,
) -> Term:
    require(block_size > 0, "block_size must be positive, but is {}", block_size)
    if (gathered, blocked) == (0, 1) and has_block_kernel(data, scales, 1, block_size):
        weight = as_blocks(b, data, scales, zero, 1, block_size)
        return b.emit("weight_columns", scales.dtype, indices=indices, **weight)
    table = DequantizeLinear(b, data, scales, zero, axis=blocked, block_size=block_size)
    return b.emit("gather", table.dtype, x=table, indices=indices, axis=gathered)

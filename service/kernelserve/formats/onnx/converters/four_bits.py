"""Weights of int4 and uint4, which stay packed two to a byte until something dequantises them."""

from __future__ import annotations

from typing import Any, cast

from kernelserve.ir import sizes
from kernelserve.ir.formula import apply
from kernelserve.lowering.gemm import DEEPEST

from ..builder import Builder
from ..errors import require
from ..tensors import FourBits
from ..terms import Term

_BLOCK_SIZES = (16, 32, 64, 128, 256, 512, 1024)  # that the block kernels take


def is_four_bits(x: Term) -> bool:
    return isinstance(x.value, FourBits)


def widened(b: Builder, x: Term) -> Term:
    """The same numbers in a byte each. Any other tensor is left as it is."""
    if not isinstance(x.value, FourBits):
        return x
    packed = b.along(Term.of(x.value.packed), 0, 2)
    high = apply("truncating_divide", packed, 16)
    halves = [packed - high * 16, high]
    if is_signed := x.dtype == "int4":
        halves = [apply("where", half > 7, half - 16, half) for half in halves]
    pairs = b.concat([b.compute(half, "int8" if is_signed else "uint8") for half in halves], 1)
    return b.reshape(b.slice(b.reshape(pairs, (pairs.size,)), 0, 0, x.size), x.shape)


def has_block_kernel(x: Term, scales: Term, axis: int, block_size: int) -> bool:
    """Whether this is a matrix with blocks along `axis` that `as_blocks` can take."""
    if not is_four_bits(x) or x.rank != 2 or block_size not in _BLOCK_SIZES or not x.size:
        return False
    blocks = tuple(-(-n // block_size) if at == axis else n for at, n in enumerate(x.shape))
    return scales.shape == blocks and not sizes.exceeds(x.shape[axis], DEEPEST)


def as_blocks(
    b: Builder, x: Term, scales: Term, zero: Term | None, axis: int, block_size: int
) -> dict[str, Any]:
    """The arguments of `weight_columns` for it: unsigned codes, in rows of whole blocks."""
    order, offset = (1 - axis, axis), 8 * (x.dtype == "int4")

    def packed(codes: Term, multiple: int) -> Term:
        codes = b.transpose(b.compute(widened(b, codes) + offset, "uint8"), order)
        rows, columns = cast(tuple[int, int], codes.shape)
        if missing := -columns % multiple:
            codes = b.emit("pad", "uint8", x=codes, pad=[0, missing])
        pairs = b.reshape(codes, (rows, (columns + missing) // 2, 2))
        return b.compute(b.pick(pairs, 2, 0) + b.pick(pairs, 2, 1) * 16, "uint8")

    require(not zero or zero.shape == scales.shape, "{} is not one for each of {}", zero, scales)
    scales = b.transpose(scales, order)
    if zero:
        zero = packed(zero, 2)
    elif not offset:  # the kernels' default is 8
        zero = b.broadcast(b.literal(0, "uint8"), (scales.shape[0], (scales.shape[1] + 1) // 2))
    layout = {"k": x.shape[axis], "n": x.shape[1 - axis], "bits": 4, "block_size": block_size}
    return {"y": packed(x, block_size), "scales": scales, "zero_points": zero, **layout}

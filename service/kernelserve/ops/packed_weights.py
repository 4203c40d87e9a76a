"""Operators on a weight of which only a pack may be left: one quantised in blocks, or a tied one.

Codes come as ONNX Runtime's MatMulNBits has them: `n` rows, each of whole blocks along K.
"""

from __future__ import annotations

import math
from functools import partial

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering import gemm
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.wire import FLOAT_DTYPES

from .quantization import PRECISION
from .unary import ACTIVATION

PARTS = ("y", "scales", "zero_points")


def _blocks(ctx: AnyArguments) -> gemm.Blocks | None:
    if not ctx.attr("bits"):
        return None
    zero_points = ctx.get("zero_points")
    dtypes = ctx["scales"].dtype, zero_points.dtype if zero_points else None
    return gemm.Blocks(ctx.attr("bits"), ctx.attr("block_size"), *dtypes)


def _check_blocks(ctx: InferenceContext) -> None:
    k, n, bits, size = map(ctx.attr, ("k", "n", "bits", "block_size"))
    if not 16 <= size <= 1024 or size & (size - 1):
        raise invalid_attribute(f"block_size must be a power of 2 from 16 to 1024, but is {size}")
    if not 0 < k <= gemm.DEEPEST or n < 1:
        raise invalid_attribute(f"K must be 1 to {gemm.DEEPEST} and N positive, not {k} and {n}")
    if ctx["y"].dtype != "uint8" or ctx["scales"].dtype not in FLOAT_DTYPES:
        dtypes = f"{ctx['y'].dtype} and {ctx['scales'].dtype}"
        raise ServiceError("dtype_mismatch", f"codes must be uint8 and scales floats, not {dtypes}")
    blocks = -(-k // size)
    counts = {"y": n * blocks * size * bits // 8, "scales": n * blocks, "zero_points": n * blocks}
    if (zero_points := ctx.get("zero_points")) and zero_points.dtype not in FLOAT_DTYPES:
        if zero_points.dtype != "uint8":
            message = f"zero points must be uint8 or floats, but are {zero_points.dtype}"
            raise ServiceError("dtype_mismatch", message)
        counts["zero_points"] = n * -(-blocks * bits // 8)
    for role, count in counts.items():
        if (part := ctx.get(role)) and sizes.differ(part.size, count):
            raise mismatch(
                f"{n} rows of {k} weights, in {bits} bits and blocks of {size}, take {count} "
                f"elements of {'codes' if role == 'y' else role}, but those are {part}"
            )


def _infer_matmul(ctx: InferenceContext) -> Types:
    _check_blocks(ctx)
    x, k, n = ctx["x"], ctx.attr("k"), ctx.attr("n")
    if x.dtype not in FLOAT_DTYPES or not x.rank or sizes.differ(x.shape[-1], k):
        raise mismatch(f"x must be floats of shape [..., K] with K = {k}, but is {x.dtype} {x}")
    if "bias" in ctx.inputs:
        ctx.shaped("bias", (n,), "for the columns of", "y")
    return {"out": TensorType(ctx.dtype(x.dtype), (*x.shape[:-1], n))}


def _lower_matmul(ctx: LoweringContext) -> None:
    x, k, n = ctx["x"], ctx.attr("k"), ctx.attr("n")
    quantization = None, None, ctx["scales"], ctx.get("zero_points")
    ctx.give(
        gemm.multiply(
            ctx.builder,
            gemm.Matrices(x.view((math.prod(x.shape[:-1]), k))),
            gemm.Matrices(ctx["y"].view((n, k)), transposed=True),
            ctx.form()[0],
            gemm.Epilogue(
                ctx.floats("bias"), ctx.attr("activation"), ctx.get("residual"), quantization
            ),
            ctx.attr("precision"),
            _blocks(ctx),
        )
    )


def _infer_columns(ctx: InferenceContext) -> Types:
    if ctx.attr("bits"):
        _check_blocks(ctx)
    rows = ctx.indices("indices").shape if "indices" in ctx.inputs else (ctx.attr("n"),)
    return {"out": TensorType(ctx.dtype("float32"), (*rows, ctx.attr("k")))}


def _lower_columns(ctx: LoweringContext) -> None:
    out = ctx.builder.new("float32", ctx.form()[1])
    if out.size:
        y = ctx["y"].dtype, (), bool(ctx.attr("transpose_y") or ctx.attr("bits"))
        how = gemm.arithmetic(ctx.attr("precision"), _blocks(ctx))
        ctx.builder.emit(
            partial(_native.weight_columns, y, ctx.attr("k"), ctx.attr("n"), *how),
            [ctx.indices("indices") if "indices" in ctx.inputs else None, *map(ctx.get, PARTS)],
            [out],
            work=16 * out.size * ELEMENT_WORK,
        )
    ctx.give(out)


_part = partial(Input, data=False, weight=True, differentiable=False)
_PARTS = (
    _part("y", "A matmul's right factor, or its codes"),
    _part("scales", "[n, blocks]", optional=True),
    _part("zero_points", "Floats like the scales, or rows of codes", optional=True),
)
_LAYOUT = (
    Attr("k", "int", None, "The weight's rows", required=True),
    Attr("n", "int", None, "The weight's columns", required=True),
    Attr("bits", "int", 0, "Of a code: 4 or 8, or 0 if `y` is floats"),
    Attr("block_size", "int", 0, "How many codes along K share a scale"),
    PRECISION,
)

OPERATORS = (
    Operator(
        name="block_matmul",
        has_float64=False,
        doc="`activation(x @ weight + bias) + residual`. In int8, `x` is quantised in blocks too.",
        inputs=(
            Input("x", "[..., k]"),
            *_PARTS,
            Input("bias", "[n]", optional=True, data=False, weight=True),
            Input("residual", "Shaped like the result", optional=True),
        ),
        attrs=(*_LAYOUT, ACTIVATION),
        outputs=(Output("out", "[..., n]"),),
        infer=_infer_matmul,
        lower=_lower_matmul,
        private=True,
    ),
    Operator(
        name="weight_columns",
        has_float64=False,
        doc="Some of a matmul's columns, from the pack that it reads: the rows of an embedding.",
        inputs=(
            Input("indices", "All if absent", optional=True, indices=True, data=False),
            *_PARTS,
        ),
        attrs=(*_LAYOUT, Attr("transpose_y", "flag", False, "`y` is stored as [n, k]")),
        outputs=(Output("out", "[*indices, k]"),),
        infer=_infer_columns,
        lower=_lower_columns,
        private=True,
    ),
)

"""mul and matmul."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kernelserve.errors import ServiceError
from kernelserve.ir import shapes, sizes
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.inference import InferenceContext, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.shapes import Concrete, Shape
from kernelserve.ir.sizes import Size
from kernelserve.ir.types import TensorType
from kernelserve.lowering import gemm
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import evaluate
from kernelserve.lowering.gemm import Epilogue, Matrices
from kernelserve.lowering.slots import Slot

from .product_gradients import matmul_vjp, mul_vjp
from .quantization import (
    BYTE_DTYPES,
    PRECISION,
    check_depth,
    is_scaled,
    real,
    scale_attrs,
    to_output,
)
from .unary import ACTIVATION

_ZERO_POINTS = ("x_zero_point", "y_zero_point")


class _Product(NamedTuple):
    x: Matrices
    y: Matrices
    shape: Concrete  # of the result, as the caller sees it
    epilogue: Epilogue = Epilogue()
    precision: str = "float32"


def _flattened(ctx: InferenceContext, name: str) -> tuple[Shape, Shape]:
    """The dimensions that make the factor's rows, and those that make its columns."""
    x, split = ctx[name], ctx.attr(f"{name}_num_col_dims")
    if not 1 <= split < x.rank:
        raise ServiceError(
            "shape_mismatch" if x.rank < 2 else "invalid_attribute",
            f"{name}_num_col_dims must leave {name} {x} at least one dimension on each side, "
            f"but is {split}",
        )
    return x.shape[:split], x.shape[split:]


def _infer_mul(ctx: InferenceContext) -> Types:
    x, y = _flattened(ctx, "x"), _flattened(ctx, "y")
    left, right = (list(map(sizes.product, each)) for each in (x, y))
    if sizes.differ(left[1], right[0]):
        raise mismatch(
            f"x {ctx['x']} flattens to {left} and y {ctx['y']} to {right}, "
            "but x's columns must match y's rows"
        )
    return _result(ctx, x[0] + y[1], *right)


def _infer_matmul(ctx: InferenceContext) -> Types:
    x, y = ctx["x"], ctx["y"]
    if not x.rank or not y.rank:
        raise mismatch(f"x {x} and y {y} need at least one dimension each; multiply takes scalars")
    # As in NumPy, a vector is a row on the left and a column on the right.
    *rows, x_columns = x.shape[-2:][:: -1 if ctx.attr("transpose_x") else 1]
    y_rows, *columns = y.shape[-2:][:: -1 if ctx.attr("transpose_y") else 1]
    if sizes.differ(x_columns, y_rows):
        raise mismatch(
            f"cannot multiply x {x} by y {y}: x's {x_columns} columns must match y's {y_rows} rows"
        )
    if (batch := shapes.broadcast(x.shape[:-2], y.shape[:-2])) is None:
        raise mismatch(f"cannot multiply x {x} by y {y}: their batch dimensions must broadcast")
    shape = (*batch, *rows, *columns)
    for name in ("bias", "residual"):
        if (given := ctx.get(name)) and not shapes.may_stretch(given.shape, shape):
            raise mismatch(
                f"{name} {given} must broadcast to {list(shape)}, which x {x} by y {y} gives"
            )
    return _result(ctx, shape, y_rows, sizes.product(columns))


def _is_quantized(ctx: AnyArguments, depth: Size) -> bool:
    """An unsigned y that is too deep for the integer kernels is multiplied as floats."""
    x, y = ctx["x"].dtype, ctx["y"].dtype
    return {x, y} <= BYTE_DTYPES and (y == "int8" or not sizes.exceeds(depth, gemm.DEEPEST))


def _result(ctx: InferenceContext, shape: Shape, depth: Size, columns: Size) -> Types:
    if _is_quantized(ctx, depth):
        check_depth(depth, lambda: f"x {ctx['x']} by y {ctx['y']}")
    ctx.per_column("y_scale", columns)
    ctx.per_column("y_zero_point", columns)
    return {"out": TensorType(ctx.dtype(), shape)}


def _mul(ctx: LoweringContext, shape: Concrete) -> _Product:
    def matrix(name: str) -> Matrices:
        x, split = ctx[name], ctx.attr(f"{name}_num_col_dims")
        return Matrices(x.view((math.prod(x.shape[:split]), math.prod(x.shape[split:]))))

    return _Product(matrix("x"), matrix("y"), shape)


def _matmul(ctx: LoweringContext, shape: Concrete) -> _Product:
    x, y = ctx["x"], ctx["y"]
    return _Product(
        Matrices(x, ctx.attr("transpose_x")) if x.rank > 1 else Matrices(x.view((1, x.size))),
        Matrices(y, ctx.attr("transpose_y")) if y.rank > 1 else Matrices(y.view((y.size, 1))),
        shape,
        Epilogue(ctx.get("bias"), ctx.attr("activation"), ctx.get("residual")),
    )


def _real_matrices(ctx: LoweringContext, name: str, matrices: Matrices) -> Matrices:
    """Applies a scale and a zero point, if there are any, to an operand of a float product."""
    x, transposed = matrices
    value = real(ctx, name, x, transposed=transposed)
    # The float32 kernel widens any other dtype itself, but would take 8 bits for integers.
    if value.plain and x.dtype not in BYTE_DTYPES and not ctx.is_float64:
        return matrices
    dtype = "float64" if ctx.is_float64 else "float32"
    return Matrices(evaluate(ctx.builder, value, x.shape, dtype), transposed)


def _compute(
    ctx: LoweringContext, product: _Product, dtype: str, quantization: tuple[Slot | None, ...]
) -> Slot:
    """Fuses what the kernel can, and leaves the rest to one elementwise pass."""
    x, y, shape, (bias, activation, residual, _), precision = product
    builder = ctx.builder
    fused = Epilogue(quantization=quantization)
    if bias is None or (bias.size == y.columns and bias.shape[-1:] == shape[-1:] == (y.columns,)):
        row = bias and cast(builder, bias.view((bias.size,)), "float32")
        fused, bias, activation = fused._replace(bias=row, activation=activation), None, None
        if residual and residual.size == math.prod(shape):
            fused, residual = fused._replace(residual=residual), None
    if not bias and not residual:
        return gemm.multiply(builder, x, y, dtype, fused, precision).view(shape)
    value = gemm.multiply(builder, x, y, "float32", fused, precision).view(shape)
    return evaluate(builder, Epilogue(bias, activation, residual).applied(value), shape, dtype)


def _lower_exact(ctx: LoweringContext, product: _Product) -> None:
    x, y, shape, epilogue, _ = product
    dtype = "int64" if any(epilogue) else ctx.dtype()
    if ctx.is_float64:
        x, y, dtype = _real_matrices(ctx, "x", x), _real_matrices(ctx, "y", y), "float64"
    value = gemm.multiply_exact(ctx.builder, x, y, dtype).view(shape)
    ctx.compute(to_output(ctx, epilogue.applied(value)), exact=True)


def _lower(arrange: Callable[[LoweringContext, Concrete], _Product], ctx: LoweringContext) -> None:
    dtype, shape = ctx.form()
    product = arrange(ctx, shape)
    if ctx.is_exact and product.epilogue.activation in (None, "relu"):
        return _lower_exact(ctx, product)
    is_quantized = _is_quantized(ctx, product.x.columns)
    # The 8-bit kernel keeps all the digits of plain sums.
    is_plain = not product.epilogue.activation and ctx.inputs.keys() <= {"x", "y", *_ZERO_POINTS}
    if ctx.is_float64 and not (is_quantized and is_plain):
        return _lower_exact(ctx, product)
    quantization: tuple[Slot | None, ...] = ()
    if is_quantized:
        terms = "x_scale", "x_zero_point", "y_scale", "y_zero_point"
        quantization = tuple(ctx.runtime(name, "float32") for name in terms)
    else:
        x, y = _real_matrices(ctx, "x", product.x), _real_matrices(ctx, "y", product.y)
        product = product._replace(x=x, y=y, precision=ctx.attr("precision"))
    out = _compute(ctx, product, "float32" if is_scaled(ctx, "out") else dtype, quantization)
    return ctx.compute(to_output(ctx, out))


_FACTORS = (
    Input("x", "The left factor; uint8 or int8 for an integer product"),
    Input("y", "The right factor; int8 or uint8 for an integer product", weight=True),
)
_SCALES = (*scale_attrs("x"), *scale_attrs("y", per_column=True), *scale_attrs("out"))
_EXAMPLE = {"x": [[1, 2, 3], [4, 5, 6]], "y": [[1, 0], [0, 1], [1, 1]]}

_MUL = Operator(
    name="mul",
    doc="PaddlePaddle's product, which first flattens each factor to a matrix.",
    inputs=_FACTORS,
    attrs=(
        Attr("x_num_col_dims", "int", 1, "How many leading dimensions of `x` make its rows"),
        Attr("y_num_col_dims", "int", 1, "How many leading dimensions of `y` make its rows"),
        *_SCALES,
        PRECISION,
    ),
    outputs=(Output("out", "`x`'s row dimensions, then `y`'s column dimensions"),),
    infer=_infer_mul,
    lower=partial(_lower, _mul),
    vjp=mul_vjp,
    integers="computes",
    example={"inputs": _EXAMPLE},
)
_MATMUL = Operator(
    name="matmul",
    doc="`activation(x @ y + bias) + residual`, with the shapes of `numpy.matmul`.",
    inputs=(
        *_FACTORS,
        Input("bias", "Broadcast to the result", optional=True, data=False, weight=True),
        Input("residual", "Broadcast to the result", optional=True),
    ),
    attrs=(
        Attr("transpose_x", "flag", False, "Swap the last two dimensions of `x`"),
        Attr("transpose_y", "flag", False, "Swap the last two dimensions of `y`"),
        ACTIVATION,
        *_SCALES,
        PRECISION,
    ),
    outputs=(Output("out", "The product"),),
    infer=_infer_matmul,
    lower=partial(_lower, _matmul),
    vjp=matmul_vjp,
    integers="computes",
    example={"inputs": {**_EXAMPLE, "bias": [0, -8]}, "attrs": {"activation": "relu"}},
)

OPERATORS = (_MUL, _MATMUL)

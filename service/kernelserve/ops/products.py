"""mul and matmul."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kernelserve.errors import ServiceError
from kernelserve.ir.operator import Attr, Input, Operator, Output, gradient_of
from kernelserve.ir.shapes import broadcast
from kernelserve.lowering import gemm
from kernelserve.lowering.blocks import cast, sum_to
from kernelserve.lowering.builder import Shape, Slot
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import apply, evaluate, of
from kernelserve.lowering.gemm import Epilogue, Matrices

from .quantization import BYTE_DTYPES, check_depth, real, scale_attrs, to_output
from .unary import ACTIVATION, backward


class _Product(NamedTuple):
    x: Matrices
    y: Matrices
    shape: Shape  # of the result, as the caller sees it
    bias: Slot | None = None
    activation: str | None = None
    residual: Slot | None = None


def _flattened(ctx: LoweringContext, name: str) -> tuple[Matrices, int]:
    var, split = ctx[name], ctx.attr(f"{name}_num_col_dims")
    if not 1 <= split < var.rank:
        raise ServiceError(
            "shape_mismatch" if var.rank < 2 else "invalid_attribute",
            f"{name}_num_col_dims must leave {name} {var} at least one dimension on each side, "
            f"but is {split}",
        )
    return Matrices(var.view((math.prod(var.shape[:split]), math.prod(var.shape[split:])))), split


def _check_mul(ctx: LoweringContext) -> _Product:
    (x, x_split), (y, y_split) = _flattened(ctx, "x"), _flattened(ctx, "y")
    if x.columns != y.rows:
        raise ServiceError(
            "shape_mismatch",
            f"x {ctx['x']} flattens to {x.var} and y {ctx['y']} to {y.var}, "
            "but x's columns must match y's rows",
        )
    return _Product(x, y, ctx["x"].shape[:x_split] + ctx["y"].shape[y_split:])


def _check_matmul(ctx: LoweringContext) -> _Product:
    left, right = ctx["x"], ctx["y"]
    if not left.rank or not right.rank:
        message = f"x {left} and y {right} need at least one dimension each; multiply takes scalars"
        raise ServiceError("shape_mismatch", message)
    x, y = Matrices(left, ctx.attr("transpose_x")), Matrices(right, ctx.attr("transpose_y"))
    # As in NumPy, a vector is a row on the left and a column on the right.
    if left.rank == 1:
        x = Matrices(left.view((1, left.size)))
    if right.rank == 1:
        y = Matrices(right.view((right.size, 1)))
    full = gemm.product_shape(x, y)
    if full is None:
        rule = (
            f"x's {x.columns} columns must match y's {y.rows} rows"
            if x.columns != y.rows
            else "their batch dimensions must broadcast"
        )
        raise ServiceError("shape_mismatch", f"cannot multiply x {left} by y {right}: {rule}")
    shape = full[:-2] + (x.rows,) * (left.rank > 1) + (y.columns,) * (right.rank > 1)
    for name in ("bias", "residual"):
        if (var := ctx.get(name)) and broadcast(var.shape, shape) != shape:
            message = (
                f"{name} {var} must broadcast to {list(shape)}, which x {left} by y {right} gives"
            )
            raise ServiceError("shape_mismatch", message)
    return _Product(x, y, shape, ctx.get("bias"), ctx.attr("activation"), ctx.get("residual"))


def _real_matrices(ctx: LoweringContext, name: str, matrices: Matrices, columns: int) -> Matrices:
    """Applies a scale and a zero point, if there are any, to an operand of a float product."""
    var = matrices.var
    value = real(ctx, name, var, columns, transposed=matrices.transposed)
    if value.plain and var.dtype not in BYTE_DTYPES:  # the kernel would take 8 bits for integers
        return matrices
    return Matrices(evaluate(ctx.builder, value, var.shape, "float32"), matrices.transposed)


def _compute(
    ctx: LoweringContext, product: _Product, dtype: str, quantization: tuple[Slot | None, ...]
) -> Slot:
    """Fuses what the kernel can, and leaves the rest to one elementwise pass."""
    x, y, shape, bias, activation, residual = product
    builder = ctx.builder
    fused = Epilogue(quantization=quantization)
    if bias is None or (bias.size == y.columns and bias.shape[-1:] == shape[-1:] == (y.columns,)):
        row = bias and cast(builder, bias.view((bias.size,)), "float32")
        fused, bias, activation = fused._replace(bias=row, activation=activation), None, None
        if residual and residual.size == math.prod(shape):
            fused, residual = fused._replace(residual=residual), None
    if not bias and not residual:
        return gemm.multiply(builder, x, y, dtype, fused).view(shape)
    value = of(gemm.multiply(builder, x, y, "float32", fused).view(shape))
    value = apply(activation, value + bias if bias else value)
    return evaluate(builder, value + residual if residual else value, shape, dtype)


def _lower(check: Callable[[LoweringContext], _Product], ctx: LoweringContext) -> None:
    product = check(ctx)
    x, y = product.x, product.y
    quantization: tuple[Slot | None, ...] = ()
    if x.var.dtype in BYTE_DTYPES and y.var.dtype == "int8":
        check_depth(x.columns, f"x {ctx['x']} by y {ctx['y']}")
        x_terms = ctx.runtime("x_scale"), ctx.runtime("x_zero_point")
        quantization = (*x_terms, ctx.runtime("y_scale", y.columns), ctx.runtime("y_zero_point"))
    else:
        x, y = _real_matrices(ctx, "x", x, 1), _real_matrices(ctx, "y", y, y.columns)

    scaled = ctx.attr("out_scale") != 1 or ctx.attr("out_zero_point") != 0
    dtype = ctx.dtype()
    out = _compute(ctx, product._replace(x=x, y=y), "float32" if scaled else dtype, quantization)
    ctx.results["out"] = evaluate(ctx.builder, to_output(ctx, out, dtype), out.shape, dtype)


def _widened(ctx: LoweringContext, var: Slot) -> Slot:
    return cast(ctx.builder, var, "float32") if var.dtype in BYTE_DTYPES else var


def _lower_gradient(check: Callable[[LoweringContext], _Product], ctx: LoweringContext) -> None:
    builder, product = ctx.builder, check(ctx)
    x, y = (Matrices(_widened(ctx, var), transposed) for var, transposed in (product.x, product.y))
    shape, grad = product.shape, _widened(ctx, ctx.grad_out(product.shape))
    if residual := product.residual:
        ctx.gradient("residual", partial(sum_to, builder, grad, shape, residual.shape))
    if product.activation:
        linear = _compute(ctx, _Product(x, y, shape, product.bias), "float32", ())
        grad = evaluate(builder, backward(product.activation, linear, grad), shape, "float32")
    if bias := product.bias:
        ctx.gradient("bias", partial(sum_to, builder, grad, shape, bias.shape))
    grad = grad.view(gemm.product_shape(x, y) or ())
    ctx.gradient("x", partial(gemm.x_gradient, builder, x, y, grad))
    ctx.gradient("y", partial(gemm.y_gradient, builder, x, y, grad))


_FACTORS = (
    Input("x", "The left factor; uint8 or int8 for an integer product"),
    Input("y", "The right factor; int8 for an integer product", weight=True),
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
    ),
    outputs=(Output("out", "`x`'s row dimensions, then `y`'s column dimensions"),),
    lower=partial(_lower, _check_mul),
    example={"inputs": _EXAMPLE},
    batching="rows",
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
    ),
    outputs=(Output("out", "The product"),),
    lower=partial(_lower, _check_matmul),
    example={"inputs": {**_EXAMPLE, "bias": [0, -8]}, "attrs": {"activation": "relu"}},
    batching="rows",
)

OPERATORS = (
    _MUL,
    gradient_of(_MUL, partial(_lower_gradient, _check_mul), (2, 2)),
    _MATMUL,
    gradient_of(_MATMUL, partial(_lower_gradient, _check_matmul), (2, 2)),
)

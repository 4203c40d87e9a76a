"""The rules for the gradients of mul and matmul."""

from __future__ import annotations

from kernelserve.ir import shapes, sizes
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import Formula, of
from kernelserve.ir.graph import Value

from . import scaling
from .derivatives import through
from .quantization import BYTE_DTYPES


def mul_vjp(ctx: Backward) -> Gradients:
    def matrix(name: str) -> Value:
        x, split = ctx[name], ctx.attr(f"{name}_num_col_dims")
        return ctx.reshape(x, (sizes.product(x.shape[:split]), sizes.product(x.shape[split:])))

    return _factors(ctx, scaling.real_grad(ctx), matrix("x"), matrix("y"))


def matmul_vjp(ctx: Backward) -> Gradients:
    before = _around_activation(ctx) if ctx.attr("activation") else None
    grad = for_residual = scaling.real_grad(ctx)
    if before:
        dtype = ctx.grad.dtype if ctx.has_forward else "float32"
        grad = of(ctx.value(through(ctx.attr("activation"), grad, *before), dtype))
    # As in NumPy, a vector is a row on the left and a column on the right.
    x, y = ctx["x"], ctx["y"]
    flip_x, flip_y = ctx.attr("transpose_x") and x.rank > 1, ctx.attr("transpose_y") and y.rank > 1
    x = x if x.rank > 1 else ctx.reshape(x, (1, *x.shape))
    y = y if y.rank > 1 else ctx.reshape(y, (*y.shape, 1))
    return {**_factors(ctx, grad, x, y, flip_x, flip_y), "bias": grad, "residual": for_residual}


def _around_activation(ctx: Backward) -> tuple[Value, Value]:
    """The activation's input and output. Unless the result serves as both, the step is unfused."""
    is_last = not ctx.get("residual") and scaling.is_unscaled(ctx, "out")
    if ctx.attr("activation") == "relu" and is_last and ctx.known_out:
        return ctx.out, ctx.out
    later = dict.fromkeys(("activation", "residual", "out_scale", "out_zero_point"))
    linear = ctx.add("matmul", **{**ctx.arguments, **later, "out_dtype": "float32"})
    activated = ctx.add(ctx.attr("activation"), x=linear)
    out = of(activated) + residual if (residual := ctx.get("residual")) else of(activated)
    if scale := scaling.factor(ctx, "out_scale"):
        out /= scale
    if zero_point := scaling.factor(ctx, "out_zero_point"):
        out += zero_point
    ctx.replace_forward(out=out)
    return linear, activated


def _floats(ctx: Backward, x: Formula) -> Value:
    """A product would take two 8-bit factors for integers."""
    value = ctx.value(x)
    return ctx.value(value, "float32") if value.dtype in BYTE_DTYPES else value


def _factors(
    ctx: Backward, grad_out: Formula, x: Value, y: Value, flip_x: bool = False, flip_y: bool = False
) -> dict[str, Value]:
    """`x` and `y` are the inputs as batches of matrices, which may be stored transposed."""
    batch = shapes.broadcast(x.shape[:-2], y.shape[:-2]) or ()
    shape = (*batch, x.shape[-1 if flip_x else -2], y.shape[-2 if flip_y else -1])
    grad = ctx.reshape(_floats(ctx, grad_out), shape)
    x = _floats(ctx, scaling.real(ctx, "x", x))
    y = _floats(ctx, scaling.real(ctx, "y", y, transposed=flip_y))

    def product(role: str, like: Value, a: tuple[Value, bool], b: tuple[Value, bool]) -> Value:
        is_whole = shapes.broadcast(a[0].shape[:-2], b[0].shape[:-2]) == like.shape[:-2]
        dtype = ctx.dtype(role) if is_whole and not ctx.get(f"{role}_scale") else "float32"
        out = ctx.add("matmul", x=a[0], y=b[0], transpose_x=a[1], transpose_y=b[1], out_dtype=dtype)
        scaled = scaling.scaled(ctx, role, out, transposed=role == "y" and flip_y)
        summed = ctx.value(scaled) if is_whole else ctx.sum_to(scaled, like.shape, ctx.dtype(role))
        return ctx.reshape(summed, ctx[role].shape)

    gradients = {}
    if ctx.wants("x"):
        factors = [(y, flip_y), (grad, True)] if flip_x else [(grad, False), (y, not flip_y)]
        gradients["x"] = product("x", x, *factors)
    if ctx.wants("y"):
        if all(size == 1 for size in y.shape[:-2]) and not flip_x:
            # The product itself then sums over the batch.
            x, y, grad = (
                ctx.reshape(each, (sizes.product(each.shape[:-1]), each.shape[-1]))
                for each in (x, y, grad)
            )
        factors = [(grad, True), (x, flip_x)] if flip_y else [(x, not flip_x), (grad, False)]
        gradients["y"] = product("y", y, *factors)
    return gradients

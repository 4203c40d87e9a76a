"""LayerNorm and its gradient."""

from __future__ import annotations

import math
from functools import partial

from kernelserve import _native
from kernelserve.ir import shapes, sizes
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import Formula, of
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import LONG_ROW, sum_to
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK, ROW_WORK
from kernelserve.lowering.derived import gradient_of
from kernelserve.lowering.formula import Expression, evaluate
from kernelserve.lowering.norms import affine, mean_of, normalize
from kernelserve.lowering.slots import Slot


def check_epsilon(ctx: InferenceContext) -> None:
    if (epsilon := ctx.attr("epsilon")) < 0:
        raise invalid_attribute(f"epsilon must not be negative, but is {epsilon}")


def infer_rows(ctx: InferenceContext) -> Types:
    x = ctx["x"]
    (axis,) = ctx.axes("axis", x)
    check_epsilon(ctx)
    row = x.shape[axis:]
    flat = (sizes.product(row),)
    for name in ("scale", "bias"):
        given = ctx.get(name)
        if given and shapes.differ(given.shape, row) and shapes.differ(given.shape, flat):
            allowed = f"{list(row)}" + (f" or {list(flat)}" if len(row) > 1 else "")
            raise mismatch(
                f"{name} must be {allowed} to match x {x} from axis {axis}, but is {given}"
            )
    statistic = TensorType("float32", x.shape[:axis])
    return {"out": TensorType(ctx.dtype(), x.shape), "mean": statistic, "variance": statistic}


def _columns(ctx: LoweringContext) -> int:
    return math.prod(ctx["x"].shape[ctx.attr("axis") :])


def _lower(ctx: LoweringContext) -> None:
    builder, x, dtype, columns = ctx.builder, ctx["x"], ctx.dtype(), _columns(ctx)
    if x.size == 0:  # as in NumPy, the mean of nothing is NaN
        for name in ctx.wanted:
            ctx.compute(math.nan, name)
        return
    if ctx.is_float64 or columns > LONG_ROW:
        _lower_in_steps(ctx, x.view((x.size // columns, columns)))
        return
    outputs = {name: builder.new(*ctx.form(name)) for name in ctx.wanted}
    ctx.results.update(outputs)
    scale, bias = ctx.floats("scale"), ctx.floats("bias")
    flags = scale is not None, bias is not None
    rows = x.size // columns
    builder.emit(
        partial(_native.layer_norm, rows, columns, x.dtype, dtype, *flags, ctx.attr("epsilon")),
        [x, scale, bias],
        [outputs.get(name) for name in ("out", "mean", "variance")],
        work=x.size * ELEMENT_WORK + rows * 2 * ROW_WORK,
        scratch_bytes=min(rows, _native.thread_count()) * columns * 4,
    )


def _give(ctx: LoweringContext, value: Expression, shape: tuple[int, ...], name: str) -> None:
    """Computes a formula of float64s, if it is wanted."""
    if ctx.wants(name):
        ctx.give(evaluate(ctx.builder, value, shape, ctx.types[name].dtype, exact=True), name)


def _lower_in_steps(ctx: LoweringContext, x: Slot) -> None:
    normal, mean, variance, _ = normalize(ctx.builder, x, [1], ctx.attr("epsilon"))
    _give(ctx, affine(normal, ctx.get("scale"), ctx.get("bias"), x.shape[1:]), x.shape, "out")
    _give(ctx, mean, variance.shape, "mean")
    _give(ctx, variance, variance.shape, "variance")


def _lower_gradient_in_steps(ctx: LoweringContext, x: Slot) -> None:
    builder, shape, grad = ctx.builder, x.shape, of(ctx["grad_out"].view(x.shape))
    normal, _, _, deviation = normalize(builder, x, [1], ctx.attr("epsilon"))
    if ctx.wants("grad_x"):
        scaled = affine(grad, ctx.get("scale"), None, shape[1:])
        along_ones = mean_of(builder, scaled, shape, [1])
        along_normal = mean_of(builder, scaled * normal, shape, [1])
        _give(ctx, (scaled - along_ones - normal * along_normal) / deviation, shape, "grad_x")
    for name, value in ("grad_scale", grad * normal), ("grad_bias", grad):
        if ctx.wants(name):
            terms = evaluate(builder, value, shape, "float64")
            _give(ctx, sum_to(builder, terms, shape, shape[1:], "float64"), shape[1:], name)


def _lower_gradient(ctx: LoweringContext) -> None:
    builder, x, grad, columns = ctx.builder, ctx["x"], ctx["grad_out"], _columns(ctx)
    dtype = ctx.dtype(x.dtype)
    if x.size == 0:
        for name in ctx.wanted:
            ctx.compute(0, name)
        return
    if ctx.is_float64 or min(x.size, 16 * columns) > 2 * LONG_ROW:  # the kernel takes 16 at once
        _lower_gradient_in_steps(ctx, x.view((x.size // columns, columns)))
        return

    scale = ctx.floats("scale") or evaluate(builder, 1, (columns,), "float32")
    grad_x = builder.new(dtype, x.shape) if ctx.wants("grad_x") else None
    sums = {name: builder.new("float32", (columns,)) for name in ("scale", "bias")}
    rows, epsilon = x.size // columns, ctx.attr("epsilon")
    parts = min((rows + 15) // 16, 256)
    builder.emit(
        partial(_native.layer_norm_grad, rows, columns, x.dtype, grad.dtype, dtype, epsilon),
        [x, grad, scale],
        [grad_x, *sums.values()],
        work=4 * x.size * ELEMENT_WORK + rows * 4 * ROW_WORK,
        # Two sums for each part of 16 rows or more and for the whole, and three rows a worker.
        scratch_bytes=(2 * parts + 2 + 3 * min(parts, _native.thread_count())) * columns * 4,
    )
    if grad_x:
        ctx.results["grad_x"] = grad_x
    for name, total in sums.items():
        if ctx.wants(output := f"grad_{name}"):
            ctx.give(evaluate(builder, total, (columns,), ctx.types[output].dtype), output)


def _vjp(ctx: Backward) -> Gradients:
    x, roles = ctx["x"], list(filter(ctx.wants, ("x", "scale", "bias")))
    parts: dict[str, Formula | None] = dict.fromkeys(roles)
    if grad := ctx.grads.get("out"):
        given = {**ctx.arguments, "grad_out": grad, "out_dtype": None}
        made = ctx.call("layer_norm_grad", [f"grad_{role}" for role in roles], **given)
        parts = {role: of(made[f"grad_{role}"]) for role in roles}

    axis = ctx.attr("axis") % x.rank
    rows = (*x.shape[:axis], *[1] * (x.rank - axis))
    for name in ("mean", "variance"):
        if name in ctx.grads and ctx.wants("x"):
            part = of(ctx.reshape(ctx.grads[name], rows)) / ctx.count(sizes.product(x.shape[axis:]))
            if name == "variance":
                part *= (of(x) - ctx.reshape(ctx.output("mean"), rows)) * 2
            earlier = parts["x"]
            parts["x"] = earlier + part if earlier else of(ctx.broadcast(part, x.shape))
    return parts


_AFFINE = "Shaped like the normalised dimensions, or flat"
_LAYER_NORM = Operator(
    name="layer_norm",
    doc="`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over `axis` and all later ones.",
    inputs=(
        Input("x", "Any tensor of rank 1 or more"),
        Input("scale", _AFFINE, optional=True, data=False, weight=True),
        Input("bias", _AFFINE, optional=True, data=False, weight=True),
    ),
    attrs=(
        Attr("axis", "int", -1, "The first normalised dimension"),
        Attr("epsilon", "number", 1e-5, "Added to the variance"),
    ),
    outputs=(
        Output("out", "Shaped like `x`"),
        Output("mean", "float32, shaped like the dimensions before `axis`", optional=True),
        Output("variance", "As `mean`; biased, and without `epsilon`", optional=True),
    ),
    infer=infer_rows,
    lower=_lower,
    vjp=_vjp,
    example={"inputs": {"x": [[1, 2, 3], [4, 6, 8]], "scale": [1, 1, 2], "bias": [0, 0, 1]}},
)

OPERATORS = (_LAYER_NORM, gradient_of(_LAYER_NORM, (2, 3), _lower_gradient))

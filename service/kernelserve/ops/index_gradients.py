"""The rules for the gradients of what gathers and scatters."""

from __future__ import annotations

from kernelserve.ir import sizes
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import Operand, apply, of
from kernelserve.ir.graph import Value
from kernelserve.ir.shapes import Shape


def _added_rows(ctx: Backward, rows: Value, indices: Value, height: sizes.Size) -> Value:
    """Zeros, to which each of `rows` is added where its index says."""
    return ctx.add(
        "scatter_nd",
        x=ctx.full(0, (height, *rows.shape[1:]), "float32"),
        indices=ctx.reshape(indices, (rows.shape[0], 1)),
        updates=ctx.value(rows, "float32"),
        reduction="add",
    )


def picks_vjp(ctx: Backward) -> Gradients:
    """The rule for any operator that only picks elements of x. Run on their positions, the
    operator says which it picked."""
    shape = ctx["x"].shape
    given = {**ctx.arguments, "x": ctx.positions(shape), "out_dtype": None}
    picked = ctx.add(ctx.node.operator.name, **given)
    flat = ctx.reshape(ctx.grad, (sizes.product(picked.shape),))
    return {"x": ctx.reshape(_added_rows(ctx, flat, picked, sizes.product(shape)), shape)}


def gather_vjp(ctx: Backward) -> Gradients:
    x, indices = ctx["x"], ctx["indices"]
    axis = ctx.attr("axis") % x.rank
    parts = x.shape[:axis], indices.shape, x.shape[axis + 1 :]
    rows = ctx.transpose(ctx.reshape(ctx.grad, tuple(map(sizes.product, parts))), (1, 0, 2))
    summed = _added_rows(ctx, rows, indices, x.shape[axis])
    return {"x": ctx.reshape(ctx.transpose(summed, (1, 0, 2)), x.shape)}


def top_k_vjp(ctx: Backward) -> Gradients:
    given = {"indices": ctx.output("indices"), "updates": ctx.value(ctx.grads["values"], "float32")}
    zeros = ctx.full(0, ctx["x"].shape, "float32")
    return {"x": ctx.add("scatter_elements", x=zeros, **given, axis=ctx.attr("axis"))}


def scatter_vjp(ctx: Backward) -> Gradients:
    x, updates, name = ctx["x"], ctx["updates"], ctx.node.operator.name
    places = {"indices": ctx["indices"], "axis": ctx.node.attrs.get("axis")}

    def gathered(operand: Operand) -> Value:
        return ctx.add(name.replace("scatter", "gather"), x=ctx.value(operand), **places)

    def scattered(base: Operand, parts: Operand, reduction: str, dtype: str = "float32") -> Value:
        def whole(operand: Operand, shape: Shape) -> Value:
            return ctx.broadcast(ctx.value(operand, dtype), shape)

        operands = {"x": whole(base, x.shape), "updates": whole(parts, updates.shape)}
        return ctx.add(name, **operands, **places, reduction=reduction)

    grad = of(ctx.grad)
    match reduction := ctx.attr("reduction"):
        case "none":  # Of several updates to one place, only the last counts.
            numbers = ctx.positions(updates.shape)
            stays = ctx.add("equal", x=gathered(scattered(0, numbers, "none", "int64")), y=numbers)
            return {"x": scattered(grad, 0, "none"), "updates": of(gathered(grad)).only(stays)}
        case "add" | "mean":
            share = ctx.value(grad / scattered(1, 1, "add") if reduction == "mean" else grad)
            return {"x": share, "updates": gathered(share)}
        case "max" | "min":  # Equal elements share the gradient.
            out = scattered(x, updates, reduction)
            x_hits, hits = apply("equal", x, out), apply("equal", updates, gathered(out))
            share = ctx.value(grad / scattered(x_hits, hits, "add"))
            return {"x": x_hits * share, "updates": hits * gathered(share)}
    # The product of the other elements, which dividing cannot give where there is a zero.
    x_is_zero, is_zero = apply("equal", x, 0), apply("equal", updates, 0)
    x_factor, factors = x_is_zero + x, is_zero + updates
    product = ctx.value(grad * scattered(x_factor, factors, "mul"))
    zeros = scattered(x_is_zero, is_zero, "add")
    return {
        "x": (of(product) / x_factor).only(apply("equal", zeros, x_is_zero)),
        "updates": (of(gathered(product)) / factors).only(apply("equal", gathered(zeros), is_zero)),
    }

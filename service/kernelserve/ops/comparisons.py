"""Comparisons, and the operators that choose between elements."""

from __future__ import annotations

from collections.abc import Callable

from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import Formula, apply, of
from kernelserve.ir.inference import InferenceContext
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import where
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.slots import Slot

from .derivatives import partials

_COMPARISONS = {
    "equal": ("==", lambda x, y: apply("equal", x, y)),
    "not_equal": ("!=", lambda x, y: apply("equal", apply("equal", x, y), 0)),
    "less": ("<", lambda x, y: apply("less", x, y)),
    "less_equal": ("<=", lambda x, y: apply("less_equal", x, y)),
    "greater": (">", lambda x, y: apply("less", y, x)),
    "greater_equal": (">=", lambda x, y: apply("less_equal", y, x)),
}


def _comparison(name: str, sign: str, compare: Callable[[Slot, Slot], Formula]) -> Operator:
    def lower(ctx: LoweringContext) -> None:
        ctx.compute(compare(ctx["x"], ctx["y"]), exact=ctx.compares_exactly)

    return Operator(
        name=name,
        doc=f"`x {sign} y`.",
        inputs=(Input("x", "The left operand"), Input("y", "The right operand")),
        outputs=(Output("out", "bool, of the broadcast shape"),),
        infer=lambda ctx: {"out": TensorType(ctx.dtype("bool"), ctx.broadcast("x", "y"))},
        lower=lower,
        integers="compares",
        example={"inputs": {"x": [1, 2, 3], "y": 2}},
    )


def _infer_where(ctx: InferenceContext) -> Types:
    return {"out": TensorType(ctx.moved_dtype(), ctx.broadcast("condition", "x", "y"))}


def _lower_where(ctx: LoweringContext) -> None:
    dtype, shape = ctx.form()
    ctx.give(where(ctx.builder, ctx["condition"], ctx["x"], ctx["y"], shape, dtype))


def _where_vjp(ctx: Backward) -> Gradients:
    roles = "condition", "x", "y"
    return dict(zip(roles, partials("where", ctx.grad, [ctx[r] for r in roles]), strict=True))


def _lower_clip(ctx: LoweringContext) -> None:
    value = of(ctx["x"])
    for name, function in ("min", "maximum"), ("max", "minimum"):
        if bound := ctx.get(name):
            value = apply(function, bound, value)
    ctx.compute(value, exact=ctx.is_exact)


def _clip_vjp(ctx: Backward) -> Gradients:
    """An element that lies on a bound keeps its gradient, as in PyTorch."""
    x, grad, gradients = of(ctx["x"]), of(ctx.grad), {}
    low, high = ctx.get("min"), ctx.get("max")
    if high:
        is_cut = apply("less", high, apply("maximum", x, low) if low else x)
        gradients["max"], grad = grad.only(is_cut), grad.only(is_cut - 1)
    if low:
        is_cut = apply("less", x, low)
        gradients["min"], grad = grad.only(is_cut), grad.only(is_cut - 1)
    return {"x": grad, **gradients}


OPERATORS = (
    *(_comparison(name, *how) for name, how in _COMPARISONS.items()),
    Operator(
        name="where",
        doc="`x` where `condition` holds and `y` elsewhere. All three may broadcast.",
        inputs=(
            Input("condition", "bool, or any tensor, which holds where it is not 0", data=False),
            Input("x", "Any tensor"),
            Input("y", "Any tensor"),
        ),
        outputs=(Output("out", "The chosen elements"),),
        infer=_infer_where,
        lower=_lower_where,
        vjp=_where_vjp,
        integers="moves",
        example={"inputs": {"condition": [1, 0, 1], "x": [1, 2, 3], "y": 0}},
    ),
    Operator(
        name="clip",
        doc="`minimum(maximum(x, min), max)`, where all three may broadcast.",
        inputs=(
            Input("x", "Any tensor"),
            Input("min", "The lower bound; none if absent", optional=True, data=False),
            Input("max", "The upper bound; none if absent", optional=True, data=False),
        ),
        outputs=(Output("out", "The broadcast result"),),
        infer=lambda ctx: {"out": TensorType(ctx.dtype(), ctx.broadcast("x", "min", "max"))},
        lower=_lower_clip,
        vjp=_clip_vjp,
        integers="computes",
        example={"inputs": {"x": [-1, 2, 9], "min": 0, "max": 6}},
    ),
)

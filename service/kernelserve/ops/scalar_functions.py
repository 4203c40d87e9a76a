"""Elementwise functions that formulas lack: the rarer ones of the C library, and bitwise logic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kernelserve import _native
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import Formula, apply, of
from kernelserve.ir.inference import InferenceContext
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import broadcast, cast
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK

from .unary import like_x

_LIBM_WORK = 128 * ELEMENT_WORK


def _one_less_square(x: Formula) -> Formula:
    """Factored, since 1 - x * x loses its digits near 1."""
    return (of(1) - x) * (x + 1)


# From the result's gradient, x, and a way to apply any of these functions to x.
_GRADIENTS: dict[str, Callable[[Formula, Formula, Callable[[str], Formula]], Formula]] = {
    "tan": lambda grad, x, f: grad * (f("tan") * f("tan") + 1),
    "asin": lambda grad, x, f: grad / apply("sqrt", _one_less_square(x)),
    "acos": lambda grad, x, f: -grad / apply("sqrt", _one_less_square(x)),
    "atan": lambda grad, x, f: grad / (x * x + 1),
    "sinh": lambda grad, x, f: grad * f("cosh"),
    "cosh": lambda grad, x, f: grad * f("sinh"),
    "asinh": lambda grad, x, f: grad / apply("sqrt", x * x + 1),
    "acosh": lambda grad, x, f: grad / apply("sqrt", (x - 1) * (x + 1)),
    "atanh": lambda grad, x, f: grad / _one_less_square(x),
    "expm1": lambda grad, x, f: grad * apply("exp", x),
    "log1p": lambda grad, x, f: grad / (x + 1),
}


def _lower_libm(ctx: LoweringContext) -> None:
    x = cast(ctx.builder, ctx["x"], ctx.arithmetic)
    out = ctx.builder.new(x.dtype, x.shape)
    if out.size:
        build = partial(_native.libm, ctx.attr("function"), x.dtype)
        ctx.builder.emit(build, [x], [out], work=x.size * _LIBM_WORK)
    ctx.give(out)


def _libm_vjp(ctx: Backward) -> Gradients:
    def of_x(function: str) -> Formula:
        return of(ctx.add("libm", **{**ctx.arguments, "function": function}))

    return {"x": _GRADIENTS[ctx.attr("function")](of(ctx.grad), of(ctx["x"]), of_x)}


def _infer_bitwise(ctx: InferenceContext) -> Types:
    return {"out": TensorType(ctx.indices("x").dtype, ctx.broadcast("x", "y"))}


def _lower_bitwise(ctx: LoweringContext) -> None:
    builder, (dtype, shape), y = ctx.builder, ctx.form(), ctx["y"]
    out = ctx.results["out"] = builder.new(dtype, shape)
    if out.size:
        x = broadcast(builder, ctx["x"], dtype, shape)
        y = cast(builder, y, dtype) if y.size == 1 else broadcast(builder, y, dtype, shape)
        build = partial(_native.bitwise, ctx.attr("function"), dtype)
        builder.emit(build, [x, y], [out], work=4 * out.size * ELEMENT_WORK)


OPERATORS = (
    Operator(
        name="libm",
        doc="A function of the C library.",
        inputs=(Input("x", "Any tensor"),),
        attrs=(Attr("function", "choice", None, "Its name", True, choices=(*_GRADIENTS,)),),
        outputs=(Output("out", "Shaped like `x`"),),
        infer=like_x,
        lower=_lower_libm,
        vjp=_libm_vjp,
        private=True,
    ),
    Operator(
        name="bitwise",
        doc="Logic on the bits of integers, or a shift of `x` by `y`.",
        inputs=(Input("x", "Integers"), Input("y", "Of the same dtype")),
        attrs=(
            Attr(
                "function",
                "choice",
                None,
                "What is done",
                required=True,
                choices=("and", "or", "xor", "shift_left", "shift_right"),
            ),
        ),
        outputs=(Output("out", "The broadcast result"),),
        infer=_infer_bitwise,
        lower=_lower_bitwise,
        private=True,
    ),
)

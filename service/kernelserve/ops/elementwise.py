"""Arithmetic on two broadcast tensors."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from kernelserve.ir import shapes
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types, gradient_of
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.shapes import Concrete
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import sum_to
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import Formula, apply, evaluate, of
from kernelserve.lowering.slots import Slot

from .quantization import BYTE_DTYPES, real, scale_attrs, to_output
from .unary import ACTIVATION, backward

_FORMULAS = {
    "add": "x + y",
    "subtract": "x - y",
    "multiply": "x * y",
    "divide": "x / y",
    "maximum": "max(x, y)",
    "minimum": "min(x, y)",
}


def _trailing(x: TensorType, y: TensorType, axis: int) -> tuple[Concrete, Concrete]:
    """The ones to put after each shape, so that NumPy's rule places them as `axis` asks."""
    ones = (1,) * (abs(x.rank - y.rank) - axis) if axis >= 0 else ()
    return (ones, ()) if x.rank < y.rank else ((), ones)


def _infer(ctx: InferenceContext) -> Types:
    x, y, axis = ctx["x"], ctx["y"], ctx.attr("axis")
    given, gap = f"x {x} and y {y}", abs(x.rank - y.rank)
    if not -1 <= axis <= gap:
        raise invalid_attribute(f"axis must be -1, or from 0 to {gap}, for {given}, but is {axis}")
    after_x, after_y = _trailing(x, y, axis)
    if (shape := shapes.broadcast(x.shape + after_x, y.shape + after_y)) is None:
        where = f" at axis {axis}" if axis >= 0 else ""
        raise mismatch(
            f"{given} do not broadcast{where}: facing sizes must be equal, or one must be 1"
        )
    dtype = ctx.dtype(x.dtype if ctx.data_dtypes() <= BYTE_DTYPES else None)
    return {"out": TensorType(dtype, shape)}


def _aligned(ctx: LoweringContext) -> tuple[Slot, Slot]:
    x, y = ctx["x"], ctx["y"]
    after_x, after_y = _trailing(x, y, ctx.attr("axis"))
    return x.view(x.shape + after_x), y.view(y.shape + after_y)


def _lower(name: str, ctx: LoweringContext) -> None:
    (x, y), activation = _aligned(ctx), ctx.attr("activation")
    value = apply(activation, apply(name, real(ctx, "x", x), real(ctx, "y", y)))
    ctx.compute(to_output(ctx, value), exact=ctx.is_exact and activation in (None, "relu"))


def _partials(name: str, x: Slot, y: Slot, grad: Formula) -> tuple[Formula, Formula]:
    match name:
        case "add":
            return grad, grad
        case "subtract":
            return grad, -grad
        case "multiply":
            return grad * y, grad * x
        case "divide":
            return grad / y, -grad * (of(x) / y / y)
        case _:
            x_wins = apply("greater", x, y) if name == "maximum" else apply("greater", y, x)
            return apply("keep", grad, x_wins), apply("keep", grad, x_wins - 1)


def _lower_gradient(name: str, ctx: LoweringContext) -> None:
    (x, y), shape = _aligned(ctx), ctx["grad_out"].shape
    grad = of(ctx["grad_out"])
    if scale := ctx.runtime("out_scale"):
        grad /= scale
    if activation := ctx.attr("activation"):
        through = backward(activation, apply(name, x, y), grad)
        grad = of(evaluate(ctx.builder, through, shape, "float32"))
    for_x, for_y = _partials(name, x, y, grad)
    ctx.gradient("x", partial(sum_to, ctx.builder, for_x, shape, x.shape))
    ctx.gradient("y", partial(sum_to, ctx.builder, for_y, shape, y.shape))


def _declare(name: str, formula: str) -> Iterator[Operator]:
    forward = Operator(
        name=name,
        doc=f"`activation({formula})`, where either side may broadcast.",
        inputs=(Input("x", "The left operand"), Input("y", "The right operand")),
        attrs=(
            Attr("axis", "int", -1, "Where the operand of lower rank starts; -1 is NumPy's rule"),
            ACTIVATION,
            *scale_attrs("x"),
            *scale_attrs("y"),
            *scale_attrs("out", gradient=True),
        ),
        outputs=(Output("out", "The broadcast result; in `x`'s dtype if both are 8-bit"),),
        infer=_infer,
        lower=partial(_lower, name),
        integers="computes",
        example={"inputs": {"x": [[1, 2, 3], [4, 5, 6]], "y": [10, 20, 30]}},
    )
    yield forward
    yield gradient_of(forward, partial(_lower_gradient, name), (2, 3))


_POW = Operator(
    name="pow",
    doc="`x ** y`, where either side may broadcast.",
    inputs=(Input("x", "The base"), Input("y", "The exponent")),
    outputs=(Output("out", "The broadcast result"),),
    infer=lambda ctx: {"out": TensorType(ctx.dtype(), ctx.broadcast("x", "y"))},
    lower=lambda ctx: ctx.compute(apply("pow", ctx["x"], ctx["y"]), exact=ctx.is_exact),
    integers="computes",
    example={"inputs": {"x": [1, 2, 3], "y": 2}},
)

OPERATORS = (*(op for item in _FORMULAS.items() for op in _declare(*item)), _POW)

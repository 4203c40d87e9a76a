"""Arithmetic on two broadcast tensors."""

from __future__ import annotations

from functools import partial

from kernelserve.ir import shapes
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import apply, of
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.shapes import Concrete
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.slots import Slot

from . import scaling
from .derivatives import partials, through
from .quantization import BYTE_DTYPES, real, scale_attrs, to_output
from .unary import ACTIVATION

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
    gap = abs(x.rank - y.rank)
    if not -1 <= axis <= gap:
        raise invalid_attribute(
            f"axis must be -1, or from 0 to {gap}, for x {x} and y {y}, but is {axis}"
        )
    after_x, after_y = _trailing(x, y, axis)
    if (shape := shapes.broadcast(x.shape + after_x, y.shape + after_y)) is None:
        where = f" at axis {axis}" if axis >= 0 else ""
        raise mismatch(
            f"x {x} and y {y} do not broadcast{where}: facing sizes must be equal, or one must be 1"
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


def _vjp(name: str, ctx: Backward) -> Gradients:
    after = _trailing(ctx.types["x"], ctx.types["y"], ctx.attr("axis"))
    aligned = {
        role: ctx.reshape(ctx[role], ctx[role].shape + ones)
        for role, ones in zip(("x", "y"), after, strict=True)
    }
    operands = [scaling.real(ctx, role, value) for role, value in aligned.items()]
    grad, out = scaling.real_grad(ctx), ctx.known_out if scaling.is_unscaled(ctx, "out") else None
    if activation := ctx.attr("activation"):
        grad, out = of(ctx.value(through(activation, grad, apply(name, *operands), out))), None
    gradients = {}
    for (role, x), part in zip(aligned.items(), partials(name, grad, operands, out), strict=True):
        if part and ctx.wants(role):
            summed = ctx.sum_to(scaling.scaled(ctx, role, part), x.shape, ctx.dtype(role))
            gradients[role] = ctx.reshape(summed, ctx[role].shape)
    return gradients


def _pow_vjp(ctx: Backward) -> Gradients:
    for_x, for_y = partials("pow", ctx.grad, [ctx["x"], ctx["y"]], ctx.known_out)
    return {"x": for_x, "y": for_y}


def _declare(name: str, formula: str) -> Operator:
    return Operator(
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
        vjp=partial(_vjp, name),
        integers="rounds" if name == "divide" else "computes",
        example={"inputs": {"x": [[1, 2, 3], [4, 5, 6]], "y": [10, 20, 30]}},
    )


_POW = Operator(
    name="pow",
    doc="`x ** y`, where either side may broadcast.",
    inputs=(Input("x", "The base"), Input("y", "The exponent")),
    outputs=(Output("out", "The broadcast result"),),
    infer=lambda ctx: {"out": TensorType(ctx.dtype(), ctx.broadcast("x", "y"))},
    lower=lambda ctx: ctx.compute(apply("pow", ctx["x"], ctx["y"]), exact=ctx.is_exact),
    vjp=_pow_vjp,
    integers="rounds",
    example={"inputs": {"x": [1, 2, 3], "y": 2}},
)

OPERATORS = (*(_declare(*item) for item in _FORMULAS.items()), _POW)

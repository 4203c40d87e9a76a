"""Seeded dropout. Its gradient draws the mask again, so none is kept."""

from __future__ import annotations

from functools import partial

from kernelserve import _native
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.operator import Operator
from kernelserve.ir.schema import Attr
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.wire import FLOAT_DTYPES

from .unary import like_x

_P = Attr("p", "number", 0.5, "The chance that an element is dropped", runtime=True)
_SEED = Attr(
    "seed",
    "int",
    None,
    "The same seed drops the same places, so give each step and each layer its own",
    required=True,
    runtime=True,
    exact=True,
)


def _lower(ctx: LoweringContext) -> None:
    x, seed_dtype = ctx["x"], "float32" if ctx["seed"].dtype in FLOAT_DTYPES else "int64"
    out = ctx.results["out"] = ctx.builder.new(*ctx.form())
    if out.size:
        ctx.builder.emit(
            partial(_native.dropout, x.size, x.dtype, out.dtype, seed_dtype, _P.default),
            [x, ctx.runtime("seed", seed_dtype), ctx.runtime("p")],
            [out],
            work=4 * x.size * ELEMENT_WORK,
        )


def _vjp(ctx: Backward) -> Gradients:
    given = {**ctx.arguments, "x": ctx.grad, "out_dtype": ctx.dtype("x")}
    return {"x": ctx.add("dropout", **given), "seed": None}


OPERATORS = (
    Operator(
        name="dropout",
        doc="Multiplies each element by 0 with the chance `p`, and otherwise by `1 / (1 - p)`.",
        attrs=(_P, _SEED),
        infer=like_x,
        lower=_lower,
        vjp=_vjp,
        has_float64=False,
        example={"inputs": {"x": [1, 2, 3, 4]}, "attrs": {"p": 0.5, "seed": 7}},
    ),
)

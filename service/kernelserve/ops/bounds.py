"""A check of integers from a request, for a converter that goes on to compute indices from them."""

from __future__ import annotations

from functools import partial

from kernelserve import _native
from kernelserve.ir.operator import Operator
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK


def _lower(ctx: LoweringContext) -> None:
    x = ctx.indices("x")
    if x.size:
        check = partial(_native.check_rows, ctx.attr("what"), *ctx.attr("limit"))
        ctx.builder.emit(check, [x], [], work=x.size * ELEMENT_WORK)
    ctx.give(x)


OPERATORS = (
    Operator(
        name="bounded",
        doc="`x`, unless one of its elements lies outside [0, `limit`).",
        inputs=(Input("x", "Integers", indices=True),),
        attrs=(
            Attr("limit", "dims", None, "One size", required=True),
            Attr("what", "choice", None, "What an error calls `x`", required=True),
        ),
        outputs=(Output("out", "`x` as int64"),),
        infer=lambda ctx: {"out": TensorType("int64", ctx.indices("x").shape)},
        lower=_lower,
        private=True,
    ),
)

"""How later nodes read a float32 value that a 16-bit model also returns."""

from __future__ import annotations

from kernelserve.ir.operator import Operator
from kernelserve.ir.schema import Input, Output
from kernelserve.ir.types import TensorType

OPERATORS = (
    Operator(
        name="unrounded",
        doc="`x`, with its gradient passed to `rounded`, which so counts all that reads either.",
        inputs=(Input("x", "float32"), Input("rounded", "`x`, cast to 16 bits")),
        outputs=(Output("out", "`x`"),),
        infer=lambda ctx: {"out": TensorType("float32", ctx["x"].shape)},
        lower=lambda ctx: ctx.give(ctx["x"]),
        vjp=lambda ctx: {"x": None, "rounded": ctx.grad},
        private=True,
    ),
)

"""Emits the kernels of recurrent layers, for operators that have already checked their shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from kernelserve import _native
from kernelserve.ir.recurrence import recurrence_of

from .blocks import cast
from .context import LoweringContext
from .cost import ELEMENT_WORK, STEP_WORK
from .formula import evaluate
from .slots import Slot


class Layer:
    """What every recurrent kernel is given. `gates` names the blocks of columns in its order."""

    def __init__(self, ctx: LoweringContext, gates: str, *, quantized: bool = False) -> None:
        builder, x, weight_x, weight_h = ctx.builder, ctx["x"], ctx["weight_x"], ctx["weight_h"]
        layout, steps, self._sequences, self.units = recurrence_of(ctx)
        if x.dtype in {"int8", "uint8"} and not quantized:
            x = cast(builder, x, "float32")
        if x.shape[-1] == 0:  # oneDNN cannot multiply by nothing, and zeros come to the same
            x = evaluate(builder, 0, (*x.shape[:-1], 1), x.dtype)
            weight_x = evaluate(builder, 0, (1, weight_x.shape[1]), weight_x.dtype)
        self._builder = builder
        self._factors = (x, weight_x, weight_h)
        self._start = (cast(builder, ctx.get("lengths"), "int64"), ctx.floats("h0"))
        self._shape = (
            *(layout, None if x.ragged else steps, self._sequences, x.shape[-1], self.units),
            tuple(map(ctx.attr("gate_order").index, gates)),
            ctx.attr("reverse"),
            *(each.dtype for each in self._factors),
            ctx.attrs.get("precision", "float32"),
        )

    def emit(
        self,
        kernel: Callable[..., _native.Kernel],
        options: Sequence[object],
        inputs: Sequence[Slot | None],
        outputs: Sequence[Slot | None],
        *,
        products: int = 1,
    ) -> None:
        """`options` and `inputs` are the kernel's own. `products` counts each weight's uses."""
        if self.units == 0:
            return
        x, weight_x, weight_h = self._factors
        weights = weight_x.size + weight_h.size
        row_work = 2 * products * weights + 5 * weight_h.shape[1] * ELEMENT_WORK + STEP_WORK
        rows = x.height * math.prod(x.shape[1:-1]) + self._sequences
        self._builder.emit(
            partial(kernel, self._shape, *options),
            [*self._factors, *self._start, *inputs],
            outputs,
            work=rows * row_work + weights * ELEMENT_WORK,
        )


def new_outputs(ctx: LoweringContext) -> dict[str, Slot]:
    """Makes the wanted results. All but the final states have x's rows."""
    outputs = {
        name: ctx.builder.new(*ctx.form(name), rows=None if name.endswith("_n") else ctx["x"].rows)
        for name in ctx.wanted
    }
    ctx.results.update(outputs)
    return outputs

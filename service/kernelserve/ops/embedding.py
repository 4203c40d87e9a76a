"""Looking rows up in a table."""

from __future__ import annotations

import math
from functools import partial

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.operator import Input, Operator, Output, gradient_of
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.builder import ELEMENT_WORK, SCATTERED_ROW_WORK, Shape, Slot, SparseSlots
from kernelserve.lowering.context import LoweringContext


def _checked(ctx: LoweringContext) -> tuple[Slot, Slot, Shape]:
    table, ids = ctx["table"], ctx.indices("ids")
    if table.rank == 0:
        raise ServiceError("shape_mismatch", f"table must be [height, ...], but is {table}")
    return table, ids, ids.shape + table.shape[1:]


def _lower(ctx: LoweringContext) -> None:
    table, ids, shape = _checked(ctx)
    dtype = ctx.moved_dtype()
    # The kernel converts as it copies, but through float32, which only suits a float32 result.
    out = ctx.builder.new(dtype if dtype == "float32" else table.dtype, shape)
    height, width = table.shape[0], math.prod(table.shape[1:])
    build = partial(_native.gather, height, width, table.dtype, out.dtype)
    ctx.builder.emit(build, [table, ids], [out], work=ids.size * SCATTERED_ROW_WORK)
    ctx.results["out"] = cast(ctx.builder, out, dtype)


def _lower_gradient(ctx: LoweringContext) -> None:
    table, ids, shape = _checked(ctx)
    values = ctx.grad_out(shape).view((ids.size, *table.shape[1:]))
    check = partial(_native.check_rows, "ids", table.shape[0])
    ctx.builder.emit(check, [ids], [], work=ids.size * ELEMENT_WORK)
    if ctx.wants("grad_table"):
        values = cast(ctx.builder, values, ctx.dtype(table.dtype))
        ctx.results["grad_table"] = SparseSlots(ids.view((ids.size,)), values, table.shape[0])


_EMBEDDING = Operator(
    name="embedding",
    doc="`table[ids]`. Its gradient is sparse rows, one for each id.",
    inputs=(
        Input("table", "[height, ...]", weight=True),
        Input("ids", "Integers in [0, height)", data=False, indices=True, differentiable=False),
    ),
    attrs=(),
    outputs=(Output("out", "`ids`' shape, then a row's"),),
    lower=_lower,
    example={"inputs": {"table": [[1, 2], [3, 4], [5, 6]], "ids": [2, 0, 2]}},
)

OPERATORS = (_EMBEDDING, gradient_of(_EMBEDDING, _lower_gradient, (3, 2)))

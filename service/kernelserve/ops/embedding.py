"""Looking rows up in a table."""

from __future__ import annotations

import math
from functools import partial

from kernelserve import _native
from kernelserve.ir.backward import Backward
from kernelserve.ir.inference import InferenceContext, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Input, Output
from kernelserve.ir.types import SparseType, TensorType
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK, SCATTERED_ROW_WORK
from kernelserve.lowering.derived import gradient_of
from kernelserve.lowering.slots import SparseSlots


def _infer(ctx: InferenceContext) -> Types:
    table, ids = ctx["table"], ctx.indices("ids")
    if table.rank == 0:
        raise mismatch(f"table must be [height, ...], but is {table}")
    return {"out": TensorType(ctx.moved_dtype(), ids.shape + table.shape[1:])}


def _lower(ctx: LoweringContext) -> None:
    table, ids, (dtype, shape) = ctx["table"], ctx.indices("ids"), ctx.form()
    # The kernel converts as it copies, but through float32, which only suits a float32 result.
    out = ctx.builder.new(dtype if dtype == "float32" else table.dtype, shape)
    height, width = table.shape[0], math.prod(table.shape[1:])
    build = partial(_native.gather, height, width, table.dtype, out.dtype)
    ctx.builder.emit(build, [table, ids], [out], work=ids.size * SCATTERED_ROW_WORK)
    ctx.give(out)


def _infer_gradient(ctx: InferenceContext) -> Types:
    ctx.grad_out(_infer(ctx)["out"].shape)
    table, count = ctx["table"], ctx["ids"].size
    values = TensorType(ctx.dtype(table.dtype), (count, *table.shape[1:]))
    return {"grad_table": SparseType(TensorType("int64", (count,)), values, table.shape[0])}


def _lower_gradient(ctx: LoweringContext) -> None:
    table, ids = ctx["table"], ctx.indices("ids")
    check = partial(_native.check_rows, "ids", table.shape[0])
    ctx.builder.emit(check, [ids], [], work=ids.size * ELEMENT_WORK)
    if ctx.wants("grad_table"):
        values = ctx["grad_out"].view((ids.size, *table.shape[1:]))
        values = cast(ctx.builder, values, ctx.types["grad_table"].dtype)
        ctx.results["grad_table"] = SparseSlots(ids.view((ids.size,)), values, table.shape[0])


_EMBEDDING = Operator(
    name="embedding",
    doc="`table[ids]`. Its gradient is sparse rows, one for each id.",
    inputs=(
        Input("table", "[height, ...]", weight=True),
        Input("ids", "Integers in [0, height)", data=False, indices=True, differentiable=False),
    ),
    outputs=(Output("out", "`ids`' shape, then a row's"),),
    infer=_infer,
    lower=_lower,
    vjp=Backward.by_grad_operator,
    integers="moves",
    example={"inputs": {"table": [[1, 2], [3, 4], [5, 6]], "ids": [2, 0, 2]}},
)

OPERATORS = (_EMBEDDING, gradient_of(_EMBEDDING, (3, 2), _lower_gradient, _infer_gradient))

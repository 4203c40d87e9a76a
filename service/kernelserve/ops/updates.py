"""axpy, sgd and sum, on dense tensors and sparse rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.operator import Attr, Input, Operator, Output
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.builder import (
    ELEMENT_WORK,
    SCATTERED_ROW_WORK,
    PlanBuilder,
    Slot,
    SparseSlots,
)
from kernelserve.lowering.context import LoweringContext, Slots
from kernelserve.lowering.formula import Formula, evaluate
from kernelserve.wire import FLOAT_DTYPES

# Sparse rows are sorted, or found in a hash table, through this much bookkeeping for each.
_ROW_BYTES = 64
_ROW_WORK = 2 * SCATTERED_ROW_WORK


def _width(operand: Slots) -> int:
    return math.prod(operand.shape[1:])


def _checked(builder: PlanBuilder, name: str, operand: Slots) -> Slots:
    """Sparse rows with int64 indices that are known to be in range."""
    if isinstance(operand, Slot):
        return operand
    rows = cast(builder, operand.rows, "int64")
    check = partial(_native.check_rows, f"the rows of {name}", operand.height)
    builder.emit(check, [rows], [], work=rows.elements * ELEMENT_WORK)
    return SparseSlots(rows, operand.values, operand.height)


def _add_scaled(
    builder: PlanBuilder, sign: int, alpha: Slot | None, x: Slots, y: Slots, dtype: str | None
) -> Slots | None:
    """y + sign * alpha * x. With no `dtype`, y is changed in place and nothing is returned."""
    x_rows, x_values = (x.rows, x.values) if isinstance(x, SparseSlots) else (None, x)
    y_rows, y_values = (y.rows, y.values) if isinstance(y, SparseSlots) else (None, y)
    out = builder.new(dtype, y_values.shape, rows=y_values.rows) if dtype else None
    height = y.shape[0] if y.shape else 1
    rows = sum(each.height for each in (x_rows, y_rows) if each)
    if out is None and builder.is_feed(x_values):
        builder.copied.append(x_values)
    builder.emit(
        partial(_native.axpy, sign, x.dtype, y.dtype, dtype, height, _width(y)),
        [alpha, x_values, y_values, x_rows, y_rows],
        [out],
        work=2 * x_values.elements * ELEMENT_WORK + rows * _ROW_WORK,
        held_bytes=rows * _ROW_BYTES,
    )
    return SparseSlots(y_rows, out, y.shape[0]) if y_rows and out else out


def _variable(ctx: LoweringContext, name: str, y: Slots) -> Slot:
    """Whether the feed is indeed a variable is checked on every call."""
    if not isinstance(y, Slot) or not ctx.builder.is_feed(y):
        raise ServiceError("invalid_request", f"in_place needs {name} to be a variable")
    if y.dtype not in FLOAT_DTYPES:
        raise ServiceError("dtype_mismatch", f"in_place needs floats, but {name} is {y.dtype} {y}")
    if ctx.dtype(y.dtype) != y.dtype:
        message = f"a variable keeps its dtype: {name} is {y.dtype}, and out_dtype {ctx.dtype()}"
        raise ServiceError("variable_conflict", message)
    return y


def _lower_update(x_name: str, y_name: str, factor: str, sign: int, ctx: LoweringContext) -> None:
    builder, (x,), (y,) = ctx.builder, ctx.operands(x_name), ctx.operands(y_name)
    if x.shape != y.shape:
        message = f"{x_name} and {y_name} must have the same shape, but are {x} and {y}"
        raise ServiceError("shape_mismatch", message)
    if isinstance(y, SparseSlots) and isinstance(x, Slot):
        message = f"{y_name} is {y}, so {x_name} must be sparse rows too, but is a dense {x}"
        raise ServiceError("invalid_tensor", message)
    dtype = None if ctx.attr("in_place") else ctx.dtype()
    if dtype is None:
        builder.updated[_variable(ctx, y_name, y).slot] = (builder.group, y_name)
    x, y = _checked(builder, x_name, x), _checked(builder, y_name, y)
    if out := _add_scaled(builder, sign, ctx.runtime(factor), x, y, dtype):
        ctx.results["out"] = out


def _merge(builder: PlanBuilder, parts: Sequence[SparseSlots], dtype: str) -> SparseSlots:
    first, width = parts[0], _width(parts[0])
    most = sum(part.rows.size for part in parts)
    count = sizes.total(part.rows.height for part in parts)
    rows = builder.new("int64", (most,), rows=count)
    values = builder.new(dtype, (most, *first.shape[1:]), rows=count)
    builder.emit(
        partial(
            _native.merge_rows, tuple(part.dtype for part in parts), dtype, first.height, width
        ),
        [var for part in parts for var in (part.rows, part.values)],
        [rows, values],
        work=values.elements * ELEMENT_WORK + count * _ROW_WORK,
        held_bytes=count * _ROW_BYTES,
    )
    return SparseSlots(rows, values, first.height)


def _lower_sum(ctx: LoweringContext) -> None:
    builder, xs, dtype = ctx.builder, ctx.operands("xs"), ctx.dtype()
    for index, x in enumerate(xs):
        if x.shape != xs[0].shape:
            message = (
                f"all of xs must have the same shape, but xs[0] is {xs[0]} and xs[{index}] is {x}"
            )
            raise ServiceError("shape_mismatch", message)
    xs = [_checked(builder, f"xs[{index}]", x) for index, x in enumerate(xs)]
    sparse = [x for x in xs if isinstance(x, SparseSlots)]
    dense = [x for x in xs if isinstance(x, Slot)]
    if not dense:
        ctx.results["out"] = _merge(builder, sparse, dtype)
        return

    chain = Formula((dense[0], *(term for x in dense[1:] for term in (x, "add"))))
    if not sparse:
        ctx.results["out"] = evaluate(builder, chain, xs[0].shape, dtype)
        return
    base = chain.plain or evaluate(builder, chain, xs[0].shape, "float32")
    rows = sparse[0] if len(sparse) == 1 else _merge(builder, sparse, "float32")
    ctx.results["out"] = _add_scaled(builder, 1, None, rows, base, dtype) or base


_IN_PLACE = Attr("in_place", "flag", False, "Update the variable where it is, and return nothing")
_ROWS = {"rows": [2, 0], "values": [[1, 1], [2, 2]], "height": 3}
_TABLE = [[1, 2], [3, 4], [5, 6]]

OPERATORS = (
    Operator(
        name="axpy",
        doc="`alpha * x + y`.",
        inputs=(
            Input("x", "Shaped like `y`; may be sparse rows", sparse=True),
            Input("y", "Dense, or sparse rows that include all of `x`'s", sparse=True),
        ),
        attrs=(Attr("alpha", "number", 1, "The factor of `x`", runtime=True), _IN_PLACE),
        outputs=(Output("out", "Of the same form as `y`"),),
        lower=partial(_lower_update, "x", "y", "alpha", 1),
        example={"inputs": {"x": [1, 2, 3], "y": [10, 20, 30]}, "attrs": {"alpha": 0.5}},
    ),
    Operator(
        name="sgd",
        doc="`param - learning_rate * grad`.",
        inputs=(
            Input("param", "Dense, or sparse rows that include all of `grad`'s", sparse=True),
            Input("grad", "Shaped like `param`; may be sparse rows", sparse=True),
        ),
        attrs=(
            Attr("learning_rate", "number", None, "The step size", required=True, runtime=True),
            _IN_PLACE,
        ),
        outputs=(Output("out", "Of the same form as `param`"),),
        lower=partial(_lower_update, "grad", "param", "learning_rate", -1),
        example={"inputs": {"param": _TABLE, "grad": _ROWS}, "attrs": {"learning_rate": 0.1}},
    ),
    Operator(
        name="sum",
        doc="The sum of tensors of one shape.",
        inputs=(Input("xs", "A list of dense tensors and sparse rows", sparse=True, many=True),),
        attrs=(),
        outputs=(
            Output("out", "Sorted, unique sparse rows if all of `xs` are sparse; else dense"),
        ),
        lower=_lower_sum,
        example={"inputs": {"xs": [_TABLE, _ROWS]}},
    ),
)

"""axpy, sgd and sum, on dense tensors and sparse rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import shapes, sizes
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import Formula, apply, of
from kernelserve.ir.graph import Value
from kernelserve.ir.inference import InferenceContext, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output, Write
from kernelserve.ir.sizes import Size
from kernelserve.ir.types import SparseType, TensorType
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.builder import PlanBuilder
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.lowering.formula import evaluate
from kernelserve.lowering.slots import Slot, Slots, SparseSlots
from kernelserve.lowering.sparse import SORTED_ROW_BYTES, SORTED_ROW_WORK, checked, width_of


def _add_scaled(
    builder: PlanBuilder, sign: int, alpha: Slot | None, x: Slots, y: Slots, dtype: str | None
) -> Slots | None:
    """y + sign * alpha * x. With no `dtype`, y is changed in place and nothing is returned."""
    x_rows, x_values = (x.rows, x.values) if isinstance(x, SparseSlots) else (None, x)
    y_rows, y_values = (y.rows, y.values) if isinstance(y, SparseSlots) else (None, y)
    out = builder.new(dtype, y_values.shape, rows=y_values.rows) if dtype else None
    height = y.shape[0] if y.shape else 1
    rows = sum(each.height for each in (x_rows, y_rows) if each)
    builder.emit(
        partial(_native.axpy, sign, x.dtype, y.dtype, dtype, height, width_of(y)),
        [alpha, x_values, y_values, x_rows, y_rows],
        [out],
        work=2 * x_values.elements * ELEMENT_WORK + rows * SORTED_ROW_WORK,
        held_bytes=rows * SORTED_ROW_BYTES,
    )
    return SparseSlots(y_rows, out, y.shape[0]) if y_rows and out else out


def _infer_update(x_name: str, y_name: str, ctx: InferenceContext) -> Types:
    (x,), (y,) = ctx.inputs[x_name], ctx.inputs[y_name]
    if shapes.differ(x.shape, y.shape):
        raise mismatch(f"{x_name} and {y_name} must have the same shape, but are {x} and {y}")
    if isinstance(y, TensorType):
        return {"out": TensorType(ctx.dtype(), y.shape)}
    if isinstance(x, TensorType):
        message = f"{y_name} is {y}, so {x_name} must be sparse rows too, but is a dense {x}"
        raise ServiceError("invalid_tensor", message)
    return {"out": _sparse_type(ctx, y, y.rows.size)}


def _sparse_type(ctx: InferenceContext, like: SparseType, rows: Size) -> SparseType:
    values = TensorType(ctx.dtype(), (rows, *like.shape[1:]))
    return SparseType(TensorType("int64", (rows,)), values, like.height)


def _lower_update(x_name: str, y_name: str, factor: str, sign: int, ctx: LoweringContext) -> None:
    builder = ctx.builder
    x, y = (checked(builder, name, ctx.inputs[name][0]) for name in (x_name, y_name))
    alpha = ctx.runtime(factor, ctx.arithmetic)
    if not ctx.is_exact:
        if out := _add_scaled(builder, sign, alpha, x, y, None if ctx.writes else ctx.dtype()):
            ctx.results["out"] = out
    elif isinstance(x, SparseSlots):
        ctx.results["out"] = _add_exact_rows(builder, [x], ctx.dtype(), y, sign, alpha)
    else:
        ctx.compute(of(x) * (alpha or 1) * sign + ctx[y_name], exact=True)


def _update_vjp(x_name: str, y_name: str, factor: str, sign: int, ctx: Backward) -> Gradients:
    signed, alpha = of(ctx.grad) * sign, ctx.get(factor)
    gradients: dict[str, Formula | Value] = {y_name: ctx.grad, x_name: signed}
    if alpha:
        gradients[x_name] = signed * ctx.reshape(alpha, ())
    if alpha and isinstance(ctx[x_name].type, TensorType):
        gradients[factor] = ctx.reshape(ctx.sum_to(signed * ctx[x_name], ()), alpha.shape)
    return gradients


def _add_exact_rows(
    builder: PlanBuilder,
    parts: Sequence[SparseSlots],
    dtype: str,
    y: Slots | None,
    sign: int = 1,
    alpha: Slot | None = None,
) -> Slots:
    """y + sign * alpha * the sum of `parts`, in int64. With no y, it is that sum as sparse rows."""
    height, width = parts[0].height, width_of(parts[0])
    y_rows, y_values = (y.rows, y.values) if isinstance(y, SparseSlots) else (None, y)
    if y_values:
        rows, values = None, builder.new(dtype, y_values.shape, rows=y_values.rows)
    else:
        rows, values = _new_rows(builder, parts, dtype)
    given = [cast(builder, slot, "int64") for part in parts for slot in part.parts]
    count = sizes.total(each.height for each in (y_rows, *given[::2]) if each)
    builder.emit(
        partial(_native.exact_rows, sign, dtype, height, width),
        [alpha, cast(builder, y_values, "int64"), y_rows, *given],
        [values, rows],
        work=count * (SORTED_ROW_WORK + width * 32 * ELEMENT_WORK),
        held_bytes=count * SORTED_ROW_BYTES,
    )
    return SparseSlots(rows, values, height) if (rows := rows or y_rows) else values


def _new_rows(builder: PlanBuilder, parts: Sequence[SparseSlots], dtype: str) -> tuple[Slot, Slot]:
    """The rows and the values of a sum, which has at most as many as all its parts."""
    now, count = sum(p.rows.size for p in parts), sizes.total(p.rows.height for p in parts)
    rows = builder.new("int64", (now,), rows=count)
    return rows, builder.new(dtype, (now, *parts[0].shape[1:]), rows=count)


def _merge(builder: PlanBuilder, parts: Sequence[SparseSlots], dtype: str) -> SparseSlots:
    first, width = parts[0], width_of(parts[0])
    rows, values = _new_rows(builder, parts, dtype)
    count = rows.height
    builder.emit(
        partial(
            _native.merge_rows, tuple(part.dtype for part in parts), dtype, first.height, width
        ),
        [var for part in parts for var in (part.rows, part.values)],
        [rows, values],
        work=values.elements * ELEMENT_WORK + count * SORTED_ROW_WORK,
        held_bytes=count * SORTED_ROW_BYTES,
    )
    return SparseSlots(rows, values, first.height)


def _infer_sum(ctx: InferenceContext) -> Types:
    first, *_ = xs = ctx.inputs["xs"]
    for index, x in enumerate(xs):
        if shapes.differ(x.shape, first.shape):
            raise mismatch(
                f"all of xs must have the same shape, but xs[0] is {first} and xs[{index}] is {x}"
            )
    sparse = [x for x in xs if isinstance(x, SparseType)]
    if len(sparse) < len(xs):
        return {"out": TensorType(ctx.dtype(), first.shape)}
    return {"out": _sparse_type(ctx, sparse[0], sizes.total(x.rows.size for x in sparse))}


def _lower_sum(ctx: LoweringContext) -> None:
    builder, (dtype, shape), exact = ctx.builder, ctx.form(), ctx.is_exact
    xs = [checked(builder, f"xs[{index}]", x) for index, x in enumerate(ctx.inputs["xs"])]
    sparse = [x for x in xs if isinstance(x, SparseSlots)]
    dense = [x for x in xs if isinstance(x, Slot)]
    base = None
    if dense:
        chain = reduce(partial(apply, "add"), dense[1:], of(dense[0]))
        if not sparse:
            return ctx.compute(chain, exact=exact)
        base = chain.plain or evaluate(builder, chain, shape, ctx.arithmetic, exact=exact)

    if exact:
        ctx.results["out"] = _add_exact_rows(builder, sparse, dtype, base)
    elif base:
        rows = sparse[0] if len(sparse) == 1 else _merge(builder, sparse, ctx.arithmetic)
        ctx.results["out"] = _add_scaled(builder, 1, None, rows, base, dtype) or base
    else:
        ctx.results["out"] = _merge(builder, sparse, dtype)
    return None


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
        writes=Write("y", flag="in_place"),
        integers="computes",
        infer=partial(_infer_update, "x", "y"),
        lower=partial(_lower_update, "x", "y", "alpha", 1),
        vjp=partial(_update_vjp, "x", "y", "alpha", 1),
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
        writes=Write("param", flag="in_place"),
        integers="computes",
        infer=partial(_infer_update, "grad", "param"),
        lower=partial(_lower_update, "grad", "param", "learning_rate", -1),
        vjp=partial(_update_vjp, "grad", "param", "learning_rate", -1),
        example={"inputs": {"param": _TABLE, "grad": _ROWS}, "attrs": {"learning_rate": 0.1}},
    ),
    Operator(
        name="sum",
        doc="The sum of tensors of one shape.",
        inputs=(Input("xs", "A list of dense tensors and sparse rows", sparse=True, many=True),),
        outputs=(
            Output("out", "Sorted, unique sparse rows if all of `xs` are sparse; else dense"),
        ),
        integers="computes",
        infer=_infer_sum,
        lower=_lower_sum,
        vjp=lambda ctx: {"xs": [ctx.grad for _ in ctx.node.inputs["xs"]]},
        example={"inputs": {"xs": [_TABLE, _ROWS]}},
    ),
)

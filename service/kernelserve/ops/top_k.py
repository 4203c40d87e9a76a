"""The largest or smallest elements along an axis."""

from __future__ import annotations

import math
from functools import partial

from kernelserve import _native
from kernelserve.ir import sizes
from kernelserve.ir.inference import InferenceContext, invalid_attribute
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK

from .index_gradients import top_k_vjp

_COMPARISON_WORK = 32 * ELEMENT_WORK  # of a branch that cannot be predicted


def _infer(ctx: InferenceContext) -> Types:
    x, given = ctx["x"], ctx.attr("k")
    (axis,) = ctx.axes("axis", x)
    if len(given) != 1:
        raise invalid_attribute(f"k must be one size, but is {list(given)}")
    (k,), size = given, x.shape[axis]
    if sizes.exceeds(-k, 0) or sizes.exceeds(k - size, 0):
        raise invalid_attribute(f"k must lie in [0, {size}] for axis {axis} of x {x}, but is {k}")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    return {"values": TensorType(ctx.moved_dtype(), shape), "indices": TensorType("int64", shape)}


def _lower(ctx: LoweringContext) -> None:
    builder, x = ctx.builder, ctx["x"]
    (axis,), (k,) = ctx.axes("axis", x), ctx.attr("k")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    values = builder.new(x.dtype, shape) if ctx.wants("values") else None
    indices = builder.new("int64", shape) if ctx.wants("indices") else None
    if count := math.prod(shape):
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        builder.emit(
            partial(_native.top_k, outer, x.shape[axis], inner, k, ctx.attr("largest"), x.dtype),
            [x],
            [values, indices],
            work=(x.size + count * k.bit_length()) * _COMPARISON_WORK,
        )
    if values:
        ctx.give(values, "values")
    if indices:
        ctx.results["indices"] = indices


OPERATORS = (
    Operator(
        name="top_k",
        doc="The `k` largest elements along an axis, in order. Of equal ones, the lower index "
        "comes first. NaN is larger than any number.",
        inputs=(Input("x", "Any tensor of rank 1 or more"),),
        attrs=(
            Attr("k", "dims", None, "How many to keep", required=True),
            Attr("axis", "int", -1, "The axis to search"),
            Attr("largest", "flag", True, "If false, the smallest"),
        ),
        outputs=(
            Output("values", "Shaped like `x`, with `k` along `axis`"),
            Output("indices", "int64: where along `axis` each value was"),
        ),
        infer=_infer,
        lower=_lower,
        vjp=top_k_vjp,
        integers="moves",
        example={"inputs": {"x": [[1, 3, 2], [6, 5, 6]]}, "attrs": {"k": 2}},
    ),
)

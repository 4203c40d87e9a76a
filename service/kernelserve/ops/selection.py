"""Operators that choose among elements by their values.

None has a shape that depends on data. A model counts what was chosen, and its next part is planned
for that count.
"""

from __future__ import annotations

from functools import partial

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.inference import InferenceContext, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK

_COORDINATE_WORK = 16 * ELEMENT_WORK  # of a division
_CANDIDATE_WORK = 64 * ELEMENT_WORK  # of a box's way through the heap
_PAIR_WORK = 2 * ELEMENT_WORK  # of comparing two boxes
_MASK = Input("mask", "bool")


def _mask(ctx: InferenceContext) -> TensorType:
    if (mask := ctx["mask"]).dtype != "bool":
        raise ServiceError("dtype_mismatch", f"mask must be bool, but is {mask.dtype}")
    return mask


def _infer_count(ctx: InferenceContext) -> Types:
    _mask(ctx)
    return {"out": TensorType("int64", ())}


def _lower_count(ctx: LoweringContext) -> None:
    mask, out = ctx["mask"], ctx.builder.new("int64", ())
    ctx.builder.emit(partial(_native.count_true, mask.size), [mask], [out], work=mask.size * 4)
    ctx.give(out)


def _infer_nonzero(ctx: InferenceContext) -> Types:
    if not (mask := _mask(ctx)).rank:
        raise mismatch("mask must have rank 1 or more")
    return {"out": TensorType("int64", (mask.rank, *ctx.attr("count")))}


def _lower_nonzero(ctx: LoweringContext) -> None:
    mask, out = ctx["mask"], ctx.builder.new(*ctx.form())
    if out.size:
        work = mask.size * ELEMENT_WORK + out.size * _COORDINATE_WORK
        build = partial(_native.nonzero, mask.shape, out.shape[1])
        ctx.builder.emit(build, [mask], [out], work=work)
    ctx.give(out)


def _infer_suppress(ctx: InferenceContext) -> Types:
    boxes, scores = ctx["boxes"], ctx["scores"]
    if (boxes.rank, scores.rank) != (3, 3) or any(
        map(sizes.differ, boxes.shape, (scores.shape[0], scores.shape[2], 4))
    ):
        raise mismatch(
            f"boxes {boxes} and scores {scores} must be [batch, boxes, 4] and "
            "[batch, classes, boxes]"
        )
    for name in "most", "iou_threshold", "score_threshold":
        if (number := ctx.get(name)) and sizes.differ(number.size, 1):
            raise mismatch(f"{name} must be one number, but is {number}")
    return {"out": TensorType("int64", (*scores.shape[:2], *ctx.attr("capacity")))}


def _lower_suppress(ctx: LoweringContext) -> None:
    scores, out = ctx["scores"], ctx.builder.new(*ctx.form())
    if out.size:
        batch, classes, capacity = out.shape
        floats = map(ctx.floats, ("boxes", "scores", "iou_threshold", "score_threshold"))
        inputs = [next(floats), next(floats), ctx.indices("most"), *floats]
        build = partial(
            _native.suppress, batch, classes, scores.shape[2], capacity, ctx.attr("centred")
        )
        work = scores.size * (_CANDIDATE_WORK + capacity * _PAIR_WORK)
        ctx.builder.emit(build, inputs, [out], work=work)
    ctx.give(out)


OPERATORS = (
    Operator(
        name="count_true",
        doc="How many of a mask's elements are true.",
        inputs=(_MASK,),
        outputs=(Output("out", "One int64"),),
        infer=_infer_count,
        lower=_lower_count,
        private=True,
    ),
    Operator(
        name="nonzero",
        doc="The coordinates of a mask's true elements, in row-major order.",
        inputs=(_MASK,),
        attrs=(Attr("count", "dims", None, "What `count_true` gave", required=True),),
        outputs=(Output("out", "int64 [rank, count]"),),
        infer=_infer_nonzero,
        lower=_lower_nonzero,
        private=True,
    ),
    Operator(
        name="suppress",
        doc="Greedy non-maximum suppression, for each class of each image.",
        inputs=(
            Input("boxes", "[batch, boxes, 4]"),
            Input("scores", "[batch, classes, boxes]"),
            Input("most", "How many boxes a class may keep"),
            Input("iou_threshold", "A box that overlaps a better one by more is dropped"),
            Input("score_threshold", "A box must score more than this", optional=True),
        ),
        attrs=(
            Attr("capacity", "dims", None, "At least as many as a class can keep", required=True),
            Attr("centred", "flag", False, "A box is a centre and a size, and not two corners"),
        ),
        outputs=(Output("out", "int64 [batch, classes, capacity]: the best first, and then -1"),),
        infer=_infer_suppress,
        lower=_lower_suppress,
        private=True,
    ),
)

"""Operators whose results have a size that depends on their inputs' data."""

from __future__ import annotations

from typing import Literal

from kernelserve.ir import sizes
from kernelserve.ir.formula import apply

from ..builder import Builder
from ..errors import require
from ..terms import Term


def NonZero(b: Builder, x: Term) -> Term:
    if x.rank == 1 and _is_filled(b, x):  # how PyTorch wrote arange before opset 11
        return b.reshape(b.positions(x.size), (1, x.size))
    mask = b.cast(b.reshape(x, x.shape or (1,)), "bool")
    count = b.count(b.emit("count_true", mask=mask), of=x)
    return b.emit("nonzero", mask=mask, count=[count])


def _is_filled(b: Builder, x: Term) -> bool:
    """Whether `x` repeats a 1, which every cast keeps."""
    source = b.source(x, "broadcast_to", "cast", "reshape")
    return source.size == 1 and b.is_computable(source) and b.numbers(source) == [1]


def Compress(b: Builder, x: Term, condition: Term, *, axis: int | None = None) -> Term:
    require(condition.rank == 1, "its condition must be a vector, but is {}", condition)
    if axis is None:
        x, axis = b.reshape(x, (x.size,)), 0
    # As in ONNX Runtime, flags beyond the axis are ignored.
    length = x.shape[axis := x.axis(axis)]
    found = NonZero(b, b.slice(condition, 0, 0, length) if condition.size != length else condition)
    return b.emit("gather", x.dtype, x=x, indices=b.reshape(found, found.shape[1:]), axis=axis)


def NonMaxSuppression(
    b: Builder,
    boxes: Term,
    scores: Term,
    max_output_boxes_per_class: Term | None = None,
    iou_threshold: Term | None = None,
    score_threshold: Term | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Term:
    most, (_, _, capacity) = max_output_boxes_per_class or b.literal(0, "int64"), scores.shape
    known = b.entries(most) if most.size == 1 else None
    if known is not None and isinstance(limit := known.item(), int) and limit < 1 << 30:
        capacity = sizes.minimum(capacity, max(limit, 0))
    kept = b.emit(
        "suppress",
        boxes=boxes,
        scores=scores,
        most=most,
        iou_threshold=iou_threshold or b.literal(0, "float32"),
        score_threshold=score_threshold,
        capacity=[capacity],
        centred=bool(center_point_box),
    )
    places = b.transpose(NonZero(b, b.compute(apply("less", -1, kept), "bool")), (1, 0))
    chosen = b.emit("gather_nd", "int64", x=kept, indices=places)
    return b.concat([b.slice(places, 1, 0, 2), b.reshape(chosen, (chosen.size, 1))], 1)

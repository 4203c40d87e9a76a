"""Reading images at places that come with the request: grid_sample and roi_align."""

from __future__ import annotations

import math
from functools import partial

from kernelserve import _native
from kernelserve.ir import sizes
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK, ROW_WORK

_WIDTHS = {"nearest": 1, "linear": 2, "cubic": 4}  # the pixels that a point reads along an axis
_TAP_WORK = 4 * ELEMENT_WORK
_MOST_SAMPLES = 1 << 16  # of a box along an axis, whose list is made without a pause


def _images(ctx: InferenceContext, ranks: range, layout: str) -> TensorType:
    x = ctx["x"]
    if x.rank not in ranks or any(size == 0 for size in x.shape[2:]):
        raise mismatch(f"x must be {layout} and have pixels, but is {x}")
    return x


def _infer_grid(ctx: InferenceContext) -> Types:
    x = _images(ctx, range(3, 6), "[batch, channels, ...] with 1 to 3 spatial dimensions")
    if ctx["grid"].rank != x.rank:
        raise mismatch(f"grid must have the rank of x {x}, but is {ctx['grid']}")
    points = ctx["grid"].shape[1:-1]
    ctx.shaped("grid", (x.shape[0], *points, x.rank - 2), "to match", "x")
    return {"out": TensorType(ctx.dtype(), (*x.shape[:2], *points))}


def _lower_grid(ctx: LoweringContext) -> None:
    x, grid = (cast(ctx.builder, ctx[name], ctx.arithmetic) for name in ("x", "grid"))
    out = ctx.builder.new(x.dtype, ctx.form()[1])
    if out.size:
        options = ctx.attr("mode"), ctx.attr("padding"), ctx.attr("align_corners")
        build = partial(_native.grid_sample, x.shape, math.prod(out.shape[2:]), *options, x.dtype)
        taps = _WIDTHS[ctx.attr("mode")] ** (x.rank - 2)
        ctx.builder.emit(
            build, [x, grid], [out], work=(out.size + 8 * grid.size) * taps * _TAP_WORK
        )
    ctx.give(out)


def _infer_roi(ctx: InferenceContext) -> Types:
    x, images = _images(ctx, range(4, 5), "[batch, channels, height, width]"), ctx.indices("images")
    if images.rank != 1:
        raise mismatch(f"the batch indices must be a vector, but are {images}")
    ctx.shaped("boxes", (images.shape[0], 4), "to match the batch indices")
    bins, samples = ctx.attr("bins"), ctx.attr("samples")
    if min(bins) < 1 or samples < 0 or max(bins) * max(samples, 1) > _MOST_SAMPLES:
        raise invalid_attribute(
            f"a box must have from 1 to {_MOST_SAMPLES:,} samples along each axis, "
            f"but has {list(bins)} bins of {samples}"
        )
    if any(sizes.exceeds(size, 1 << 20) for size in x.shape[2:]):
        raise mismatch(f"an image can be {1 << 20:,} pixels high and wide, but x is {x}")
    return {"out": TensorType(ctx.dtype(), (images.shape[0], x.shape[1], *bins))}


def _lower_roi(ctx: LoweringContext) -> None:
    builder, images = ctx.builder, ctx.indices("images")
    x, boxes = (cast(builder, ctx[name], ctx.arithmetic) for name in ("x", "boxes"))
    out = builder.new(x.dtype, ctx.form()[1])
    if out.size:
        builder.emit(partial(_native.check_rows, "the batch indices", x.shape[0]), [images], [])
        bins, samples, is_maximum = map(ctx.attr, ("bins", "samples", "maximum"))
        # Without a number of samples, the work is that of boxes that cover the image.
        down, across = (
            2 * count * samples or (size + 2 * count) * (4 if is_maximum else 1)
            for count, size in zip(bins, x.shape[2:], strict=True)
        )
        options = samples, ctx.attr("scale"), ctx.attr("half_pixel"), is_maximum
        builder.emit(
            partial(_native.roi_align, x.shape, bins, *options, x.dtype),
            [x, boxes, images],
            [out],
            work=images.size
            * (x.shape[1] * down * across * _TAP_WORK + (down + across) * ROW_WORK),
        )
    ctx.give(out)


OPERATORS = (
    Operator(
        name="grid_sample",
        doc="Interpolates `x` at each point of `grid`, as PyTorch's function of this name does.",
        inputs=(
            Input("x", "[batch, channels, ...]"),
            Input("grid", "[batch, ..., coordinates], which run from -1 to 1, last axis first"),
        ),
        attrs=(
            Attr("mode", "choice", "linear", "The interpolation", choices=(*_WIDTHS,)),
            Attr(
                "padding",
                "choice",
                "zeros",
                "What lies outside",
                choices=("zeros", "border", "reflection"),
            ),
            Attr("align_corners", "flag", False, "-1 and 1 are the outer pixels' centres"),
        ),
        outputs=(Output("out", "[batch, channels, ...], with the grid's sizes"),),
        infer=_infer_grid,
        lower=_lower_grid,
        private=True,
    ),
    Operator(
        name="roi_align",
        doc="Pools each box of an image into bins, from bilinear samples.",
        inputs=(
            Input("x", "[batch, channels, height, width]"),
            Input("boxes", "[count, 4]: left, top, right and bottom"),
            Input("images", "[count]: each box's place in the batch", indices=True, data=False),
        ),
        attrs=(
            Attr("bins", "axes", None, "The result's height and width", required=True),
            Attr("samples", "int", 0, "Of a bin along an axis. With 0, one for each pixel."),
            Attr("scale", "number", 1.0, "From the boxes' units to pixels"),
            Attr("half_pixel", "flag", True, "A pixel's centre is at a half"),
            Attr("maximum", "flag", False, "Pools by the maximum, and not the mean"),
        ),
        outputs=(Output("out", "[count, channels, *bins]"),),
        infer=_infer_roi,
        lower=_lower_roi,
        private=True,
    ),
)

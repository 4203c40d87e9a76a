"""Reading images at computed places."""

from __future__ import annotations

from typing import Literal

from kernelserve.ir.formula import apply, of

from ..builder import Builder
from ..errors import require
from ..terms import Sizes, Term


def GridSample(
    b: Builder,
    x: Term,
    grid: Term,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Term:
    """Floats, with 1 to 3 spatial dimensions."""
    require(x.is_float, "sampling {} is not supported", x.dtype)
    options = {"mode": mode.removeprefix("bi"), "align_corners": bool(align_corners)}
    return b.emit("grid_sample", x.dtype, x=x, grid=grid, padding=padding_mode, **options)


def AffineGrid(b: Builder, theta: Term, size: Sizes, *, align_corners: int = 0) -> Term:
    batch, _, *extents = size
    rank = len(extents)
    require(theta.rank == 3 and rank in (2, 3), "theta {} does not fit the size {}", theta, size)
    theta = b.reshape(theta, (batch, *[1] * rank, rank, rank + 1))
    total = of(b.pick(theta, rank + 2, rank))
    for axis, extent in enumerate(extents):
        index, count = (b.cast(n, theta.real_dtype) for n in (b.positions(extent), b.known(extent)))
        span = apply("maximum", count - 1, 1) if align_corners else count
        coordinate = b.compute((b.along(index, axis, rank + 1) * 2 + 1 - count) / span)
        total += b.pick(theta, rank + 2, rank - 1 - axis) * coordinate
    return b.compute(total, theta.dtype)


def RoiAlign(
    b: Builder,
    x: Term,
    rois: Term,
    batch_indices: Term,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Term:
    return b.emit(
        "roi_align",
        x.dtype,
        x=x,
        boxes=rois,
        images=batch_indices,
        bins=[output_height, output_width],
        samples=max(sampling_ratio, 0),
        scale=spatial_scale,
        half_pixel=b.opset >= 16 and coordinate_transformation_mode == "half_pixel",
        maximum=mode == "max",
    )

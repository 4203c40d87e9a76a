"""resize, with the meanings of ONNX's Resize."""

from __future__ import annotations

import math
import struct
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes, windows
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.sizes import Size
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import (
    cast,
)
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.lowering.formula import evaluate
from kernelserve.lowering.slots import Slot

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_LONGEST = (1 << 31) - 1  # the kernel's positions are int32
_HALF = Fraction(1, 2)


class _Stretch(NamedTuple):
    """What happens to one axis. The scale is `numerator / denominator`."""

    axis: int
    size: Any  # these may be symbolic until a plan is built
    out: Any
    numerator: Any
    denominator: Any


def _stretches(ctx: AnyArguments) -> list[_Stretch]:
    x, scales = ctx["x"], ctx.attr("scales")
    if (scales is None) == (ctx.attr("sizes") is None):
        raise invalid_attribute("give either sizes or scales")
    axes = list(range(2, x.rank)) if ctx.attr("axes") is None else ctx.axes("axes", x)
    if ctx.attr("channels_last") and x.rank > 2:
        axes = [(0, x.rank - 1, *range(1, x.rank - 1))[axis] for axis in axes]

    name, given = ("sizes", ctx.attr("sizes")) if scales is None else ("scales", scales)
    values: list[Any] = [given] * len(axes) if isinstance(given, float) else list(given)
    if len(values) != len(axes) or any(v <= 0 if scales else sizes.exceeds(-v, 0) for v in values):
        raise invalid_attribute(
            f"{name} must be {len(axes)} positive numbers, one for each resized axis of x {x}, "
            f"but is {values}"
        )
    stretches = [
        _by_scale(axis, x.shape[axis], value)
        if name == "scales"
        else _to_size(axis, x.shape[axis], value)
        for axis, value in zip(axes, values, strict=True)
    ]
    if any(each.size == 0 and sizes.differ(each.out, 0) for each in stretches):
        raise mismatch(f"x {x} is empty, and cannot be resized to {values}")
    if scales is None and ctx.attr("keep_aspect_ratio_policy") != "stretch":
        stretches = _in_proportion(stretches, ctx.attr("keep_aspect_ratio_policy"))
    return stretches


def _infer(ctx: InferenceContext) -> Types:
    outs = {each.axis: each.out for each in _stretches(ctx)}
    shape = tuple(outs.get(axis, size) for axis, size in enumerate(ctx["x"].shape))
    dtype = ctx.moved_dtype() if ctx.attr("mode") == "nearest" else ctx.dtype()
    return {"out": TensorType(dtype, shape)}


def _to_size(axis: int, size: Size, out: Size) -> _Stretch:
    return _Stretch(axis, size, out, out, size)


def _by_scale(axis: int, size: Size, scale: float) -> _Stretch:
    """A float32 stands for the simple fraction that rounds to it, so that 0.7 of 10 is 7."""
    ratio = Fraction(scale).limit_denominator(4096)
    if struct.pack("f", ratio) != struct.pack("f", scale):
        ratio = Fraction(scale)
    numerator, denominator = ratio.as_integer_ratio()
    return _Stretch(axis, size, size * numerator // denominator, numerator, denominator)


def _in_proportion(stretches: list[_Stretch], policy: str) -> list[_Stretch]:
    """All the axes at one scale. Choosing it compares sizes, so it waits for them."""
    is_least, pairs = policy == "not_larger", [n for s in stretches for n in (s.out, s.size)]
    top, bottom = (sizes.deferred(_common_scale, part, is_least, *pairs) for part in (0, 1))
    return [
        _Stretch(axis, size, (2 * size * top + bottom) // (2 * bottom), top, bottom)
        for axis, size, *_ in stretches
    ]


def _common_scale(part: int, is_least: bool, *pairs: int) -> int:
    """Its numerator or its denominator, given each axis's wanted size and then its present one."""
    ratios = [
        Fraction(out, size) for out, size in zip(pairs[::2], pairs[1::2], strict=True) if size
    ]
    return (min if is_least else max)(ratios, default=_HALF).as_integer_ratio()[part]


def _coordinates(mode: str, stretch: _Stretch) -> tuple[Fraction, Fraction]:
    """Output i lies at i * step + start of the input."""
    step = Fraction(stretch.denominator, stretch.numerator)
    match mode:
        case "align_corners":
            return Fraction(stretch.size - 1, max(stretch.out - 1, 1)), Fraction(0)
        case "asymmetric":
            return step, Fraction(0)
        case "pytorch_half_pixel" if stretch.out == 1:
            return step, Fraction(0)
        case "half_pixel_symmetric":
            return step, (stretch.size - stretch.out * step + step - 1) / 2
        case "tf_half_pixel_for_nn":
            return step, step / 2
        case _:
            return step, (step - 1) / 2


def _placement(ctx: LoweringContext, stretch: _Stretch) -> tuple[int, int, int]:
    """Output i is at (i * step + start) / divisor, whose floor is the pixel that is nearest."""
    step, start = _coordinates(ctx.attr("coordinate_transformation_mode"), stretch)
    divisor = 2 * math.lcm(step.denominator, start.denominator)
    shifts = {
        "round_prefer_floor": divisor // 2 - 1,
        "round_prefer_ceil": divisor // 2,
        "floor": 0,
        "ceil": divisor - 1,
    }
    shift = shifts[ctx.attr("nearest_mode")] if ctx.attr("mode") == "nearest" else 0
    return int(step * divisor), int(start * divisor) + shift, divisor


def _resize_axis(ctx: LoweringContext, x: Slot, stretch: _Stretch) -> Slot:
    taps, (step, start, divisor) = _TAPS[ctx.attr("mode")], _placement(ctx, stretch)
    axis, size, out_size, *_ = stretch
    if size == out_size and step == divisor and 0 <= start < (divisor if taps == 1 else 1):
        return x
    if size > _LONGEST:
        raise ServiceError(
            "too_large", f"a resized axis may have {_LONGEST:,} elements, but x is {x}"
        )
    x = x if taps == 1 else cast(ctx.builder, x, "float32")
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    out = ctx.builder.new(x.dtype, (*before, out_size, *after))
    sampling = (
        step,
        start,
        divisor,
        taps,
        ctx.attr("cubic_coeff_a"),
        ctx.attr("exclude_outside"),
    )
    build = partial(
        _native.resize, math.prod(before), size, math.prod(after), out_size, sampling, x.dtype
    )
    ctx.builder.emit(build, [x], [out], work=(out.size + 16 * out_size) * taps * ELEMENT_WORK)
    return out


def _lower(ctx: LoweringContext) -> None:
    builder, x, (dtype, shape) = ctx.builder, ctx["x"], ctx.form()
    if 0 in shape:
        ctx.give(builder.new(dtype, shape))
        return
    # The last axis is the slowest to resize, so it has its turn when the tensor is smallest.
    order = sorted(_stretches(ctx), key=lambda s: s.axis if s.out < s.size else 2 * x.rank - s.axis)
    for stretch in order:
        x = _resize_axis(ctx, x, stretch)
    ctx.give(x if ctx.attr("mode") == "nearest" else evaluate(builder, x, shape, dtype))


def _choice(name: str, doc: str, *choices: str) -> Attr:
    return Attr(name, "choice", choices[0], doc, choices=choices)


OPERATORS = (
    Operator(
        name="resize",
        doc="Samples `x` on a finer or coarser grid, as ONNX's `Resize` does without `antialias`.",
        inputs=(Input("x", "Any tensor; usually `[batch, channels, ...]`"),),
        attrs=(
            Attr("sizes", "dims", None, "The new size of each of `axes`"),
            Attr("scales", "scale", None, "Or what they are multiplied by, rounding down"),
            Attr("axes", "axes", None, "Counted with the channels first. By default, all but two"),
            _choice("mode", "How samples are made", *_TAPS),
            _choice(
                "coordinate_transformation_mode",
                "Where the samples lie",
                "half_pixel",
                "half_pixel_symmetric",
                "pytorch_half_pixel",
                "align_corners",
                "asymmetric",
                "tf_half_pixel_for_nn",
            ),
            _choice(
                "nearest_mode",
                "Which pixel is the nearest",
                "round_prefer_floor",
                "round_prefer_ceil",
                "floor",
                "ceil",
            ),
            _choice(
                "keep_aspect_ratio_policy",
                "Whether `sizes` only bound a result that keeps its proportions",
                "stretch",
                "not_larger",
                "not_smaller",
            ),
            Attr("cubic_coeff_a", "number", -0.75, "The parameter of the cubic kernel"),
            Attr("exclude_outside", "flag", False, "Give no weight to what lies past the edge"),
            windows.CHANNELS_LAST,
        ),
        outputs=(Output("out", "`x` with the new sizes"),),
        infer=_infer,
        lower=_lower,
        private=True,
    ),
)

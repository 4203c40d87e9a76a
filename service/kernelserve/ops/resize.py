"""resize, with the meanings of ONNX's Resize."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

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

CoordinateMode = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
NearestMode = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
AspectPolicy = Literal["stretch", "not_larger", "not_smaller"]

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
    if ctx.attr("mode") != "nearest":
        ctx.refuse_float64(f"{ctx.attr('mode')} resizing")
    dtype = ctx.moved_dtype() if ctx.attr("mode") == "nearest" else ctx.dtype()
    return {"out": TensorType(dtype, shape)}


def _to_size(axis: int, size: Size, out: Size) -> _Stretch:
    return _Stretch(axis, size, out, out, size)


def _by_scale(axis: int, size: Size, scale: float) -> _Stretch:
    """For placing the samples, a float32 stands for the simple fraction that rounds to it."""
    exact = Fraction(float(np.float32(scale)))
    ratio = exact.limit_denominator(4096)
    numerator, denominator = (
        ratio if np.float32(float(ratio)) == float(exact) else exact
    ).as_integer_ratio()
    if 1 in exact.as_integer_ratio():  # float32 loses nothing, so later steps may know the size
        out = size * numerator // denominator
    else:
        out = sizes.deferred(_scaled_length, size, *exact.as_integer_ratio())
    return _Stretch(axis, size, out, numerator, denominator)


def _product(size: int, numerator: int, denominator: int) -> float:
    """ONNX Runtime works out a length in float32, and exporters choose their scales to suit."""
    return float(np.float32(size) * np.float32(numerator / denominator))


def _scaled_length(size: int, numerator: int, denominator: int) -> int:
    return int(_product(size, numerator, denominator))


def _nearest_length(size: int, numerator: int, denominator: int) -> int:
    return int(_product(size, numerator, denominator) + 0.5)


def _in_proportion(stretches: list[_Stretch], policy: str) -> list[_Stretch]:
    """All the axes at one scale. Choosing it compares sizes, so it waits for them."""
    is_least, pairs = policy == "not_larger", [n for s in stretches for n in (s.out, s.size)]
    top, bottom = (sizes.deferred(_common_scale, part, is_least, *pairs) for part in (0, 1))
    return [
        _Stretch(axis, size, sizes.deferred(_nearest_length, size, top, bottom), top, bottom)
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


def _changes(ctx: LoweringContext, stretch: _Stretch) -> bool:
    step, start, divisor = _placement(ctx, stretch)
    stays = 0 <= start < (divisor if ctx.attr("mode") == "nearest" else 1)
    return not (stretch.size == stretch.out and step == divisor and stays)


def _resize(ctx: LoweringContext, x: Slot, *stretches: _Stretch) -> Slot:
    """Along one axis, or two that are neighbours."""
    if any(each.size > _LONGEST for each in stretches):
        raise ServiceError(
            "too_large", f"a resized axis may have {_LONGEST:,} elements, but x is {x}"
        )
    taps = _TAPS[ctx.attr("mode")]
    x = x if taps == 1 else cast(ctx.builder, x, "float32")
    before, after = x.shape[: stretches[0].axis], x.shape[stretches[-1].axis + 1 :]
    outs = [each.out for each in stretches]
    out = ctx.builder.new(x.dtype, (*before, *outs, *after))
    kernel = taps, ctx.attr("cubic_coeff_a"), ctx.attr("exclude_outside")
    axes = tuple((each.size, each.out, (*_placement(ctx, each), *kernel)) for each in stretches)
    build = partial(_native.resize, math.prod(before), axes, math.prod(after), x.dtype)
    work = (len(axes) * out.size + 16 * sum(outs)) * taps * ELEMENT_WORK
    ctx.builder.emit(build, [x], [out], work=work)
    return out


def _lower(ctx: LoweringContext) -> None:
    builder, x, (dtype, shape) = ctx.builder, ctx["x"], ctx.form()
    if 0 in shape:
        ctx.give(builder.new(dtype, shape))
        return
    # The last axis is the slowest to resize, so it has its turn when the tensor is smallest.
    order = sorted(_stretches(ctx), key=lambda s: s.axis if s.out < s.size else 2 * x.rank - s.axis)
    order = [stretch for stretch in order if _changes(ctx, stretch)]
    while order:
        # The kernel for two axes takes the later one first.
        count = 2 if len(order) > 1 and order[1].axis == order[0].axis - 1 else 1
        x = _resize(ctx, x, *reversed(order[:count]))
        del order[:count]
    ctx.give(x if ctx.attr("mode") == "nearest" else evaluate(builder, x, shape, dtype))


def _choice(name: str, doc: str, literal: object) -> Attr:
    return Attr(name, "choice", get_args(literal)[0], doc, choices=get_args(literal))


OPERATORS = (
    Operator(
        name="resize",
        doc="Samples `x` on a finer or coarser grid, as ONNX's `Resize` does without `antialias`.",
        inputs=(Input("x", "Any tensor; usually `[batch, channels, ...]`"),),
        attrs=(
            Attr("sizes", "dims", None, "The new size of each of `axes`"),
            Attr("scales", "scale", None, "Or what they are multiplied by, rounding down"),
            Attr("axes", "axes", None, "Counted with the channels first. By default, all but two"),
            _choice("mode", "How samples are made", Literal["nearest", "linear", "cubic"]),
            _choice("coordinate_transformation_mode", "Where the samples lie", CoordinateMode),
            _choice("nearest_mode", "Which pixel is the nearest", NearestMode),
            _choice(
                "keep_aspect_ratio_policy", "Whether `sizes` only bound the result", AspectPolicy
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

"""Convolution, pooling and resizing."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from kernelserve.ir.formula import apply
from kernelserve.ir.sizes import NeedsSizes, Size, product
from kernelserve.ops.resize import AspectPolicy, CoordinateMode, NearestMode

from ..builder import Builder, is_concrete
from ..errors import invalid, require
from ..terms import Floats, Sizes, Term

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]
_PADDINGS = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


class Window(TypedDict, total=False):
    auto_pad: AutoPad
    dilations: list[int]
    kernel_shape: list[int]
    pads: list[int]
    strides: list[int]


class Grouped(Window, total=False):
    group: int


def _sliding(x: Term, window: Window) -> dict[str, Any]:
    """The attributes as we name them, but for the window's size."""
    count = x.rank - 2
    for name, given in window.items():
        wanted = 2 * count if name == "pads" else count
        if isinstance(given, list) and len(given) != wanted:
            raise invalid(f"{name} must have {wanted} entries for {x}, but is {given}")

    def unless_all(default: int, given: list[int]) -> list[int] | None:
        return given if set(given) - {default} else None

    padding = _PADDINGS.get(window.get("auto_pad", ""))
    return {
        "stride": unless_all(1, window.get("strides", [])),
        "dilation": unless_all(1, window.get("dilations", [])),
        "padding": padding or unless_all(0, window.get("pads", [])),
    }


def convolution(x: Term, weight: Term, window: Grouped) -> dict[str, Any]:
    if not is_concrete(weight.shape):
        raise NeedsSizes
    kernel = tuple(window.get("kernel_shape", weight.shape[2:]))
    require(
        kernel == weight.shape[2:], "kernel_shape is {}, but the weight {}", list(kernel), weight
    )
    return {"x": x, "weight": weight, "groups": window.get("group"), **_sliding(x, window)}


def Conv(
    b: Builder, x: Term, weight: Term, bias: Term | None = None, **window: Unpack[Grouped]
) -> Term:
    """1 to 3 spatial dimensions."""
    out = b.emit("conv", x.dtype, bias=bias, **convolution(x, weight, window))
    for size in out.shape[2:]:  # the window has to fit at least once
        b.assume_natural(size - 1)
    return out


def ConvTranspose(
    b: Builder,
    x: Term,
    weight: Term,
    bias: Term | None = None,
    *,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **window: Unpack[Grouped],
) -> Term:
    """1 to 3 spatial dimensions."""
    arguments = convolution(x, weight, window)
    if output_shape:  # it decides the padding, of which any odd one comes first unless SAME_UPPER
        arguments["output_size"] = output_shape[2 - x.rank :]
        arguments["padding"] = "same" if arguments["padding"] == "same" else "same_lower"
    return b.emit("conv_transpose", x.dtype, bias=bias, output_padding=output_padding, **arguments)


def _pooling(x: Term, ceil_mode: int, window: Window) -> dict[str, Any]:
    arguments = {"x": x, "kernel_size": window["kernel_shape"], **_sliding(x, window)}
    return arguments | {"stride": arguments["stride"] or [1], "ceil_mode": bool(ceil_mode)}


def MaxPool(
    b: Builder,
    x: Term,
    *,
    ceil_mode: int = 0,
    storage_order: Literal[0, 1] = 0,
    **window: Unpack[Window],
) -> list[Term]:
    """1 to 3 spatial dimensions. No indices of float64."""
    arguments = _pooling(x, ceil_mode, window)
    if b.wants(1):
        arguments["index_order"] = "column_major" if storage_order else "row_major"
    return b.emit_all("max_pool", ["out", "indices"][: len(b.outputs)], x.dtype, **arguments)


def AveragePool(
    b: Builder, x: Term, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Unpack[Window]
) -> Term:
    """1 to 3 spatial dimensions. Not `ceil_mode`, `count_include_pad` and `dilations` at once."""
    arguments = _pooling(x, ceil_mode, window)
    # Here ONNX's reference counts what overhangs the padding, and ONNX Runtime does not.
    is_ambiguous = ceil_mode and count_include_pad and arguments["dilation"]
    require(not is_ambiguous, "ceil_mode with count_include_pad and dilations is not supported")
    return b.emit("avg_pool", x.dtype, **arguments, count_include_pad=bool(count_include_pad))


def GlobalAveragePool(b: Builder, x: Term) -> Term:
    """1 to 3 spatial dimensions."""
    return b.emit("avg_pool", x.dtype, x=x)


def GlobalMaxPool(b: Builder, x: Term) -> Term:
    """1 to 3 spatial dimensions."""
    return b.emit("max_pool", x.dtype, x=x)


def _p_norm(b: Builder, x: Term, p: int, count: Size, **pooling: Any) -> Term:
    """Of each window, which has `count` elements with its padding."""
    require(p > 0, "its p must be positive, but is {}", p)
    powers = b.compute(x * x if p == 2 else apply("pow", apply("abs", x), p), x.real_dtype)
    mean = b.emit("avg_pool", powers.dtype, x=powers, **pooling)
    total = apply("keep", mean, mean) * b.cast(b.known(count), mean.dtype)  # no slope at 0
    return b.compute(apply("sqrt", total) if p == 2 else apply("pow", total, 1 / p), x.dtype)


def LpPool(
    b: Builder, x: Term, *, ceil_mode: int = 0, p: int = 2, **window: Unpack[Window]
) -> Term:
    """1 to 3 spatial dimensions."""
    arguments, kernel = _pooling(x, 0, window), window["kernel_shape"]
    if ceil_mode and not isinstance(arguments["padding"], str):
        # The overhang becomes padding, so that every mean has the same divisor.
        rank, ones = len(kernel), [1] * len(kernel)
        pads = arguments["padding"] = list(window.get("pads", [0] * 2 * rank))
        steps = zip(kernel, window.get("strides", ones), window.get("dilations", ones), strict=True)
        for after, (size, stride, dilation) in enumerate(steps, rank):
            pads[after] = min(pads[after] + stride - 1, (size - 1) * dilation)
    del arguments["x"]
    return _p_norm(b, x, p, math.prod(kernel), **arguments, count_include_pad=True)


def GlobalLpPool(b: Builder, x: Term, *, p: int = 2) -> Term:
    """1 to 3 spatial dimensions."""
    return _p_norm(b, x, p, product(x.shape[2:]))


def Resize(
    b: Builder,
    x: Term,
    roi: Term | None = None,
    scales: Floats | None = None,
    sizes: Sizes | None = None,
    *,
    antialias: Literal[0] = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: CoordinateMode = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    keep_aspect_ratio_policy: AspectPolicy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: NearestMode = "round_prefer_floor",
) -> Term:
    """No `antialias` or `tf_crop_and_resize`. Integers and float64 only by `nearest`."""
    require(bool(scales) != bool(sizes), "it needs either scales or sizes")
    require(all(0 < each < math.inf for each in scales or ()), f"it cannot scale by {scales}")
    require(math.isfinite(cubic_coeff_a), "cubic_coeff_a must be finite")
    resized = range(x.rank) if axes is None else x.axes(axes)
    given: dict[int, Any] = dict(zip(resized, scales or sizes or (), strict=True))
    if (
        keep_aspect_ratio_policy == "stretch"
        and coordinate_transformation_mode != "tf_half_pixel_for_nn"
    ):
        given = {a: each for a, each in given.items() if each != (1 if scales else x.shape[a])}
    elif keep_aspect_ratio_policy != "stretch" and not is_concrete([*x.shape, *given.values()]):
        raise NeedsSizes
    if not given:
        return x
    out = b.emit(
        "resize",
        x.dtype if x.is_float or mode == "nearest" else "float32",
        x=x,
        axes=list(given),
        mode=mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode=nearest_mode,
        keep_aspect_ratio_policy=keep_aspect_ratio_policy,
        cubic_coeff_a=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        **{"scales" if scales else "sizes": list(given.values())},
    )
    require(out.dtype == x.dtype, f"{mode} resizing of {x.dtype} is not supported")
    return out


def Upsample(
    b: Builder, x: Term, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Term:
    # This is also Resize in opset 10, which rounds the other way where it shrinks.
    resize = partial(Resize, b, mode=mode, coordinate_transformation_mode="asymmetric")
    x = resize(x, scales=[min(each, 1) for each in scales], nearest_mode="ceil")
    return resize(x, scales=[max(each, 1) for each in scales], nearest_mode="floor")

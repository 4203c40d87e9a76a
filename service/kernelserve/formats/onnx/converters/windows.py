"""Convolution, pooling and resizing."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from ..builder import Builder, is_concrete
from ..errors import NeedsSizes, invalid, require
from ..terms import Floats, Sizes, Term

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]
_PADDINGS = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


class Window(TypedDict, total=False):
    auto_pad: AutoPad
    dilations: list[int]
    kernel_shape: list[int]
    pads: list[int]
    strides: list[int]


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


def convolution(x: Term, weight: Term, group: int, window: Window) -> dict[str, Any]:
    if not is_concrete(weight.shape):
        raise NeedsSizes
    kernel = tuple(window.get("kernel_shape", weight.shape[2:]))
    require(kernel == weight.shape[2:], f"kernel_shape is {list(kernel)}, but the weight {weight}")
    return {"x": x, "weight": weight, "groups": group, **_sliding(x, window)}


def Conv(
    b: Builder,
    x: Term,
    weight: Term,
    bias: Term | None = None,
    *,
    group: int = 1,
    **window: Unpack[Window],
) -> Term:
    """1 to 3 spatial dimensions."""
    out = b.emit("conv", x.dtype, bias=bias, **convolution(x, weight, group, window))
    for size in out.shape[2:]:  # the window has to fit at least once
        b.assume_natural(size - 1)
    return out


def ConvTranspose(
    b: Builder,
    x: Term,
    weight: Term,
    bias: Term | None = None,
    *,
    group: int = 1,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **window: Unpack[Window],
) -> Term:
    """1 to 3 spatial dimensions."""
    arguments = convolution(x, weight, group, window)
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
    """1 to 3 spatial dimensions."""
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


def Resize(
    b: Builder,
    x: Term,
    roi: Term | None = None,
    scales: Floats | None = None,
    sizes: Sizes | None = None,
    *,
    antialias: Literal[0] = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
) -> Term:
    """No `antialias` or `tf_crop_and_resize`. Integers only by `nearest`."""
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

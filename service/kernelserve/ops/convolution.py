"""conv and conv_transpose, and the conv that does part of a squeeze-and-excite."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import shapes, sizes, windows
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.formula import apply, of
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.sizes import Size
from kernelserve.ir.types import TensorType
from kernelserve.ir.windows import Axis, Images, Window, per_axis
from kernelserve.lowering import exact_windows
from kernelserve.lowering.blocks import (
    cast,
    from_channels_last,
    sum_axes,
    to_channels_last,
)
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.lowering.formula import evaluate
from kernelserve.lowering.slots import Slot
from kernelserve.lowering.tracing import TracedSize

from .quantization import BYTE_DTYPES, PRECISION, real, scale_attrs
from .unary import ACTIVATION

# How many products one sum may have. 255 * 255 * the first only just fits an int32, and oneDNN
# counts the bytes of a block of patches in 32 bits.
_DEEPEST_INTEGER = 1 << 15
_DEEPEST = 1 << 20
_X_AND_WEIGHT_TERMS = ("x_scale", "x_zero_point", "weight_scale", "weight_zero_point")


class _Convolution(NamedTuple):
    x: Images[Any]
    out: Images[Any]
    groups: int
    window: Window


class _Epilogue(NamedTuple):
    """As native/kernels/conv/windows.h has it."""

    function: str = "identity"
    activation: str = "clip"
    low: float = -math.inf
    high: float = math.inf
    is_relu: bool = False
    residual_first: bool = False
    residual: str = "float32"
    out: str = "float32"


def _convolution(ctx: AnyArguments, *, transposed: bool) -> _Convolution:
    x, weight, groups = windows.images_of(ctx), ctx["weight"], ctx.attr("groups")
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    slide = windows.spreading if transposed else windows.sliding
    window = slide(ctx, x.sizes, weight.shape[2:], per_axis(ctx, "stride", len(x.sizes)))
    return _Convolution(x, x._replace(channels=channels, sizes=window.out), groups, window)


def _infer(ctx: InferenceContext, *, transposed: bool) -> Types:
    x, weight, groups = windows.images_of(ctx), ctx["weight"], ctx.attr("groups")
    if groups < 1 or sizes.differ(x.channels // groups * groups, x.channels):
        raise invalid_attribute(
            f"groups must be positive and divide the {x.channels} channels of x {ctx['x']}, "
            f"but is {groups}"
        )
    _check_weight(ctx, x, groups, transposed=transposed)
    _, out, _, window = _convolution(ctx, transposed=transposed)

    if ctx.get("bias"):
        ctx.shaped("bias", (out.channels,), "(one for each output channel) for", "weight")
    if ctx.get("residual"):
        ctx.shaped("residual", out.shape, "like the result for", "x", "weight")
    for name in ("clip_min", "clip_max"):
        if ctx.attr(name) is not None and ctx.attr("activation") != "clip":
            raise invalid_attribute(f'{name} needs activation="clip"')
    for name in ("weight_scale", "weight_zero_point", "gain", "offset"):
        ctx.per_column(name, out.channels)

    depth = x.channels // groups * (1 if transposed else window.taps)
    deepest = _DEEPEST_INTEGER if not transposed and _is_integer(ctx) else _DEEPEST
    if sizes.exceeds(depth, deepest):
        raise ServiceError(
            "too_large",
            f"each result would be a sum of {depth:,} products with {weight.dtype} weight "
            f"{weight}, and the limit is {deepest:,}",
        )
    return {"out": TensorType(ctx.dtype(), out.shape)}


def _infer_squeeze_excite(ctx: InferenceContext) -> Types:
    mean = TensorType("float32", _one_pixel(_convolution(ctx, transposed=False).out))
    return {**_infer(ctx, transposed=False), "mean": mean}


def _one_pixel(images: Images[Any]) -> tuple[Any, ...]:
    return images._replace(sizes=(1,) * len(images.sizes)).shape


def _check_weight(ctx: InferenceContext, x: Images[Size], groups: int, *, transposed: bool) -> None:
    weight, inputs = ctx["weight"], x.channels // groups
    kernel = ", ".join(("kD", "kH", "kW")[-len(x.sizes) :])
    if transposed:
        layout = f"[in, out / groups, {kernel}] with in = {x.channels}"
        fits = not shapes.differ(weight.shape[:1], (x.channels,))
    else:
        layout = f"[out, in / groups, {kernel}] with in / groups = {inputs}"
        fits = not shapes.differ(weight.shape[1:2], (inputs,))
    if weight.rank != ctx["x"].rank or not fits:
        message = f"weight must be {layout} to match x {ctx['x']}, but is {weight}"
    elif 0 in weight.shape[2:]:
        message = f"weight {weight} must have a window of at least one element"
    elif sizes.differ(weight.shape[0] // groups * groups, weight.shape[0]):
        message = (
            f"weight {weight} has {weight.shape[0]} outputs, which {groups} groups cannot share"
        )
    else:
        return
    raise mismatch(message)


def _is_integer(ctx: AnyArguments) -> bool:
    return {ctx["x"].dtype, ctx["weight"].dtype} <= BYTE_DTYPES


def _wants_exact(ctx: LoweringContext) -> bool:
    return ctx.is_float64 or (ctx.is_exact and ctx.attr("activation") in (None, "relu"))


def _epilogue(ctx: LoweringContext, dtype: str) -> _Epilogue:
    residual = ctx.get("residual")
    plain = _Epilogue(
        residual_first=bool(residual and ctx.attr("residual_first")),
        residual=residual.dtype if residual else "float32",
        out=dtype,
    )
    match ctx.attr("activation"):
        case None:
            return plain
        case "relu":
            return plain._replace(low=0, is_relu=True)
        case "hard_swish" | "swish" as activation:
            return plain._replace(activation=activation)
        case "clip":
            low, high = ctx.attr("clip_min"), ctx.attr("clip_max")
            return plain._replace(
                low=plain.low if low is None else low, high=plain.high if high is None else high
            )
        case function:
            return plain._replace(function=function)


def _addends(ctx: LoweringContext, conv: _Convolution) -> list[Slot | None]:
    residual = ctx.get("residual")
    return [
        ctx.floats("bias"),
        residual and to_channels_last(ctx.builder, residual, conv.x.channels_last),
    ]


def _emit_products(
    ctx: LoweringContext,
    conv: _Convolution,
    inputs: list[Slot | None],
    out: Slot,
    epilogue: _Epilogue,
    mean: Slot | None = None,
) -> None:
    """A convolution, or the first half of a transposed one: each pixel times every tap."""
    x, weight = inputs[:2]
    assert x and weight
    transposed = conv.window.transposed
    axes = tuple(Axis(size, size) for size in conv.x.sizes) if transposed else conv.window.placed()
    build = partial(
        _native.convolution,
        images=conv.x.batch,
        groups=conv.groups,
        inputs=conv.x.channels // conv.groups,
        outputs=out.shape[-1] // conv.groups,
        window=axes,
        x=x.dtype,
        weight=weight.dtype,
        transposed_taps=conv.window.taps if transposed else 0,
        precision=ctx.attr("precision"),
        size_varies=any(type(size) is TracedSize for size in conv.x.sizes),
        averages=mean is not None,
        is_gated="gate" in ctx.inputs,
        epilogue=epilogue,
    )
    # A group of few channels takes as long as one that fills a vector; depthwise, a quarter.
    is_depthwise = conv.x.channels == out.shape[-1] == conv.groups
    width = max(out.shape[-1], (4 if is_depthwise else 16) * conv.groups)
    products = out.size // out.shape[-1] * width * (weight.size // out.shape[-1])
    work = 2 * products + (x.size + weight.size) * ELEMENT_WORK
    ctx.builder.emit(build, inputs, [out, mean] if mean else [out], work=work)


def _emit_overlap_add(
    ctx: LoweringContext,
    conv: _Convolution,
    inputs: list[Slot | None],
    out: Slot,
    epilogue: _Epilogue,
) -> None:
    """With no products among the inputs, this is the epilogue of sums that are all zero."""
    products = inputs[0]
    axes = conv.window.placed() if products else tuple(Axis(0, size) for size in conv.out.sizes)
    channels = conv.out.channels
    groups = conv.groups if products else 1
    build = partial(_native.overlap_add, conv.x.batch, groups, channels // groups, axes, epilogue)
    work = products.size + out.size // channels * conv.window.taps if products else 0
    if not products:
        inputs = [ctx["x"], *inputs[1:]]
    ctx.builder.emit(build, inputs, [out], work=work * ELEMENT_WORK)


def _real_operands(ctx: LoweringContext) -> tuple[Slot, Slot]:
    """x and the weight of a float convolution, with any scales and zero points applied."""
    builder, x, weight = ctx.builder, ctx["x"], ctx["weight"]
    if not (value := real(ctx, "x", x)).plain:
        x = evaluate(builder, value, x.shape, "float32")
    value, ones = of(weight), (1,) * (weight.rank - 1)
    if zero_point := ctx.runtime("weight_zero_point"):
        value -= zero_point.view((zero_point.size, *ones))
    if scale := ctx.runtime("weight_scale"):
        value *= scale.view((scale.size, *ones))
    return x, weight if value.plain else evaluate(builder, value, weight.shape, "float32")


def _lower_exact(ctx: LoweringContext, conv: _Convolution) -> None:
    builder, last = ctx.builder, conv.x.channels_last
    x, shape = (
        to_channels_last(builder, ctx.operand("x"), last),
        conv.out._replace(channels_last=True).shape,
    )
    value = of(
        exact_windows.convolve(builder, x, ctx["weight"], conv.window, conv.groups).view(shape)
    )
    if bias := ctx.get("bias"):
        value += bias
    residual = ctx.get("residual") and to_channels_last(builder, ctx["residual"], last)
    before, after = (residual, None) if ctx.attr("residual_first") else (None, residual)
    value = apply(ctx.attr("activation"), value + before if before else value)
    if gain := ctx.get("gain"):
        value = value * gain + ctx["offset"]
    out = evaluate(builder, value + after if after else value, shape, ctx.dtype(), exact=True)
    ctx.give(from_channels_last(builder, out, last))


def _gate(ctx: LoweringContext, conv: _Convolution) -> Slot | None:
    """With a row for each image, even if they share one."""
    gate = ctx.get("gate")
    if not gate or gate.size == conv.x.batch * conv.x.channels:
        return gate
    return evaluate(ctx.builder, of(gate), _one_pixel(conv.x), "float32")


def _lower_conv(ctx: LoweringContext) -> None:
    builder, conv = ctx.builder, _convolution(ctx, transposed=False)
    x, weight, dtype = ctx["x"], ctx["weight"], ctx.dtype()
    # The kernel keeps all the digits of plain sums of bytes, but only as int32.
    is_plain = _is_integer(ctx) and not ctx.attr("activation")
    is_plain &= ctx.inputs.keys() <= {"x", "weight", "x_zero_point", "weight_zero_point"}
    if not is_plain and _wants_exact(ctx):
        return _lower_exact(ctx, conv)
    terms: list[Slot | None] = [None] * len(_X_AND_WEIGHT_TERMS)
    if _is_integer(ctx):
        terms = [ctx.runtime(name, "float32") for name in _X_AND_WEIGHT_TERMS]
    else:
        x, weight = _real_operands(ctx)
    terms += [ctx.runtime("out_scale"), ctx.runtime("out_zero_point")]
    rest = [*_addends(ctx, conv), *terms, ctx.get("gain"), ctx.get("offset"), _gate(ctx, conv)]

    stored = "int32" if is_plain and dtype in ("int64", "float64") else dtype
    out = builder.new(stored, conv.out._replace(channels_last=True).shape)
    mean = builder.new("float32", _one_pixel(conv.out)) if ctx.wants("mean") else None
    if out.size and x.size:
        x = to_channels_last(builder, x, conv.x.channels_last)
        _emit_products(ctx, conv, [x, weight, *rest], out, _epilogue(ctx, stored), mean)
    else:
        if out.size:
            _emit_overlap_add(ctx, conv, [None, None, *rest], out, _epilogue(ctx, stored))
        if mean:
            total = sum_axes(builder, out, range(1, out.rank - 1))
            mean = evaluate(builder, of(total) / math.prod(conv.out.sizes), mean.shape, "float32")
    if mean:
        ctx.give(mean, "mean")
    return ctx.give(from_channels_last(builder, out, conv.x.channels_last))


def _transposes_directly(ctx: LoweringContext, conv: _Convolution) -> bool:
    """Whether oneDNN's deconvolution runs it. That generates code for each size of image."""
    is_float32 = {ctx["x"].dtype, ctx["weight"].dtype, ctx.attr("precision")} == {"float32"}
    layer = conv.x.channels, conv.out.channels
    is_fixed = all(
        type(size) is not TracedSize for size in (*layer, *conv.x.sizes, *conv.out.sizes)
    )
    if not (is_float32 and is_fixed and conv.groups == 1):
        return False
    return _native.transposes_directly(*layer, conv.window.placed())


def _lower_conv_transpose(ctx: LoweringContext) -> None:
    builder, conv = ctx.builder, _convolution(ctx, transposed=True)
    if _wants_exact(ctx):
        return _lower_exact(ctx, conv)
    out = builder.new(ctx.dtype(), conv.out._replace(channels_last=True).shape)
    products = None
    if out.size and ctx["x"].size:
        x = to_channels_last(builder, ctx["x"], conv.x.channels_last)
        if _transposes_directly(ctx, conv):
            layer = conv.x.batch, conv.x.channels, conv.out.channels, conv.window.placed()
            builder.emit(
                partial(_native.transposed_convolution, *layer, _epilogue(ctx, out.dtype)),
                [x, ctx["weight"], *_addends(ctx, conv)],
                [out],
                work=2 * x.size * conv.out.channels * conv.window.taps + out.size * ELEMENT_WORK,
            )
            return ctx.give(from_channels_last(builder, out, conv.x.channels_last))
        x = cast(builder, x, "float32") if _is_integer(ctx) else x
        products = builder.new("float32", (*x.shape[:-1], conv.out.channels * conv.window.taps))
        _emit_products(ctx, conv, [x, ctx["weight"]], products, _Epilogue())
    if out.size:
        inputs = [products, None, *_addends(ctx, conv)]
        _emit_overlap_add(ctx, conv, inputs, out, _epilogue(ctx, out.dtype))
    return ctx.give(from_channels_last(builder, out, conv.x.channels_last))


_private = partial(Attr, private=True)
_ADDENDS = (
    Input("bias", "One for each output channel", optional=True, data=False, weight=True),
    Input("residual", "Shaped like the result", optional=True),
)
_ATTRS = (
    Attr("stride", "axes", 1, "The distance between windows"),
    windows.PADDING,
    windows.DILATION,
    Attr("groups", "int", 1, "How many separate convolutions share out the channels"),
    ACTIVATION,  # a model's graph may also name clip and hard_swish
    _private("clip_min", "number", None, "The lower bound of the activation `clip`"),
    _private("clip_max", "number", None, "Its upper bound"),
    _private("residual_first", "flag", False, "Add `residual` before the activation"),
    windows.CHANNELS_LAST,
    PRECISION,
)
_SCALES = (*scale_attrs("x"), *scale_attrs("weight", per_column=True), *scale_attrs("out"))
_CONV_INPUTS = (windows.X, Input("weight", "`[out, in / groups, ...]`", weight=True), *_ADDENDS)
_CONV_ATTRS = (
    *_ATTRS,
    *(replace(attr, private=True) for attr in _SCALES),
    _private("gain", "scale", 1, "Multiplies each channel after the activation", runtime=True),
    _private("offset", "scale", 0, "Is added after `gain`, and comes with it", runtime=True),
)
_OUT = Output("out", "`[batch, out, ...]`")
_EXAMPLE = {"x": [[[1, 2, 3]]], "weight": [[[1, -1]]]}

OPERATORS = (
    Operator(
        name="conv",
        doc="`activation(convolution(x, weight) + bias) + residual`, as PyTorch's `conv1d` to "
        "`conv3d`.",
        inputs=_CONV_INPUTS,
        attrs=_CONV_ATTRS,
        outputs=(_OUT,),
        infer=partial(_infer, transposed=False),
        lower=_lower_conv,
        integers="computes",
        example={"inputs": _EXAMPLE, "attrs": {"padding": "same"}},
    ),
    Operator(
        name="squeeze_excite_conv",
        doc="A float32 `conv` with its channels last, on either side of a squeeze-and-excite.",
        inputs=(
            *_CONV_INPUTS,
            Input("gate", "Multiplies each pixel of a pointwise layer's `x`", optional=True),
        ),
        attrs=_CONV_ATTRS,
        outputs=(_OUT, Output("mean", "Of the pixels of a depthwise layer's `out`", optional=True)),
        infer=_infer_squeeze_excite,
        lower=_lower_conv,
        private=True,
    ),
    Operator(
        name="conv_transpose",
        doc="The transpose of `conv`, as PyTorch's `conv_transpose1d` to `conv_transpose3d`. "
        "`padding` is taken off the result.",
        inputs=(windows.X, Input("weight", "`[in, out / groups, ...]`", weight=True), *_ADDENDS),
        attrs=(
            *_ATTRS,
            Attr("output_padding", "axes", 0, "Added to the end of each spatial dimension"),
            Attr(
                "output_size",
                "axes",
                None,
                "The result's spatial sizes. The end is cut or extended to fit, or with `same` "
                "or `same_lower` both ends are cut",
                private=True,
            ),
        ),
        outputs=(_OUT,),
        infer=partial(_infer, transposed=True),
        lower=_lower_conv_transpose,
        integers="computes",
        example={"inputs": _EXAMPLE, "attrs": {"stride": 2}},
    ),
)

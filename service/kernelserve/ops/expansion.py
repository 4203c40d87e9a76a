"""Operators that make a larger tensor from a smaller one, exactly for every dtype."""

from __future__ import annotations

from functools import partial
from typing import Any

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import shapes, sizes
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import of
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output, X
from kernelserve.ir.shapes import Shape
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import Placement, broadcast, cast, copy, pad
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import evaluate
from kernelserve.wire import FLOAT_DTYPES

from .index_gradients import picks_vjp


def _check_single(ctx: InferenceContext, name: str) -> None:
    if (x := ctx.get(name)) and sizes.differ(x.size, 1):
        raise mismatch(f"{name} must be one number, but is {x}")


def _pads(ctx: AnyArguments) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """What comes before each axis, and what comes after."""
    pads = ctx.attr("pad")
    every = pads + (0,) * (2 * ctx["x"].rank - len(pads))
    return every[::2][::-1], every[1::2][::-1]


def _infer_pad(ctx: InferenceContext) -> Types:
    x, pads, mode = ctx["x"], list(ctx.attr("pad")), ctx.attr("mode")
    if len(pads) % 2 or len(pads) > 2 * x.rank:
        raise invalid_attribute(
            f"pad must be a pair for each of the last axes of x {x}, but is {pads}"
        )
    if any(isinstance(each, int) and abs(each) >= sizes.LARGEST for each in pads):
        raise ServiceError("too_large", f"pad {pads} is too large to address")
    _check_single(ctx, "value")
    if ctx.get("value") and mode != "constant":
        raise invalid_attribute(f"value needs the mode constant, not {mode}")

    shape = []
    for axis, (size, before, after) in enumerate(zip(x.shape, *_pads(ctx), strict=True)):
        shape.append(before + size + after)
        if sizes.exceeds(-shape[axis], 0):
            raise invalid_attribute(f"pad {pads} crops more than axis {axis} of x {x} has")
        kept = size + sizes.minimum(before, 0) + sizes.minimum(after, 0)
        if mode != "constant" and sizes.exceeds(1 - kept, 0) and sizes.exceeds(shape[axis], 0):
            raise invalid_attribute(
                f"the mode {mode} has nothing to repeat along axis {axis} of x {x} with pad {pads}"
            )
    return {"out": TensorType(ctx.moved_dtype(), tuple(shape))}


def _lower_pad(ctx: LoweringContext) -> None:
    (before, _), (dtype, shape) = _pads(ctx), ctx.form()
    x = cast(ctx.builder, ctx["x"], dtype)
    if (value := ctx.get("value")) and value.bare and value.dtype not in FLOAT_DTYPES:
        value = evaluate(ctx.builder, value, (), dtype, exact=True)  # where a cast would wrap
    ctx.give(pad(ctx.builder, x, before, shape, ctx.attr("mode"), value))


def _pad_vjp(ctx: Backward) -> Gradients:
    if ctx.attr("mode") != "constant":
        return picks_vjp(ctx)
    pads, zeros = ctx.attr("pad"), ctx.full(0, ctx["x"].shape, "float32")
    gradients = {"x": ctx.add("pad", x=ctx.grad, pad=tuple(-each for each in pads))}
    if value := ctx.get("value"):
        is_new = ctx.add("pad", x=zeros, value=ctx.value(1), pad=pads)
        total = ctx.sum_to(of(ctx.grad).only(is_new), ())
        gradients["value"] = ctx.reshape(total, value.shape)
    return gradients


def _natural_sizes(ctx: InferenceContext, name: str) -> Shape:
    shape: Shape = ctx.attr(name)
    if any(sizes.exceeds(-size, 0) for size in shape):
        raise invalid_attribute(f"{name} must have no negative size, but is {list(shape)}")
    return shape


def _infer_broadcast(ctx: InferenceContext) -> Types:
    x, shape = ctx["x"], _natural_sizes(ctx, "shape")
    if not shapes.may_stretch(x.shape, shape):
        raise mismatch(f"x {x} does not broadcast to {list(shape)}")
    return {"out": TensorType(ctx.moved_dtype(), shape)}


def _lower_broadcast(ctx: LoweringContext) -> None:
    ctx.give(broadcast(ctx.builder, ctx["x"], *ctx.form()))


def _infer_range(ctx: InferenceContext) -> Types:
    _check_single(ctx, "start")
    _check_single(ctx, "step")
    if len(shape := _natural_sizes(ctx, "count")) != 1:
        raise invalid_attribute(f"count must be one size, but is {list(shape)}")
    start, step = ctx["start"].dtype, ctx["step"].dtype
    if start != step or start == "bool":
        message = f"start and step must be numbers of one dtype, but are {start} and {step}"
        raise ServiceError("dtype_mismatch", message)
    return {"out": TensorType(ctx.dtype(start), shape)}


def _lower_range(ctx: LoweringContext) -> None:
    builder = ctx.builder
    wide = builder.new("float64" if ctx["start"].dtype in FLOAT_DTYPES else "int64", ctx.form()[1])
    if wide.size:
        inputs = [cast(builder, ctx[name], wide.dtype) for name in ("start", "step")]
        builder.emit(partial(_native.range, wide.size, wide.dtype), inputs, [wide])
    ctx.give(wide)


def _range_vjp(ctx: Backward) -> Gradients:
    parts = {"start": of(ctx.grad), "step": of(ctx.grad) * ctx.positions(ctx.out.shape)}
    return {name: ctx.reshape(ctx.sum_to(x, ()), ctx[name].shape) for name, x in parts.items()}


def _infer_sizes(ctx: InferenceContext) -> Types:
    values = ctx.attr("values")
    shape = (len(values),) if ctx.attr("shape") is None else _natural_sizes(ctx, "shape")
    if sizes.product(shape) != len(values):
        raise invalid_attribute(f"values {list(values)} do not fill the shape {list(shape)}")
    for value in values:
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise invalid_attribute(f"values must fit int64, but one is {value}")
    return {"out": TensorType(ctx.dtype("int64"), shape)}


def _lower_sizes(ctx: LoweringContext) -> None:
    builder, values = ctx.builder, ctx.attr("values")
    parts = [
        (evaluate(builder, value, (1,), "int64", exact=True), Placement((1,), 0, (1,), at, (1,)))
        for at, value in enumerate(values)
    ]
    ctx.give(parts[0][0] if len(parts) == 1 else copy(builder, parts, "int64", (len(parts),)))


_MATRIX = [[1, 2, 3], [4, 5, 6]]

OPERATORS = (
    Operator(
        name="pad",
        doc="Adds elements at the ends of axes, as `torch.nn.functional.pad`.",
        inputs=(
            X,
            Input(
                "value",
                "One number for the mode `constant`, cast to the result's dtype; 0 if absent",
                optional=True,
                data=False,
            ),
        ),
        attrs=(
            Attr(
                "pad",
                "dims",
                None,
                "Before and after the last axis, then the one before it, and so on. "
                "A negative pad crops, before any padding",
                required=True,
            ),
            Attr(
                "mode",
                "choice",
                "constant",
                "What the new elements are",
                choices=("constant", "reflect", "replicate", "circular"),
            ),
        ),
        outputs=(Output("out", "The padded tensor"),),
        infer=_infer_pad,
        lower=_lower_pad,
        vjp=_pad_vjp,
        integers="moves",
        example={"inputs": {"x": _MATRIX}, "attrs": {"pad": [1, 2], "mode": "reflect"}},
    ),
    Operator(
        name="broadcast_to",
        doc="`numpy.broadcast_to(x, shape)`.",
        attrs=(Attr("shape", "dims", None, "The result's sizes", required=True),),
        outputs=(Output("out", "`x`, repeated"),),
        infer=_infer_broadcast,
        lower=_lower_broadcast,
        vjp=lambda ctx: {"x": ctx.grad},
        private=True,
    ),
    Operator(
        name="range",
        doc="`start + step * arange(count)`, computed in int64 or float64.",
        inputs=(Input("start", "One number"), Input("step", "One number of the same dtype")),
        attrs=(Attr("count", "dims", None, "How many elements there are", required=True),),
        outputs=(Output("out", "[count], with `start`'s dtype"),),
        infer=_infer_range,
        lower=_lower_range,
        vjp=_range_vjp,
        private=True,
    ),
    Operator(
        name="sizes",
        doc="Sizes as a tensor, for a model that computes with its inputs' shapes.",
        inputs=(),
        attrs=(
            Attr("values", "dims", None, "The elements", required=True),
            Attr("shape", "axes", None, "The result's shape; a vector if absent"),
        ),
        outputs=(Output("out", "int64"),),
        infer=_infer_sizes,
        lower=_lower_sizes,
        private=True,
    ),
)

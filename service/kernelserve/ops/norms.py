"""RMSNorm and GroupNorm."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from kernelserve import _native
from kernelserve.ir import sizes
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import apply, of
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK, ROW_WORK
from kernelserve.lowering.formula import evaluate
from kernelserve.lowering.norms import affine, normalize

from .layer_norm import check_epsilon, infer_rows


class _Groups(NamedTuple):
    """x's elements as four dimensions. Each group of each sample is normalised alone."""

    samples: int
    groups: int
    channels: int
    positions: int


def _infer_group_norm(ctx: InferenceContext) -> Types:
    check_epsilon(ctx)
    x, groups = ctx["x"], ctx.attr("groups")
    if x.rank < 2:
        raise mismatch(f"x must be [N, C, ...], but is {x}")
    channels = x.shape[1]
    if groups < 1 or sizes.differ(channels // groups * groups, channels):
        raise invalid_attribute(
            f"groups must be positive and divide the {channels} channels of x {x}, but is {groups}"
        )
    for name in ("scale", "bias"):
        if name in ctx.inputs:
            ctx.shaped(name, (channels,), "for the channels of", "x")
    return {"out": TensorType(ctx.dtype(), x.shape)}


def _lower_rms_norm(ctx: LoweringContext) -> None:
    shape, axis = ctx["x"].shape, ctx.attr("axis")
    _emit(ctx, _Groups(math.prod(shape[:axis]), 1, math.prod(shape[axis:]), 1), centered=False)


def _lower_group_norm(ctx: LoweringContext) -> None:
    (samples, channels, *positions), groups = ctx["x"].shape, ctx.attr("groups")
    _emit(ctx, _Groups(samples, groups, channels // groups, math.prod(positions)), centered=True)


def _emit(ctx: LoweringContext, shape: _Groups, *, centered: bool) -> None:
    builder, x = ctx.builder, ctx["x"]
    if ctx.is_float64:
        normal = normalize(builder, x.view(shape), [2, 3], ctx.attr("epsilon"), centered=centered)
        value = affine(normal.out, ctx.get("scale"), ctx.get("bias"), (*shape[1:3], 1))
        ctx.give(evaluate(builder, value, shape, "float64"))
        return
    out = ctx.results["out"] = builder.new(ctx.dtype(), x.shape)
    if out.size:
        builder.emit(
            partial(_native.norm, shape, centered, x.dtype, out.dtype, ctx.attr("epsilon")),
            [x, ctx.floats("scale"), ctx.floats("bias")],
            [out],
            work=x.size * ELEMENT_WORK + shape.samples * shape.groups * 2 * ROW_WORK,
        )


def _rms_norm_vjp(ctx: Backward) -> Gradients:
    x, scale, grad = ctx["x"], ctx.get("scale"), of(ctx.grad)
    axes = range(ctx.attr("axis") % x.rank, x.rank)
    row = x.shape[axes.start :]
    count = ctx.count(sizes.product(row))
    mean_square = of(ctx.total(of(x) * x, axes)) / count
    inverse = ctx.value(of(1) / apply("sqrt", mean_square + ctx.attr("epsilon")))
    normal, scaled = of(x) * inverse, grad * ctx.reshape(scale, row) if scale else grad
    along_normal = ctx.value(of(ctx.total(scaled * normal, axes)) / count)
    return {
        "x": (scaled - normal * along_normal) * inverse,
        "scale": scale and ctx.reshape(ctx.sum_to(grad * normal, row), scale.shape),
    }


def _group_norm_vjp(ctx: Backward) -> Gradients:
    """Each group is one of LayerNorm's rows."""
    (samples, channels, *positions), groups = ctx["x"].shape, ctx.attr("groups")
    each_channel = (groups, channels // groups, 1)
    shape = (samples, *each_channel[:2], sizes.product(positions))
    rows = {"x": ctx.reshape(ctx["x"], shape), "axis": 2, "epsilon": ctx.attr("epsilon")}
    grad = scaled = of(ctx.reshape(ctx.grad, shape))
    if scale := ctx.get("scale"):
        scaled = grad * ctx.reshape(scale, each_channel)
    normal = ctx.add("layer_norm", **rows, out_dtype="float32")
    made = ctx.call("layer_norm_grad", ["grad_x"], **rows, grad_out=scaled, out_dtype="float32")
    return {
        "x": ctx.reshape(made["grad_x"], ctx["x"].shape),
        "scale": ctx.reshape(ctx.sum_to(grad * normal, each_channel), (channels,)),
        "bias": ctx.reshape(ctx.sum_to(grad, each_channel), (channels,)),
    }


_affine = partial(Input, optional=True, data=False, weight=True)

OPERATORS = (
    Operator(
        name="rms_norm",
        doc="`x / sqrt(mean(x ** 2) + epsilon) * scale`, over `axis` and all later ones.",
        inputs=(
            Input("x", "Any tensor of rank 1 or more"),
            _affine("scale", "Shaped like the normalised dimensions, or flat"),
        ),
        attrs=(
            Attr("axis", "int", -1, "The first normalised dimension"),
            Attr("epsilon", "number", 2**-23, "Added to the mean; float32's own, as in PyTorch"),
        ),
        infer=infer_rows,
        lower=_lower_rms_norm,
        vjp=_rms_norm_vjp,
        example={"inputs": {"x": [[1, 2, 3], [4, 6, 8]], "scale": [1, 1, 2]}},
    ),
    Operator(
        name="group_norm",
        doc="`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over each group of channels "
        "of each sample. With a group for each channel it is InstanceNorm.",
        inputs=(Input("x", "[N, C, ...]"), _affine("scale", "[C]"), _affine("bias", "[C]")),
        attrs=(
            Attr("groups", "int", None, "How many groups the channels form", required=True),
            Attr("epsilon", "number", 1e-5, "Added to the variance"),
        ),
        infer=_infer_group_norm,
        lower=_lower_group_norm,
        vjp=_group_norm_vjp,
        example={
            "inputs": {"x": [[[1, 2, 3], [4, 6, 8]]], "scale": [1, 2], "bias": [0, 1]},
            "attrs": {"groups": 2},
        },
    ),
)

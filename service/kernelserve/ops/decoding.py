"""What a decoder adds to a transformer: rotary embeddings, a key-value cache, and sampling."""

from __future__ import annotations

from functools import partial

from kernelserve import _native
from kernelserve.ir import shapes, sizes
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import of
from kernelserve.ir.graph import Value
from kernelserve.ir.inference import InferenceContext, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.wire import ITEM_SIZES


def _infer_rotary(ctx: InferenceContext) -> Types:
    x, cos = ctx["x"], ctx["cos"]
    ctx.shaped("sin", cos.shape, "to match", "cos")
    if not shapes.may_stretch(cos.shape, x.shape) or shapes.differ(cos.shape[-1:], x.shape[-1:]):
        raise mismatch(f"cos {cos} must broadcast to x {x}, and have its last size")
    return {"out": TensorType(ctx.dtype("float32"), x.shape)}


def _lower_rotary(ctx: LoweringContext) -> None:
    out = ctx.builder.new("float32", ctx["x"].shape)
    if out.size:
        table = shapes.padded(ctx["cos"].shape, out.rank)
        along = zip(table[:-1], shapes.strides_of(table), strict=False)
        strides = tuple(0 if size == 1 else stride for size, stride in along)
        ctx.builder.emit(
            partial(_native.rotary, out.shape[:-1], strides, out.shape[-1]),
            [ctx.floats(role) for role in ("x", "cos", "sin")],
            [out],
            work=out.size * ELEMENT_WORK,
        )
    ctx.give(out)


def _rotary_vjp(ctx: Backward) -> Gradients:
    def turned(x: Value) -> Value:
        size = x.shape[-1]
        first, second = (
            ctx.add("slice", x=x, starts=(start,), ends=(start + size // 2,), axes=(-1,))
            for start in (0, size // 2)
        )
        return ctx.add("concat", xs=[ctx.value(of(second) * -1), first], axis=-1)

    x, cos, sin, grad = ctx["x"], ctx["cos"], ctx["sin"], of(ctx.grad)
    return {
        "x": grad * cos - turned(ctx.value(grad * sin)),
        "cos": ctx.sum_to(grad * x, cos.shape),
        "sin": ctx.sum_to(grad * turned(x), sin.shape),
    }


def _infer_append(ctx: InferenceContext) -> Types:
    past, new, (length,) = ctx["past"], ctx["new"], ctx.attr("length")
    if new.rank != 4 or past.rank != 4 or past.dtype != new.dtype:
        raise mismatch(f"the past {past} and the new rows {new} must be 4D, and of one dtype")
    batch, heads, added, size = new.shape
    if shapes.differ((*past.shape[:2], past.shape[3]), (batch, heads, size)):
        raise mismatch(f"the past must be [{batch}, {heads}, length, {size}], but is {past}")
    if sizes.exceeds(added - length, 0):
        raise mismatch(f"the total length is {length}, but {added} positions are new")
    ctx.shaped("starts", (batch,), "for the batch of", "new")
    return {"out": TensorType(ctx.dtype(new.dtype), (batch, heads, length, size))}


def _lower_append(ctx: LoweringContext) -> None:
    past, new, (dtype, shape) = ctx["past"], ctx["new"], ctx.form()
    out = ctx.results["out"] = ctx.builder.new(dtype, shape)
    if out.size:
        lengths = shape[0], shape[1], past.shape[2], new.shape[2], shape[2]
        ctx.builder.emit(
            partial(_native.append, *lengths, shape[3] * ITEM_SIZES[dtype]),
            [cast(ctx.builder, past, dtype), cast(ctx.builder, new, dtype), ctx.indices("starts")],
            [out],
        )


def _infer_sample(ctx: InferenceContext) -> Types:
    if sizes.exceeds(1 - ctx["logits"].size, 0):
        raise mismatch(f"logits {ctx['logits']} must not be empty")
    return {"out": TensorType("int64", ())}


def _lower_sample(ctx: LoweringContext) -> None:
    count, out = ctx["logits"].size, ctx.builder.new("int64", ())
    ctx.builder.emit(
        partial(_native.sample, count),
        [ctx.floats("logits"), ctx["sampling"], ctx["listed"]],
        [out],
        work=2 * count * ELEMENT_WORK,
        scratch_bytes=20 * count,
    )
    ctx.give(out)


OPERATORS = (
    Operator(
        name="rotary",
        doc="`x * cos + concat([-second, first]) * sin`, for the two halves of `x`'s last axis.",
        inputs=(
            Input("x", "[..., size], for an even size"),
            Input("cos", "[..., size], which broadcasts to `x`"),
            Input("sin", "Shaped like `cos`"),
        ),
        outputs=(Output("out", "Shaped like `x`"),),
        infer=_infer_rotary,
        lower=_lower_rotary,
        vjp=_rotary_vjp,
        private=True,
    ),
    Operator(
        name="append",
        doc="Each sample's past up to its start, then its new rows, then zeros.",
        inputs=(
            Input("past", "[batch, heads, past, size]"),
            Input("new", "[batch, heads, added, size]"),
            Input("starts", "[batch]", indices=True, data=False),
        ),
        attrs=(Attr("length", "dims", None, "Of the result", required=True),),
        outputs=(Output("out", "[batch, heads, length, size]"),),
        infer=_infer_append,
        lower=_lower_append,
        private=True,
    ),
    Operator(
        name="sample",
        doc="The next token.",
        inputs=(
            Input("logits", "Of one position"),
            Input("sampling", "float64: temperature, top_k, top_p, a number in [0, 1), a flag"),
            Input("listed", "Any number of ids, planned as none: banned, or by the flag allowed"),
        ),
        outputs=(Output("out", "An int64 id"),),
        infer=_infer_sample,
        lower=_lower_sample,
        private=True,
    ),
)

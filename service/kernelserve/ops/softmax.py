"""Softmax, and the two cross-entropy losses."""

from __future__ import annotations

from functools import partial

from kernelserve import _native
from kernelserve.ir import shapes
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.formula import Formula, apply, of
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.shapes import inverse
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import (
    LONG_ROW,
    cast,
    cumsum,
    reduce_axes,
    sum_axes,
    sum_to,
    transpose,
)
from kernelserve.lowering.builder import PlanBuilder
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK, ROW_WORK
from kernelserve.lowering.derived import gradient_of
from kernelserve.lowering.formula import evaluate
from kernelserve.lowering.slots import Slot

from .unary import like_x


def _in_steps(builder: PlanBuilder, x: Slot, axis: int, dtype: str, log: bool) -> Slot:
    exact = dtype == "float64"
    x = cast(builder, x, "float64") if exact else x
    shifted = of(x) - reduce_axes(builder, "maximum", x, [axis], exact=exact)
    powers = evaluate(builder, apply("exp", shifted), x.shape, dtype if exact else "float32")
    total = sum_axes(builder, powers, [axis], exact=exact)
    value = shifted - apply("log", total) if log else of(powers) / total
    return evaluate(builder, value, x.shape, dtype)


def _softmax(builder: PlanBuilder, x: Slot, axis: int, dtype: str, *, log: bool = False) -> Slot:
    if dtype == "float64" or x.shape[axis] > LONG_ROW:
        return _in_steps(builder, x, axis, dtype, log)
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    rows, columns = transpose(builder, x, order), x.shape[axis]
    out = builder.new(dtype, rows.shape)
    if out.size:
        build = partial(_native.softmax, x.size // columns, columns, x.dtype, dtype, log)
        work = 5 * x.size * ELEMENT_WORK + x.size // columns * 2 * ROW_WORK
        widened = 0 if dtype == x.dtype == "float32" else columns * _native.thread_count()
        builder.emit(build, [rows], [out], work=work, scratch_bytes=min(widened, x.size) * 4)
    return transpose(builder, out, inverse(order))


def _infer_softmax(ctx: InferenceContext) -> Types:
    ctx.axes("axis", ctx["x"])
    return like_x(ctx)


def _lower_softmax(ctx: LoweringContext, *, log: bool = False) -> None:
    (axis,) = ctx.axes("axis", ctx["x"])
    ctx.results["out"] = _softmax(ctx.builder, ctx["x"], axis, ctx.dtype(), log=log)


def _softmax_vjp(ctx: Backward) -> Gradients:
    """A fully masked row is NaN. Once the program has replaced it, it spoils no gradient."""

    def weighted(x: Formula) -> Formula:
        return (x * ctx.out).only(x) if ctx.has_forward else x * ctx.out

    grad = of(ctx.grad)
    return {"x": weighted(grad - ctx.total(weighted(grad), [ctx.attr("axis")]))}


def _log_softmax_vjp(ctx: Backward) -> Gradients:
    return {"x": of(ctx.grad) - apply("exp", ctx.out) * ctx.total(ctx.grad, [ctx.attr("axis")])}


def _infer_softmax_loss(ctx: InferenceContext) -> Types:
    logits, labels = ctx["logits"], ctx["labels"]
    are_ids = labels.rank < logits.rank
    if logits.rank == 0 or shapes.differ(labels.shape, logits.shape[: -1 if are_ids else None]):
        raise mismatch(
            f"labels must be class ids shaped {list(logits.shape[:-1])}, or probabilities "
            f"shaped like logits {logits}, whose last axis is the classes, but is {labels}"
        )
    if are_ids:
        ctx.indices("labels")
    if (ignored := ctx.attr("ignore_index")) is not None:
        if not are_ids:
            raise invalid_attribute(f"ignore_index needs class ids, but labels is {labels}")
        if ignored >= 1 << 63:
            raise invalid_attribute(f"ignore_index must fit int64, but is {ignored}")
    return {"out": TensorType(ctx.dtype(), logits.shape[:-1])}


def _emit_by_row(
    ctx: LoweringContext, build: partial[_native.Kernel], out: Slot, *others: Slot | None
) -> Slot:
    """Runs a kernel that takes the logits and their class ids."""
    logits, ids = ctx["logits"], ctx.indices("labels")
    if ids.size:
        work = 5 * logits.size * ELEMENT_WORK + ids.size * 2 * ROW_WORK
        rows = logits.shape[-1] * _native.thread_count() * 4
        ctx.builder.emit(build, [logits, ids, *others], [out], work=work, scratch_bytes=rows)
    return out


def _probabilities(ctx: LoweringContext) -> Slot | None:
    """The labels, shaped like the logits. None for class ids that the fused kernel can take."""
    builder, (*examples, classes) = ctx.builder, ctx["logits"].shape
    if ctx["labels"].rank > len(examples):
        return ctx.operand("labels")
    if not ctx.is_float64 and classes <= LONG_ROW:
        return None
    ids = checked = ctx.indices("labels").view((*examples, 1))
    numbers = cumsum(builder, evaluate(builder, 1, (classes,), "int64"), 0, exclusive=True)
    is_target = apply("equal", ids, numbers)
    if (ignored := ctx.attr("ignore_index")) is not None:
        is_kept = of(1) - apply("equal", ids, ignored)
        checked = evaluate(builder, apply("keep", ids, is_kept), ids.shape, "int64", exact=True)
        is_target = apply("keep", is_target, is_kept)
    check = partial(_native.check_rows, "labels", classes)
    builder.emit(check, [checked], [], work=ids.size * ELEMENT_WORK)
    return evaluate(builder, is_target, (*examples, classes), _real_dtype(ctx), exact=True)


def _real_dtype(ctx: LoweringContext) -> str:
    return "float64" if ctx.is_float64 else "float32"


def _lower_softmax_loss(ctx: LoweringContext) -> None:
    builder, logits, labels = ctx.builder, ctx["logits"], _probabilities(ctx)
    *examples, classes = logits.shape
    if labels is None:
        build = partial(_native.cross_entropy, classes, logits.dtype, ctx.attr("ignore_index"))
        return ctx.give(_emit_by_row(ctx, build, builder.new("float32", examples)))
    log_p = _softmax(builder, logits, logits.rank - 1, _real_dtype(ctx), log=True)
    # A class that is masked out with -inf costs nothing unless it is a target.
    terms = -apply("keep", log_p, labels) * labels
    return ctx.give(sum_to(builder, terms, logits.shape, (*examples, 1), ctx.dtype()))


def _lower_softmax_loss_gradient(ctx: LoweringContext) -> None:
    builder, logits, labels = ctx.builder, ctx["logits"], _probabilities(ctx)
    shape, last, real = logits.shape, logits.rank - 1, _real_dtype(ctx)
    if labels is None:
        if ctx.wants("grad_logits"):
            out, ignored = builder.new(*ctx.form("grad_logits")), ctx.attr("ignore_index")
            build = partial(_native.cross_entropy_grad, shape[-1], logits.dtype, out.dtype, ignored)
            ctx.results["grad_logits"] = _emit_by_row(ctx, build, out, ctx.floats("grad_out"))
        return
    grad = ctx["grad_out"].view((*shape[:-1], 1))
    if ctx.wants("grad_logits"):
        total = sum_to(builder, labels, shape, grad.shape, real)  # which need not be 1
        expected = of(_softmax(builder, logits, last, real)) * total
        ctx.compute((expected - labels) * grad, "grad_logits")
    if ctx.wants("grad_labels"):
        ctx.compute(-of(grad) * _softmax(builder, logits, last, real, log=True), "grad_labels")


def _infer_sigmoid_loss(ctx: InferenceContext) -> Types:
    ctx.shaped("labels", ctx["logits"].shape, "like logits")
    return {"out": TensorType(ctx.dtype(), ctx["logits"].shape)}


def _lower_sigmoid_loss(ctx: LoweringContext) -> None:
    x, z = ctx["logits"], ctx["labels"]
    # Each term is small where it should be, which softplus(x) - x * z is only by cancellation.
    loss = apply("keep", apply("softplus", -of(x)), z) * z
    loss += apply("keep", apply("softplus", x), of(1) - z) * (of(1) - z)
    ctx.compute(loss)


def _sigmoid_loss_vjp(ctx: Backward) -> Gradients:
    x, grad = ctx["logits"], of(ctx.grad)
    return {"logits": grad * (apply("sigmoid", x) - ctx["labels"]), "labels": -grad * x}


_LOGITS = [[1, 2, 3], [1, 1, 1]]
_SOFTMAX = Operator(
    name="softmax",
    doc="`exp(x) / sum(exp(x))` along an axis.",
    inputs=(Input("x", "Any tensor of rank 1 or more"),),
    attrs=(Attr("axis", "int", -1, "The axis that sums to 1"),),
    infer=_infer_softmax,
    lower=_lower_softmax,
    vjp=_softmax_vjp,
    example={"inputs": {"x": _LOGITS}},
)
_LOG_SOFTMAX = Operator(
    name="log_softmax",
    doc="`log(softmax(x))` along an axis, which stays finite where the softmax rounds to 0.",
    inputs=_SOFTMAX.inputs,
    attrs=(Attr("axis", "int", -1, "The axis whose exponentials sum to 1"),),
    infer=_infer_softmax,
    lower=partial(_lower_softmax, log=True),
    vjp=_log_softmax_vjp,
    example=_SOFTMAX.example,
)
_SOFTMAX_LOSS = Operator(
    name="softmax_cross_entropy",
    doc="The cross-entropy of `softmax(logits)` against labels, for each example.",
    inputs=(
        Input("logits", "[..., classes]"),
        Input(
            "labels", "Class ids [...], or probabilities [..., classes]", data=False, indices=True
        ),
    ),
    attrs=(
        Attr("ignore_index", "int", None, "A class id, such as -100, whose examples cost nothing"),
    ),
    outputs=(Output("out", "The losses, [...]"),),
    infer=_infer_softmax_loss,
    lower=_lower_softmax_loss,
    vjp=Backward.by_grad_operator,
    example={"inputs": {"logits": _LOGITS, "labels": [2, 0]}},
)
_SIGMOID_LOSS = Operator(
    name="sigmoid_cross_entropy",
    doc="The binary cross-entropy of `sigmoid(logits)` against labels, for each element.",
    inputs=(
        Input("logits", "Any tensor"),
        Input("labels", "Probabilities, shaped like `logits`", data=False),
    ),
    outputs=(Output("out", "The losses, shaped like `logits`"),),
    infer=_infer_sigmoid_loss,
    lower=_lower_sigmoid_loss,
    vjp=_sigmoid_loss_vjp,
    example={"inputs": {"logits": [2, -1], "labels": [1, 0]}},
)

OPERATORS = (
    _SOFTMAX,
    _LOG_SOFTMAX,
    _SOFTMAX_LOSS,
    gradient_of(_SOFTMAX_LOSS, (2,), _lower_softmax_loss_gradient),
    _SIGMOID_LOSS,
)

"""Softmax, and the two cross-entropy losses."""

from __future__ import annotations

from functools import partial

from kernelserve import _native
from kernelserve.ir import shapes
from kernelserve.ir.backward import Backward, Gradients
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.shapes import inverse
from kernelserve.ir.terms import Term, term
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import sum_to, transpose
from kernelserve.lowering.builder import PlanBuilder
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK, ROW_WORK
from kernelserve.lowering.derived import gradient_of
from kernelserve.lowering.formula import apply, of
from kernelserve.lowering.slots import Slot

from .unary import like_x


def _softmax(builder: PlanBuilder, x: Slot, axis: int, dtype: str, *, log: bool = False) -> Slot:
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

    def weighted(x: Term) -> Term:
        return (x * ctx.out).only(x) if ctx.has_forward else x * ctx.out

    grad = term(ctx.grad)
    return {"x": weighted(grad - ctx.total(weighted(grad), [ctx.attr("axis")]))}


def _log_softmax_vjp(ctx: Backward) -> Gradients:
    return {"x": term(ctx.grad) - Term("exp", ctx.out) * ctx.total(ctx.grad, [ctx.attr("axis")])}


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


def _lower_softmax_loss(ctx: LoweringContext) -> None:
    builder, logits, labels = ctx.builder, ctx["logits"], ctx["labels"]
    *examples, classes = logits.shape
    if labels.rank < logits.rank:
        build = partial(_native.cross_entropy, classes, logits.dtype, ctx.attr("ignore_index"))
        return ctx.give(_emit_by_row(ctx, build, builder.new("float32", examples)))
    log_p = _softmax(builder, logits, logits.rank - 1, "float32", log=True)
    # A class that is masked out with -inf costs nothing unless it is a target.
    terms = -apply("keep", log_p, labels) * labels
    return ctx.give(sum_to(builder, terms, logits.shape, (*examples, 1), ctx.dtype()))


def _lower_softmax_loss_gradient(ctx: LoweringContext) -> None:
    builder, logits, labels = ctx.builder, ctx["logits"], ctx["labels"]
    shape, last = logits.shape, logits.rank - 1
    if labels.rank < logits.rank:
        if ctx.wants("grad_logits"):
            out, ignored = builder.new(*ctx.form("grad_logits")), ctx.attr("ignore_index")
            build = partial(_native.cross_entropy_grad, shape[-1], logits.dtype, out.dtype, ignored)
            ctx.results["grad_logits"] = _emit_by_row(ctx, build, out, ctx.floats("grad_out"))
        return
    grad = ctx["grad_out"].view((*shape[:-1], 1))
    if ctx.wants("grad_logits"):
        total = sum_to(builder, labels, shape, grad.shape, "float32")  # which need not be 1
        expected = of(_softmax(builder, logits, last, "float32")) * total
        ctx.compute((expected - labels) * grad, "grad_logits")
    if ctx.wants("grad_labels"):
        ctx.compute(-of(grad) * _softmax(builder, logits, last, "float32", log=True), "grad_labels")


def _softmax_loss_vjp(ctx: Backward) -> Gradients:
    names = {role: f"grad_{role}" for role in ("logits", "labels") if ctx.wants(role)}
    given = {**ctx.arguments, "grad_out": ctx.grad, "out_dtype": None}
    made = ctx.call("softmax_cross_entropy_grad", names.values(), **given)
    return {role: made[name] for role, name in names.items()}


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
    x, grad = ctx["logits"], term(ctx.grad)
    return {"logits": grad * (Term("sigmoid", x) - ctx["labels"]), "labels": -grad * x}


_LOGITS = [[1, 2, 3], [1, 1, 1]]
_SOFTMAX = Operator(
    name="softmax",
    doc="`exp(x) / sum(exp(x))` along an axis.",
    inputs=(Input("x", "Any tensor of rank 1 or more"),),
    attrs=(Attr("axis", "int", -1, "The axis that sums to 1"),),
    outputs=(Output("out", "Shaped like `x`"),),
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
    outputs=_SOFTMAX.outputs,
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
    vjp=_softmax_loss_vjp,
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

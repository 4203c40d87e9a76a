"""Softmax, and the two cross-entropy losses."""

from __future__ import annotations

from functools import partial

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.operator import Attr, Input, Operator, Output, gradient_of
from kernelserve.ir.shapes import inverse
from kernelserve.lowering.blocks import sum_to, transpose
from kernelserve.lowering.builder import ELEMENT_WORK, ROW_WORK, Graph, Var
from kernelserve.lowering.context import Node
from kernelserve.lowering.formula import apply, evaluate, of


def _softmax(graph: Graph, x: Var, axis: int, dtype: str, *, log: bool = False) -> Var:
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    rows, columns = transpose(graph, x, order), x.shape[axis]
    out = graph.new(dtype, rows.shape)
    if out.size:
        build = partial(_native.softmax, x.size // columns, columns, x.dtype, dtype, log)
        work = 5 * x.size * ELEMENT_WORK + x.size // columns * 2 * ROW_WORK
        widened = 0 if dtype == x.dtype == "float32" else columns * _native.thread_count()
        graph.emit(build, [rows], [out], work=work, scratch_bytes=min(widened, x.size) * 4)
    return transpose(graph, out, inverse(order))


def _lower_softmax(node: Node) -> None:
    (axis,) = node.axes("axis", node["x"])
    node.results["out"] = _softmax(node.graph, node["x"], axis, node.dtype())


def _lower_softmax_gradient(node: Node) -> None:
    graph, x = node.graph, node["x"]
    (axis,), grad = node.axes("axis", x), node.grad_out(x.shape)
    y = _softmax(graph, x, axis, "float32")
    summed = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    along_y = sum_to(graph, of(grad) * y, x.shape, summed, "float32")
    node.gradient("x", partial(evaluate, graph, (of(grad) - along_y) * y, x.shape))


def _targets(node: Node) -> Var:
    """The labels as a probability for each logit."""
    logits, labels = node["logits"], node["labels"]
    if logits.rank == 0 or labels.shape not in (logits.shape, logits.shape[:-1]):
        raise ServiceError(
            "shape_mismatch",
            f"labels must be class ids shaped {list(logits.shape[:-1])}, or probabilities "
            f"shaped like logits {logits}, whose last axis is the classes, but is {labels}",
        )
    if labels.shape == logits.shape:
        return labels
    ids, targets = node.indices("labels"), node.graph.new("float32", logits.shape)
    build = partial(_native.one_hot, logits.shape[-1])
    node.graph.emit(build, [ids], [targets], work=ids.size * ROW_WORK)
    return targets


def _lower_softmax_loss(node: Node) -> None:
    graph, logits, targets = node.graph, node["logits"], _targets(node)
    log_p = _softmax(graph, logits, logits.rank - 1, "float32", log=True)
    # A class that is masked out with -inf costs nothing unless it is a target.
    terms = -apply("keep", log_p, targets) * targets
    examples = logits.shape[:-1]
    loss = sum_to(graph, terms, logits.shape, (*examples, 1), node.dtype())
    node.results["out"] = loss.view(examples)


def _lower_softmax_loss_gradient(node: Node) -> None:
    graph, logits, targets = node.graph, node["logits"], _targets(node)
    shape, last = logits.shape, logits.rank - 1
    grad = node.grad_out(shape[:-1]).view((*shape[:-1], 1))
    if node.wants("grad_logits"):
        expected = of(_softmax(graph, logits, last, "float32"))
        if targets is node["labels"]:  # which need not add up to 1
            expected *= sum_to(graph, targets, shape, grad.shape, "float32")
        node.gradient("logits", partial(evaluate, graph, (expected - targets) * grad, shape))
    if node.wants("grad_labels"):
        log_p = _softmax(graph, logits, last, "float32", log=True)
        node.gradient("labels", partial(evaluate, graph, -of(grad) * log_p, shape))


def _logits_and_labels(node: Node) -> tuple[Var, Var]:
    return node["logits"], node.shaped("labels", node["logits"].shape, "like logits")


def _lower_sigmoid_loss(node: Node) -> None:
    x, z = _logits_and_labels(node)
    # Each term is small where it should be, which softplus(x) - x * z is only by cancellation.
    loss = apply("keep", apply("softplus", -of(x)), z) * z
    loss += apply("keep", apply("softplus", x), of(1) - z) * (of(1) - z)
    node.results["out"] = evaluate(node.graph, loss, x.shape, node.dtype())


def _lower_sigmoid_loss_gradient(node: Node) -> None:
    x, z = _logits_and_labels(node)
    grad = of(node.grad_out(x.shape))
    node.gradient(
        "logits", partial(evaluate, node.graph, grad * (apply("sigmoid", x) - z), x.shape)
    )
    node.gradient("labels", partial(evaluate, node.graph, -grad * x, x.shape))


_LOGITS = [[1, 2, 3], [1, 1, 1]]
_SOFTMAX = Operator(
    name="softmax",
    doc="`exp(x) / sum(exp(x))` along an axis.",
    inputs=(Input("x", "Any tensor of rank 1 or more"),),
    attrs=(Attr("axis", "int", -1, "The axis that sums to 1"),),
    outputs=(Output("out", "Shaped like `x`"),),
    lower=_lower_softmax,
    example={"inputs": {"x": _LOGITS}},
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
    attrs=(),
    outputs=(Output("out", "The losses, [...]"),),
    lower=_lower_softmax_loss,
    example={"inputs": {"logits": _LOGITS, "labels": [2, 0]}},
)
_SIGMOID_LOSS = Operator(
    name="sigmoid_cross_entropy",
    doc="The binary cross-entropy of `sigmoid(logits)` against labels, for each element.",
    inputs=(
        Input("logits", "Any tensor"),
        Input("labels", "Probabilities, shaped like `logits`", data=False),
    ),
    attrs=(),
    outputs=(Output("out", "The losses, shaped like `logits`"),),
    lower=_lower_sigmoid_loss,
    example={"inputs": {"logits": [2, -1], "labels": [1, 0]}},
)

OPERATORS = (
    _SOFTMAX,
    gradient_of(_SOFTMAX, _lower_softmax_gradient, (2, 3)),
    _SOFTMAX_LOSS,
    gradient_of(_SOFTMAX_LOSS, _lower_softmax_loss_gradient, (2,)),
    _SIGMOID_LOSS,
    gradient_of(_SIGMOID_LOSS, _lower_sigmoid_loss_gradient, (2,)),
)

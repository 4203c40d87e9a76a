"""LayerNorm and its gradient."""

from __future__ import annotations

import math
from functools import partial

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.operator import Attr, Input, Operator, Output, gradient_of
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.builder import ELEMENT_WORK, ROW_WORK, Shape
from kernelserve.lowering.context import Node
from kernelserve.lowering.formula import evaluate


def _split(node: Node) -> tuple[Shape, int]:
    """Checks the inputs. Returns the dimensions that are kept, and the size of a row."""
    x, epsilon = node["x"], node.attr("epsilon")
    (axis,) = node.axes("axis", x)
    if epsilon < 0:
        raise ServiceError("invalid_attribute", f"epsilon must not be negative, but is {epsilon}")
    row = x.shape[axis:]
    columns = math.prod(row)
    for name in ("scale", "bias"):
        if (var := node.get(name)) and var.shape not in (row, (columns,)):
            allowed = f"{list(row)}" + (f" or [{columns}]" if len(row) > 1 else "")
            message = f"{name} must be {allowed} to match x {x} from axis {axis}, but is {var}"
            raise ServiceError("shape_mismatch", message)
    return x.shape[:axis], columns


def _lower(node: Node) -> None:
    graph, x, dtype = node.graph, node["x"], node.dtype()
    kept, columns = _split(node)
    forms = {"out": (x.shape, dtype), "mean": (kept, "float32"), "variance": (kept, "float32")}
    wanted = {name: form for name, form in forms.items() if node.wants(name)}
    if x.size == 0:  # as in NumPy, the mean of nothing is NaN
        node.results.update({name: evaluate(graph, math.nan, *wanted[name]) for name in wanted})
        return
    outputs = {name: graph.new(kind, shape) for name, (shape, kind) in wanted.items()}
    node.results.update(outputs)
    scale, bias = (cast(graph, node.get(name), "float32") for name in ("scale", "bias"))
    flags = scale is not None, bias is not None
    rows = x.size // columns
    graph.emit(
        partial(_native.layer_norm, rows, columns, x.dtype, dtype, *flags, node.attr("epsilon")),
        [x, scale, bias],
        [outputs.get(name) for name in forms],
        work=x.size * ELEMENT_WORK + rows * 2 * ROW_WORK,
        scratch_bytes=min(rows, _native.thread_count()) * columns * 4,
    )


def _lower_gradient(node: Node) -> None:
    graph, x = node.graph, node["x"]
    _, columns = _split(node)
    grad, dtype = node.grad_out(x.shape), node.dtype(x.dtype)
    if x.size == 0:
        node.gradient("x", partial(evaluate, graph, 0, x.shape))
        for name in ("scale", "bias"):
            node.gradient(name, partial(evaluate, graph, 0, (columns,)))
        return

    scale = cast(graph, node.get("scale"), "float32") or evaluate(graph, 1, (columns,), "float32")
    grad_x = graph.new(dtype, x.shape) if node.wants("grad_x") else None
    sums = {name: graph.new("float32", (columns,)) for name in ("scale", "bias")}
    rows, epsilon = x.size // columns, node.attr("epsilon")
    parts = min(math.ceil(rows / 16), 256)
    graph.emit(
        partial(_native.layer_norm_grad, rows, columns, x.dtype, grad.dtype, dtype, epsilon),
        [x, grad, scale],
        [grad_x, *sums.values()],
        work=4 * x.size * ELEMENT_WORK + rows * 4 * ROW_WORK,
        # Two sums for each part of 16 rows or more and for the whole, and three rows a worker.
        scratch_bytes=(2 * parts + 2 + 3 * min(parts, _native.thread_count())) * columns * 4,
    )
    if grad_x:
        node.results["grad_x"] = grad_x
    for name, total in sums.items():
        node.gradient(name, partial(evaluate, graph, total, (columns,)))


_AFFINE = "Shaped like the normalised dimensions, or flat"
_LAYER_NORM = Operator(
    name="layer_norm",
    doc="`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over `axis` and all later ones.",
    inputs=(
        Input("x", "Any tensor of rank 1 or more"),
        Input("scale", _AFFINE, optional=True, data=False, weight=True),
        Input("bias", _AFFINE, optional=True, data=False, weight=True),
    ),
    attrs=(
        Attr("axis", "int", -1, "The first normalised dimension"),
        Attr("epsilon", "number", 1e-5, "Added to the variance"),
    ),
    outputs=(
        Output("out", "Shaped like `x`"),
        Output("mean", "float32, shaped like the dimensions before `axis`", optional=True),
        Output("variance", "As `mean`; biased, and without `epsilon`", optional=True),
    ),
    lower=_lower,
    example={"inputs": {"x": [[1, 2, 3], [4, 6, 8]], "scale": [1, 1, 2], "bias": [0, 0, 1]}},
)

OPERATORS = (_LAYER_NORM, gradient_of(_LAYER_NORM, _lower_gradient, (2, 3)))

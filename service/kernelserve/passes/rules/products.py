"""Fuses matmuls and convolutions with the scale, bias, activation and residual that follow."""

from __future__ import annotations

import numpy as np

from kernelserve.ir import shapes, sizes
from kernelserve.ir.graph import Node, Value
from kernelserve.ir.sizes import Size

from ..elementwise import ACTIVATIONS
from ..halves import HALVES
from ..patterns import reading
from ..ramps import ramp_of
from ..rewriter import CONSTANTS, Rewriter, rule
from .simplify import last_two_swapped, moved, permutation

_MOST_PARTS = 4
_WEIGHTS = {"matmul": "y", "conv": "weight", "conv_transpose": "weight"}
_MATMULS = ("matmul", "block_matmul")
_PRODUCTS = (*_WEIGHTS, "block_matmul")


def open_product(g: Rewriter, value: Value, *unless: str) -> Node | None:
    """The matmul or convolution whose float32 result this is, with its output channels last,
    if nothing else reads that and it has none of these inputs or attributes."""
    node = g.sole(value, *_PRODUCTS)
    if not node or value.dtype != "float32":
        return None
    if {"out_scale", "out_zero_point", *unless} & {*node.inputs, *node.attrs}:
        return None
    is_ready = node["y"].rank > 1 if node.operator.name in _MATMULS else node.attr("channels_last")
    return node if is_ready else None


def _is_per_channel(term: Value, result: Value) -> bool:
    *others, last = shapes.padded(term.shape, result.rank)
    fits = set(others) <= {1} and last in (1, result.shape[-1])
    return fits and term.dtype == "float32" and isinstance(result.shape[-1], int)


def _channels(g: Rewriter, term: Value, result: Value) -> Value:
    return g.broadcast(g.reshape(term, term.shape[-1:]), result.shape[-1:])


@rule("matmul", needs=["transpose"])
def transposed_factor(g: Rewriter, node: Node) -> Value | None:
    view = moved(g, node["y"], "transpose")
    if not view or view.out.rank < 2 or permutation(view) != last_two_swapped(view.out.rank):
        return None
    return g.amend(node, y=view["x"], transpose_y=not node.attr("transpose_y") or None)


@rule("matmul", needs=[CONSTANTS])
def transposed_weight(g: Rewriter, node: Node) -> Value | None:
    """Fuses a constant's transpose. Other operands' wait until attention has been recognised."""
    return transposed_factor.rewrite(g, node) if g.is_constant(node["y"]) else None


def _has_rows_alone(node: Node) -> bool:
    """Whether a matmul does the same to each row of x."""
    if node["y"].rank != 2 or node["x"].rank < 2 or node.attr("transpose_x"):
        return False
    return "residual" not in node.inputs and ("bias" not in node.inputs or node["bias"].rank <= 1)


@rule("reshape", needs=["matmul"])
def regrouped_rows(g: Rewriter, node: Node) -> Value | None:
    """Undoes the flattening around a Gemm."""
    product, shape = g.sole(node["x"], "matmul"), node.out.shape
    if not product or not _has_rows_alone(product) or product.out.dtype != node.out.dtype:
        return None
    if len(shape) < 2 or shape[-1] != product.out.shape[-1] or not shape[-1]:
        return None
    return g.amend(product, x=g.reshape(product["x"], (*shape[:-1], product["x"].shape[-1])))


@rule("add", "subtract", needs=_PRODUCTS)
def bias(g: Rewriter, node: Node) -> Value | None:
    function, operands = reading(g, node.out)
    if function not in ("add", "subtract") or node.out.dtype != "float32":
        return None
    for result, term in [operands, operands[::-1]][: 2 if function == "add" else 1]:
        product = open_product(g, result, "activation", "residual")
        if not product or not _is_per_channel(term, result):
            continue
        earlier = product.get("bias")
        is_ready = function == "add" and not earlier and term.shape[-1:] == result.shape[-1:]
        # Any other must be prepared, which is free only for a constant, or is a residual.
        if not g.is_constant(term) and (not is_ready or term.shape == result.shape):
            continue
        if earlier or function == "subtract":
            term = g.add(function, x=earlier or g.scalar(0), y=term, out_dtype="float32")
        if _is_per_channel(term, result):
            return g.amend(product, bias=_channels(g, term, result))
    return None


@rule("multiply", "divide", needs=[CONSTANTS])
def scale(g: Rewriter, node: Node) -> Value | None:
    """Scales the weight and the bias instead, which is all that batch norm needs."""
    function, operands = reading(g, node.out)
    if function not in ("multiply", "divide") or node.out.dtype != "float32":
        return None
    for result, term in [operands, operands[::-1]][: 2 if function == "multiply" else 1]:
        product = open_product(g, result, "activation", "residual", "bits")
        if not product or not _is_per_channel(term, result) or not _is_moderate(g, function, term):
            continue
        role = _WEIGHTS[product.operator.name]
        weight, earlier = product[role], product.get("bias")
        if earlier and not g.is_constant(earlier):
            continue
        factors = _channels(g, term, result)
        changes = {"bias": earlier and g.add(function, x=earlier, y=factors, out_dtype="float32")}
        if steps := product.get(f"{role}_scale"):
            role, weight = f"{role}_scale", g.reshape(steps, (-1,))
            is_constant = g.is_constant(steps)
        else:
            is_constant = g.is_constant(weight) and weight.dtype in ("float32", *HALVES)
            is_constant &= f"{role}_zero_point" not in product.inputs
            factors = g.reshape(factors, _along_outputs(product, weight))
        if is_constant and (_is_conv(product) or product.attrs.get("groups", 1) == 1):
            changes[role] = g.add(function, x=weight, y=factors, out_dtype="float32")
            return g.amend(product, **changes)
    return None


def _is_conv(node: Node) -> bool:
    return node.operator.name == "conv"


def _is_moderate(g: Rewriter, function: str, term: Value) -> bool:
    """Whether the term is a constant that cannot make a weight overflow."""
    if (array := g.array(term)) is None:
        return False
    return bool((np.abs(array) < 1e6 if function == "multiply" else np.abs(array) > 1e-6).all())


def _along_outputs(product: Node, weight: Value) -> tuple[int, ...]:
    """The shape that lays one number for each output channel along the weight."""
    if product.operator.name == "matmul":
        return (-1, 1) if product.attr("transpose_y") else (-1,)
    return (-1, *[1] * (weight.rank - (1 if _is_conv(product) else 2)))


@rule(*ACTIVATIONS, needs=_PRODUCTS)
def activation(g: Rewriter, node: Node) -> Value | None:
    name = node.operator.name
    if name == "relu" and not g.producer(node["x"], *_MATMULS):  # a convolution's own may lose NaN
        return _activated(g, node, node["x"], activation="clip", clip_min=0.0)
    return _activated(g, node, node["x"], activation=name)


@rule("clip", needs=_PRODUCTS)
def clip(g: Rewriter, node: Node) -> Value | None:
    bounds = {f"clip_{end}": g.number(node[end]) for end in ("min", "max") if end in node.inputs}
    if not g.producer(node["x"], "conv", "conv_transpose") or None in bounds.values():
        return None
    low, high = bounds.get("clip_min") or 0, bounds.get("clip_max") or 0
    is_ordered = low <= high if len(bounds) == 2 else np.isfinite(low + high)
    return _activated(g, node, node["x"], activation="clip", **bounds) if is_ordered else None


# x * min(max(x / 6 + 0.5, 0), 1)
_HARD_SWISH = (
    *(("number", 1 / 6), ("multiply", 0, 1), ("number", 0.5), ("add", 2, 3)),
    *(("number", 0), ("maximum", 4, 5), ("number", 1), ("minimum", 6, 7), ("multiply", 0, 8)),
)


@rule("formula", needs=_PRODUCTS)
def hard_swish(g: Rewriter, node: Node) -> Value | None:
    result, *others = node.inputs["xs"]
    if others or node.attr("code") != _HARD_SWISH or g.producer(result, *_MATMULS):
        return None
    return _activated(g, node, result, activation="hard_swish")


@rule("formula", needs=["conv"])
def hard_sigmoid(g: Rewriter, node: Node) -> Value | None:
    """Spells it as a scale, a bias and a clip, which a convolution takes in one after another."""
    result, *others = node.inputs["xs"]
    conv = None if others else open_product(g, result, "activation", "residual")
    if not conv or not _is_conv(conv) or not (ramp := ramp_of(g, node.out, result)):
        return None
    is_constant = all(g.is_constant(conv[role]) for role in conv.inputs if role != "x")
    if not is_constant or not np.isfinite(ramp).all() or node.out.shape != result.shape:
        return None
    scaled = g.add("multiply", x=result, y=g.scalar(ramp.slope))
    shifted = g.add("add", x=scaled, y=g.scalar(ramp.offset))
    return g.add("clip", x=shifted, min=g.scalar(ramp.low), max=g.scalar(ramp.high))


@rule("add", "subtract", "multiply", "divide", needs=["conv"])
def after_activation(g: Rewriter, node: Node) -> Value | None:
    """Puts a scale or a shift in the epilogue. The next layer's bias could not take a shift in,
    since its padding must stay zero."""
    function, operands = reading(g, node.out)
    is_shift = function in ("add", "subtract")
    if not (is_shift or function in ("multiply", "divide")) or node.out.dtype != "float32":
        return None
    assert function
    for result, term in [operands, operands[::-1]][: 2 if function in ("add", "multiply") else 1]:
        conv = open_product(g, result)
        if not conv or not _is_conv(conv) or not conv.attr("activation"):
            continue
        if "residual" in conv.inputs and not conv.attr("residual_first"):
            continue
        if not _is_per_channel(term, result) or not g.is_constant(term):
            continue
        if not is_shift and not _is_moderate(g, function, term):
            continue
        terms = {
            role: conv.get(role) or _channels(g, g.scalar(absent), result)
            for role, absent in (("gain", 1), ("offset", 0))
        }
        for role in ["offset"] if is_shift else list(terms):
            terms[role] = g.add(function, x=terms[role], y=_channels(g, term, result))
        return g.amend(conv, **terms)
    return None


def _activated(g: Rewriter, node: Node, result: Value, **attrs: object) -> Value | None:
    product = open_product(g, result, "activation")
    if not product or node.out.dtype != "float32":
        return None
    if "residual" not in product.inputs:
        return g.amend(product, **attrs)
    can_add_first = "residual_first" in product.operator.attr_named
    return g.amend(product, **attrs, residual_first=True) if can_add_first else None


@rule("add", needs=_PRODUCTS)
def residual(g: Rewriter, node: Node) -> Value | None:
    function, operands = reading(g, node.out)
    if function != "add" or node.out.dtype != "float32":
        return None
    for result, term in operands[::-1], operands:
        product = open_product(g, result, "residual")
        if product and term.type == result.type:
            return g.amend(product, residual=term)
    return None


@rule("conv", needs=["pad"])
def padded_input(g: Rewriter, node: Node) -> Value | None:
    pad, count = moved(g, node["x"], "pad"), node.out.rank - 2
    if not pad or pad.attr("mode") != "constant" or node.attr("channels_last"):
        return None
    if "x_zero_point" in node.inputs or ("value" in pad.inputs and g.number(pad["value"]) != 0):
        return None
    pads = (*pad.attr("pad"), *[0] * 2 * count)
    given = node.attr("padding") or (0,)
    if isinstance(given, str) or not _is_fixed(*pads) or min(pads) < 0 or any(pads[2 * count :]):
        return None
    added = (*pads[0 : 2 * count : 2][::-1], *pads[1 : 2 * count : 2][::-1])
    padding = tuple(more + given[at % len(given)] for at, more in enumerate(added))
    return g.amend(node, x=pad["x"], padding=padding)


def _cuts_columns(node: Node) -> bool:
    if node.operator.name != "slice" or node.attr("squeeze") or node.attr("unsqueeze"):
        return False
    is_last = node.attr("axes") in ((-1,), (node.out.rank - 1,))
    return is_last and _is_fixed(*node.attr("starts"), *node.attr("ends"), node.out.shape[-1])


def _is_fixed(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


@rule("slice", needs=[CONSTANTS])
def split_product(g: Rewriter, node: Node) -> Value | None:
    """Splits the weight instead, as for GPT-2's one matmul for query, key and value."""
    product, parts = g.producer(node["x"], "matmul"), g.readers(node["x"])
    if not product or not _has_rows_alone(product) or node.out.dtype != product.out.dtype:
        return None
    if not 0 < len(parts) <= _MOST_PARTS or not all(map(_cuts_columns, parts)):
        return None
    columns = product.out.shape[-1]
    if sizes.total(part.out.shape[-1] for part in parts) != columns:
        return None
    axes = {"y": 0 if product.attr("transpose_y") else 1, "bias": 0}
    terms = {role: product[role] for role in product.inputs if role != "x"}
    for role, term in terms.items():
        if (
            role not in axes
            or not g.is_constant(term)
            or term.shape[axes[role] :][:1] != (columns,)
        ):
            return None
    cut = {r: g.amend(node, x=v, axes=(axes[r],), out_dtype=v.dtype) for r, v in terms.items()}
    return g.amend(product, **cut)


FIRST = (transposed_weight, regrouped_rows, padded_input)
BEFORE_LAYOUT = (regrouped_rows, split_product)
RULES = (
    transposed_factor,
    regrouped_rows,
    bias,
    scale,
    activation,
    clip,
    hard_swish,
    hard_sigmoid,
    after_activation,
    residual,
)

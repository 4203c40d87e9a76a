"""Attention, as models and programs spell it out: softmax(query @ key.T * scale + mask) @ value."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

from kernelserve.ir import sizes
from kernelserve.ir.formula import apply
from kernelserve.ir.graph import Node, Value
from kernelserve.ir.shapes import Shape

from ..constants import is_released
from ..halves import HALVES
from ..patterns import call, reading, scaling, tensor, x
from ..rewriter import CONSTANTS, Rewriter, rule
from .simplify import last_two_swapped, moved, permutation

_MOST_STEPS = 6  # between the first matmul and the softmax
_NEARLY_ZERO = -1e-30  # for a fill of 0, since the kernel keeps the scores where a mask is 0
_HEADS_FIRST = (0, 2, 1, 3)

_WITHOUT_NANS = call("where", call("is_nan", x), 0, x)
_FILLED_WHERE_FALSE = call("where", tensor("condition", None), x, tensor("fill"))
_FILLED_WHERE_TRUE = call("where", tensor("condition", None), tensor("fill"), x)


class _Step(NamedTuple):
    """One thing that is done to the scores."""

    kind: str
    operand: Value | None = None  # a mask, or a condition
    number: Value | float = 0  # a scale or a fill. A program's is known only when it runs.


def _is_single(value: Value) -> bool:
    return value.dtype == "float32" and set(value.shape) <= {1}


def _steps_back(g: Rewriter, scores: Value) -> Iterator[tuple[Value, _Step]]:
    """Each way to read the scores as a step from earlier ones."""
    if scaled := scaling(g, scores):
        yield scaled[0], _Step("multiply", number=scaled[1])
    if (view := moved(g, scores, "reshape")) and view["x"].shape[-2:] == scores.shape[-2:]:
        yield view["x"], _Step("regroup")
    function, operands = reading(g, scores)
    if function == "add":
        for earlier, mask in operands, operands[::-1]:
            if mask.dtype == "float32":
                yield earlier, _Step("add", mask)
    if function in ("multiply", "divide") and not scaled:
        for earlier, factor in [operands, operands[::-1]][: 2 if function == "multiply" else 1]:
            if _is_single(factor) and not g.is_constant(factor):
                yield earlier, _Step(function, number=factor)
    for kind, pattern in ("show", _FILLED_WHERE_FALSE), ("hide", _FILLED_WHERE_TRUE):
        if (found := pattern.match(g, scores)) and _is_single(found["fill"]):
            yield found["x"], _Step(kind, found["condition"], found["fill"])


def _trace(
    g: Rewriter, scores: Value, depth: int = 0
) -> tuple[Node, list[tuple[_Step, Shape]]] | None:
    """The matmul that the scores come from, and the steps since, each with its result's shape."""
    if scores.dtype != "float32" or not g.sole(scores) or depth > _MOST_STEPS:
        return None
    if product := _plain_product(g.producer(scores, "matmul"), "transpose_y", "bias"):
        return product, [
            (_Step("add", bias), scores.shape) for bias in product.inputs.get("bias", ())
        ]
    for earlier, step in _steps_back(g, scores):
        if (earlier.rank == scores.rank or step.kind == "regroup") and (
            found := _trace(g, earlier, depth + 1)
        ):
            return found[0], [*found[1], (step, scores.shape)]
    return None


def _plain_product(node: Node | None, *allowed: str) -> Node | None:
    """The matmul, if it is of float matrices and has no other input or attribute than these."""
    if not node or is_released(node["y"]):
        return None
    given = {*node.inputs, *(name for name in node.attrs if node.attrs[name])}
    if not given <= {"x", "y", "out_dtype", *allowed} or min(node["x"].rank, node["y"].rank) < 2:
        return None
    others = (node["x"], node.out, *node.inputs.get("bias", ()))
    fits = all(each.dtype == "float32" for each in others)
    return node if fits and node["y"].dtype in ("float32", *HALVES) else None


def _fill(g: Rewriter, given: Value) -> Value:
    if (number := g.number(given)) is not None:
        return g.scalar(number or _NEARLY_ZERO)
    return g.reshape(apply("where", given, given, _NEARLY_ZERO), ())


def _gathered(
    g: Rewriter, query: Value, steps: list[_Step]
) -> tuple[Value, float, Value | None, str] | None:
    """The steps as attention's query, scale, mask and mask mode.

    A scale that is not known yet goes into the query, as the kernel's own does. One mask cannot
    hide some keys by adding and others by filling.
    """
    scale, mask, mode = 1.0, None, "added"
    for kind, operand, given in steps:
        if kind in ("show", "hide") and (mode == "filled" or not mask):
            sides = [mask or g.scalar(0), _fill(g, cast(Value, given))][
                :: 1 if kind == "show" else -1
            ]
            mask, mode = g.add("where", condition=operand, x=sides[0], y=sides[1]), "filled"
        elif kind in ("multiply", "divide") and mode == "added":
            if isinstance(given, Value):
                factor = g.reshape(given, ())
                query = g.add(kind, x=query, y=factor)
            else:
                scale, factor = scale * given, g.scalar(given)
            mask = mask and g.add(kind, x=mask, y=factor)
        elif kind == "add" and mode == "added":
            mask = g.add("add", x=mask, y=operand) if mask else operand
        elif kind != "regroup":
            return None
    return query, scale, mask, mode


@rule("matmul", needs=["softmax"])
def spelled_out(g: Rewriter, node: Node) -> Value | None:
    if not _plain_product(node) or not g.sole(weights := node["x"]):
        return None
    while (view := moved(g, weights, "reshape")) and view["x"].shape[-2:] == weights.shape[-2:]:
        weights = view["x"]
    guarded = _WITHOUT_NANS.match(g, weights)
    softmax = g.producer(guarded["x"], "softmax") if guarded else g.sole(weights, "softmax")
    if not softmax or softmax.attr("axis") not in (-1, softmax.out.rank - 1):
        return None
    if not (traced := _trace(g, softmax["x"])):
        return None
    product, steps = traced
    if g.is_input(product["y"]) and product["y"].rank == 2 and not product.attr("transpose_y"):
        return None  # a dense layer, whose weight is better packed than transposed by each call
    if not (terms := _gathered(g, product["x"], [step for step, _ in steps])):
        return None
    (query, scale, mask, mode), key, value = terms, product["y"], node["y"]
    if scaled := scaling(g, key):
        key, scale = scaled[0], scale * scaled[1]
    if not product.attr("transpose_y"):
        key = g.transpose(key, last_two_swapped(key.rank))

    masked = [shape for step, shape in steps if step.operand]
    if weights is not node["x"] or any(step.kind == "regroup" for step, _ in steps):
        # The heads were part of the batch at some point. All go by the grouping that the mask has.
        batch = (masked or [product.out.shape])[0][:-2]
        before = [product.out.shape, *(shape for _, shape in steps)]
        grows = any(s.operand and shape != was for (s, shape), was in zip(steps, before))  # noqa: B905
        alike = query.shape[:-2] == key.shape[:-2] and value.shape[:-2] == node["x"].shape[:-2]
        if grows or not alike or len(set(masked)) > 1:
            return None
        query, key, value = (g.reshape(v, (*batch, *v.shape[-2:])) for v in (query, key, value))
    elif softmax.out.shape != product.out.shape:  # the mask may have more rows than the query
        if sizes.differ(softmax.out.shape[-1], key.shape[-2]):
            return None
        query = g.broadcast(query, (*softmax.out.shape[:-1], query.shape[-1]))

    result = g.add(
        "attention",
        query=query,
        key=key,
        value=value,
        mask=mask,
        scale=scale,
        zero_masked_rows=bool(guarded),
        mask_mode=mode,
    )
    return g.reshape(result, node.out.shape)


@rule("attention", needs=[CONSTANTS])
def scaled_operand(g: Rewriter, node: Node) -> Value | None:
    for role in "query", "key":
        views: list[Node] = []
        value = node[role]
        while len(views) < 4 and (view := moved(g, value, "reshape", "transpose", "broadcast_to")):
            views.append(view)
            value = view["x"]
        if node.attr("scale") is not None and (scaled := scaling(g, value)):
            value = scaled[0]
            for view in reversed(views):
                value = g.amend(view, x=value)
            return g.amend(node, **{role: value}, scale=node.attr("scale") * scaled[1])
    return None


def _before_repeating(g: Rewriter, heads: Value) -> Value | None:
    """[..., kv_heads, S, E], if each of these was repeated to give `heads`."""
    if (spread := moved(g, heads, "broadcast_to")) and heads.rank >= 3:  # multi-query attention
        is_one_head = spread["x"].shape == (*heads.shape[:-3], 1, *heads.shape[-2:])
        return spread["x"] if is_one_head and heads.shape[-3] != 1 else None
    merged = moved(g, heads, "reshape")
    repeated = merged and moved(g, merged["x"], "broadcast_to")
    if not repeated or repeated.out.rank != heads.rank + 1 or heads.rank < 3:
        return None
    *outer, copies, rows, size = repeated.out.shape
    if (*outer[:-1], outer[-1] * copies, rows, size) != heads.shape:
        return None
    if repeated["x"].shape != (*outer, 1, rows, size):
        return None
    return g.reshape(repeated["x"], (*outer, rows, size))


@rule("attention")
def grouped_heads(g: Rewriter, node: Node) -> Value | None:
    if node.attr("heads") or node["query"].shape[-3:-2] != node["key"].shape[-3:-2]:
        return None
    key, value = _before_repeating(g, node["key"]), _before_repeating(g, node["value"])
    if key and value and key.shape[:-1] == value.shape[:-1]:
        return g.amend(node, key=key, value=value)
    return None


@rule("attention")
def heads_out_of_the_batch(g: Rewriter, node: Node) -> Value | None:
    """Splits the batch into batch and heads, for attention that was written with 3-D matmuls."""
    merged, roles = moved(g, node["query"], "reshape"), ("query", "key", "value")
    if not merged or node.attr("heads") or merged["x"].rank != 4 or node.out.rank != 3:
        return None
    batch = merged["x"].shape[:2]
    if any(node[role].shape[:-2] != (math.prod(batch),) for role in roles):
        return None
    if "mask" in node.inputs and node["mask"].shape[:-2] not in ((), (1,)):
        return None
    operands = {role: g.reshape(node[role], (*batch, *node[role].shape[1:])) for role in roles}
    return g.reshape(g.amend(node, **operands), node.out.shape)


def _is_split(g: Rewriter, heads: Value) -> bool:
    expanded = moved(g, heads, "broadcast_to")
    view = moved(g, expanded["x"] if expanded else heads, "transpose")
    return view is not None and permutation(view) == _HEADS_FIRST


def _side_by_side(g: Rewriter, heads: Value) -> Value:
    """[batch, heads, rows, size] as [batch, rows, heads * size]"""
    batch, count, rows, size = heads.shape
    expanded = moved(g, heads, "broadcast_to")
    if expanded and expanded["x"].rank == 4 and expanded["x"].shape[1::2] == (count, size):
        return g.broadcast(_side_by_side(g, expanded["x"]), (batch, rows, count * size))
    return g.reshape(g.transpose(heads, _HEADS_FIRST), (batch, rows, count * size))


@rule("attention")
def heads_side_by_side(g: Rewriter, node: Node) -> Value | None:
    """Reads the heads where the matmuls left them, and writes them as the next one wants."""
    query, key, value = operands = node["query"], node["key"], node["value"]
    if node.attr("heads") or not all(each.rank == 4 for each in operands):
        return None
    if not all(isinstance(size, int) and size for each in operands for size in each.shape[1::2]):
        return None
    if key.shape[1] != value.shape[1] or sum(_is_split(g, each) for each in operands) < 2:
        return None
    query, key, value = (_side_by_side(g, each) for each in operands)
    heads, kv_heads = (each.shape[1] for each in operands[:2])
    result = g.amend(node, query=query, key=key, value=value, heads=heads, kv_heads=kv_heads)
    batch, _, rows, size = node.out.shape
    return g.transpose(g.reshape(result, (batch, rows, heads, size)), _HEADS_FIRST)


RULES = (spelled_out, scaled_operand, grouped_heads, heads_out_of_the_batch)
AFTER_LAYOUT = (heads_side_by_side,)

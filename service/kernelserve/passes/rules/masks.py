"""Attention's masks: left as small as they are, and causal ones not built at all."""

from __future__ import annotations

import math

import numpy as np

from kernelserve.ir.graph import Node, Value
from kernelserve.ir.shapes import Shape

from ..elementwise import formula_of, is_exact
from ..patterns import call, number, tensor
from ..rewriter import Rewriter, rule
from .simplify import moved

_MOST_CONDITIONS = 6
_HIDING = call("where", tensor("shown", "bool"), 0, number("fill"))


@rule("attention")
def small_mask(g: Rewriter, node: Node) -> Value | None:
    """Drops the broadcast of a mask, which the kernel does itself."""
    expanded = "mask" in node.inputs and moved(g, node["mask"], "broadcast_to")
    return g.amend(node, mask=expanded["x"]) if expanded else None


def _function(g: Rewriter, value: Value) -> tuple[str | None, list[Value]]:
    """The function of two integer or bool tensors that gives the value, and its operands."""
    node = g.producer(value)
    if node and node.operator.name == "greater_equal":
        return "less_equal", [node["y"], node["x"]]
    formula = node and is_exact(node) and formula_of(node)
    if not formula or sum(isinstance(each, Value) for each in formula.operands) != 2:
        return None, []
    return formula.function, list(formula.operands)


def _conditions(g: Rewriter, shown: Value) -> list[Value]:
    """Splits a conjunction into the conditions that must all hold."""
    found: list[Value] = []
    pending = [shown]
    while pending:
        function, operands = _function(g, value := pending.pop())
        is_and = function == "minimum" and all(each.dtype == "bool" for each in operands)
        if is_and and len(found) + len(pending) < _MOST_CONDITIONS:
            pending += operands
        elif g.number(value) != 1:
            found.append(value)
    return found


def _counts_along(g: Rewriter, value: Value, shape: Shape) -> bool:
    """Whether the value is 0, 1, 2 ... in this shape, after any number of ones."""
    view = moved(g, value, "reshape")
    counter = g.producer(view["x"] if view else value, "range")
    if not counter or value.shape[-len(shape) :] != shape or set(value.shape[: -len(shape)]) - {1}:
        return False
    return (g.number(counter["start"]), g.number(counter["step"])) == (0, 1)


def _is_causal(g: Rewriter, shown: Value, lengths: Shape) -> bool:
    if shown.shape[-2:] != lengths:
        return False
    if (array := g.array(shown)) is not None:
        return bool((array == np.tri(array.shape[-2], array.shape[-1])).all())
    function, operands = _function(g, shown)
    if function != "less_equal":
        return False
    keys, queries = operands
    return _counts_along(g, keys, lengths[1:]) and _counts_along(g, queries, (lengths[0], 1))


@rule("attention")
def causal_mask(g: Rewriter, node: Node) -> Value | None:
    """Replaces a triangular mask with `is_causal`. Its fill must be -inf: with a finite one, a
    query that may see no key weighs the later ones too."""
    found = "mask" in node.inputs and _HIDING.match(g, node["mask"])
    if not found or found["fill"] != -math.inf or not node.attr("mask_mode"):
        return None
    lengths, conditions = (
        (node["query"].shape[-2], node["key"].shape[-2]),
        _conditions(g, found["shown"]),
    )
    others = [each for each in conditions if not _is_causal(g, each, lengths)]
    if len(others) == len(conditions):
        return None
    mask = None
    for each in others:
        mask = g.add("where", condition=each, x=mask or g.scalar(0), y=g.scalar(-math.inf))
    return g.amend(node, mask=mask, is_causal=True)


RULES = (small_mask, causal_mask)

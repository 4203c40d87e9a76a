"""Chooses the layers of a model that round their factors to int8 or bfloat16.

The choice rests on the weight and the CPU, never on a call's sizes. So a weight has one pack, and a
row's result does not depend on how many others come with it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple, cast

from kernelserve import _native
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.shapes import Concrete
from kernelserve.lowering.gemm import DEEPEST
from kernelserve.wire import FLOAT_DTYPES, ITEM_SIZES

from .constants import Constant

_WEIGHTS = {
    "matmul": ("y",),
    "mul": ("y",),
    "conv": ("weight",),
    "conv_transpose": ("weight",),
    "lstm": ("weight_x", "weight_h"),
    "taped_lstm": ("weight_x", "weight_h"),
    "gru": ("weight_x", "weight_h"),
}
_FEWEST_CHANNELS = 32


class _Matrix(NamedTuple):
    """A weight as its product sees it."""

    depth: int
    columns: int

    @property
    def repays_rounding(self) -> bool:
        """Rounding a row costs as much as some columns do, and scaling a sum as some depth."""
        return min(self) >= 64 and self.depth * self.columns >= 8192 and self.depth <= DEEPEST


@cache
def _has_instructions(precision: str) -> bool:
    cpu = _native.info()
    faster = {"bfloat16": cpu["native_bfloat16"], "int8": cpu["loops"] != "baseline"}
    return bool(faster.get(precision))


def rounded(graph: Graph, precision: str) -> Graph:
    """An imported graph, with `precision` on the layers that it makes faster."""

    def choose(node: Node) -> Node:
        is_fixed = all(isinstance(weight, Constant) for weight in _weights(node))
        if is_fixed and _gains(node, precision):
            return replace(node, attrs={**node.attrs, "precision": precision})
        return node

    return graph.with_nodes(list(map(choose, graph.nodes)))


def settled(graph: Graph, fixed: Iterable[Value], resident: Collection[Value]) -> Graph:
    """A program's graph, in which only the steps that gain by it keep the precision they ask for.

    The `fixed` inputs are the same in every call. A weight has to be among the `resident` constants
    and folded values, so that it is rounded once. A variable therefore stays exact.
    """
    nodes, known = [], set(fixed)
    for node in graph.nodes:
        if runs_once := all(value in known for value in node.reads()):
            known.update(node.outputs.values())
        # An imported model has chosen for itself, and may have only those packs left.
        if "precision" in node.attrs and not all(each.constant for each in _weights(node)):
            is_kept = all(each in resident for each in _weights(node))
            if not (is_kept and not runs_once and _gains(node, node.attr("precision"))):
                node = replace(
                    node, attrs={k: v for k, v in node.attrs.items() if k != "precision"}
                )
        nodes.append(node)
    return graph.with_nodes(nodes)


def layers(graph: Graph) -> dict[str, list[str]]:
    """The names of the float products, convolutions and recurrent layers, by their precision."""
    found: dict[str, list[str]] = {}
    for node in filter(_is_float_layer, graph.nodes):
        found.setdefault(node.attr("precision"), []).append(node.name)
    return dict(sorted(found.items()))


def saved_bytes(graph: Graph) -> int:
    """By how much the packs are smaller than the weights that they are made of."""
    saved = {
        weight: math.prod(cast(Concrete, weight.shape))
        * (ITEM_SIZES[weight.dtype] - ITEM_SIZES[node.attr("precision")])
        for node in graph.nodes
        if "precision" in node.attrs
        for weight in _weights(node)
    }
    return sum(saved.values())


def _weights(node: Node) -> list[Value]:
    return [node[role] for role in _WEIGHTS.get(node.operator.name, ())]


def _is_float_layer(node: Node) -> bool:
    weights = _weights(node)
    return bool(weights) and all(each.dtype in FLOAT_DTYPES for each in (node["x"], *weights))


def _gains(node: Node, precision: str) -> bool:
    if not _has_instructions(precision) or not _is_float_layer(node):
        return False
    # A weight with a scale of its own is computed anew by each call.
    if any(role.endswith(("_scale", "_zero_point")) for role in node.inputs):
        return False
    if not all(isinstance(size, int) for weight in _weights(node) for size in weight.shape):
        return False
    # On fewer channels, as an image has, a convolution's patches are mostly copying.
    if node.operator.name == "conv" and cast(int, node["weight"].shape[1]) < _FEWEST_CHANNELS:
        return False
    return all(each.repays_rounding for each in _matrices(node))


def _matrices(node: Node) -> Iterator[_Matrix]:
    for weight in _weights(node):
        shape = cast(Concrete, weight.shape)
        match node.operator.name:
            case "mul":
                split = node.attr("y_num_col_dims")
                yield _Matrix(math.prod(shape[:split]), math.prod(shape[split:]))
            case "matmul" if len(shape) == 1:
                yield _Matrix(shape[0], 1)
            case "matmul":
                yield _Matrix(*shape[-2:][:: -1 if node.attr("transpose_y") else 1])
            case "conv":
                yield _Matrix(math.prod(shape[1:]), shape[0] // node.attr("groups"))
            case "conv_transpose":
                yield _Matrix(shape[0] // node.attr("groups"), math.prod(shape[1:]))
            case _:
                yield _Matrix(*shape)

"""Chooses the layers of a model that run in int8, by dynamic quantisation, or in bfloat16.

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
from kernelserve.lowering.gemm import DEEPEST, INT8_BLOCKS
from kernelserve.wire import FLOAT_DTYPES

from .constants import Constant

WEIGHTS = {
    "matmul": ("y",),
    "mul": ("y",),
    "conv": ("weight",),
    "squeeze_excite_conv": ("weight",),
    "conv_transpose": ("weight",),
    "lstm": ("weight_x", "weight_h"),
    "taped_lstm": ("weight_x", "weight_h"),
    "gru": ("weight_x", "weight_h"),
}
_FEWEST_CHANNELS = 32


class _Matrix(NamedTuple):
    """A weight as the right operand of a GEMM."""

    k: int
    n: int

    @property
    def repays_rounding(self) -> bool:
        """Quantising an input row costs as much as some of N, and rescaling a sum as some of K."""
        return min(self) >= 64 and self.k * self.n >= 8192 and self.k <= DEEPEST


@cache
def _has_instructions(precision: str) -> bool:
    cpu = _native.info()
    faster = {"bfloat16": cpu["native_bfloat16"], "int8": cpu["loops"] != "baseline"}
    return bool(faster.get(_dtype(precision)))


def _dtype(precision: str) -> str:
    return "int8" if precision == INT8_BLOCKS else precision


def for_model(graph: Graph, precision: str, outputs: Collection[str]) -> str:
    """int8 takes a scale for each block in a language model, whose activations have outliers.
    One is known by an output that has a number for each row of an embedding."""
    tables = (node["x"] for node in graph.nodes if node.operator.name == "gather")
    vocabularies = {each.shape[0] for each in tables if each.rank == 2}
    logits = (each for name, each in graph.outputs.items() if name in outputs and each.rank >= 2)
    is_language = any(each.shape[-1] in vocabularies for each in logits)
    return INT8_BLOCKS if precision == "int8" and is_language else precision


def of_layer(node: Node, precision: str) -> str:
    """What an imported model's node runs in."""
    is_fixed = all(isinstance(weight, Constant) for weight in _weights(node))
    if not is_fixed or not _gains(node, precision):
        return "float32"
    return precision if node.operator.name == "matmul" else _dtype(precision)


def rounded(graph: Graph, precision: str) -> Graph:
    """An imported graph, with `precision` on the layers that it makes faster."""

    def choose(node: Node) -> Node:
        own = of_layer(node, precision)
        return node if own == "float32" else replace(node, attrs={**node.attrs, "precision": own})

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
    """The names of the float matmuls, convolutions and recurrent layers, by their precision."""
    found: dict[str, list[str]] = {}
    for node in filter(_is_float_layer, graph.nodes):
        found.setdefault(_dtype(node.attr("precision")), []).append(node.name)
    return dict(sorted(found.items()))


def _weights(node: Node) -> list[Value]:
    return [node[role] for role in WEIGHTS.get(node.operator.name, ())]


def _is_float_layer(node: Node) -> bool:
    weights = _weights(node)
    return bool(weights) and all(each.dtype in FLOAT_DTYPES for each in (node["x"], *weights))


def _gains(node: Node, precision: str) -> bool:
    if not _has_instructions(precision) or not _is_float_layer(node):
        return False
    if any(each.dtype == "float64" for each in node.outputs.values()):
        return False
    # A weight with a scale of its own is computed anew by each call.
    if any(role.endswith(("_scale", "_zero_point")) for role in node.inputs):
        return False
    if not all(isinstance(size, int) for weight in _weights(node) for size in weight.shape):
        return False
    # On fewer channels, as an image has, a convolution is mostly im2col's copying.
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

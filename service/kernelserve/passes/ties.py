"""Holds a tied embedding once: its rows are read from the pack of the matmul that gives the logits.

Exporters tie them in three ways: one tensor, one tensor and its transpose, or two equal tensors.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelserve import _native
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.types import TensorType
from kernelserve.lowering.gemm import DEEPEST, arithmetic
from kernelserve.ops import ALL_OPERATORS
from kernelserve.wire import to_array

from .constants import bytes_of
from .halves import HALVES
from .precision import of_layer
from .rules.simplify import permutation

_SMALLEST = 4096  # bytes
_ROWS_COMPARED = 256  # at a time, so that unequal tensors are soon told apart


class _Matrix(NamedTuple):
    """A constant, seen with a row for each token."""

    constant: Value
    has_token_rows: bool  # or else it is transposed

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.constant.constant
        return self.constant.constant.shape[:: 1 if self.has_token_rows else -1]

    def equals(self, other: _Matrix) -> bool:
        if self.constant is other.constant:
            return self == other
        if (self.shape, self.constant.dtype) != (other.shape, other.constant.dtype):
            return False
        mine, theirs = self._array(), other._array()
        starts = range(0, len(mine), _ROWS_COMPARED)
        pieces = (slice(start, start + _ROWS_COMPARED) for start in starts)
        return all(np.array_equal(mine[piece], theirs[piece]) for piece in pieces)

    def _array(self) -> np.ndarray:
        assert self.constant.constant
        array = to_array(self.constant.constant)
        return array if self.has_token_rows else array.T


class Ties:
    """Found once, in a graph that has all of a model's nodes as they were written."""

    def __init__(self, whole: Graph, precision: str) -> None:
        self._weights: dict[_Matrix, _Matrix] = {}  # by the table that each stands in for
        self._precisions: dict[_Matrix, str] = {}
        transposes = _transposes(whole)
        weights = {
            weight: of_layer(_reading(node, weight), precision)
            for node in whole.nodes
            if (weight := _weight_of(node, transposes))
        }
        for table in dict.fromkeys(_table_of(node, transposes) for node in whole.nodes):
            for weight in filter(table.equals, weights) if table else ():
                if table and _is_readable(weight, weights[weight]):
                    self._weights[table] = self._weights[weight] = weight
                    self._precisions[weight] = weights[weight]
                    break

    @property
    def tables(self) -> set[Value]:
        return {table.constant for table in self._weights}

    def applied(self, graph: Graph) -> Graph:
        if not self._weights:
            return graph
        transposes = _transposes(graph)
        nodes = [new for node in graph.nodes for new in self._rewritten(node, transposes)]
        return replace(graph, nodes=graph.with_nodes(nodes).pruned().nodes)

    def _rewritten(self, node: Node, transposes: Mapping[Value, Value]) -> Iterator[Node]:
        table, weight = _table_of(node, transposes), _weight_of(node, transposes)
        if weight in self._precisions:
            yield _reading(node, weight)
        elif table in self._weights:
            yield self._columns(node, self._weights[table], node.out, indices=node["indices"])
        elif node.operator.name == "transpose" and (source := transposes.get(node.out)):
            # A caller may ask for any value, so even this one must not need the original.
            if weight := self._weights.get(_Matrix(source, False)):
                yield self._columns(node, weight, node.out)
            elif weight := self._weights.get(_Matrix(source, True)):
                rows = Value(source.name, TensorType(source.dtype, source.shape))
                yield from (self._columns(node, weight, rows), node.reading({source: rows}))
            else:
                yield node
        else:
            yield node

    def _columns(self, node: Node, weight: _Matrix, out: Value, **given: Value) -> Node:
        n, k = weight.shape
        attrs: dict[str, Hashable] = {"k": k, "n": n, "transpose_y": weight.has_token_rows}
        attrs |= {"precision": self._precisions[weight], "out_dtype": out.dtype}
        inputs = {role: (value,) for role, value in {**given, "y": weight.constant}.items()}
        operator = ALL_OPERATORS["weight_columns"]
        return Node(operator, inputs, attrs, {"out": out}, node.name, node.step)


def _transposes(graph: Graph) -> dict[Value, Value]:
    nodes = (node for node in graph.nodes if node.operator.name == "transpose")
    return {n.out: n["x"] for n in nodes if n["x"].constant and permutation(n) == (1, 0)}


def _matrix(
    value: Value, transposes: Mapping[Value, Value], has_token_rows: bool
) -> _Matrix | None:
    source = transposes.get(value, value)
    is_matrix = source.constant and source.rank == 2 and source.dtype in ("float32", *HALVES)
    if is_matrix and bytes_of(source) >= _SMALLEST:
        return _Matrix(source, has_token_rows == (source is value))
    return None


def _table_of(node: Node, transposes: Mapping[Value, Value]) -> _Matrix | None:
    is_lookup = node.operator.name == "gather" and node.attr("axis") == 0
    return _matrix(node["x"], transposes, True) if is_lookup else None


def _weight_of(node: Node, transposes: Mapping[Value, Value]) -> _Matrix | None:
    is_plain = node.operator.name == "matmul" and node.inputs.keys() <= {"x", "y", "bias"}
    return _matrix(node["y"], transposes, node.attr("transpose_y")) if is_plain else None


def _reading(matmul: Node, weight: _Matrix) -> Node:
    """The matmul, reading the constant itself."""
    inputs = {**matmul.inputs, "y": (weight.constant,)}
    attrs = {name: value for name, value in matmul.attrs.items() if name != "transpose_y"}
    transposed = {"transpose_y": True} if weight.has_token_rows else {}
    return replace(matmul, inputs=inputs, attrs=attrs | transposed)


def _is_readable(weight: _Matrix, precision: str) -> bool:
    (n, k), y = weight.shape, (weight.constant.dtype, (), weight.has_token_rows)
    return k <= DEEPEST and _native.weight_columns(y, k, n, *arithmetic(precision)) is not None

"""Turns formulas from one 8-bit tensor to another into lookup tables.

A statically quantised file rounds to 8 bits after every operator, so a GELU is four formulas. Its
input has only 256 values, and the same formulas are run on those as the model loads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelserve.interruption import check_interrupted
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.types import TensorType
from kernelserve.ops import ALL_OPERATORS
from kernelserve.ops.quantization import BYTE_DTYPES, BYTE_VALUES

from .constants import Constant, constant, deferred, is_released

# Constants that vary along the last axis need a table for each column, which must stay in cache.
_MOST_COLUMNS = 1024


class _Table(NamedTuple):
    source: Value  # whose bytes index it
    entries: Value  # [256, 1, ..., columns]
    is_chain: bool  # whether it stands for more than one formula


def tabulated(graph: Graph) -> Graph:
    tables: dict[Value, _Table] = {}
    nodes = []
    for node in graph.nodes:
        check_interrupted()
        if table := _table_of(node, tables):
            tables[node.out] = table
        # One formula takes about as long as reading a table for each column.
        if table and (table.is_chain or table.entries.shape[-1] == 1):
            inputs = {"x": (table.source,), "table": (table.entries,)}
            node = replace(node, operator=ALL_OPERATORS["byte_lookup"], inputs=inputs, attrs={})
        nodes.append(node)
    return graph.with_nodes(nodes).pruned() if tables else graph


def _table_of(node: Node, tables: dict[Value, _Table]) -> _Table | None:
    # Integer arithmetic may refuse a value that the input never holds.
    if node.operator.name != "formula" or node.is_sealed or node.attr("exact"):
        return None
    out, constants = node.out, [x for x in node.reads() if isinstance(x, Constant)]
    variables = {x for x in node.reads() if not isinstance(x, Constant)}
    if not variables or any(x.dtype not in BYTE_DTYPES for x in (out, *variables)):
        return None
    if any(x.shape != out.shape for x in variables) or not all(map(_is_row, constants)):
        return None
    source, *others = {tables[x].source if x in tables else x for x in variables}
    if others:
        return None

    shape = (BYTE_VALUES, *[1] * max(out.rank - 1, 1))
    known = {x: tables[x].entries for x in variables if x in tables}
    is_chain = bool(known)
    if source in variables:
        every_byte = np.arange(BYTE_VALUES, dtype=np.uint8).view(source.dtype).reshape(shape)
        known[source] = constant("every byte", every_byte)
    widths = (x.shape[-1] for x in (*constants, *known.values()) if x.rank)
    columns = next((width for width in widths if width != 1), 1)
    entries = Value(out.name, TensorType(out.dtype, (*shape[:-1], columns)))
    on_every_byte = replace(node.reading(known), outputs={"out": entries})
    return _Table(source, deferred(on_every_byte)["out"], is_chain)


def _is_row(value: Value) -> bool:
    *outer, columns = value.shape or (1,)
    is_short = isinstance(columns, int) and 0 < columns <= _MOST_COLUMNS
    return is_short and all(size == 1 for size in outer) and not is_released(value)

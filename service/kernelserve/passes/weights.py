"""Lets the packs of a model's weights replace their originals."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from kernelserve import _native
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.shapes import Concrete
from kernelserve.lowering import gemm
from kernelserve.lowering.builder import PlanBuilder
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.slots import Slot
from kernelserve.ops.quantization import BYTE_DTYPES

from .constants import Constant, Evaluator, Held, is_released
from .precision import rounded

_SMALLEST = 4096  # bytes. Equal constants that are smaller may stand in for each other.


class Reading(NamedTuple):
    """All that decides which pack a product reads its weight through. No size does."""

    x_dtype: str
    transposed: bool
    precision: str


def readings(graph: Graph) -> dict[Value, Hashable]:
    """The constants that the graph reads only through one pack."""
    found: dict[Value, Reading | None] = dict.fromkeys(graph.outputs.values())
    for node in graph.nodes:
        for role, values in node.inputs.items():
            for value in values:
                if isinstance(value, Constant):
                    reading = _reading(node) if role == "y" else None
                    found[value] = reading if found.get(value, reading) == reading else None
    return {value: reading for value, reading in found.items() if reading}


def _reading(node: Node) -> Reading | None:
    """A convolution's pack is left out, since its layout depends on the image's size."""
    if node.operator.name != "matmul" or node["y"].rank != 2:
        return None
    x, y = node["x"], node["y"]
    if not all(isinstance(size, int) and 0 < size <= gemm.DEEPEST for size in y.shape):
        return None
    is_scaled = "y_scale" in node.inputs or "y_zero_point" in node.inputs
    is_plain = x.dtype == y.dtype == "float32" and not is_scaled
    is_packed = is_plain or {x.dtype, y.dtype} <= BYTE_DTYPES
    return Reading(x.dtype, node.attr("transpose_y"), node.attr("precision")) if is_packed else None


def release_originals(
    whole: Graph, optimized: Graph, evaluator: Evaluator, precision: str = "float32"
) -> None:
    """Packs the weights of the optimized graph's products, and frees what nothing else can read.

    `whole` has every node of the model, for any sizes, as it was before the passes. Call this
    before any plan of the model runs.
    """
    anywhere = readings(rounded(whole, precision))
    given = {value for node in whole.nodes for value in node.reads()}
    for value, reading in readings(optimized).items():
        assert isinstance(value, Held) and isinstance(reading, Reading) and value.constant
        # What the evaluator made, it can make again for a graph that reads it in another way.
        can_spare = anywhere.get(value) == reading if value in given else evaluator.made(value)
        if can_spare and not is_released(value) and value.constant.data.nbytes >= _SMALLEST:
            _pack(value.resident, value.dtype, value.constant.shape, reading, evaluator.limits)
            evaluator.packed[value.origin] = reading
            value.constant.data.release()
            value.resident.release()
    _native.release_freed_memory()


def _pack(
    weight: _native.Resident, dtype: str, shape: Concrete, reading: Reading, limits: Limits
) -> None:
    builder = PlanBuilder(limits, {})
    x = builder.feed(Slot(reading.x_dtype, (1, shape[reading.transposed]), 0))
    y = builder.feed(Slot(dtype, shape, 1, may_be_resident=True))
    factors = gemm.Matrices(x), gemm.Matrices(y, reading.transposed)
    out = gemm.multiply(builder, *factors, "float32", precision=reading.precision)
    builder.finish([out], 1, {}).prepare([None, weight], None)

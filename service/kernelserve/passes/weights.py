"""Lets the packs of a model's weights replace their originals, and sizes up the other packs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from kernelserve import _native
from kernelserve.ir import windows
from kernelserve.ir.arguments import AnyArguments, Arguments
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.lowering import gemm
from kernelserve.lowering.builder import PlanBuilder
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.slots import Slot
from kernelserve.ops.packed_weights import PARTS
from kernelserve.ops.quantization import BYTE_DTYPES
from kernelserve.wire import ITEM_SIZES

from .constants import Constant, Evaluator, Held, bytes_of, is_released, resident_of
from .halves import HALVES, widened
from .precision import WEIGHTS, rounded

_SMALLEST = 4096  # bytes. Equal constants that are smaller may stand in for each other.
_LARGE_SIDE = 256  # stands for an image's size that is not known yet, and gives the largest pack


class Reading(NamedTuple):
    """All that decides which pack a matmul reads its weight through. No size does."""

    x_dtype: str
    transposed: bool
    precision: str
    k: int
    n: int
    blocks: gemm.Blocks | None = None
    parts: tuple[Value, ...] = ()  # with `blocks`, the codes, the scales and any zero points


def readings(graph: Graph) -> dict[Value, Hashable]:
    """The constants that the graph reads only through one pack."""
    found: dict[Value, Reading | None] = dict.fromkeys(graph.outputs.values())
    for node in graph.nodes:
        for role, values in node.inputs.items():
            for value in values:
                if isinstance(value, Constant):
                    reading = _reading(node) if role in PARTS else None
                    found[value] = reading if found.get(value, reading) == reading else None
    return {value: reading for value, reading in found.items() if reading}


def _reading(node: Node) -> Reading | None:
    """A convolution's pack is left out, since its layout depends on the image's size."""
    if node.operator.name in ("block_matmul", "weight_columns"):
        k, n, bits, size = map(node.attr, ("k", "n", "bits", "block_size"))
        if not bits:
            return Reading("float32", node.attr("transpose_y"), node.attr("precision"), k, n)
        parts = tuple(node[role] for role in PARTS if role in node.inputs)
        blocks = gemm.Blocks(bits, size, *(each.dtype for each in parts[1:]))
        is_held = all(isinstance(each, Held) for each in parts)
        return Reading("float32", True, "float32", k, n, blocks, parts) if is_held else None
    if node.operator.name != "matmul" or node["y"].rank != 2:
        return None
    x, y, transposed = node["x"], node["y"], node.attr("transpose_y")
    k, n = y.shape[:: -1 if transposed else 1]
    if not (isinstance(k, int) and isinstance(n, int) and 0 < k <= gemm.DEEPEST and n):
        return None
    is_scaled = "y_scale" in node.inputs or "y_zero_point" in node.inputs
    is_plain = x.dtype == "float32" and y.dtype in ("float32", *HALVES) and not is_scaled
    is_packed = is_plain or {x.dtype, y.dtype} <= BYTE_DTYPES
    return Reading(x.dtype, transposed, node.attr("precision"), k, n) if is_packed else None


def release_originals(
    whole: Graph, optimized: Graph, evaluator: Evaluator, precision: str = "float32"
) -> None:
    """Packs the weights of the optimized graph's matmuls, and frees what nothing else can read.

    `whole` has every node of the model, for any sizes, as it was before the passes. Call this
    before any plan of the model runs.
    """
    anywhere = readings(rounded(widened(whole), precision))
    given = {value for node in whole.nodes for value in node.reads()}
    freed = 0
    for value, reading in readings(optimized).items():
        assert isinstance(reading, Reading)
        parts = reading.parts or (value,)
        # What the evaluator made, it can make again for a graph that reads it in another way.
        spare = [
            each
            for each in parts
            if (anywhere.get(each) == reading if each in given else evaluator.made(each))
            and bytes_of(each) >= _SMALLEST
        ]
        if value is parts[0] and value in spare and not is_released(value):
            evaluator.footprint.expect(brief=_pack_bytes(value, reading.precision))
            _pack(parts, reading, evaluator.limits)
            for each in spare:
                evaluator.packed[cast(Held, each).origin] = reading
                release(each)
            evaluator.footprint.expect()
            # The pool keeps a freed original, and a pack of another size does not take its place.
            if (freed := freed + bytes_of(value)) > evaluator.footprint.nbytes // 8:
                _native.release_freed_memory()
                freed = 0
    _native.release_freed_memory()


def release(weight: Value) -> None:
    """Frees a constant's own bytes. Nothing but its packs can be read from then on."""
    assert isinstance(weight, Held) and weight.constant
    weight.constant.data.release()
    weight.resident.release()


def unmade_pack_bytes(graph: Graph) -> int:
    """About how many bytes of packs calls will make, beside originals that have to stay."""
    packs = {
        (value, _growth(node)): _pack_bytes(value, str(node.attrs.get("precision", "float32")))
        for node in graph.nodes
        for role in WEIGHTS.get(node.operator.name, ())
        if (value := node[role]).constant and not is_released(value)
    }
    total = sum(round(nbytes * growth) for (_, growth), nbytes in packs.items())
    return total * 9 // 8  # for the padding of panels


def _growth(node: Node) -> float:
    """How many elements the node's pack has for each of its weight's: more with Winograd."""
    if node.operator.name != "conv" or not node["weight"].constant:
        return 1
    x, weight, groups = node["x"], node["weight"], node.attr("groups")
    types = {role: [value.type for value in values] for role, values in node.inputs.items()}
    ctx: AnyArguments = Arguments(node.operator, types, node.attrs, ())
    sizes = windows.images_of(ctx).sizes
    outputs, inputs, *kernel = cast("tuple[int, ...]", weight.shape)
    window = windows.sliding(ctx, sizes, tuple(kernel), windows.per_axis(ctx, "stride", len(sizes)))
    axes = tuple(
        axis if isinstance(axis.size, int) else axis._replace(size=_LARGE_SIDE, out=_LARGE_SIDE)
        for axis in window.axes
    )
    return _native.convolution_pack_growth(
        groups, inputs, outputs // groups, axes, x.dtype, weight.dtype, node.attr("precision")
    )


def _pack_bytes(weight: Value, precision: str) -> int:
    """The size of a weight's pack, without its padding."""
    if weight.dtype in BYTE_DTYPES:
        return bytes_of(weight)
    return bytes_of(weight) // ITEM_SIZES[weight.dtype] * ITEM_SIZES[gemm.arithmetic(precision)[0]]


def _pack(parts: Sequence[Value], reading: Reading, limits: Limits) -> None:
    x_dtype, transposed, precision, k, n, blocks, _ = reading
    builder, shape = PlanBuilder(limits, {}), (n, k) if transposed else (k, n)
    x = builder.feed(Slot(x_dtype, (1, k), 0))
    y, *others = (builder.feed(Slot(each.dtype, (0,), 0, may_be_resident=True)) for each in parts)
    factors = gemm.Matrices(x), gemm.Matrices(y.view(shape), transposed)
    epilogue = gemm.Epilogue(quantization=(None, None, *others))
    out = gemm.multiply(builder, *factors, "float32", epilogue, precision, blocks)
    builder.finish([out]).build(limits)[0].prepare([None, *map(resident_of, parts)], None)

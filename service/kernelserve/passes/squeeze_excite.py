"""Moves a squeeze-and-excite's two passes over an image into the convolutions around it.

The depthwise layer before it also gives the mean of its result, and the pointwise layer after it
multiplies its input by the gate. Rules replace only nodes of one result, so this comes after them.
"""

from __future__ import annotations

from dataclasses import replace

from kernelserve.ir import shapes, sizes
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ops import ALL_OPERATORS

from .elementwise import formula_of

_FUSED = ALL_OPERATORS["squeeze_excite_conv"]
_FEWEST_CHANNELS, _WIDEST_STRIDE = 16, 2  # that the depthwise kernel takes
# The pointwise kernel reads all of a weight for each few pixels, so it must stay in the L2 cache.
_MOST_WEIGHTS = 256 * 1024


def fuse_squeeze_excite(graph: Graph) -> Graph:
    if not any(map(_is_float32_conv, graph.nodes)):
        return graph
    producers = {v: n for n in graph.nodes if not n.is_sealed for v in n.outputs.values()}
    uses = graph.uses()
    changed: dict[Node, Node | None] = {}  # None for a node that goes
    for node in graph.nodes:
        if node.is_sealed or "x" not in node.inputs or not (source := producers.get(node["x"])):
            continue
        if source in changed:
            continue
        if _is_mean_of_pixels(node) and _is_depthwise(source):
            outputs = {**source.outputs, "mean": node.out}
            changed |= {source: replace(source, operator=_FUSED, outputs=outputs), node: None}
        elif _is_pointwise(node) and uses[node["x"]] == 1 and (factors := _gating(source)):
            inputs = {**node.inputs, "x": factors[:1], "gate": factors[1:]}
            changed |= {node: replace(node, operator=_FUSED, inputs=inputs), source: None}
    return graph.with_nodes([kept for node in graph.nodes if (kept := changed.get(node, node))])


def _is_float32_conv(node: Node) -> bool:
    if node.operator.name != "conv" or node.is_sealed or not node.attr("channels_last"):
        return False
    if any(role.endswith(("_scale", "_zero_point")) for role in node.inputs):
        return False
    is_fixed = all(isinstance(size, int) and size for size in node["weight"].shape)
    dtypes = {value.dtype for value in (*node.reads(), node.out)}
    return is_fixed and dtypes == {"float32"} and node.attr("precision") == "float32"


def _along_axes(node: Node, name: str) -> tuple[int | str, ...]:
    given = node.attr(name)
    return given if isinstance(given, tuple) else (given,)


def _is_depthwise(node: Node) -> bool:
    if not _is_float32_conv(node) or node["weight"].shape[:2] != (node.attr("groups"), 1):
        return False
    is_dense = _along_axes(node, "dilation")[-1] == 1
    is_near = int(_along_axes(node, "stride")[-1]) <= _WIDEST_STRIDE
    return is_dense and is_near and node.attr("groups") >= _FEWEST_CHANNELS


def _is_pointwise(node: Node) -> bool:
    if not _is_float32_conv(node) or node.attr("groups") != 1:
        return False
    outputs, inputs, *window = node["weight"].shape
    is_unpadded = all(
        each in (0, None) or isinstance(each, str) for each in _along_axes(node, "padding")
    )
    is_small = not sizes.exceeds(outputs * inputs, _MOST_WEIGHTS)
    return is_small and is_unpadded and {*window, *_along_axes(node, "stride")} == {1}


def _is_mean_of_pixels(node: Node) -> bool:
    match node.operator.name:
        case "avg_pool":
            is_whole = node.attr("kernel_size") is None and node.attr("channels_last")
        case "reduce_mean":
            rank = node["x"].rank
            axes = sorted(axis % rank for axis in node.attr("axis") or () if rank)
            is_whole = node.attr("keepdims") and axes == list(range(1, rank - 1))
        case _:
            return False
    return bool(is_whole) and node.inputs.keys() == {"x"} and node.out.dtype == "float32"


def _gating(node: Node) -> tuple[Value, Value] | None:
    """The image and the gate, if the node multiplies all the pixels of an image alike."""
    formula = formula_of(node)
    if not formula or formula.function != "multiply":
        return None
    if not all(isinstance(each, Value) and each.dtype == "float32" for each in formula.operands):
        return None
    for image, gate in formula.operands, formula.operands[::-1]:
        if image.type == node.out.type and set(shapes.padded(gate.shape, image.rank)[1:-1]) == {1}:
            return image, gate
    return None

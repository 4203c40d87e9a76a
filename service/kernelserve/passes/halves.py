"""Makes a graph of float16 or bfloat16 keep float32 between its nodes, as ONNX Runtime does.

A square or a score can then pass 65,504, and the rules for float32 apply. Only a cast and an output
round. What is 16 bits to begin with is widened as late as it can be, so weights stay as they are.
"""

from __future__ import annotations

from dataclasses import replace

from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.types import TensorType
from kernelserve.ops import ALL_OPERATORS
from kernelserve.ops.packed_weights import PARTS

from .precision import WEIGHTS

HALVES = ("float16", "bfloat16")
_WIDENING = {"out_dtype": "float32"}  # a model's own casts have `dtype`
_MOVES = ("reshape", "transpose", "slice", "gather")


def is_widening(node: Node) -> bool:
    """Whether the node is a cast that stands for a 16-bit value of the model."""
    return node.operator.name == "cast" and node.attrs == _WIDENING and node["x"].dtype in HALVES


def widened(graph: Graph) -> Graph:
    """The graph with float32 between its nodes. Its inputs, outputs and constants are the same."""
    returned = set(graph.outputs.values())
    nodes: list[Node] = []
    computed: dict[Value, Value] = {}  # for a 16-bit value, the float32 that takes its place
    copies: dict[Value, Value] = {}  # and for one that stays, its float32 copy

    def append(operator: str, out: Value, name: str, **inputs: Value) -> Value:
        reads = {role: (value,) for role, value in inputs.items()}
        attrs = {"out_dtype": out.dtype}
        nodes.append(Node(ALL_OPERATORS[operator], reads, attrs, {"out": out}, name, 0))
        return out

    def operand(node: Node, role: str, value: Value) -> Value:
        if value.dtype not in HALVES or value in computed or _reads_halves(node, role):
            return computed.get(value, value)
        if value not in copies:
            copies[value] = append("cast", _as_float32(value), node.name, x=value)
        return copies[value]

    for node in graph.nodes:
        inputs = {
            role: tuple(operand(node, role, value) for value in values)
            for role, values in node.inputs.items()
        }
        node, name = replace(node, inputs=inputs), node.operator.name
        if name == "cast" or (name in _MOVES and node["x"].dtype in HALVES):
            nodes.append(node)
            continue
        wide = {v: _as_float32(v) for v in node.outputs.values() if v.dtype in HALVES}
        outputs = {role: wide.get(value, value) for role, value in node.outputs.items()}
        attrs = {**node.attrs, **_WIDENING} if node.attr("out_dtype") in HALVES else node.attrs
        nodes.append(replace(node, attrs=attrs, outputs=outputs))
        for value, exact in wide.items():
            computed[value] = exact
            if value in returned:
                append("cast", value, node.name, x=exact)
                later = _as_float32(value)
                computed[value] = append("unrounded", later, node.name, x=exact, rounded=value)
    return graph.with_nodes(nodes)


def _reads_halves(node: Node, role: str) -> bool:
    """Whether the kernel takes this input in 16 bits, and loses nothing by it."""
    name = node.operator.name
    if name in ("block_matmul", "weight_columns"):
        return role in PARTS
    return role == "x" if name in ("cast", *_MOVES) else role in WEIGHTS.get(name, ())


def _as_float32(value: Value) -> Value:
    return Value(value.name, TensorType("float32", value.shape))

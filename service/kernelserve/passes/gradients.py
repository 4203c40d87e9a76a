"""Reverse-mode differentiation: appends the nodes that give a loss's gradients to a graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from kernelserve.errors import ServiceError
from kernelserve.ir.backward import Backward, NoGradient
from kernelserve.ir.emitter import Emitter
from kernelserve.ir.formula import apply
from kernelserve.ir.graph import Graph, Node, Value, needed
from kernelserve.ir.types import SparseType
from kernelserve.ops import ALL_OPERATORS
from kernelserve.ops.quantization import BYTE_DTYPES
from kernelserve.wire import FLOAT_DTYPES

from .constants import is_released

# The most nodes and formula instructions to differentiate. Each order of gradient multiplies them.
_LARGEST_GRAPH = 1 << 15


def differentiate(graph: Graph, loss: Value, values: Sequence[Value], name: str) -> list[Value]:
    """The gradient for each of `values`. Nodes that only others need are not added."""
    if sum(1 + _instructions(node) for node in graph.nodes) > _LARGEST_GRAPH:
        message = f"the steps before it come to over {_LARGEST_GRAPH:,} operations"
        raise ServiceError("too_large", message)
    varying, sums = _varying(graph, values), _Sums(name)
    sums.include(loss, sums.full(1, loss.shape, loss.dtype))
    forward: list[Node] = []
    for node in reversed(graph.nodes):
        forward += reversed(_through(node, sums, varying))
    gradients = [sums.get(value) or sums.full(0, value.shape, value.dtype) for value in values]
    nodes = (*reversed(forward), *needed(sums.graph.nodes, gradients))
    graph.nodes = [replace(node, step=step) for step, node in enumerate(nodes)]
    return gradients


def check_differentiable(loss: Value, values: Sequence[Value]) -> None:
    for name, value in ("loss", loss), *((f"values[{n}]", each) for n, each in enumerate(values)):
        if isinstance(value.type, SparseType):
            message = f"{name} must be a dense tensor, but is {value.type}"
            raise ServiceError("invalid_tensor", message)
        if value.dtype not in FLOAT_DTYPES:
            message = f"{name} must be floats, but is {value.dtype} {value.type}"
            raise ServiceError("dtype_mismatch", message)
    if any(size != 1 for size in loss.shape):
        message = (
            f"loss must be one number, but is {loss.type}. Take its reduce_mean or reduce_sum."
        )
        raise ServiceError("shape_mismatch", message)


def _instructions(node: Node) -> int:
    return len(node.attr("code")) if node.operator.name == "formula" else 0


def _varying(graph: Graph, values: Sequence[Value]) -> set[Value]:
    """The values that change smoothly with `values`, and the 8-bit tensors that stand for such."""
    varying, real = set(values), FLOAT_DTYPES | BYTE_DTYPES
    for node in graph.nodes:
        if node.operator.integers != "compares" and not varying.isdisjoint(node.reads()):
            varying.update(each for each in node.outputs.values() if each.dtype in real)
    return varying


def _through(node: Node, sums: _Sums, varying: Collection[Value]) -> list[Node]:
    """Passes gradients from a node's outputs to its inputs. Returns what runs in its place."""
    wanted = {value: value.dtype for value in node.reads() if value in varying}
    if not wanted or node.operator.integers == "compares":
        return [node]
    grads = {role: grad for role, value in node.outputs.items() if (grad := sums.dense(value))}
    if not grads:
        return [node]
    try:
        if not BYTE_DTYPES.isdisjoint(wanted.values()):
            raise NoGradient("a value that is quantised to 8 bits")
        weights = {each: _unpacked(sums.graph, node) for each in node.reads() if is_released(each)}
        first = len(sums.graph.nodes)
        ctx = Backward(sums.graph, ALL_OPERATORS, node, grads, wanted)
        for value, gradient in ctx.run():
            sums.include(value, gradient)
    except NoGradient as cause:
        message = f"cannot differentiate {node.name}: {cause} has no gradient"
        raise ServiceError("invalid_program", message) from None
    if weights:
        sums.graph.nodes[first:] = [each.reading(weights) for each in sums.graph.nodes[first:]]
    return ctx.forward


def _unpacked(graph: Graph, product: Node) -> Value:
    """A model's weight of which only the pack is left, and so cannot be read transposed. The
    identity matrix times it gives it back, and that is folded."""
    emit = Emitter(graph, ALL_OPERATORS, f"the weight of {product.name}")
    y, is_transposed = product["y"], product.attr("transpose_y")
    depth = y.shape[is_transposed]
    identity = apply("equal", emit.positions((depth, 1)), emit.positions((depth,)))
    same_pack = {k: v for k, v in product.attrs.items() if k in ("transpose_y", "precision")}
    weight = emit.add("matmul", x=identity, y=y, **same_pack)
    return emit.transpose(weight, (1, 0) if is_transposed else (0, 1))


class _Sums(Emitter):
    """Each value's gradient so far. A dense part is added as it comes, which frees it early."""

    def __init__(self, name: str) -> None:
        super().__init__(Graph(), ALL_OPERATORS, name)
        self._dense: dict[Value, Value] = {}
        self._sparse: dict[Value, list[Value]] = {}

    def include(self, value: Value, part: Value) -> None:
        if isinstance(part.type, SparseType):
            self._sparse.setdefault(value, []).append(part)
        elif earlier := self._dense.get(value):
            self._dense[value] = self.add("add", x=earlier, y=part, out_dtype=value.dtype)
        else:
            self._dense[value] = part

    def get(self, value: Value) -> Value | None:
        """The value's gradient, which is sparse rows if every part of it is."""
        parts = self._sparse.get(value, [])
        if dense := self._dense.get(value):
            parts = [dense, *parts]
        if len(parts) > 1:
            return self.add("sum", xs=parts, out_dtype=value.dtype)
        return parts[0] if parts else None

    def dense(self, value: Value) -> Value | None:
        total = self.get(value)
        if total and isinstance(total.type, SparseType):
            zeros = self.full(0, value.shape, value.dtype)
            return self.add("sum", xs=[zeros, total], out_dtype=value.dtype)
        return total

"""Drops what does nothing, and leaves one form where there are several."""

from __future__ import annotations

from kernelserve.ir import shapes
from kernelserve.ir.graph import Node, Value

from ..elementwise import ELEMENTWISE, is_elementwise
from ..patterns import call, number, x
from ..rewriter import CONSTANTS, Rewriter, rule


def permutation(node: Node) -> tuple[int, ...]:
    axes, rank = node.attr("axes"), node.out.rank
    return tuple(range(rank))[::-1] if axes is None else tuple(axis % rank for axis in axes)


def last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def moved(g: Rewriter, value: Value, *operators: str) -> Node | None:
    """The producer, if it moves the elements of its `x` without converting them."""
    node = g.producer(value, *operators)
    return node if node and node["x"].dtype == value.dtype else None


@rule("reshape", "broadcast_to", "cast", "slice", "transpose")
def unchanged(g: Rewriter, node: Node) -> Value | None:
    match node.operator.name:
        case "transpose" if permutation(node) != tuple(range(node.out.rank)):
            return None
        case "slice" if min(node.attr("steps") or (1,)) < 0:
            return None
        case "cast" if node.attrs.get("dtype", node.out.dtype) != node.out.dtype:
            return None
    return node["x"] if node["x"].type == node.out.type else None


@rule("concat")
def lone_part(g: Rewriter, node: Node) -> Value | None:
    first, *others = node.inputs["xs"]
    return first if not others and first.dtype == node.out.dtype else None


@rule("reshape", "broadcast_to")
def repeated(g: Rewriter, node: Node) -> Value | None:
    inner = moved(g, node["x"], node.operator.name)
    return g.amend(node, x=inner["x"]) if inner else None


@rule("transpose")
def two_transposes(g: Rewriter, node: Node) -> Value | None:
    if not (inner := moved(g, node["x"], "transpose")):
        return None
    first = permutation(inner)
    return g.amend(node, x=inner["x"], axes=tuple(first[axis] for axis in permutation(node)))


@rule("reshape")
def batch_of_transposes(g: Rewriter, node: Node) -> Value | None:
    """Regrouping a batch of matrices commutes with transposing each."""
    inner, shape = moved(g, node["x"], "transpose"), node.out.shape
    if not inner or permutation(inner) != last_two_swapped(inner.out.rank):
        return None
    if shape[-2:] != inner.out.shape[-2:] or node.out.dtype != inner.out.dtype:
        return None
    regrouped = g.reshape(inner["x"], (*shape[:-2], shape[-1], shape[-2]))
    return g.transpose(regrouped, last_two_swapped(len(shape)))


@rule(*ELEMENTWISE, needs=["broadcast_to"])
def broadcast_last(g: Rewriter, node: Node) -> Value | None:
    """Computes each distinct element once. The next reader may need no expanding either."""
    sources = {v: inner["x"] for v in node.reads() if (inner := moved(g, v, "broadcast_to"))}
    if not sources or not is_elementwise(node):
        return None
    inputs = {role: [sources.get(v, v) for v in values] for role, values in node.inputs.items()}
    return g.broadcast(g.amend(node, **inputs), node.out.shape)


@rule("reshape")
def broadcast_after_new_axes(g: Rewriter, node: Node) -> Value | None:
    """Lets a mask stay small while it gains axes of size 1."""
    inner, shape = moved(g, node["x"], "broadcast_to"), node.out.shape
    if not inner or node.out.dtype != inner.out.dtype:
        return None
    facing = zip(shapes.padded(inner["x"].shape, inner.out.rank), inner.out.shape, strict=True)
    kept = [(small, size) for small, size in facing if size != 1]
    if [size for _, size in kept] != [size for size in shape if size != 1]:
        return None
    smalls = (small for small, _ in kept)
    return g.broadcast(g.reshape(inner["x"], [1 if s == 1 else next(smalls) for s in shape]), shape)


_BY_A_NUMBER = call("multiply", x, number("y")) | call("divide", x, number("y"))
_POWER = call("pow", x, number("y"))


@rule("multiply", "divide", needs=[CONSTANTS])
def by_one(g: Rewriter, node: Node) -> Value | None:
    found = _BY_A_NUMBER.match(g, node.out)
    return found["x"] if found and found["y"] == 1 and node.out.dtype == "float32" else None


@rule("pow", "formula", needs=[CONSTANTS])
def small_power(g: Rewriter, node: Node) -> Value | None:
    found = _POWER.match(g, node.out)
    if not found or found["y"] not in (1, 2, 3) or node.out.dtype != "float32":
        return None
    result: Value = found["x"]
    for _ in range(int(found["y"]) - 1):
        result = g.add("multiply", x=result, y=found["x"])
    return result


@rule("reshape", needs=["softmax"])
def flattened_softmax(g: Rewriter, node: Node) -> Value | None:
    """ONNX's version converter flattens the rows of every old Softmax, which hides attention."""
    softmax = g.sole(node["x"], "softmax")
    rows = softmax and softmax.attr("axis") == -1 and moved(g, softmax["x"], "reshape")
    if not softmax or not rows or node.out.dtype != softmax.out.dtype:
        return None
    fits = rows["x"].shape == node.out.shape and rows.out.shape[-1:] == node.out.shape[-1:]
    return g.amend(softmax, x=rows["x"]) if fits else None


RULES = (
    flattened_softmax,
    unchanged,
    lone_part,
    repeated,
    two_transposes,
    batch_of_transposes,
    broadcast_last,
    broadcast_after_new_axes,
    by_one,
    small_power,
)

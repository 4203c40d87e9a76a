"""How long a model's inputs may be, as far as its tables of positions show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernelserve.ir import sizes
from kernelserve.ir.graph import Node, Value
from kernelserve.ir.sizes import Size
from kernelserve.wire import to_array

_BROADCASTING = ("add", "subtract", "multiply", "divide", "where", "formula", "broadcast_to")
_KEEPING = ("reshape", "transpose", "broadcast_to", "cast")


def longest(nodes: Sequence[Node]) -> dict[str, int]:
    """For named dimensions, the size beyond which a run is sure to fail."""
    limits: dict[str, int] = {}
    for size, most in (*_sliced(nodes), *_gathered(nodes)):
        if (bound := sizes.solve(size, most)) and bound[1] > 0:
            name, limit = bound
            limits[name] = min(limit, limits.get(name, limit))
    return limits


def _sliced(nodes: Sequence[Node]) -> Iterator[tuple[Size, int]]:
    """A table that is cut to a length, and then has to be as long as that."""
    for node in nodes:
        if node.operator.name not in _BROADCASTING:
            continue
        shape = node.out.shape
        for value in node.reads():
            for part, whole in zip(value.shape[::-1], shape[::-1], strict=False):
                if isinstance(most := sizes.cap(part, whole), int) and most > 1:
                    yield whole, most


def _gathered(nodes: Sequence[Node]) -> Iterator[tuple[Size, int]]:
    """A table that a range of positions picks from."""
    ends: dict[Value, Size] = {}  # one more than the largest element
    for node in nodes:
        if node.operator.name == "gather" and (end := ends.get(node["indices"])):
            rows = node["x"].shape[node.attr("axis")]
            if isinstance(rows, int):
                yield end, rows
        elif (end := _end(node, ends)) is not None:
            ends[node.out] = end


def _end(node: Node, ends: dict[Value, Size]) -> Size | None:
    name, operands = node.operator.name, list(node.reads())
    if name == "range":
        start, step = (_number(node[role]) for role in ("start", "step"))
        return node.out.shape[0] + start if start is not None and step == 1 else None
    if name in _KEEPING and node.out.dtype in ("int32", "int64"):
        return ends.get(operands[0])
    if node.attrs.get("code") == (("wrapping_add", 0, 1),):
        for positions, offset in operands, operands[::-1]:
            if positions in ends and (number := _number(offset)) is not None:
                return ends[positions] + number
    return None


def _number(value: Value) -> int | None:
    is_integer = sizes.product(value.shape) == 1 and "int" in value.dtype
    return int(to_array(value.constant).item()) if value.constant and is_integer else None

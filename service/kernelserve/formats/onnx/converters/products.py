"""Matrix products."""

from __future__ import annotations

import re
from collections import Counter
from typing import TypeAlias

from kernelserve.ir import shapes, sizes

from ..builder import Builder
from ..errors import invalid, require
from ..terms import Term


def MatMul(b: Builder, x: Term, y: Term) -> Term:
    return b.emit("matmul", x.dtype, x=x, y=y)


def Gemm(
    b: Builder,
    x: Term,
    y: Term,
    bias: Term | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Term:
    is_matrix = x.rank == 2 or b.opset >= 29  # which allows any rank on the left
    require(is_matrix and y.rank == 2, "it takes matrices, but has {} and {}", x, y)
    require(x.is_float or (alpha == 1 and beta in (0, 1)), "it cannot scale integers")
    factors = {
        "x": x,
        "y": y,
        "transpose_x": bool(transA) and x.rank > 1,
        "transpose_y": bool(transB),
    }
    if bias and beta != 1:
        bias = b.compute(bias * beta) if beta else None
    if alpha == 1:
        return b.emit("matmul", x.dtype, **factors, bias=bias)
    scaled = b.emit("matmul", x.real_dtype, **factors) * alpha
    return b.compute(scaled + bias if bias else scaled, x.dtype)


# A tensor, and a label for each of its axes. Those of an ellipsis are digits.
_Labelled: TypeAlias = tuple[Term, list[str]]


def Einsum(b: Builder, *xs: Term, equation: str) -> Term:
    given, arrow, result = equation.replace(" ", "").partition("->")
    parts = given.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?", p) for p in (*parts, result))
    require(is_valid and len(parts) == len(xs), f"{equation!r} is no equation for its inputs")
    spans = [x.rank - len(part.replace("...", "")) for x, part in zip(xs, parts, strict=True)]
    if not arrow:
        once = sorted(letter for letter in set(given) - {",", "."} if given.count(letter) == 1)
        result = "..." + "".join(once)
    wanted = _labels(result, max(spans))
    operands = [_diagonal(b, x, _labels(p, n)) for x, p, n in zip(xs, parts, spans, strict=True)]
    needed = Counter([*wanted, *(label for _, labels in operands for label in labels)])
    total = operands[0]
    for operand in operands[1:]:
        needed.subtract([*total[1], *operand[1]])
        total = _contract(b, total, operand, set(+needed))
        needed.update(total[1])
    x, labels = _summed(b, total, set(wanted))
    require(sorted(labels) == sorted(wanted), f"the result of {equation!r} has stray labels")
    return b.transpose(x, [labels.index(label) for label in wanted])


def _labels(part: str, span: int) -> list[str]:
    before, ellipsis, after = part.partition("...")
    return [*before, *map(str, reversed(range(span if ellipsis else 0))), *after]


def _diagonal(b: Builder, x: Term, labels: list[str]) -> _Labelled:
    """The operand's diagonal along each repeated label."""
    require(len(labels) == x.rank, "its equation does not fit {}", x)
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = [axis for axis, each in enumerate(labels) if each == label][:2]
            others = [axis for axis in range(x.rank) if axis not in pair]
            size, kept = x.shape[pair[0]], [x.shape[axis] for axis in others]
            square = b.reshape(b.transpose(x, others + pair), (*kept, size * size))
            picks = b.compute(b.positions(size) * b.known(size + 1))
            x = b.emit("gather", x.dtype, x=square, indices=picks, axis=len(others))
            labels = [*(labels[axis] for axis in others), label]
    return x, labels


def _summed(b: Builder, operand: _Labelled, kept: set[str]) -> _Labelled:
    x, labels = operand
    if axes := [axis for axis, label in enumerate(labels) if label not in kept]:
        x = b.emit("reduce_sum", x.dtype, x=x, axis=axes)
    return x, [label for label in labels if label in kept]


def _contract(b: Builder, left: _Labelled, right: _Labelled, kept: set[str]) -> _Labelled:
    """One batched matmul, which sums over the labels that are not kept."""
    x, x_labels = _summed(b, left, kept | set(right[1]))
    y, y_labels = _summed(b, right, kept | set(x_labels))
    batch = [label for label in x_labels if label in y_labels and label in kept]
    inner = [label for label in x_labels if label in y_labels and label not in kept]
    rows = [label for label in x_labels if label not in y_labels]
    columns = [label for label in y_labels if label not in x_labels]
    x = b.transpose(x, [x_labels.index(label) for label in batch + rows + inner])
    y = b.transpose(y, [y_labels.index(label) for label in batch + inner + columns])
    count = len(batch)
    x_outer, x_inner = x.shape[: count + len(rows)], x.shape[count + len(rows) :]
    y_inner, y_outer = y.shape[count : count + len(inner)], y.shape[count + len(inner) :]
    if (shared := shapes.broadcast(x_inner, y_inner)) is None:
        raise invalid(f"the sizes that it sums over differ: {list(x_inner)} and {list(y_inner)}")
    depth, height = sizes.product(shared), sizes.product(x_outer[count:])
    x = b.reshape(b.broadcast(x, x_outer + shared), (*x.shape[:count], height, depth))
    y = b.broadcast(y, y.shape[:count] + shared + y_outer)
    out = MatMul(b, x, b.reshape(y, (*y.shape[:count], depth, sizes.product(y_outer))))
    return b.reshape(out, out.shape[:count] + x_outer[count:] + y_outer), batch + rows + columns

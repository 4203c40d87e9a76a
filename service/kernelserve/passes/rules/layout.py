"""Keeps images channels-last, by putting transposes around each node that prefers that, and then
moving every transpose later until it meets its inverse."""

from __future__ import annotations

import itertools
from functools import partial

from kernelserve.ir import shapes, sizes
from kernelserve.ir.formula import apply, of
from kernelserve.ir.graph import Node, Value
from kernelserve.ir.shapes import Shape

from ..elementwise import ELEMENTWISE, is_elementwise
from ..rewriter import Rewriter, rule
from .simplify import moved, permutation

_WINDOWS = ("conv", "conv_transpose", "max_pool", "avg_pool", "resize")
_SOURCES = ("transpose", "reduce_mean", *_WINDOWS)  # which are transposes, or may get some
_REDUCTIONS = ("reduce_sum", "reduce_mean", "reduce_max", "reduce_min")


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _undone(g: Rewriter, value: Value, axes: tuple[int, ...]) -> Value:
    """What `axes` would transpose into a value that is free to undo.

    Only a constant gains a transpose. On any other operand it would be moved in its turn, and
    would put back the one that was just moved.
    """
    if (view := moved(g, value, "transpose")) and permutation(view) == axes:
        return view["x"]
    shape, back = shapes.padded(value.shape, len(axes)), shapes.inverse(axes)
    if shapes.keeps_order(shape, back):
        return g.reshape(value, [shape[axis] for axis in back])
    return g.transpose(g.reshape(value, shape), back)


def _is_free_to_undo(g: Rewriter, value: Value, axes: tuple[int, ...]) -> bool:
    if (view := moved(g, value, "transpose")) and permutation(view) == axes:
        return True
    shape = shapes.padded(value.shape, len(axes))
    return shapes.keeps_order(shape, shapes.inverse(axes)) or g.is_constant(value)


@rule(*_WINDOWS)
def windows(g: Rewriter, node: Node) -> Value | None:
    if node.attr("channels_last") or node.out.rank < 3:
        return None
    order = _channels_last(node.out.rank)
    back = shapes.inverse(order)
    if node.operator.name == "resize" and not _is_free_to_undo(g, node["x"], back):
        return None
    images = {role: g.transpose(node[role], order) for role in {"x", "residual"} & {*node.inputs}}
    return g.transpose(g.amend(node, **images, channels_last=True), back)


@rule(*ELEMENTWISE, "concat", needs=_SOURCES)
def through_facing(g: Rewriter, node: Node) -> Value | None:
    is_concat = node.operator.name == "concat"
    views = (moved(g, value, "transpose") for value in node.reads() if not g.is_constant(value))
    view = next((v for v in views if v and v.out.rank == node.out.rank), None)
    if not view or not (is_concat or is_elementwise(node)):
        return None
    axes = permutation(view)
    if not all(_is_free_to_undo(g, value, axes) for value in node.reads()):
        return None
    if is_concat:
        # A key-value cache of one head transposes for free, but would then not be recognised.
        first = node.inputs["xs"][0]
        if tuple(axes) == (0, 2, 1, 3) and not g.producer(first) and not g.is_constant(first):
            return None
        parts = [_undone(g, value, axes) for value in node.inputs["xs"]]
        return g.transpose(g.amend(node, xs=parts, axis=axes[node.attr("axis")]), axes)
    # A small transposed operand of a large result is better transposed while it is small.
    if not any(moved(g, v, "transpose") and _is_as_large(v, node.out) for v in node.reads()):
        return None
    inputs = {
        role: [v if set(v.shape) <= {1} and v.rank < 2 else _undone(g, v, axes) for v in values]
        for role, values in node.inputs.items()
    }
    return g.transpose(g.amend(node, **inputs), axes)


@rule("rotary", needs=_SOURCES)
def through_rotary(g: Rewriter, node: Node) -> Value | None:
    view = moved(g, node["x"], "transpose")
    if not view or (axes := permutation(view))[-1] != node.out.rank - 1:
        return None
    if not all(_is_free_to_undo(g, value, axes) for value in node.reads()):
        return None
    return g.transpose(g.amend(node, **{r: _undone(g, node[r], axes) for r in node.inputs}), axes)


def _is_as_large(value: Value, result: Value) -> bool:
    return [size == 1 for size in value.shape] == [size == 1 for size in result.shape]


@rule("slice", "pad", *_REDUCTIONS, needs=_SOURCES)
def through_axes(g: Rewriter, node: Node) -> Value | None:
    if not (view := moved(g, node["x"], "transpose")):
        return None
    axes, source, rank = permutation(view), view["x"], view.out.rank
    match node.operator.name:
        case "slice" if node.attr("squeeze") or node.attr("unsqueeze"):
            return None
        case "slice":
            given = node.attr("axes") or range(len(node.attr("starts")))
            result = g.amend(node, x=source, axes=tuple(axes[axis] for axis in given))
        case "pad":
            pads = (*node.attr("pad"), *[0] * 2 * rank)
            starts = (2 * (rank - 1 - axis) for axis in shapes.inverse(axes)[::-1])
            pad = tuple(size for start in starts for size in pads[start : start + 2])
            result = g.amend(node, x=source, pad=pad)
        case _:
            given = range(rank) if node.attr("axis") is None else node.attr("axis")
            reduced = tuple(sorted(axes[axis] for axis in given))
            result = g.amend(node, x=source, axis=reduced)
            if not node.attr("keepdims"):
                kept = [axis for axis in axes if axis not in reduced]
                axes = tuple(map(sorted(kept).index, kept))
    return g.transpose(result, axes)


def _facing_runs(before: Shape, after: Shape) -> list[tuple[list[int], Shape]] | None:
    """A reshape in the smallest independent parts: some axes, and the sizes that they become."""
    axes, wanted = [axis for axis, size in enumerate(before) if size != 1], list(after)
    runs: list[tuple[list[int], Shape]] = []
    while wanted:
        pairs = itertools.product(range(len(axes) + 1), range(1, len(wanted) + 1))
        for taken, given in pairs:
            if sizes.product(before[a] for a in axes[:taken]) == sizes.product(wanted[:given]):
                runs.append((axes[:taken], tuple(wanted[:given])))
                axes, wanted = axes[taken:], wanted[given:]
                break
        else:
            return None
    return None if axes else runs


@rule("reshape", needs=_SOURCES)
def through_reshape(g: Rewriter, node: Node) -> Value | None:
    """Moves a transpose past a reshape, if the axes that are joined were neighbours before it."""
    view = moved(g, node["x"], "transpose")
    runs = view and moved(g, node.out) and _facing_runs(view.out.shape, node.out.shape)
    if not view or not runs or 0 in node.out.shape:
        return None
    axes = permutation(view)
    long = [axis for axis, size in enumerate(view["x"].shape) if size != 1]
    placed: list[tuple[int, int]] = []  # for each axis of the result, its source's and its own
    for run, made in runs:
        sources = [long.index(axes[axis]) for axis in run] or [placed[-1][0] if placed else -1]
        if sources != list(range(sources[0], sources[0] + len(sources))):
            return None
        placed += [(sources[0], len(placed) + index) for index in range(len(made))]
    order = [axis for _, axis in sorted(placed)]
    source = g.reshape(view["x"], [node.out.shape[axis] for axis in order])
    return g.transpose(source, shapes.inverse(order))


@rule("group_norm")
def norm_of_each_channel(g: Rewriter, node: Node) -> Value | None:
    """Spells InstanceNorm out, which takes fewer passes than a transpose on either side of it."""
    x, view = node["x"], moved(g, node["x"], "transpose")
    if not view or permutation(view)[-1] == x.rank - 1 or x.shape[1] != node.attr("groups"):
        return None
    if x.rank < 3 or any(value.dtype != "float32" for value in (*node.reads(), node.out)):
        return None
    mean = partial(g.add, "reduce_mean", axis=tuple(range(2, x.rank)), keepdims=True)
    centred = of(x) - mean(x=x)  # a formula, so that it is never stored
    deviation = apply("sqrt", of(mean(x=centred * centred)) + node.attr("epsilon"))
    scale, bias = (
        g.reshape(node[role], (-1, *[1] * (x.rank - 2))) if role in node.inputs else absent
        for role, absent in (("scale", 1), ("bias", 0))
    )
    factor = g.value(of(scale) / deviation)
    return g.value(centred * factor + bias)


@rule("transpose")
def only_ones_move(g: Rewriter, node: Node) -> Value | None:
    source = node["x"]
    is_view = shapes.keeps_order(source.shape, permutation(node)) and source.dtype == node.out.dtype
    return g.reshape(source, node.out.shape) if is_view else None


RULES = (
    windows,
    through_facing,
    through_rotary,
    through_axes,
    through_reshape,
    norm_of_each_channel,
)
AFTERWARDS = (only_ones_move,)

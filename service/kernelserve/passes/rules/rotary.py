"""Rotary position embeddings, as transformers spells them."""

from __future__ import annotations

from kernelserve.ir import shapes
from kernelserve.ir.graph import Node, Value

from ..patterns import call, tensor, x
from ..rewriter import Rewriter, rule
from .simplify import moved

_ROTATED = x * tensor("cos") + tensor("turned") * tensor("sin")
_NEGATED = call("multiply", x, -1)


def _is_half(g: Rewriter, part: Value, whole: Value, start: int) -> bool:
    cut = moved(g, part, "slice")
    if not cut or cut["x"] is not whole or cut.attrs.keys() - {"starts", "ends", "axes"}:
        return False
    is_last = cut.attr("axes") in ((-1,), (whole.rank - 1,))
    return is_last and cut.attr("starts") == (start,) and 2 * part.shape[-1] == whole.shape[-1]


@rule("add", needs=["concat"])
def spelled_out(g: Rewriter, node: Node) -> Value | None:
    for found in _ROTATED.matches(g, node.out, {}) if node.out.dtype == "float32" else ():
        source, cos, sin = found["x"], found["cos"], found["sin"]
        joined = g.sole(found["turned"], "concat")
        if not joined or len(joined.inputs["xs"]) != 2 or source.shape != node.out.shape:
            continue
        (negated, first), size = joined.inputs["xs"], source.shape[-1]
        second = _NEGATED.match(g, negated)
        if not second or not isinstance(size, int) or joined.out.shape != source.shape:
            continue
        halves = _is_half(g, first, source, 0) and _is_half(g, second["x"], source, size // 2)
        fits = cos.shape == sin.shape and cos.shape[-1:] == (size,)
        if halves and fits and shapes.broadcast(cos.shape, source.shape) == source.shape:
            return g.add("rotary", x=source, cos=cos, sin=sin)
    return None


RULES = (spelled_out,)

"""RMSNorm and LayerNorm, which is the RMSNorm of a centred tensor."""

from __future__ import annotations

from kernelserve.ir import shapes
from kernelserve.ir.graph import Node, Value

from ..patterns import call, number, reading, x
from ..rewriter import Rewriter, rule

_MEAN_SQUARE = call("reduce_mean", x * x, node="mean") + number("epsilon")
_NORMALIZED = x / call("sqrt", _MEAN_SQUARE) | x * call("pow", _MEAN_SQUARE, -0.5)
_CENTRED = x - call("reduce_mean", x, node="mean")


def _axes(mean: Node) -> list[int] | None:
    """The axes that a mean averages, if the result lines up with its input."""
    given, rank = mean.attr("axis"), mean["x"].rank
    axes = sorted(range(rank) if given is None else (axis % rank for axis in given))
    return axes if mean.attr("keepdims") else None


@rule("multiply", "divide", needs=["reduce_mean"])
def spelled_out(g: Rewriter, node: Node) -> Value | None:
    found = node.out.dtype == "float32" and _NORMALIZED.match(g, node.out)
    if not found or not (axes := _axes(found["mean"])):
        return None
    operator, source = "rms_norm", found["x"]
    if (centred := _CENTRED.match(g, source)) and _axes(centred["mean"]) == axes:
        operator, source = "layer_norm", centred["x"]
    order = [*(axis for axis in range(source.rank) if axis not in axes), *axes]
    rows = g.transpose(source, order)
    result = g.add(operator, x=rows, axis=-len(axes), epsilon=found["epsilon"])
    return g.transpose(result, shapes.inverse(order))


@rule("multiply", "add", needs=["layer_norm", "rms_norm", "reduce_mean"])
def affine(g: Rewriter, node: Node) -> Value | None:
    """Fuses a norm with the scale that follows it, and then with the bias."""
    function, operands = reading(g, node.out)
    if function not in ("multiply", "add") or node.out.dtype != "float32":
        return None
    role = "scale" if function == "multiply" else "bias"
    for result, term in operands, operands[::-1]:
        norm = g.sole(result, "layer_norm", "rms_norm")
        if not norm or role not in norm.operator.input_named or {role, "bias"} & {*norm.inputs}:
            continue
        row = result.shape[norm.attr("axis") :]
        fits = shapes.padded(term.shape, result.rank) == shapes.padded(row, result.rank)
        if fits and term.dtype == result.dtype == "float32":
            return g.amend(norm, **{role: g.reshape(term, row)})
    return None


RULES = (spelled_out, affine)

"""Reads any elementwise node as a formula, however it was written."""

from __future__ import annotations

from collections.abc import Mapping

from kernelserve.ir.formula import Formula, apply, decode, of
from kernelserve.ir.graph import Node, Value
from kernelserve.wire import FLOAT_DTYPES

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish")
COMPARISONS = ("equal", "less", "less_equal", "greater")
_UNARY = (*ACTIVATIONS, "exp", "log", "sqrt", "abs", "erf")
_BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "pow", *COMPARISONS)
_OPERANDS = {
    **dict.fromkeys(_UNARY, ("x",)),
    **dict.fromkeys(_BINARY, ("x", "y")),
    "where": ("condition", "x", "y"),
}
# These put x through each function in turn, bar those whose other operand is not given.
_SEQUENCES = {
    "quantize": (("divide", "out_scale"), ("round", None), ("add", "out_zero_point")),
    "dequantize": (("subtract", "x_zero_point"), ("multiply", "x_scale")),
    "clip": (("maximum", "min"), ("minimum", "max")),
}
# Each element of these operators' results comes from the facing elements of their inputs.
ELEMENTWISE = (*_OPERANDS, *_SEQUENCES, "formula", "cast", "not_equal", "greater_equal")


def is_elementwise(node: Node) -> bool:
    """Whether all the node's inputs broadcast by NumPy's rule, and any of them may."""
    name = node.operator.name
    if name not in ELEMENTWISE or node.attrs.get("axis", -1) != -1:
        return False
    terms = (values[0] for role, values in node.inputs.items() if role.endswith(("scale", "point")))
    return all(size == 1 for value in terms for size in value.shape)


def is_exact(node: Node) -> bool:
    """Whether the node's formula is computed in int64, and not in float32."""
    if node.operator.name == "formula":
        return bool(node.attr("exact"))
    gives_integers = node.operator.name == "cast" and node.out.dtype == "int64"
    has_floats = any(value.dtype in FLOAT_DTYPES for value in node.reads())
    return (gives_integers or node.operator.name in COMPARISONS) and not has_floats


def formula_of(node: Node, inlined: Mapping[Value, Formula] = {}) -> Formula | None:
    """The formula that gives the very same result. It has the `inlined` ones for those inputs."""
    name = node.operator.name
    if not is_elementwise(node) or any(v.dtype == "float64" for v in (node.out, *node.reads())):
        return None  # a formula has one precision, so joining float64 to others would change theirs
    if name == "formula":
        return of(decode([inlined.get(x, x) for x in node.inputs["xs"]], node.attr("code"))[-1])

    given = {role: inlined.get(value, value) for role, (value,) in node.inputs.items()}
    if name == "cast":
        is_direct = node.attrs.get("dtype", node.out.dtype) == node.out.dtype
        is_copy = is_direct and (node.out.dtype == "float32" or is_exact(node))
        return of(given["x"]) if is_copy else None
    if node.out.dtype != "float32" and name not in (*COMPARISONS, "quantize"):
        return None
    if roles := _OPERANDS.get(name):
        return apply(name, *(given[role] for role in roles)) if node.is_plain(*roles) else None
    if name not in _SEQUENCES or any(value.rank > node.out.rank for value in node.reads()):
        return None
    result = of(given["x"])
    for function, role in _SEQUENCES[name]:
        if role is None:
            result = apply(function, result)
        elif role in given:  # a tie's gradient goes to the second operand, and clip gives it to x
            result = apply(function, *(result, given[role])[:: -1 if name == "clip" else 1])
    return result

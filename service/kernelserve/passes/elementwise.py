"""Reads any elementwise node as a formula, however it was written."""

from __future__ import annotations

from typing import NamedTuple

from kernelserve.ir.graph import Node, Value
from kernelserve.ir.terms import Code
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
# Each element of their results comes from the facing elements of their inputs.
ELEMENTWISE = (
    *_OPERANDS,
    *("formula", "cast", "clip", "not_equal", "greater_equal", "quantize", "dequantize"),
)


class Formula(NamedTuple):
    xs: tuple[Value, ...]
    code: Code
    exact: bool = False


def is_elementwise(node: Node) -> bool:
    """Whether all of its inputs broadcast by NumPy's rule, and any of them may."""
    name = node.operator.name
    if name not in ELEMENTWISE or node.attrs.get("axis", -1) != -1:
        return False
    terms = (values[0] for role, values in node.inputs.items() if role.endswith(("scale", "point")))
    return all(size == 1 for value in terms for size in value.shape)


def formula_of(node: Node) -> Formula | None:
    """The formula that gives the very same result."""
    name, dtype = node.operator.name, node.out.dtype
    if name == "formula":
        return Formula(node.inputs["xs"], node.attr("code"), node.attr("exact"))
    if not is_elementwise(node):
        return None
    is_whole = not any(value.dtype in FLOAT_DTYPES for value in node.reads())
    if name in COMPARISONS:
        return Formula((node["x"], node["y"]), ((name, 0, 1),), is_whole)
    if name == "quantize":
        steps = ("divide", "out_scale"), ("round", None), ("add", "out_zero_point")
        return _applied(node, steps)
    if dtype != "float32":
        is_copy = name == "cast" and is_whole and dtype == "int64"
        return Formula((node["x"],), (("identity", 0),), True) if is_copy else None
    if name == "cast":
        return Formula((node["x"],), (("identity", 0),))
    if name == "dequantize":
        return _applied(node, (("subtract", "x_zero_point"), ("multiply", "x_scale")))
    if name == "clip":
        return _applied(node, (("maximum", "min"), ("minimum", "max")))
    if (roles := _OPERANDS.get(name, ())) and node.is_plain(*roles):
        return Formula(tuple(node[role] for role in roles), ((name, *range(len(roles))),))
    return None


def _applied(node: Node, steps: tuple[tuple[str, str | None], ...]) -> Formula | None:
    """x through each function in turn, bar those whose other operand is not given."""
    steps = tuple((function, role) for function, role in steps if not role or role in node.inputs)
    roles = ["x", *(role for _, role in steps if role)]
    code = tuple(
        (function, index and len(roles) + index - 1, *([roles.index(role)] if role else []))
        for index, (function, role) in enumerate(steps)
    )
    xs = tuple(node[role] for role in roles)
    fits = all(x.rank <= node.out.rank for x in xs)
    return Formula(xs, code) if code and fits else None

"""The operators. Each family's module declares them, checks their uses and picks their kernels."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

from kernelserve.errors import unknown_name
from kernelserve.ir.operator import Operator
from kernelserve.lowering.derived import from_rule

_FAMILIES = [
    importlib.import_module(f".{m.name}", __name__) for m in pkgutil.iter_modules(__path__)
]
# These have a `_grad` operator that runs their rule. Each has its example's result's shape.
_WITH_GRAD = {
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "maximum", "minimum"), (2, 3)),
    **dict.fromkeys(("relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"), (3,)),
    **dict.fromkeys(("exp", "log", "sqrt"), (3,)),
    **dict.fromkeys(("mul", "matmul", "slice"), (2, 2)),
    **dict.fromkeys(("reshape", "transpose"), (3, 2)),
    **dict.fromkeys(("cast", "reduce_sum", "reduce_mean"), (2,)),
    "sigmoid_cross_entropy": (2,),
    "concat": (3, 3),
    "softmax": (2, 3),
}
ALL_OPERATORS: dict[str, Operator] = {}
for _op in (op for family in _FAMILIES for op in getattr(family, "OPERATORS", ())):
    ALL_OPERATORS[_op.name] = _op
    if _op.name in _WITH_GRAD:
        ALL_OPERATORS[f"{_op.name}_grad"] = from_rule(_op, _WITH_GRAD[_op.name], ALL_OPERATORS)
OPERATORS = {name: op for name, op in ALL_OPERATORS.items() if not op.private}


def find_operator(name: str) -> Operator:
    if operator := OPERATORS.get(name):
        return operator
    raise unknown_name("operator_not_found", "operator", name, OPERATORS)


def describe(operator: Operator) -> dict[str, Any]:
    """The operator's entry in GET /v1/ops."""
    return {
        "name": operator.name,
        "doc": operator.doc,
        "inputs": [
            {
                "name": i.name,
                "doc": i.doc,
                "optional": i.optional,
                "sparse": i.sparse,
                "list": i.many,
            }
            for i in operator.inputs
        ],
        "attrs": [
            {
                "name": a.name,
                "doc": a.doc,
                "kind": a.kind,
                "default": a.default,
                "required": a.required,
                "choices": list(a.choices),
                "runtime": a.runtime,
            }
            for a in operator.attrs
        ],
        "outputs": [
            {"name": o.name, "doc": o.doc, "optional": o.optional, "numbered": o.many}
            for o in operator.outputs
        ],
        "example": dict(operator.example),
    }

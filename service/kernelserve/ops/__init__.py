"""The operators. Each family's module declares them, checks their uses and picks their kernels."""

from __future__ import annotations

import importlib
import pkgutil
from functools import partial
from typing import Any

from kernelserve.errors import unknown_name
from kernelserve.ir.operator import Operator
from kernelserve.lowering.derived import gradient_of, lower_rule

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
        _lower = partial(lower_rule, _op, ALL_OPERATORS)
        ALL_OPERATORS[f"{_op.name}_grad"] = gradient_of(_op, _WITH_GRAD[_op.name], _lower)
OPERATORS = {name: op for name, op in ALL_OPERATORS.items() if not op.private}


def find_operator(name: str) -> Operator:
    if operator := OPERATORS.get(name):
        return operator
    raise unknown_name("operator_not_found", "operator", name, OPERATORS)


def describe(operator: Operator) -> dict[str, Any]:
    """The operator's entry in GET /v1/ops."""
    attr_fields = "kind", "default", "required", "choices", "runtime"
    return _entry(operator) | {
        "inputs": [_entry(i, "optional", "sparse") | {"list": i.many} for i in operator.inputs],
        "attrs": [_entry(a, *attr_fields) for a in operator.attrs],
        "outputs": [_entry(o, "optional") | {"numbered": o.many} for o in operator.outputs],
        "example": dict(operator.example),
    }


def _entry(declared: object, *fields: str) -> dict[str, Any]:
    return {field: getattr(declared, field) for field in ("name", "doc", *fields)}

"""The operators. Each family's module declares them, checks their uses and picks their kernels."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

from kernelserve.errors import unknown_name
from kernelserve.ir.operator import Operator

_FAMILIES = [
    importlib.import_module(f".{m.name}", __name__) for m in pkgutil.iter_modules(__path__)
]
OPERATORS: dict[str, Operator] = {op.name: op for family in _FAMILIES for op in family.OPERATORS}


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

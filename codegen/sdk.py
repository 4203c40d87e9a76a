"""The SDK's typed methods, their keywords, and its tables of facts about operators."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelserve.ir.operator import Operator
from kernelserve.ir.schema import OUT_DTYPE, Attr, Input

from . import ROOT

_PACKAGE = ROOT / "client/kernelserve_client"
_NOTICE = "# Written by `make generate` from the operators' declarations. Do not edit.\n"
_MOST_LITERALS = 8
_TYPES = {
    "flag": "bool",
    "int": "int",
    "number": "Number",
    "scale": "Scales",
    "choice": "str",
    "dtype": "DType",
    "axes": "int | Sequence[int]",
    "dims": "Dims",
    "padding": "int | Sequence[int]",
}

_OPERATORS = '''\
"""A typed method for each operator, shared by both clients and by programs.

Inputs are parameters. Attributes are keywords, typed in `_attributes`; only those that the caller
gives are sent, so the defaults live in one place, the server.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar, Unpack

from . import _attributes as attributes
from ._operands import Operand

R = TypeVar("R")


class Operators(Generic[R]):
    def call(
        self,
        op: str,
        inputs: Mapping[str, Operand | None],
        attrs: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> R:
        """Any operator by name. `outputs` lists exactly what to compute and return."""
        raise NotImplementedError

    def _apply(self, op: str, options: Any, /, **inputs: Operand | None) -> R:
        return self.call(op, inputs, options, options.pop("outputs", None))
'''

_GRADIENTS = '''\
"""A typed method for each gradient. Optional inputs are keywords, since `grad_out` comes last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from . import _attributes as attributes
from ._operands import Operand
from ._operators import Operators, R


class OperatorsWithGradients(Operators[R]):
'''

_ATTRIBUTES = '''\
"""The keywords that the operator methods take. `GET /v1/ops` has their defaults and meanings."""

from collections.abc import Sequence
from typing import Any, Literal, Required, TypeAlias, TypedDict

from numpy.typing import NDArray

from ._symbols import Symbol

DType: TypeAlias = Any  # a name, or NumPy's or PyTorch's dtype
Number: TypeAlias = float | Symbol  # in a program, a value may stand for the number
Scales: TypeAlias = Number | Sequence[float] | NDArray[Any]
Dims: TypeAlias = int | str | Sequence[int | str]  # a string is arithmetic on named dimensions


class Common(TypedDict, total=False):
    outputs: Sequence[str]
    out_dtype: DType
'''

_TABLES = '''\
"""What the SDK must know about operators before it asks a server."""
'''


def render(operators: Sequence[Operator]) -> dict[Path, str]:
    """Each module's source, not yet formatted."""
    gradients = [op for op in operators if op.name.endswith("_grad")]
    forward = [op for op in operators if not op.name.endswith("_grad")]
    modules = {
        "_operators.py": [_OPERATORS, *map(_method, forward)],
        "_gradients.py": [_GRADIENTS, *map(_method, gradients)],
        "_attributes.py": [_ATTRIBUTES, *(_keywords(op) for op in operators if _own_attrs(op))],
        "_tables.py": [_TABLES]
        + [f"# {meaning}\n{name} = {value!r}" for name, meaning, value in _tables(operators)],
    }
    return {_PACKAGE / name: _NOTICE + "\n".join(parts) for name, parts in modules.items()}


def _tables(operators: Sequence[Operator]) -> Iterator[tuple[str, str, object]]:
    """Each table's name, meaning and value. Sort a set, so that every run writes the same."""
    inputs = [each for op in operators for each in op.inputs]
    lists = {each.name for each in inputs if each.many}
    if len(lists) != 1 or any(each.name in lists and not each.many for each in inputs):
        raise ValueError(f"the SDK knows a list input by one name, kept for lists: {sorted(lists)}")
    yield "LIST_INPUT", "A list of values. Every other list is one tensor's numbers.", lists.pop()
    indices = tuple(sorted({each.name for each in inputs if each.indices}))
    yield "INDEX_INPUTS", "The inputs for which a bare list of integers is int64.", indices
    flags = {op.name: op.writes.flag for op in operators if op.writes}
    yield "WRITE_FLAGS", "The operators that can write a variable, and any flag they need.", flags
    integers = {op.name: op.integers for op in operators if op.integers}
    yield "EXACT", "Those that keep integers exact, and what they do with them.", integers


def _method(op: Operator) -> str:
    required = [_parameter(each) for each in op.inputs if not each.optional]
    optional = [_parameter(each) for each in op.inputs if each.optional]
    if optional and op.name.endswith("_grad"):
        optional.insert(0, "*")
    attrs = f"**attrs: Unpack[attributes.{_keywords_name(op)}]"
    passed = [repr(op.name), "attrs", *(f"{each.name}={each.name}" for each in op.inputs)]
    return (
        f"    def {op.name}({', '.join(['self', *required, *optional, attrs])}) -> R:\n"
        f"{_docstring(op)}\n"
        f"        return self._apply({', '.join(passed)})\n"
    )


def _parameter(declared: Input) -> str:
    kind = "Sequence[Operand]" if declared.many else "Operand"
    return f"{declared.name}: {kind}{' | None = None' * declared.optional}"


def _docstring(op: Operator) -> str:
    text = op.doc
    if [each.name for each in op.outputs] not in ([], ["out"]):
        names = (
            each.name + "_0, ..." * each.many + " on request" * each.optional for each in op.outputs
        )
        text += f" Gives {', '.join(names)}."
    lines = textwrap.wrap(text.replace("\\", "\\\\").replace('"', '\\"'), 86)
    end = '\n"""' if len(lines) > 1 else '"""'
    return textwrap.indent('"""' + "\n".join(lines) + end, " " * 8)


def _own_attrs(op: Operator) -> list[Attr]:
    return [attr for attr in op.attrs if attr is not OUT_DTYPE]


def _keywords_name(op: Operator) -> str:
    return op.name.title().replace("_", "") + "Attrs" if _own_attrs(op) else "Common"


def _keywords(op: Operator) -> str:
    fields = "".join(f"    {attr.name}: {_type(attr)}\n" for attr in _own_attrs(op))
    return f"class {_keywords_name(op)}(Common, total=False):\n{fields}"


def _type(attr: Attr) -> str:
    kind = "Number" if attr.kind == "int" and attr.runtime else _TYPES[attr.kind]
    if 0 < len(attr.choices) <= _MOST_LITERALS:
        kind = f"{kind} | " * (attr.kind == "padding") + f"Literal{list(attr.choices)}"
    if attr.required:
        return f"Required[{kind}]"
    return f"{kind} | None" if attr.default is None else kind

"""From a caller's operands and attributes to a request's values."""

from __future__ import annotations

import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import as_list, as_tensor, dtype_name, is_bare
from ._residents import Constant, Variable
from ._results import Result, SparseRows
from ._symbols import Symbol
from ._tables import EXACT, INDEX_INPUTS, WRITE_FLAGS
from ._values import Ref, Sparse, TensorSpec
from ._wire import WireError, parse_dtype

Operand: TypeAlias = (
    ArrayLike | Constant | Variable | SparseRows | Result | Symbol | TensorSpec | Sequence[Any]
)

_SCALARS = frozenset({bool, int, float, str})


class Inputs:
    """A request's inputs, and the resident tensors that they use.

    The constants named in `attach` travel with the request. With `shapes_only`, no array does.
    """

    __slots__ = ("_attach", "_shapes_only", "constants", "values", "variables")

    def __init__(
        self,
        place: str,
        operands: Mapping[str, Any],
        attach: Container[str],
        list_input: str | None,
        shapes_only: bool,
    ) -> None:
        self._attach = attach
        self._shapes_only = shapes_only
        self.constants: dict[str, Constant] = {}
        self.variables: list[Variable] = []
        self.values: dict[str, object] = {}
        for name, operand in operands.items():
            if operand is None:
                continue
            try:
                if name == list_input:
                    self.values[name] = [self._value(entry) for entry in entries(operand)]
                else:
                    self.values[name] = self._value(operand)
            except (TypeError, ValueError) as error:
                raise located(error, place, name) from None

    def _value(self, operand: Any) -> Any:
        kind = type(operand)
        if kind is Constant:
            self.constants[operand.name] = operand
            if operand.name in self._attach:
                return Ref(operand.name, operand._tensor)
            return operand._ref
        if kind is not np.ndarray:
            if kind is float or kind is int:
                return operand
            if kind is Variable:
                self.variables.append(operand)
                return Ref(operand.name, epoch=operand.epoch)
            if kind is SparseRows:
                rows, values = self._value(operand.rows), self._value(operand.values)
                return Sparse(rows, values, operator.index(operand.height))
            if kind is Result:
                return self._value(sole_output(operand))
            if kind is TensorSpec:
                return TensorSpec(dtype_name(operand.dtype), operand.shape)
            if kind is Symbol:
                raise TypeError(f"{operand!r} has no value outside its program")
            if is_bare(operand):
                return as_list(operand)
        tensor = as_tensor(operand)
        return TensorSpec(tensor.dtype, tensor.shape) if self._shapes_only else tensor


def entries(operand: Any) -> Any:
    if isinstance(operand, np.ndarray) or not getattr(operand, "__iter__", None):
        raise TypeError(f"expected a list of tensors, but got {type(operand).__name__}")
    return operand


def sole_output(result: Result) -> Any:
    if "out" not in result:
        raise TypeError(f"pass one of the result's outputs: {', '.join(result.outputs)}")
    return result.out


def located(error: Exception, place: str, name: str) -> Exception:
    """The same error, with the operator and the input in front."""
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{place}: {name}: {error}")


def is_write(op: str, attrs: Mapping[str, Any]) -> bool:
    return op in WRITE_FLAGS and ((flag := WRITE_FLAGS[op]) is None or bool(attrs.get(flag)))


def whole_dtype(op: str, name: str, attrs: Mapping[str, Any]) -> str | None:
    """The server's rule for an input's bare numbers: the dtype they get if they all fit it."""
    if name in INDEX_INPUTS or EXACT.get(op) in ("compares", "stores"):
        return "int64"
    try:
        wanted, _ = parse_dtype(attrs.get("dtype") or attrs.get("out_dtype"))
    except WireError:  # there is none, or the server will refuse it
        return None
    if wanted == "float64":
        return wanted
    if op not in EXACT or "int" not in wanted:
        return None
    return wanted if EXACT[op] == "moves" else "int64"


def plain_attributes(op: str, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that were given, as Python's own numbers, strings and lists."""
    plain = {}
    for name, value in attrs.items():
        if type(value) in _SCALARS:
            plain[name] = value
        elif value is not None:
            try:
                plain[name] = dtype_name(value) if name.endswith("dtype") else _plain(value)
            except (TypeError, ValueError) as error:
                raise located(error, op, name) from None
    return plain


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS or isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Symbol):
        raise TypeError(f"{value!r} has no value here")
    return as_list(value)

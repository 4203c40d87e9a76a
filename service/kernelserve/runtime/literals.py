"""Bare numbers and nested lists, whose dtype depends on where they are used."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kernelserve.errors import ServiceError
from kernelserve.ir.schema import Schema
from kernelserve.wire import Tensor, WireError, from_array, read_tensor, to_array


def whole_dtype(schema: Schema, role: str, attrs: Mapping[str, Any]) -> str | None:
    """The integer dtype that an input's numbers should have if they are all whole, if any."""
    if (spec := schema.input_named.get(role)) and spec.indices:
        return "int64"
    if not spec and schema.attr_named[role].exact:
        return "int64"
    if spec and spec.flags:
        return "bool"
    if schema.integers in ("compares", "stores"):
        return "int64"
    wanted: str = attrs.get("dtype") or attrs.get("out_dtype") or ""
    if not schema.integers or "int" not in wanted:
        return None
    if not spec and schema.attr_named[role].kind != "number":  # a scale or a zero point
        return None
    return wanted if schema.integers == "moves" else "int64"


def read(value: Any, whole: str | None) -> Tensor:
    """As `whole` if every number fits that, and otherwise as float32."""
    if whole and (whole != "bool" or _starts_with_flag(value)):
        with suppress(ServiceError):
            return read_as(value, whole)
    return read_as(value, "float32")


def _starts_with_flag(value: Any) -> bool:
    """Zeros and ones are numbers still: a mask of them is added to the scores."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, bool)


def widened(tensor: Tensor, dtype: str) -> Tensor:
    """A few int32 as the int64 that they stand for."""
    return tensor if tensor.dtype == dtype else from_array(to_array(tensor).astype(dtype))


def read_as(value: Any, dtype: str) -> Tensor:
    try:
        return read_tensor({"dtype": dtype, "data": value})
    except WireError as error:
        raise ServiceError("invalid_tensor", str(error)) from None

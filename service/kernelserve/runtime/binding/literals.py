"""Bare numbers and nested lists, whose dtype depends on where they are used."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kernelserve.errors import ServiceError
from kernelserve.ir.schema import Schema
from kernelserve.wire import Tensor, WireError, from_array, read_tensor, to_array


def whole_dtype(schema: Schema, role: str, attrs: Mapping[str, Any]) -> str | None:
    """The dtype other than float32 that an input's numbers should have if they all fit it."""
    if (spec := schema.input_named.get(role)) and spec.indices:
        return "int64"
    if not spec and schema.attr_named[role].exact:
        return "int64"
    if spec and spec.flags:
        return "bool"
    if schema.integers in ("compares", "stores"):
        return "int64"
    wanted: str = attrs.get("dtype") or attrs.get("out_dtype") or ""
    if wanted == "float64":
        return wanted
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


def may_be_exact(schema: Schema | None, role: str) -> bool:
    """Whether a whole number in this place may make the result integers, unasked."""
    is_scale = role.endswith(("_scale", "_zero_point"))
    return schema is not None and schema.integers in ("computes", "moves") and not is_scale


def unrounded(value: Any, keeps_whole: bool) -> Tensor:
    """A whole number as the narrower of int32 and int64 that holds it, and else as float64.

    Without `keeps_whole` it is always float64, so that 1 and 0.5 share a plan.
    """
    if not isinstance(value, int | float):
        return read_as(value, "float64")
    dtype, code = "float64", "d"
    if keeps_whole and -(2**63) <= value < 2**63 and value == int(value):
        value = int(value)
        dtype, code = ("int32", "i") if -(2**31) <= value < 2**31 else ("int64", "q")
    return Tensor(dtype, (), memoryview(struct.pack(code, value)))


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

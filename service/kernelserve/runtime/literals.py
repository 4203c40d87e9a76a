"""Bare numbers and nested lists, whose dtype depends on where they are used."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from kernelserve.errors import ServiceError
from kernelserve.wire import Tensor, WireError, read_tensor


def read(value: Any, *, indices: bool) -> Tensor:
    """float32, or int64 where indices are expected and every number is whole."""
    if indices:
        with suppress(ServiceError):
            return read_as(value, "int64")
    return read_as(value, "float32")


def read_as(value: Any, dtype: str) -> Tensor:
    try:
        return read_tensor({"dtype": dtype, "data": value})
    except WireError as error:
        raise ServiceError("invalid_tensor", str(error)) from None

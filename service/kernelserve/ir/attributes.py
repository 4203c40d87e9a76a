"""Checks attribute values, and puts them into the one form that a plan's key holds."""

from __future__ import annotations

import reprlib
from collections.abc import Hashable
from typing import Any

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.wire import WireError, parse_dtype

from .schema import Attr

_LARGEST_FLOAT32 = 3.4028234e38
_LONGEST_SHAPE = 64


def parse(attr: Attr, value: Any) -> Hashable:
    kind = "choice" if attr.kind == "padding" and isinstance(value, str) else attr.kind
    match kind:
        case "flag":
            _require(type(value) in (bool, int) and value in (0, 1), attr, value, "true or false")
            return bool(value)
        case "int":
            _require(_is_int(value), attr, value, "an integer")
            return int(value)
        case "number":
            _require(_is_number(value), attr, value, "a finite float32 number")
            return float(value)
        case "scale":
            is_list = isinstance(value, list)
            fits = all(map(_is_number, value)) if is_list else _is_number(value) and value != 0
            _require(fits, attr, value, "a finite number other than 0, or a list of finite numbers")
            return tuple(map(float, value)) if is_list else float(value)
        case "choice":
            if value in attr.choices:
                return str(value)
            is_misspelt = isinstance(value, str) and not attr.expected
            _require(is_misspelt, attr, value, attr.expected or f"one of {', '.join(attr.choices)}")
            raise unknown_name("invalid_attribute", attr.name, value, attr.choices)
        case "dtype":
            try:
                return parse_dtype(value)[0]
            except WireError as error:
                raise ServiceError("invalid_attribute", f"{attr.name}: {error}") from None
        case "axes" | "dims" | "padding":  # A lone entry stands for a list of one.
            entries, named = value if isinstance(value, list) else [value], kind == "dims"
            fitting = (_is_int(each) or (named and isinstance(each, str)) for each in entries)
            expected = "a list of integers" + (" and dimension names" if named else "")
            _require(len(entries) <= _LONGEST_SHAPE and all(fitting), attr, value, expected)
            return tuple(each if isinstance(each, str) else int(each) for each in entries)


def _require(holds: bool, attr: Attr, value: Any, expected: str) -> None:
    if not holds:
        message = f"{attr.name} must be {expected}, but is {reprlib.repr(value)}"
        raise ServiceError("invalid_attribute", message)


def _is_int(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= 1 << 63 and value == int(value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _LARGEST_FLOAT32

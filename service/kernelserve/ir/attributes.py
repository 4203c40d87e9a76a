"""Checks attribute values, and puts them into the one form that a plan's key holds."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Hashable
from typing import Any

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.wire import WireError, parse_dtype

from .schema import Attr

_LARGEST_FLOAT32 = 3.4028234e38
_LONGEST_SHAPE = 64


class _Unfit(Exception):
    """Carries what the value should have been."""


def parse(attr: Attr, value: Any) -> Hashable:
    try:
        return _PARSERS[attr.kind](attr, value)
    except _Unfit as expected:
        message = f"{attr.name} must be {expected}, but is {reprlib.repr(value)}"
        raise ServiceError("invalid_attribute", message) from None


def _flag(attr: Attr, value: Any) -> bool:
    if type(value) not in (bool, int) or value not in (0, 1):
        raise _Unfit("true or false")
    return bool(value)


def _int(attr: Attr, value: Any) -> int:
    if type(value) not in (int, float) or not abs(value) <= 1 << 63 or value != int(value):
        raise _Unfit("an integer")
    return int(value)


def _number(attr: Attr, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) <= _LARGEST_FLOAT32:
        raise _Unfit("a finite float32 number")
    return float(value)


def _scale(attr: Attr, value: Any) -> float | tuple[float, ...]:
    try:
        if isinstance(value, list):
            return tuple(_number(attr, each) for each in value)
        if value != 0:
            return _number(attr, value)
    except _Unfit:
        pass
    raise _Unfit("a finite number other than 0, or a list of finite numbers")


def _choice(attr: Attr, value: Any) -> str:
    choices = attr.choices
    if attr.expected and value not in choices:
        raise _Unfit(attr.expected)
    if not isinstance(value, str):
        raise _Unfit(f"one of {', '.join(choices)}")
    if value not in choices:
        raise unknown_name("invalid_attribute", attr.name, value, choices)
    return value


def _dtype(attr: Attr, value: Any) -> str:
    try:
        return parse_dtype(value)[0]
    except WireError as error:
        raise ServiceError("invalid_attribute", f"{attr.name}: {error}") from None


def _list(attr: Attr, value: Any) -> tuple[int | str, ...]:
    """A lone entry stands for a list of one."""
    entries, named = value if isinstance(value, list) else [value], attr.kind == "dims"
    try:
        if len(entries) <= _LONGEST_SHAPE:
            return tuple(e if named and isinstance(e, str) else _int(attr, e) for e in entries)
    except _Unfit:
        pass
    raise _Unfit("a list of integers" + (" and dimension names" if named else ""))


def _padding(attr: Attr, value: Any) -> Hashable:
    return _choice(attr, value) if isinstance(value, str) else _list(attr, value)


_PARSERS: dict[str, Callable[[Attr, Any], Hashable]] = {
    "flag": _flag,
    "int": _int,
    "number": _number,
    "scale": _scale,
    "choice": _choice,
    "dtype": _dtype,
    "axes": _list,
    "dims": _list,
    "padding": _padding,
}

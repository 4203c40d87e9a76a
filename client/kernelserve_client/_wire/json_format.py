"""JSON, with the non-finite numbers spelt as strings."""

from __future__ import annotations

import json
import math
from typing import Any

import msgspec
import numpy as np

from .._values import FLOAT_DTYPES, Tensor
from .arrays import NUMPY_DTYPES
from .errors import TooLarge, Unreadable
from .forms import Annotated, Elements, as_plain

_BLOCK = 1 << 15  # elements that exist as Python numbers at one time


def dump_json(message: object) -> bytes:
    """The message as UTF-8 JSON. A tensor's data is a flat list."""
    return msgspec.json.encode(_encodable(message))


def load_json(body: bytes | bytearray | memoryview) -> Any:
    """Plain dicts and lists."""
    try:
        try:
            return msgspec.json.decode(body)
        except ValueError:
            # Slower, but it knows byte-order marks, UTF-16 and Python's bare NaN and Infinity.
            document = json.loads(bytes(body))
            msgspec.json.encode(document)  # refuses half a surrogate pair, as the first reader does
            return document
    except RecursionError:
        raise TooLarge("the body is nested too deeply") from None
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20]
        place = f"at {found!r}" if found else "at its end"
        raise Unreadable(f"the body is not JSON: {error}, {place}") from None
    except ValueError as error:
        raise Unreadable(f"the body is not JSON: {error}") from None


def _encodable(value: object) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int):
        return int(value)  # msgspec refuses subclasses
    if isinstance(value, float):
        return _number(float(value))
    if isinstance(value, dict):
        return {key: _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    if isinstance(value, Tensor):
        return {"dtype": value.dtype, "shape": value.shape, "data": _flat_list(value)}
    if isinstance(value, Annotated):
        return _encodable(value.extra) | _encodable(value.tensor)
    if isinstance(value, Elements):
        return _flat_list(value.tensor)
    return _encodable(as_plain(value))


def _number(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _flat_list(tensor: Tensor) -> msgspec.Raw:
    elements = np.frombuffer(tensor.data, NUMPY_DTYPES[tensor.dtype])
    text = bytearray(b"[")
    for start in range(0, elements.size, _BLOCK):
        numbers = elements[start : start + _BLOCK].tolist()
        if tensor.dtype in FLOAT_DTYPES and not math.isfinite(sum(numbers)):
            numbers = [_number(number) for number in numbers]
        text += b"," if start else b""
        text += msgspec.json.encode(numbers)[1:-1]
    text += b"]"
    return msgspec.Raw(text)

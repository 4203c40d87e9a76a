"""JSON, with the non-finite numbers spelt as strings."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from .._values import FLOAT_DTYPES, Tensor
from .arrays import NUMPY_DTYPES
from .errors import TooLarge, Unreadable
from .forms import Annotated, Elements, as_plain

_BLOCK = 1 << 15  # elements that exist as Python numbers at one time
# Marks the place of a long list. Random and never sent, so no string can imitate it.
_STAND_IN = os.urandom(16).hex().encode()


def dump_json(message: object) -> bytes:
    """The message as UTF-8 JSON. A tensor's data is a flat list."""
    return b"".join(json_pieces(message))


def json_pieces(message: object) -> list[bytes | memoryview]:
    """The same, as buffers to send in order, so that a long list's text exists only once."""
    lifted: list[Tensor] = []
    first, *others = msgspec.json.encode(_encodable(message, lifted)).split(_STAND_IN)
    pieces: list[bytes | memoryview] = [first]
    for tensor, following in zip(lifted, others, strict=True):
        pieces += (*_blocks(tensor), following)
    return pieces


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


def _encodable(value: object, lifted: list[Tensor]) -> Any:
    if value is None or isinstance(value, str | bool | msgspec.Raw):
        return value
    if isinstance(value, int):
        return int(value)  # msgspec refuses subclasses
    if isinstance(value, float):
        return _number(float(value))
    if isinstance(value, dict):
        return {key: _encodable(item, lifted) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item, lifted) for item in value]
    if isinstance(value, Tensor):
        return {"dtype": value.dtype, "shape": value.shape, "data": _flat_list(value, lifted)}
    if isinstance(value, Annotated):
        return _encodable(value.extra, lifted) | _encodable(value.tensor, lifted)
    if isinstance(value, Elements):
        return _flat_list(value.tensor, lifted)
    return _encodable(as_plain(value), lifted)


def _number(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _flat_list(tensor: Tensor, lifted: list[Tensor]) -> msgspec.Raw:
    if math.prod(tensor.shape) <= _BLOCK:
        return msgspec.Raw(b"[%b]" % b"".join(_blocks(tensor)))
    lifted.append(tensor)
    return msgspec.Raw(b"[%b]" % _STAND_IN)


def _blocks(tensor: Tensor) -> Iterator[bytes]:
    """What stands between a list's brackets."""
    elements = np.frombuffer(tensor.data, NUMPY_DTYPES[tensor.dtype])
    for start in range(0, elements.size, _BLOCK):
        numbers = elements[start : start + _BLOCK].tolist()
        if tensor.dtype in FLOAT_DTYPES and not math.isfinite(sum(numbers)):
            numbers = [_number(number) for number in numbers]
        yield (b"," if start else b"") + msgspec.json.encode(numbers)[1:-1]

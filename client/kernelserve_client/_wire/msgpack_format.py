"""Plain msgpack, written and read without copying large tensors.

msgpack libraries copy every binary field. So large ones are lifted out before the library sees the
message, and a short stand-in marks their place.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import msgpack

from .._values import Tensor
from .errors import TooLarge, Unreadable, WireError
from .forms import Annotated, as_plain

_LARGE_DATA = 32 << 10  # a copy of less is cheaper than a buffer of its own
_LARGE_BODY = 256 << 10  # a copy of less is cheaper than a scan in Python
_PAD_TO = 64
_WIDEST_ITEM = 8

# Random and never sent, so no tensor's data can imitate it.
_STAND_IN = os.urandom(16)
_PACKED_STAND_IN = msgpack.packb({"pad": _STAND_IN, "data": None})[1:]


def pack(message: object) -> list[bytes | memoryview]:
    """The message as buffers to send in order. Large tensors' data are among them, uncopied."""
    lifted: list[memoryview] = []
    try:
        skeleton: bytes = msgpack.Packer(default=partial(_as_map, lifted)).pack(message)
    except (ValueError, OverflowError) as error:
        raise WireError(str(error)) from None
    if not lifted:
        return [skeleton]

    *pieces, tail = skeleton.split(_PACKED_STAND_IN)
    buffers: list[bytes | memoryview] = []
    offset = 0
    for piece, data in zip(pieces, lifted, strict=True):
        head = piece + _data_header(offset + len(piece), len(data))
        buffers += (head, data)
        offset += len(head) + len(data)
    return [*buffers, tail] if tail else buffers


def _as_map(lifted: list[memoryview], value: object) -> Any:
    # As a closure that calls itself this would be a cycle, and keep `lifted` until a collection.
    if type(value) is Annotated:
        return value.extra | _as_map(lifted, value.tensor)
    if type(value) is not Tensor:
        return as_plain(value)
    if len(value.data) < _LARGE_DATA:
        return {"dtype": value.dtype, "shape": value.shape, "data": value.data}
    lifted.append(value.data)
    return {"dtype": value.dtype, "shape": value.shape, "pad": _STAND_IN, "data": None}


def _data_header(offset: int, size: int) -> bytes:
    """The `pad` entry and the start of the `data` entry, such that the data comes aligned."""
    if size >= 1 << 32:
        raise WireError(f"msgpack carries less than 4 GiB in one tensor, not {size} bytes")
    before, after = b"\xa3pad\xc4", b"\xa4data\xc6" + size.to_bytes(4)
    padding = -(offset + len(before) + 1 + len(after)) % _PAD_TO
    return before + bytes([padding]) + bytes(padding) + after


class Outline(NamedTuple):
    """What one walk over a body's headers finds, before anything is built."""

    entries: int  # in all the lists and maps
    large_fields: list[tuple[int, int, int]]  # each one's header, start and size
    damage: str | None = None


def outline(body: bytes | bytearray | memoryview, stop_after: float = math.inf) -> Outline:
    """The outline, which is cut short once it has more than `stop_after` entries."""
    entries, large_fields = 0, []
    try:
        for kind, header, start, size in _headers(memoryview(body)):
            if kind == "container":
                entries += size
                if entries > stop_after:
                    break
            elif kind == "binary" and size >= _LARGE_DATA:
                large_fields.append((header, start, size))
    except ValueError as error:
        return Outline(entries, [], str(error))
    return Outline(entries, large_fields)


def unpack(body: bytes | bytearray | memoryview, outlined: Outline | None = None) -> Any:
    """Plain dicts and lists. Binary fields are bytes or, when large, views of `body`.

    A writable `body` is used up: large fields that came misaligned are moved within it.
    """
    try:
        if len(body) < _LARGE_BODY:
            return msgpack.unpackb(body, ext_hook=_refuse_extension)
        skeleton, lifted = _lift_binaries(memoryview(body), outlined or outline(body))
        return msgpack.unpackb(skeleton, ext_hook=lambda _, index: lifted[int.from_bytes(index)])
    except msgpack.StackError:
        raise TooLarge("the body is nested too deeply") from None
    except msgpack.ExtraData:
        raise Unreadable("the body is not msgpack: bytes follow its first value") from None
    except UnicodeDecodeError:
        reason = "a string is not UTF-8; send tensor data as bin (use_bin_type=True)"
        raise Unreadable(f"the body is not msgpack: {reason}") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise Unreadable(f"the body is not msgpack: {str(error) or 'an invalid byte'}") from None


def _refuse_extension(*_: object) -> None:
    raise ValueError("it holds an extension type; send tensor data as bin")


def _lift_binaries(body: memoryview, outlined: Outline) -> tuple[bytes, list[memoryview]]:
    """`body` with a numbered extension in place of each large binary field, and those fields."""
    if outlined.damage:
        raise ValueError(outlined.damage)
    skeleton = bytearray()
    lifted: list[memoryview] = []
    done = 0
    for header, start, size in outlined.large_fields:
        skeleton += body[done:header]
        skeleton += b"\xd6\x00" + len(lifted).to_bytes(4)
        # What lies between `done` and `start` has just been copied, so the data may slide over it.
        shift = start % _WIDEST_ITEM
        if body.readonly or shift > start - done:
            shift = 0
        data = body[start - shift : start - shift + size]
        if shift:
            data[:] = body[start : start + size]
        lifted.append(data)
        done = start + size
    skeleton += body[done:]
    return bytes(skeleton), lifted


# A run of the tokens whose first byte gives their length: numbers, nil, flags and short strings.
_SCALARS = re.compile(
    rb"(?:[\x00-\x7f\xe0-\xff\xc0\xc2\xc3]|[\xcb\xcf\xd3].{8}|[\xca\xce\xd2].{4}|[\xcd\xd1]..|"
    rb"[\xcc\xd0].|" + b"|".join(rb"\x%x.{%d}" % (0xA0 + n, n) for n in range(32)) + rb")*+",
    re.DOTALL,
)
_LONGEST_SCALAR = 32
_LONGEST_RUN = 1 << 16  # a match holds the GIL
# The other tokens: their kind, and the width of the size that follows the first byte.
_SIZED = {
    **dict.fromkeys(range(0x80, 0xA0), ("container", 0)),
    **{0xC4 + n: ("binary", 1 << n) for n in range(3)},
    **{0xD9 + n: ("string", 1 << n) for n in range(3)},
    **{0xDC + n: ("container", 2 << n % 2) for n in range(4)},
}
_EXTENSIONS = frozenset((*range(0xC7, 0xCA), *range(0xD4, 0xD9)))


def _headers(body: memoryview) -> Iterator[tuple[str, int, int, int]]:
    """Kind, position, position of the content and size, for each token that states a size."""
    position = 0
    expected = 1  # at most this many are still to come, which bounds a walk over junk
    while run := _SCALARS.match(body, position, position + _LONGEST_RUN):
        header = run.end()
        expected -= (header - position) // _LONGEST_SCALAR
        if header == len(body):
            return
        if header - position > _LONGEST_RUN - _LONGEST_SCALAR and expected > 0:
            position = header
            continue
        first = body[header]
        if first in _EXTENSIONS:
            _refuse_extension()
        if first not in _SIZED or expected <= 0:
            raise ValueError(f"it is damaged or cut short at byte {header}")
        kind, width = _SIZED[first]
        position = start = header + 1 + width
        size = int.from_bytes(body[header + 1 : start]) if width else first & 0x0F
        if kind == "container":
            expected += 2 * size
        else:
            position += size
        expected -= 1
        if position > len(body):
            raise ValueError(f"it is cut short within the value at byte {header}")
        yield kind, header, start, size

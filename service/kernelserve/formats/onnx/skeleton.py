"""A model's protobuf without its large tensors' data, which stays in the file until it is wanted.

Protobuf parses only whole messages, and copies all that is in them. So the file's fields are walked
here, and each large tensor gets a token in place of its data. Whatever is malformed is passed on as
it is, for protobuf to refuse.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from onnx import ModelProto, TensorProto

Bytes: TypeAlias = bytes | bytearray | memoryview

_LARGE = 4096  # bytes of a field
_MOST_FIELDS = 1 << 20  # the rest are left to protobuf, which is far quicker
_MOST_TENSOR_FIELDS = 64  # it has more if its numbers are not packed
_DEEPEST = 100  # as protobuf's own limit
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_LONGEST_HEADER = 20  # a tag and a length
_FIELDS = TensorProto.DESCRIPTOR.fields_by_name
_DATA = {each.number: name for name, each in _FIELDS.items() if name.endswith("_data")}
del _DATA[_FIELDS["external_data"].number]


class InMemory:
    def __init__(self, data: Bytes) -> None:
        self._data = memoryview(data)
        self.size = self._data.nbytes

    def read(self, offset: int, length: int) -> Bytes:
        return self._data[offset : offset + length]

    def read_into(self, offset: int, into: memoryview) -> int:
        data = self.read(offset, len(into))
        into[: len(data)] = data
        return len(data)


class OnDisk:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = os.fstat(descriptor).st_size

    def read(self, offset: int, length: int) -> Bytes:
        return os.pread(self._descriptor, length, offset)

    def read_into(self, offset: int, into: memoryview) -> int:
        return os.preadv(self._descriptor, [into], offset)


# A model's file. Past its end, less is read than was asked for.
Source: TypeAlias = InMemory | OnDisk


class Span(NamedTuple):
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


class LeftOut(NamedTuple):
    """Where a tensor is in the file."""

    message: Span
    data: dict[str, Span]  # under its field's name, if it is all in one piece


class _Field(NamedTuple):
    number: int
    start: int  # of its tag
    content: Span
    is_delimited: bool

    @property
    def is_large(self) -> bool:
        return self.is_delimited and self.content.length >= _LARGE


class Skeleton:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.left_out: dict[bytes, LeftOut] = {}  # by the token, which is a tensor's raw_data
        self._nonce = os.urandom(16)  # so that no tensor's own data is taken for a token
        self._fields_left = _MOST_FIELDS

    def read(self) -> bytes:
        """The serialised ModelProto, with tokens in place of its large tensors' data."""
        return self._message(Span(0, self.source.size), ModelProto.DESCRIPTOR, 0)

    def _message(self, span: Span, kind: Any, depth: int) -> bytes:
        pieces: list[Bytes] = []
        copied = span.offset
        for field in self._fields(span):
            declared = field.is_large and kind.fields_by_number.get(field.number)
            if not declared or not declared.message_type or depth == _DEEPEST:
                continue
            if declared.message_type is TensorProto.DESCRIPTOR:
                content = self._tensor(field.content)
            else:
                content = self._message(field.content, declared.message_type, depth + 1)
            pieces += self._between(copied, field.start), _header(field.number, content), content
            copied = field.content.end
        return b"".join([*pieces, self._between(copied, span.end)])

    def _tensor(self, span: Span) -> bytes:
        fields = list(islice(self._fields(span), _MOST_TENSOR_FIELDS))
        data = [each for each in fields if each.number in _DATA]
        if not data or fields[-1].content.end != span.end:
            return bytes(self.source.read(*span))
        token = self._nonce + len(self.left_out).to_bytes(4, "little")
        is_one_piece = len(data) == 1 and data[0].is_delimited
        pieces = {_DATA[data[0].number]: data[0].content} if is_one_piece else {}
        self.left_out[token] = LeftOut(span, pieces)
        kept = (self._between(f.start, f.content.end) for f in fields if f.number not in _DATA)
        return b"".join([*kept, _header(_FIELDS["raw_data"].number, token), token])

    def _fields(self, span: Span) -> Iterator[_Field]:
        """A message's fields, up to the first that is malformed."""
        at = span.offset
        while at < span.end and self._fields_left:
            self._fields_left -= 1
            head = self.source.read(at, _LONGEST_HEADER)
            try:
                tag, used = _varint(head, 0)
                if (wire_type := tag & 7) == _DELIMITED:
                    length, used = _varint(head, used)
                elif wire_type == _VARINT:
                    length = _varint(head, used)[1] - used
                else:
                    length = _FIXED_BYTES[wire_type]
            except LookupError:
                return
            if (content := Span(at + used, length)).end > span.end:
                return
            yield _Field(tag >> 3, at, content, wire_type == _DELIMITED)
            at = content.end

    def _between(self, start: int, end: int) -> Bytes:
        return self.source.read(start, end - start)


def _varint(data: Bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = shift = 0
    while (byte := data[at]) & 0x80:
        number, shift, at = number | (byte & 0x7F) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1


def _header(number: int, content: bytes) -> bytearray:
    header = bytearray()
    for value in number << 3 | _DELIMITED, len(content):
        while value > 0x7F:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return header

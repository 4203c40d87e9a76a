"""The two body formats: choosing one from the headers, and reading it within the limits."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import math
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kernelserve import wire
from kernelserve.errors import ServiceError
from kernelserve.messages import Extent, dense_parts
from kernelserve.settings import Settings
from kernelserve.wire import ITEM_SIZES, Sparse, Tensor

T = TypeVar("T")
Body = bytes | memoryview

JSON = b"application/json"
MSGPACK = b"application/msgpack"
_MSGPACK_NAMES = (MSGPACK, b"application/vnd.msgpack", b"application/x-msgpack")
UNTYPED = (b"", b"application/x-www-form-urlencoded")  # the second is a bare `curl -d`

# Python spends time on each entry of a list. Past this many, it does so off the event loop, and for
# one request at a time, so that health checks answer and only one set of objects is being built.
_MANY_ENTRIES = 1 << 15
_FEW_BYTES = 256 << 10
MANY_BYTES = 16 << 20  # hashing or scanning a larger body takes milliseconds
_JSON_BYTES_PER_ELEMENT = 24
_codec_thread = ThreadPoolExecutor(1, thread_name_prefix="codec")


@functools.lru_cache(maxsize=64)
def negotiate(content_type: bytes, accept: bytes) -> tuple[bytes | None, bytes]:
    """The request's format, or None if it is not one of ours, and the reply's."""
    label = media_type(content_type)
    sent = JSON if label in UNTYPED else _format_named(label)
    wishes = {sent or JSON: 0.0}  # first, so that it wins a tie
    for wish in accept.lower().split(b","):
        name, _, parameters = wish.partition(b";")
        if wanted := _format_named(name.strip()):
            wishes[wanted] = 1.0
            with contextlib.suppress(ValueError):
                wishes[wanted] = float(parameters.partition(b"q=")[2])
    return sent, max(wishes, key=wishes.__getitem__)


def media_type(content_type: bytes) -> bytes:
    return content_type.partition(b";")[0].strip().lower()


def _format_named(media_type: bytes) -> bytes | None:
    if media_type == JSON or media_type.endswith(b"+json"):
        return JSON
    return MSGPACK if media_type in _MSGPACK_NAMES else None


async def decode(body: Body, sent_as: bytes, settings: Settings, read: Callable[[Any], T]) -> T:
    """Parses the body within the limits, and returns `read(document)`."""
    few = min(_MANY_ENTRIES, settings.max_list_entries)
    if len(body) <= min(_FEW_BYTES, settings.max_list_entries):
        return read(_load(body, sent_as, settings.max_nesting))
    is_quick = sent_as is MSGPACK and len(body) <= MANY_BYTES
    if is_quick and (outlined := wire.outline(body, few)).entries <= few:
        return read(_load(body, sent_as, settings.max_nesting, outlined))
    return await _in_codec_thread(lambda: read(_load_counted(body, sent_as, settings)))


def _in_codec_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_codec_thread, work)


def _load(
    body: Body, sent_as: bytes, max_nesting: int, outlined: wire.Outline | None = None
) -> Any:
    if not body:
        raise ServiceError("unreadable", "the body is empty")
    try:
        document = _parse(body, sent_as, max_nesting, outlined)
    except wire.Unreadable as error:
        raise ServiceError("unreadable", f"{error}{_hint(body[0], sent_as)}") from None

    level = [document]  # get_referents gives the children of all its containers at C's speed
    for _ in range(max_nesting):
        level = [node for node in gc.get_referents(*level) if type(node) in (dict, list)]
        if not level:
            return document
    raise _too_deep(max_nesting)


def _parse(
    body: Body, sent_as: bytes, max_nesting: int, outlined: wire.Outline | None = None
) -> Any:
    try:
        return wire.unpack(body, outlined) if sent_as is MSGPACK else wire.load_json(body)
    except wire.TooLarge:
        raise _too_deep(max_nesting) from None


def _load_counted(body: Body, sent_as: bytes, settings: Settings) -> Any:
    """Counts the entries before parsing: a byte of body can become sixty bytes of objects."""
    limit, outlined = settings.max_list_entries, None
    if sent_as is MSGPACK:
        with contextlib.suppress(wire.Unreadable):  # refuse endless nesting without a long count
            _parse(bytes(body[: 1 << 16]), MSGPACK, settings.max_nesting)
        outlined = wire.outline(body, limit)
        entries = outlined.entries
    else:
        blocks = (bytes(body[at : at + _FEW_BYTES]) for at in range(0, len(body), _FEW_BYTES))
        entries = sum(block.count(mark) for block in blocks for mark in (b",", b"[", b"{"))
    if entries > limit:
        raise ServiceError(
            "too_large",
            f"the body's lists and maps hold more than {limit} entries (max_list_entries); "
            "send large tensors as binary data",
        )
    return _load(body, sent_as, settings.max_nesting, outlined)


def _too_deep(limit: int) -> ServiceError:
    return ServiceError("too_large", f"the body is nested more than {limit} deep (max_nesting)")


def _hint(first_byte: int, sent_as: bytes) -> str:
    if sent_as is JSON and 0x80 <= first_byte <= 0x8F:
        return ". If it is msgpack, send Content-Type: application/msgpack"
    if sent_as is MSGPACK and first_byte == ord("{"):
        return ". If it is JSON, send Content-Type: application/json"
    return ""


def check_msgpack(extents: Sequence[Extent]) -> None:
    for name, dtype, elements in extents:
        if elements * ITEM_SIZES[dtype] >= 1 << 32:
            raise ServiceError(
                "too_large",
                f"{wire.brief(name)} has {elements:,} {dtype} elements, and msgpack carries less "
                "than 4 GiB in one tensor. Ask for it in slices.",
            )


def reply_bytes(extents: Sequence[Extent], as_text: Container[str] | None, limit: int) -> int:
    """The memory of a reply. The outputs in `as_text`, or all if it is None, go as JSON, which
    must fit in `limit`."""
    binary = text = 0
    for name, dtype, elements in extents:
        binary += elements * ITEM_SIZES[dtype]
        if as_text is None or name in as_text:
            text += elements
    if text > _MANY_ENTRIES and text * _JSON_BYTES_PER_ELEMENT > limit:
        raise ServiceError(
            "too_large",
            f"{text:,} elements as JSON may take more than {limit:,} bytes (max_request_bytes); "
            "ask for a binary reply",
        )
    return binary + text * _JSON_BYTES_PER_ELEMENT


async def dump_json(document: object, values: Iterable[Tensor | Sparse]) -> list[Body]:
    """`document` as pieces of JSON. `values` are the tensors in it."""
    elements = sum(math.prod(part.shape) for each in values for part in dense_parts(each))
    if elements <= _MANY_ENTRIES:
        return wire.json_pieces(document)
    return await _in_codec_thread(lambda: wire.json_pieces(document))

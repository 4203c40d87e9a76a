"""Receives a body within the limits, however it is framed or compressed."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from starlette.types import Receive

from kernelserve._native import allocate
from kernelserve.errors import ServiceError
from kernelserve.in_flight import SMALL, Share
from kernelserve.settings import Settings

from .encoding import Body

_INFLATE_STEP = 1 << 20  # a few milliseconds of the event loop
_GZIP_MAGIC = b"\x1f\x8b"
_COMPRESSED = (b"gzip", b"x-gzip", b"deflate")


async def read_body(
    headers: Mapping[bytes, bytes],
    receive: Receive,
    receive_into: Callable[[Body], Awaitable[None]] | None,
    settings: Settings,
    share: Share,
) -> Body:
    """The whole body, decompressed. A large one is writable, and starts aligned."""
    encoding = headers.get(b"content-encoding", b"").lower()
    if encoding and encoding != b"identity" and encoding not in _COMPRESSED:
        raise ServiceError(
            "unsupported_media_type",
            f"Content-Encoding must be gzip or deflate, but is {encoding[:40].decode('latin-1')!r}",
        )
    length = int(headers.get(b"content-length", b"0")[-20:])
    hold = partial(_hold, settings, share)
    hold(length, length)
    try:
        if length > SMALL and receive_into:
            body: Body = allocate(length)
            await receive_into(body)
        else:
            body = await _gather(receive, hold, length)
    except TimeoutError:
        raise ServiceError("request_timeout", "the upload stalled (io_timeout)") from None
    except ConnectionError:
        raise ServiceError("caller_gone", "the caller left during the upload") from None
    # No document in either format starts as gzip does, so Content-Encoding may be missing.
    if encoding in _COMPRESSED or body[:2] == _GZIP_MAGIC:
        return await _inflate(hold, memoryview(body))
    return body


async def _gather(receive: Receive, hold: Callable[[int, int], None], held: int) -> Body:
    gathered = bytearray()
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise ConnectionResetError
        piece: bytes = message.get("body", b"")
        size = len(gathered) + len(piece)
        if size > held:
            hold(size - held, size)
            held = size
        last = not message.get("more_body")
        if last and not gathered:
            return piece
        gathered += piece
        if last:
            return memoryview(gathered)


async def _inflate(hold: Callable[[int, int], None], compressed: memoryview) -> memoryview:
    body = bytearray()
    inflater = None
    try:
        for start in range(0, len(compressed), SMALL):
            data: Body = compressed[start : start + SMALL]
            while data:
                if inflater is None or inflater.eof:  # gzip files may be joined end to end
                    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # a gzip or a zlib header
                piece = inflater.decompress(data, _INFLATE_STEP)
                hold(len(piece), len(body) + len(piece))
                body += piece
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                await asyncio.sleep(0)
    except zlib.error as error:
        raise ServiceError("unreadable", f"the body is not gzip or deflate: {error}") from None
    if inflater is None or not inflater.eof:
        raise ServiceError("unreadable", "the compressed body is cut short")
    return memoryview(body)


def _hold(settings: Settings, share: Share, more: int, body_size: int) -> None:
    """Count `more` bytes as in flight, for a body that has reached `body_size`."""
    if body_size > settings.max_body_bytes:
        raise _too_large("max_body_bytes", settings.max_body_bytes)
    if share.body + more > settings.max_in_flight_bytes:
        raise _too_large("max_in_flight_bytes", settings.max_in_flight_bytes)
    share.take_body(more)


def _too_large(setting: str, limit: int) -> ServiceError:
    return ServiceError("too_large", f"the body is larger than {int(limit)} bytes ({setting})")

"""Models that arrive in a request: by themselves, or along with the call that needs them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from kernelserve.api.http import encoding
from kernelserve.api.http.request import Reply, Request
from kernelserve.errors import ServiceError
from kernelserve.formats.options import read_options
from kernelserve.formats.requests import invalid
from kernelserve.formats.uploads import OnnxFiles, Upload, read_attached, read_upload
from kernelserve.messages import Caller
from kernelserve.wire import brief

T = TypeVar("T")

_FILE_TYPES = (b"application/octet-stream", b"application/x-protobuf", b"application/onnx")
# What may come before a JSON object's brace, in any of its encodings.
_BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"


async def upload_model(request: Request) -> Reply:
    source = await _read_source(request)
    return request.reply(await request.service.engine.upload(source, request.caller()))


async def read_with_models(request: Request, read: Callable[[Any], T]) -> tuple[T, Caller]:
    """Reads a call, with its `profile` key, and stores the uploads under its `models` key."""

    def read_all(document: Any) -> tuple[T, Any, list[Upload]]:
        if type(document) is not dict:
            return read(document), None, []
        profile, models = document.pop("profile", None), document.pop("models", None)
        if profile is not None and type(profile) is not bool:
            raise invalid(f"profile must be true or false, but is {brief(profile)}")
        attached = [] if models is None else read_attached(request.service.settings, models)
        return read(document), profile, attached

    work, profile, attached = await request.read(read_all)
    caller = request.caller()
    caller.profile = profile
    for source in attached:
        await request.service.engine.upload(source, caller)
    return work, caller


def _query(request: Request) -> dict[str, str]:
    query: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if query.setdefault(name, value) != value:
            raise invalid(f"the URL gives the option {brief(name)} two values")
    return query


async def _read_source(request: Request) -> Upload:
    settings, query = request.service.settings, _query(request)
    options = read_options(query)  # refuse a wrong option before receiving a large body
    label = encoding.media_type(request.raw_headers.get(b"content-type", b""))
    if label not in _FILE_TYPES and request.sent_as is None:
        raise ServiceError(
            "unsupported_media_type",
            "Content-Type must be application/octet-stream for an ONNX file, and otherwise "
            f"application/msgpack or application/json, but is {label[:80].decode('latin-1')!r}",
        )
    try:
        body = await request.body()
    except ServiceError as error:
        if error.code != "too_large":
            raise
        message = f"{error.message}. Raise that limit, or give the server this model with --models."
        raise ServiceError(error.code, message) from None
    # curl labels `--data-binary @model.onnx` as it does `-d '{...}'`.
    is_json = bytes(body[:4096]).lstrip(_BEFORE_JSON).startswith(b"{")
    if request.sent_as is None or (label in encoding.UNTYPED and not is_json):
        return Upload(OnnxFiles(body), options)
    return await encoding.decode(
        body, request.sent_as, settings, partial(read_upload, settings, query)
    )

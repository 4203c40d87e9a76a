"""The Open Inference Protocol's model repository extension, as Triton defines it."""

from __future__ import annotations

from typing import Any

from kernelserve import wire
from kernelserve.formats.requests import invalid, read_fields, read_map

from . import encoding
from .request import Reply, Request
from .v2_models import version_of


async def index(request: Request) -> Reply:
    only_ready = (await _fields(request, "ready")).get("ready")
    problems, served = await request.service.engine.repository.index(), request.service.models
    entries = []
    for name, problem in problems.items():
        reason = {"reason": problem} if problem else {}
        if model := served.get(name):
            entries.append({"name": name, "version": version_of(model), "state": "READY", **reason})
        elif not only_ready:
            entries.append({"name": name, "state": "UNAVAILABLE", **reason})
    return Reply(encoding.JSON, [wire.dump_json(entries)])


async def load(request: Request, name: str) -> Reply:
    if given := read_map((await _fields(request, "parameters")).get("parameters"), "parameters"):
        raise invalid(
            f"a model is loaded as it lies in --models, so {wire.brief(list(given))} cannot be "
            "given. To upload one, use POST /v1/models."
        )
    if name.startswith(wire.CONSTANT_PREFIX):
        request.service.engine.model(name)
    else:
        await request.service.engine.repository.load(name)
    return Reply(encoding.JSON, [b"{}"])


async def unload(request: Request, name: str) -> Reply:
    await _fields(request, "parameters")  # unload_dependents: a saved model holds its own parts
    if name.startswith(wire.CONSTANT_PREFIX):
        request.service.engine.delete_model(name)
    else:
        await request.service.engine.repository.unload(name)
    return Reply(encoding.JSON, [b"{}"])


async def _fields(request: Request, key: str) -> dict[str, Any]:
    """The body may be empty."""
    body, settings = await request.body() or b"{}", request.service.settings
    return await encoding.decode(
        body, encoding.JSON, settings, lambda document: read_fields(document, [key], "the body")
    )

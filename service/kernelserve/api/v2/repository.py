"""The Open Inference Protocol's model repository extension, as Triton defines it."""

from __future__ import annotations

from typing import Any

from kernelserve import wire
from kernelserve.api.http import encoding
from kernelserve.api.http.request import Reply, Request
from kernelserve.formats.requests import invalid, read_fields, read_map


async def index(request: Request) -> Reply:
    only_ready = (await _fields(request, "ready")).get("ready")
    engine, entries = request.service.engine, []
    for name, problem in (await engine.repository.index()).items():
        failed, served = (
            engine.repository.failed_versions(name),
            engine.registry.version_numbers(name),
        )
        states = dict.fromkeys(failed, "UNAVAILABLE") | dict.fromkeys(served, "READY")
        for version in sorted(states, key=int) if served else [""]:
            entry = {"name": name, "version": version, "state": states.get(version, "UNAVAILABLE")}
            entry["reason"] = (failed.get(version) if failed and served else problem) or ""
            if entry["state"] == "READY" or not only_ready:
                entries.append({key: value for key, value in entry.items() if value})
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
        request.service.engine.registry.delete(name)
    else:
        await request.service.engine.repository.unload(name)
    return Reply(encoding.JSON, [b"{}"])


async def _fields(request: Request, key: str) -> dict[str, Any]:
    """The body, which may be empty, as a map that has no key but this."""
    body, settings = await request.body() or b"{}", request.service.settings
    return await encoding.decode(
        body, encoding.JSON, settings, lambda document: read_fields(document, [key], "the body")
    )

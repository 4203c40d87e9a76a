"""The OpenAPI document, from the routes. Each operator and model gets a path and an example."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from kernelserve.ops import OPERATORS

from . import schemas
from .access import HEALTH_PATHS
from .schemas import STRING, Schema, named
from .service import Service

_Json = dict[str, Any]

_LONGEST_EXAMPLE = 4096  # elements
_FOR_EACH = "x-for-each"


def described(
    tag: str,
    summary: str,
    body: Schema | None = None,
    example: object = None,
    *,
    reply: Schema | None = None,
    query: dict[str, str] | None = None,
    or_file: bool = False,
    for_each: Literal["operator", "model"] | None = None,
    **options: Any,
) -> _Json:
    """The keywords of FastAPI's decorator, for a route that reads its own body.

    `query` has an example of each parameter. `for_each` lists the route under each such name.
    """
    extra = _request_body(body, example) if body else {}
    if or_file:
        file = {"schema": {"type": "string", "format": "binary"}}
        extra["requestBody"]["content"]["application/octet-stream"] = file
    if query:
        extra["parameters"] = [
            {"name": name, "in": "query", "schema": STRING, "examples": shown_as(value)}
            for name, value in query.items()
        ]
    if for_each:
        extra[_FOR_EACH] = for_each
    success = _response("Success", reply or {"type": "object"})
    return {
        "tags": [tag],
        "summary": summary,
        "response_model": None,
        "responses": {200: success},
        "openapi_extra": extra,
        **options,
    }


def shown_as(value: str) -> _Json:
    """A parameter's examples."""
    return {value: {"value": value}}


def document(api: FastAPI, service: Service) -> _Json:
    declared = get_openapi(
        title=api.title, version=api.version, description=api.description, routes=api.routes
    )
    paths: dict[str, _Json] = {}
    for pattern, operations in declared["paths"].items():
        for method, operation in operations.items():
            for path, each in _expanded(pattern, operation, service):
                paths.setdefault(path, {})[method] = _placed(each, method, path)
    return declared | {
        "paths": paths,
        "components": {
            "schemas": schemas.COMPONENTS,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if service.settings.api_key else [],
    }


def _expanded(path: str, operation: _Json, service: Service) -> Iterator[tuple[str, _Json]]:
    match operation.pop(_FOR_EACH, None):
        case "operator":
            variants = {
                name: _request_body(schemas.call(each), each.example) | {"description": each.doc}
                for name, each in OPERATORS.items()
            }
        case "model":
            variants = {
                name: _request_body(named("ModelRun"), _zeros(model))
                for name, model in service.models.items()
            }
        case _:
            yield path, operation
            return
    for name, fields in variants.items():
        yield (
            path.partition("{")[0] + name,
            operation | fields | {"summary": name, "parameters": []},
        )


def _placed(operation: _Json, method: str, path: str) -> _Json:
    """The operation, with everything that follows from its path."""
    error = named("InferError" if path.startswith("/v2") else "Error")
    # This replaces the 422 that FastAPI lists for its own validation, which never runs.
    responses = {"200": operation["responses"]["200"], "default": _response("A refusal", error)}
    return operation | {
        "operationId": method + re.sub("[{}]", "", path).replace("/", "_"),
        "parameters": operation.get("parameters", []),
        "responses": responses,
        **({"security": []} if path in HEALTH_PATHS else {}),
    }


def _request_body(schema: Schema, example: object) -> _Json:
    media = {"schema": schema, "example": example} if example else {"schema": schema}
    return {"requestBody": {"required": True, "content": {"application/json": media}}}


def _response(description: str, schema: Schema) -> _Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _zeros(model: _Json) -> _Json | None:
    """A request for the model, with each named dimension as 1."""
    inputs = {}
    for name, declared in model["inputs"].items():
        if declared["shape"] is None:
            return None
        shape = [size if isinstance(size, int) and size >= 0 else 1 for size in declared["shape"]]
        if math.prod(shape) > _LONGEST_EXAMPLE:
            return None
        inputs[name] = {"dtype": declared["dtype"], "shape": shape, "data": [0] * math.prod(shape)}
    return {"inputs": inputs}

"""The OpenAPI document, from the routes. Each operator and model gets a path and an example."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from kernelserve.ops import OPERATORS
from kernelserve.runtime.samples import sample_inputs

from . import examples, schemas
from .access import HEALTH_PATHS
from .schemas import Schema, named
from .service import Service

_Json = dict[str, Any]

# The page's sections, in order.
_TAGS = {
    "Models": "Those that are served, and how to bring another",
    "Programs and operators": "Many steps in one call, or one",
    "Managing models": "Describe, drop and reload",
    "Tensors": "Constants and variables that stay on the server",
    "Server": "Health, metrics and the plan cache",
    "Open Inference Protocol": "For KServe and Triton clients",
    "Every operator": "Each with its inputs, its attributes and an example",
}
OPEN_TAGS = list(_TAGS)[:2]
_FOR_EACH = "x-for-each"


def described(
    tag: str,
    summary: str,
    body: Schema | None = None,
    example: object = None,
    *,
    reply: Schema | None = None,
    query: dict[str, Schema] | None = None,
    or_file: bool = False,
    for_each: Literal["operator", "model"] | None = None,
    **options: Any,
) -> _Json:
    """The keywords of FastAPI's decorator, for a route that reads its own body.

    `query` has each parameter's schema. `for_each` lists the route under each such name.
    """
    extra = _request_body(body, example) if body else {}
    if or_file:
        file = {"schema": {"type": "string", "format": "binary"}}
        extra["requestBody"]["content"]["application/octet-stream"] = file
    if query:
        extra["parameters"] = [
            {"name": name, "in": "query", "schema": schema} for name, schema in query.items()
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
        "tags": [{"name": name, "description": text} for name, text in _TAGS.items()],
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
            yield path, operation
            variants = {
                name: _request_body(schemas.call(each), each.example)
                | {"description": each.doc, "tags": ["Every operator"]}
                for name, each in OPERATORS.items()
            }
        case "model":
            variants = {
                name: _request_body(named("ModelRun"), examples.model_run(sample_inputs(model)))
                | {"summary": f"Run it on {', '.join(model.content.inputs)}"}
                for name, model in service.engine.repository.served.items()
            }
        case _:
            yield path, operation
            return
    for name, fields in variants.items():
        yield (
            path.partition("{")[0] + name,
            operation | {"summary": name, "parameters": []} | fields,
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

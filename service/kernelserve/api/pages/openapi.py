"""The OpenAPI document, from the routes. Each operator and model gets a path and an example."""

from __future__ import annotations

import asyncio
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from fastapi.openapi.utils import get_openapi
from starlette.routing import BaseRoute

from kernelserve import __version__, wire
from kernelserve.api.http import encoding
from kernelserve.api.http.access import HEALTH_PATHS
from kernelserve.api.http.request import Reply, Request
from kernelserve.ir.operator import Operator
from kernelserve.models.served import ServedModel
from kernelserve.ops import OPERATORS

from . import examples, schemas, text
from .schemas import STRING, Schema, named

_Json = dict[str, Any]

# The page's sections, in order.
_TAGS = {
    "Models": "Those that are served, and how to bring another",
    "Text": "As OpenAI's, for the models that have a tokenizer",
    "Programs and operators": "Many steps in one call, or one",
    "Managing models": "Describe, drop and reload",
    "Tensors": "Constants and variables that stay on the server",
    "Server": "Health, metrics and the plan cache",
    "Open Inference Protocol": "For KServe and Triton clients",
    "Every operator": "Each with its inputs, its attributes and an example",
}
OPEN_TAGS = list(_TAGS)[:3]
_FOR_EACH = "x-for-each"
_MOST_NAMES = 3

_INTRODUCTION = "Any /v1 body shown here as JSON may also be sent as msgpack."
_ABOUT_THE_KEY = {
    True: "**This server needs its API key.** To run an example, press *Authorize* and enter the "
    "key. The password that opened this page is good only for reading it.",
    False: "This server has no API key. With one, a browser gives it as the password to open this "
    "page, and under *Authorize* to run an example.",
}
_NO_EXAMPLE = (
    "No inputs were found that this model takes, so there is no example. Choose a JSON file as the "
    "body, or use the SDK."
)
_LONG_EXAMPLE = "Its inputs are too long to show. Choose a JSON file as the body, or run this:"
_STATE_HEADER = {
    "name": "Kernelserve-State",
    "in": "header",
    "description": "Behind the proxy, 1 sends the call to the replica that holds the variables, "
    "so that each example finds what an earlier one has stored.",
    "schema": {"type": "string", "enum": ["1"], "default": "1"},
}
STORE_FIRST = "For this example, first run that of `PUT /v1/tensors/{name}`."
UPLOAD_FIRST = "For this example, first run that of `POST /v1/models`."


def described(
    tag: str,
    summary: str,
    body: Schema | None = None,
    example: object = None,
    *,
    reply: Schema | None = None,
    query: dict[str, Schema] | None = None,
    or_file: bool = False,
    on_one_replica: bool = False,
    for_each: Literal["operator", "model", "generating model", "text route"] | None = None,
    **options: Any,
) -> _Json:
    """The keywords of FastAPI's decorator, for a route that reads its own body.

    `query` has each parameter's schema. `for_each` lists the route under each such name.
    `on_one_replica` is for an example that stores what another one needs, or needs it.
    """
    extra = _request_body(body, example) if body else {}
    if or_file:
        file = {"schema": {"type": "string", "format": "binary"}}
        extra["requestBody"]["content"]["application/octet-stream"] = file
    if query:
        extra["parameters"] = [
            {"name": name, "in": "query", "schema": _in_a_query(schema)}
            for name, schema in query.items()
        ]
    if on_one_replica:
        extra["parameters"] = [*extra.get("parameters", ()), _STATE_HEADER]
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


def _in_a_query(schema: Schema) -> Schema:
    """OpenAPI would spread an object's keys over the query, but here it is one JSON value."""
    return STRING | {"description": schema["description"]} if "anyOf" in schema else schema


def shown_as(value: str) -> _Json:
    """A path parameter's example, in OpenAPI's form."""
    return {value: {"value": value}}


async def reply(request: Request, routes: Sequence[BaseRoute]) -> Reply:
    described = await asyncio.to_thread(_document, request, routes)
    return Reply(encoding.JSON, [wire.dump_json(described)])


def _document(request: Request, routes: Sequence[BaseRoute]) -> _Json:
    """Slow, since it finds inputs for each model."""
    needs_key = bool(request.service.settings.api_key)
    description = f"{_INTRODUCTION}\n\n{_ABOUT_THE_KEY[needs_key]}"
    declared = get_openapi(
        title="kernelserve", version=__version__, description=description, routes=routes
    )
    paths: dict[str, _Json] = {}
    for pattern, operations in declared["paths"].items():
        for method, operation in operations.items():
            for path, each in _expanded(pattern, operation, request):
                paths.setdefault(path, {})[method] = _placed(each, method, path)
    used = {each["tags"][0] for operations in paths.values() for each in operations.values()}
    return declared | {
        "tags": [
            {"name": name, "description": about} for name, about in _TAGS.items() if name in used
        ],
        "paths": paths,
        "components": {
            "schemas": schemas.COMPONENTS,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if needs_key else [],
    }


def _expanded(path: str, operation: _Json, request: Request) -> Iterator[tuple[str, _Json]]:
    registry, settings = request.service.engine.registry, request.service.settings

    def models() -> list[ServedModel]:
        return [*registry.served.values(), *registry.uploads()[: examples.MOST_UPLOADS]]

    match operation.pop(_FOR_EACH, None):
        case "operator":
            yield path, operation
            variants = {name: _operator(each) for name, each in OPERATORS.items()}
        case "model":
            yield path, operation
            variants = {
                each.name: _model(request, "ModelRun", examples.plain_call(each, settings))
                | {"summary": f"Run it on {_input_names(each)}"}
                for each in models()
            }
        case "generating model":
            variants = {
                each.name: _model(request, "Generate", examples.generate(each, settings))
                | {"summary": "Generate tokens"}
                for each in models()
                if each.model.generates
            }
        case "text route":  # which is listed only if a model takes it
            bodies = (text.bodies(each).get(path) for each in registry.served.values())
            if example := next(filter(None, bodies), None):
                schema = operation["requestBody"]["content"]["application/json"]["schema"]
                yield path, operation | _request_body(schema, example)
            return
        case _:
            yield path, operation
            return
    for name, fields in variants.items():
        yield (
            path.partition("{")[0] + name + path.partition("}")[2],
            operation | {"summary": name, "description": "", "parameters": []} | fields,
        )


def _input_names(model: ServedModel) -> str:
    names = list(model.description["inputs"])
    return ", ".join(names[:_MOST_NAMES]) + " and more" * (len(names) > _MOST_NAMES)


def _operator(operator: Operator) -> _Json:
    fields = _request_body(schemas.call(operator), operator.example)
    fields |= {"description": operator.doc, "tags": ["Every operator"]}
    if any(type(x) is dict and "ref" in x for x in operator.example["inputs"].values()):
        fields["description"] += f"\n\n{STORE_FIRST}"
        fields["parameters"] = [_STATE_HEADER]
    return fields


def _model(request: Request, schema: str, example: examples.Example | None) -> _Json:
    if body := example and example.body():
        return _request_body(named(schema), body)
    description = _NO_EXAMPLE
    if example:  # Indented, since no name can end that kind of code block.
        command = textwrap.indent(examples.curl(request, example), "    ")
        description = f"{_LONG_EXAMPLE}\n\n{command}"
    return _request_body(named(schema), None) | {"description": description}


def _placed(operation: _Json, method: str, path: str) -> _Json:
    """The operation with its id, its error schema and its security, which follow from its path."""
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

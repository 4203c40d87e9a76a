"""The OpenAPI document: a path for each operator and model, with an example that runs."""

from __future__ import annotations

import math
import re
from typing import Any

from kernelserve import __version__
from kernelserve.ops import OPERATORS

from . import schemas
from .access import HEALTH_PATHS
from .schemas import STRING, Schema, named
from .service import Service
from .v2_models import VERSION

_Json = dict[str, Any]

_LONGEST_EXAMPLE = 4096  # elements
_TENSOR = {"dtype": "float32", "shape": [2, 2], "data": [1, 2, 3, 4]}
_SPEC = {"dtype": "float32", "shape": [8, 64]}
_PROGRAM = {
    "inputs": {"x": [[1, -2]], "w": _TENSOR},
    "steps": [
        {"op": "matmul", "inputs": {"x": "x", "y": "w"}, "outputs": {"out": "h"}},
        {"op": "softmax", "inputs": {"x": "h"}, "outputs": {"out": "p"}},
    ],
    "outputs": ["p"],
}
_WARMUP = {"plans": [{"op": "add", "inputs": {"x": _SPEC, "y": _SPEC}}]}
_INFER = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}],
    "parameters": {"axis": 0},
}
_PATH_EXAMPLES = {
    "Tensors": {"name": "example"},
    "Open Inference Protocol": {"name": "softmax", "version": VERSION},
}


def document(service: Service) -> _Json:
    sections = {
        "Operators": {
            ("get", "/v1/ops"): _operation("Every operator's inputs, attributes and outputs"),
            **{
                ("post", f"/v1/ops/{name}"): _computing(name, schemas.call(each), each.example)
                | {"description": each.doc}
                for name, each in OPERATORS.items()
            },
        },
        "Programs and models": {
            ("post", "/v1/run"): _computing("Run a program", named("Program"), _PROGRAM),
            ("get", "/v1/models"): _operation("The loaded models"),
            **{
                ("post", f"/v1/models/{name}"): _computing(name, named("ModelRun"), _zeros(model))
                for name, model in service.models.items()
            },
        },
        "Tensors": _tensor_routes(),
        "Open Inference Protocol": _inference_routes(),
        "Server": _server_routes(),
    }
    paths: dict[str, _Json] = {}
    for tag, operations in sections.items():
        for (method, path), operation in operations.items():
            paths.setdefault(path, {})[method] = _placed(operation, tag, method, path)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "kernelserve",
            "version": __version__,
            "description": "Any /v1 body shown here as JSON may also be sent as msgpack.",
        },
        "paths": paths,
        "components": {
            "schemas": schemas.COMPONENTS,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if service.settings.api_key else [],
    }


def _tensor_routes() -> dict[tuple[str, str], _Json]:
    tensor, one = named("Tensor"), "/v1/tensors/{name}"
    only = {"name": "name", "in": "query", "schema": STRING, "example": "example"}
    return {
        ("post", "/v1/tensors"): _operation("Store a constant", tensor, _TENSOR),
        ("get", "/v1/tensors"): _operation("The resident tensors") | {"parameters": [only]},
        ("put", one): _operation("Store a variable, or a constant by its hash", tensor, _TENSOR),
        ("get", one): _operation("Read a tensor", reply=tensor),
        ("delete", one): _operation("Delete a tensor"),
        ("post", "/v1/checkpoint"): _operation("Save all variables; needs --data-dir"),
    }


def _inference_routes() -> dict[tuple[str, str], _Json]:
    routes = {
        ("get", "/v2"): _operation("Server metadata"),
        ("get", "/v2/health/live"): _operation("Liveness"),
        ("get", "/v2/health/ready"): _operation("Readiness"),
    }
    infer = _operation("Infer", named("InferRequest"), _INFER, named("InferReply"))
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes["get", model] = _operation("Model metadata")
        routes["get", f"{model}/ready"] = _operation("Model readiness")
        routes["get", f"{model}/config"] = _operation("Model configuration")
        routes["post", f"{model}/infer"] = infer
    return routes


def _server_routes() -> dict[tuple[str, str], _Json]:
    text = {"description": "Success", "content": {"text/plain": {"schema": STRING}}}
    return {
        ("post", "/v1/warmup"): _operation("Build plans from shapes", named("Warmup"), _WARMUP),
        ("get", "/v1/cache"): _operation("The plan cache's counters"),
        ("delete", "/v1/cache"): _operation("Empty the plan cache"),
        ("get", "/v1/info"): _operation("Versions, instruction set, threads and limits"),
        ("get", "/healthz"): _operation("Liveness"),
        ("get", "/readyz"): _operation("Readiness"),
        ("get", "/metrics"): {"summary": "Prometheus metrics", "responses": {"200": text}},
    }


def _computing(summary: str, body: Schema, example: object) -> _Json:
    return _operation(summary, body, example, named("Result"))


def _operation(
    summary: str, body: Schema | None = None, example: object = None, reply: Schema | None = None
) -> _Json:
    success = _response("Success", reply or {"type": "object"})
    operation: _Json = {"summary": summary, "responses": {"200": success}}
    if body:
        media = {"schema": body, "example": example} if example else {"schema": body}
        operation["requestBody"] = {"required": True, "content": {"application/json": media}}
    return operation


def _placed(operation: _Json, tag: str, method: str, path: str) -> _Json:
    """The operation, with everything that follows from its path."""
    error = named("InferError" if path.startswith("/v2") else "Error")
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": STRING, "example": example}
        for name, example in _PATH_EXAMPLES.get(tag, {}).items()
        if f"{{{name}}}" in path
    ]
    return operation | {
        "tags": [tag],
        "operationId": method + re.sub("[{}]", "", path).replace("/", "_"),
        "parameters": parameters + operation.get("parameters", []),
        "responses": operation["responses"] | {"default": _response("A refusal", error)},
        **({"security": []} if path in HEALTH_PATHS else {}),
    }


def _response(description: str, schema: Schema) -> _Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _zeros(model: _Json) -> _Json | None:
    """A request for the model, with each named dimension as 1."""
    inputs = {}
    for name, declared in model["inputs"].items():
        shape = [size if isinstance(size, int) and size >= 0 else 1 for size in declared["shape"]]
        if math.prod(shape) > _LONGEST_EXAMPLE:
            return None
        inputs[name] = {"dtype": declared["dtype"], "shape": shape, "data": [0] * math.prod(shape)}
    return {"inputs": inputs}

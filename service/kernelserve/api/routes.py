"""Every route, declared once. Dispatch, the metrics' labels and OpenAPI all follow from here.

A handler takes the request and its path's parameters.
"""

from __future__ import annotations

import asyncio
import platform
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Path
from fastapi.responses import PlainTextResponse
from fastapi_offline import FastAPIOffline

from kernelserve import __version__, wire
from kernelserve.errors import ServiceError
from kernelserve.formats import requests
from kernelserve.ops import OPERATORS, describe, find_operator

from . import (
    compute,
    encoding,
    examples,
    metrics,
    openapi,
    pages,
    uploads,
    v2,
    v2_models,
    v2_repository,
    v2_statistics,
)
from .openapi import described, shown_as
from .request import Reply, Request
from .schemas import OPTIONS, STRING, named
from .service import Service
from .v2_models import VERSION

router = APIRouter()

_models = partial(described, "Models")
_calls = partial(described, "Programs and operators")
_managing = partial(described, "Managing models")
_tensors = partial(described, "Tensors")
_inference = partial(described, "Open Inference Protocol")
_server = partial(described, "Server")

_RESULT, _TENSOR = named("Result"), named("Tensor")
_ONE_TENSOR = "/v1/tensors/{name:path}"  # a slash reaches the engine, which says what is wrong

_TensorName = Annotated[str, Path(openapi_examples=shown_as("example"))]
_ModelName = Annotated[str, Path(openapi_examples=shown_as("softmax"))]
_OperatorName = Annotated[str, Path(openapi_examples=shown_as("matmul"))]
_UploadName = Annotated[str, Path(openapi_examples=shown_as(examples.PROGRAM_NAME))]
_Version = Annotated[str, Path(openapi_examples=shown_as(VERSION))]
_ModelHandler = Callable[[Request, str, str], Awaitable[Reply]]


def build_api(service: Service) -> FastAPI:
    api: FastAPI = FastAPIOffline(  # the page's scripts come from here, and not from a CDN
        title="kernelserve",
        version=__version__,
        description="Any /v1 body shown here as JSON may also be sent as msgpack.",
        static_url="/docs/assets",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    api.include_router(router)
    api.openapi = lambda: openapi.document(api, service)  # type: ignore[method-assign]
    return api


@router.post("/v1/models/{name}", **_models("Run a model", reply=_RESULT, for_each="model"))
async def _run_model(request: Request, name: str) -> Reply:
    return await compute.run_model(request, name)


@router.get("/v1/models", **_models("The loaded models"))
async def _list_models(request: Request) -> Reply:
    return request.reply({"models": list(request.service.models.values())})


@router.post(
    "/v1/models",
    **_models(
        "Store an ONNX file or a program",
        named("Upload"),
        examples.PROGRAM,
        query=OPTIONS,
        or_file=True,
    ),
)
async def _upload_model(request: Request) -> Reply:
    return await uploads.upload_model(request)


@router.post("/v1/run", **_calls("Run a program", named("Run"), examples.PROGRAM, reply=_RESULT))
async def _run_program(request: Request) -> Reply:
    return await compute.run_program(request)


@router.post(
    "/v1/ops/{op}",
    **_calls("Call an operator", named("Call"), examples.CALL, reply=_RESULT, for_each="operator"),
)
async def _call_operator(request: Request, op: _OperatorName) -> Reply:
    return await compute.call_operator(request, op)


@router.get("/v1/ops/{op}", **_calls("One operator's inputs, attributes and outputs"))
async def _describe_operator(request: Request, op: _OperatorName) -> Reply:
    return request.reply(describe(find_operator(op)))


@router.get("/v1/ops", **_calls("Every operator's inputs, attributes and outputs"))
async def _list_operators(request: Request) -> Reply:
    return request.reply({"ops": {name: describe(each) for name, each in OPERATORS.items()}})


@router.get("/v1/models/{name}", **_managing("A model's inputs and outputs"))
async def _describe_model(request: Request, name: _UploadName) -> Reply:
    return request.reply(request.service.engine.model(name))


@router.delete("/v1/models/{name}", **_managing("Drop an uploaded model"))
async def _delete_model(request: Request, name: _UploadName) -> Reply:
    request.service.engine.delete_model(name)
    return request.reply({"deleted": name})


@router.post("/v1/reload", **_managing("Read --models again"))
async def _reload(request: Request) -> Reply:
    return request.reply(await request.service.engine.repository.reload())


@router.get("/v1/tensors", **_tensors("The resident tensors", query={"name": STRING}))
async def _list_tensors(request: Request) -> Reply:
    name = request.query_params.get("name") or None
    return request.reply({"tensors": request.service.engine.tensors(name)})


@router.post("/v1/tensors", **_tensors("Store a constant", _TENSOR, examples.TENSOR))
async def _post_tensor(request: Request) -> Reply:
    return await _store(request, None)


@router.put(
    _ONE_TENSOR, **_tensors("Store a variable, or a constant by its hash", _TENSOR, examples.TENSOR)
)
async def _put_tensor(request: Request, name: _TensorName) -> Reply:
    return await _store(request, name)


async def _store(request: Request, name: str | None) -> Reply:
    condition = request.raw_headers.get(b"if-none-match")
    if condition not in (None, b"*"):
        raise requests.invalid("If-None-Match must be *: tensors have no entity tags")
    tensor = await request.read(requests.read_stored)
    engine = request.service.engine
    stored = await engine.put(name, tensor, request.caller(), if_absent=condition is not None)
    return request.reply({**stored, "ref": stored["name"], **_stamp(stored)})


@router.get(_ONE_TENSOR, **_tensors("Read a tensor", reply=_TENSOR))
async def _get_tensor(request: Request, name: _TensorName) -> Reply:
    tensor, stored = await request.service.engine.get(name, request.caller())
    document = wire.Annotated(tensor, {"name": stored["name"], **_stamp(stored)})
    if request.reply_as is encoding.MSGPACK:
        return request.reply(document)
    return Reply(encoding.JSON, await encoding.dump_json(document, [tensor]))


@router.delete(_ONE_TENSOR, **_tensors("Delete a tensor"))
async def _delete_tensor(request: Request, name: _TensorName) -> Reply:
    await request.service.engine.delete(name, request.caller())
    return request.reply({"deleted": name})


def _stamp(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["kind"] != "variable":
        return {}
    return {"variables": {stored["name"]: {key: stored[key] for key in ("epoch", "version")}}}


@router.post("/v1/checkpoint", **_tensors("Save all variables; needs --data-dir"))
async def _checkpoint(request: Request) -> Reply:
    return request.reply(await request.service.engine.checkpoint())


@router.post("/v1/warmup", **_server("Build plans from shapes", named("Warmup"), examples.WARMUP))
async def _warm_up(request: Request) -> Reply:
    read = partial(requests.read_plans, request.service.settings)
    plans, caller = await uploads.read_with_models(request, read)
    built = 0
    for index, plan in enumerate(plans):
        try:
            if caller.gone and caller.gone():
                raise ServiceError("caller_gone", "the caller has left")
            if caller.deadline and perf_counter() > caller.deadline:
                raise ServiceError("deadline_exceeded", "the deadline has passed")
            built += await request.service.engine.warm(plan, caller)
        except ServiceError as error:
            raise error.within(f"plan {index}") from None
        await asyncio.sleep(0)  # a plan that is cached already gives the loop no turn
    return request.reply({"built": built, "cached": len(plans) - built})


@router.get("/v1/cache", **_server("The plan cache's counters"))
async def _show_cache(request: Request) -> Reply:
    return request.reply(request.service.engine.cache_stats())


@router.delete("/v1/cache", **_server("Empty the plan cache"))
async def _clear_cache(request: Request) -> Reply:
    request.service.engine.clear_cache()
    return request.reply(request.service.engine.cache_stats())


@router.get("/v1/info", **_server("Versions, instruction set, threads and limits"))
async def _info(request: Request) -> Reply:
    service = request.service
    return request.reply(
        {
            "version": __version__,
            "python": platform.python_version(),
            **service.engine.info(),
            "batching": service.settings.batching,
            "variables": service.settings.variables,
            "bytes_for_constants": service.engine.store_stats()["bytes_for_constants"],
            "limits": service.settings.limits(),
        }
    )


@router.get(
    "/metrics", **_server("Prometheus metrics", response_class=PlainTextResponse, responses={})
)
async def _metrics(request: Request) -> Reply:
    return Reply(metrics.CONTENT_TYPE, [request.service.metrics.render()])


@router.get("/", include_in_schema=False, response_model=None)
async def _status_page(request: Request) -> Reply:
    return await pages.status(request)


@router.get("/docs", include_in_schema=False, response_model=None)
async def _docs_page(request: Request) -> Reply:
    return pages.docs()


@router.get("/healthz", **_server("Liveness"))
@router.get("/v2/health/live", **_inference("Liveness"))
async def _live(request: Request) -> Reply:
    return request.reply({"live": True})


@router.get("/readyz", **_server("Readiness"))
@router.get("/v2/health/ready", **_inference("Readiness"))
async def _ready(request: Request) -> Reply:
    request.service.require_ready()
    return request.reply({"ready": True})


@router.get("/v2", **_inference("Server metadata"))
async def _server_metadata(request: Request) -> Reply:
    return request.reply(
        {"name": "kernelserve", "version": __version__, "extensions": v2.EXTENSIONS}
    )


@router.get("/v2/models/stats", **_inference("Every model's statistics"))
async def _all_statistics(request: Request) -> Reply:
    if "stats" in request.service.models:  # the path is also that of this model's metadata
        return request.reply(v2_models.metadata(request.service, "stats", ""))
    return request.reply(v2_statistics.of_all(request.service))


@router.post(
    "/v2/repository/index",
    **_inference("The models of --models, and their state", reply=named("Index")),
)
async def _repository_index(request: Request) -> Reply:
    return await v2_repository.index(request)


@router.post("/v2/repository/models/{name}/load", **_inference("Load or reload a model"))
async def _repository_load(request: Request, name: str) -> Reply:
    return await v2_repository.load(request, name)


@router.post("/v2/repository/models/{name}/unload", **_inference("Unload a model"))
async def _repository_unload(request: Request, name: str) -> Reply:
    return await v2_repository.unload(request, name)


def _model_route(method: str, suffix: str, **options: Any) -> Callable[[_ModelHandler], None]:
    """Declares a route of a model, with and without its version."""

    def declare(handler: _ModelHandler) -> None:
        @router.api_route("/v2/models/{name}" + suffix, methods=[method], **options)
        async def latest(request: Request, name: _ModelName) -> Reply:
            return await handler(request, name, "")

        @router.api_route(
            "/v2/models/{name}/versions/{version}" + suffix, methods=[method], **options
        )
        async def versioned(request: Request, name: _ModelName, version: _Version) -> Reply:
            return await handler(request, name, version)

    return declare


@_model_route(
    "POST",
    "/infer",
    **_inference("Infer", named("InferRequest"), examples.INFER, reply=named("InferReply")),
)
async def _infer(request: Request, name: str, version: str) -> Reply:
    return await v2.infer(request, name, version)


@_model_route("GET", "", **_inference("Model metadata"))
async def _model_metadata(request: Request, name: str, version: str) -> Reply:
    return request.reply(v2_models.metadata(request.service, name, version))


@_model_route("GET", "/config", **_inference("Model configuration"))
async def _model_config(request: Request, name: str, version: str) -> Reply:
    return request.reply(v2_models.config(request.service, name, version))


@_model_route("GET", "/stats", **_inference("Model statistics"))
async def _model_statistics(request: Request, name: str, version: str) -> Reply:
    return request.reply(v2_statistics.of_one(request.service, name, version))


@_model_route("GET", "/ready", **_inference("Model readiness"))
async def _model_ready(request: Request, name: str, version: str) -> Reply:
    v2_models.find_model(request.service, name, version)
    request.service.require_ready()
    return request.reply({"name": name, "ready": True})

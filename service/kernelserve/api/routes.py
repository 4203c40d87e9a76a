"""Every route, declared once. Dispatch, the metrics' labels and OpenAPI all follow from here.

A handler takes the request and its path's parameters.
"""

from __future__ import annotations

import asyncio
import platform
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Path
from fastapi.responses import PlainTextResponse
from fastapi_offline import FastAPIOffline

from kernelserve import __version__, wire
from kernelserve.errors import within
from kernelserve.formats import requests
from kernelserve.models.served import ONLY_VERSION
from kernelserve.ops import OPERATORS, describe, find_operator

from .http import encoding
from .http.request import Reply, Request
from .metrics import prometheus
from .pages import examples, openapi, status, text
from .pages.openapi import described, shown_as
from .pages.schemas import OPTIONS, STRING, named
from .text import completions, encoders
from .text.models import listed
from .v1 import compute, generate, uploads
from .v2 import inference, metadata, repository, statistics

router = APIRouter()

_models = partial(described, "Models")
_text = partial(described, "Text", for_each="text route")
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
_Version = Annotated[str, Path(openapi_examples=shown_as(ONLY_VERSION))]
_ModelHandler = Callable[[Request, str, str], Awaitable[Reply]]

_needs_upload: dict[str, Any] = {"description": openapi.UPLOAD_FIRST, "on_one_replica": True}
_needs_tensor: dict[str, Any] = {"description": openapi.STORE_FIRST, "on_one_replica": True}


def build_assets() -> FastAPI:
    """Serves the scripts of /docs, so that they do not come from a CDN."""
    api: FastAPI = FastAPIOffline(
        static_url="/docs/assets",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    return api


@router.post(
    "/v1/models/{name}",
    **_models(
        "Run any model, such as an upload",
        named("ModelRun"),
        examples.UPLOAD_CALL,
        reply=_RESULT,
        for_each="model",
        description="`name` may be an upload's, or pin a version as `NAME@2`. This example brings "
        "its upload along in `models`. Leave that out for a model that the server has.",
    ),
)
def _run_model(request: Request, name: _UploadName) -> Awaitable[Reply]:
    return compute.run_model(request, name)


router.post(
    "/v1/models/{name}/generate",
    **_models("Generate tokens", reply=named("Generated"), for_each="generating model"),
)(generate.generate)


@router.get("/v1/models", **_models("The loaded models"))
async def _list_models(request: Request) -> Reply:
    models = request.service.models
    data = [listed(name) for name in models]  # for OpenAI's client
    return request.reply({"models": list(models.values()), "object": "list", "data": data})


router.post("/v1/embeddings", **_text("Embed texts", text.EMBED, reply=text.EMBEDDINGS))(
    encoders.embed
)
router.post("/v1/rerank", **_text("Rank documents", text.RERANK, reply=text.RANKED))(
    encoders.rerank
)
router.post("/v1/completions", **_text("Continue a text", text.COMPLETE, reply=text.COMPLETION))(
    completions.complete
)
router.post("/v1/chat/completions", **_text("Chat", text.CHAT, reply=text.CHAT_COMPLETION))(
    completions.chat
)


router.post(
    "/v1/models",
    **_models(
        "Store an ONNX file or a program",
        named("Upload"),
        examples.PROGRAM,
        query=OPTIONS,
        or_file=True,
        on_one_replica=True,
    ),
)(uploads.upload_model)


router.post("/v1/run", **_calls("Run a program", named("Run"), examples.PROGRAM, reply=_RESULT))(
    compute.run_program
)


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


@router.get("/v1/models/{name}", **_managing("A model's inputs and outputs", **_needs_upload))
async def _describe_model(request: Request, name: _UploadName) -> Reply:
    served = request.service.engine.registry.find(name)
    for_openai = listed(name) if served.model.text else {}
    return request.reply({**request.service.describe(served), **for_openai})


@router.delete("/v1/models/{name}", **_managing("Drop an uploaded model", **_needs_upload))
async def _delete_model(request: Request, name: _UploadName) -> Reply:
    request.service.engine.registry.delete(name)
    return request.reply({"deleted": name})


@router.post("/v1/reload", **_managing("Read --models again"))
async def _reload(request: Request) -> Reply:
    return request.reply(await request.service.engine.repository.reload())


@router.get("/v1/tensors", **_tensors("The resident tensors", query={"name": STRING}))
async def _list_tensors(request: Request) -> Reply:
    name = request.query_params.get("name") or None
    listed = request.service.engine.store.listed(name)
    return request.reply({"tensors": [stored.describe() for stored in listed]})


@router.post("/v1/tensors", **_tensors("Store a constant", _TENSOR, examples.TENSOR))
async def _post_tensor(request: Request) -> Reply:
    return await _store(request, None)


@router.put(
    _ONE_TENSOR,
    **_tensors(
        "Store a variable, or a constant by its hash", _TENSOR, examples.TENSOR, on_one_replica=True
    ),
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


@router.get(_ONE_TENSOR, **_tensors("Read a tensor", reply=_TENSOR, **_needs_tensor))
async def _get_tensor(request: Request, name: _TensorName) -> Reply:
    tensor, stored = await request.service.engine.get(name, request.caller())
    document = wire.Annotated(tensor, {"name": stored["name"], **_stamp(stored)})
    if request.reply_as is encoding.MSGPACK:
        return request.reply(document)
    return Reply(encoding.JSON, await encoding.dump_json(document, [tensor]))


@router.delete(_ONE_TENSOR, **_tensors("Delete a tensor", **_needs_tensor))
async def _delete_tensor(request: Request, name: _TensorName) -> Reply:
    await request.service.engine.delete(name, request.caller())
    return request.reply({"deleted": name})


def _stamp(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["kind"] != "variable":
        return {}
    return {"variables": {stored["name"]: {key: stored[key] for key in ("epoch", "version")}}}


@router.post("/v1/checkpoint", **_tensors("Save all variables", on_one_replica=True))
async def _checkpoint(request: Request) -> Reply:
    return request.reply(await request.service.engine.checkpoint())


@router.post("/v1/warmup", **_server("Build plans from shapes", named("Warmup"), examples.WARMUP))
async def _warm_up(request: Request) -> Reply:
    read = partial(requests.read_plans, request.service.settings)
    plans, caller = await uploads.read_with_models(request, read)
    built = 0
    for index, plan in enumerate(plans):
        with within(f"plan {index}"):
            built += await request.service.engine.warm(plan, caller)
        await asyncio.sleep(0)  # warming a cached plan may never yield to the event loop
    return request.reply({"built": built, "cached": len(plans) - built})


@router.get("/v1/cache", **_server("The plan cache's counters"))
async def _show_cache(request: Request) -> Reply:
    return request.reply(request.service.engine.cache.stats())


@router.delete("/v1/cache", **_server("Empty the plan cache"))
async def _clear_cache(request: Request) -> Reply:
    request.service.engine.cache.clear()
    return request.reply(request.service.engine.cache.stats())


@router.get("/v1/info", **_server("Versions, instruction set, threads and limits"))
async def _info(request: Request) -> Reply:
    service = request.service
    return request.reply(
        {
            "version": __version__,
            "python": platform.python_version(),
            **service.engine.info,
            "batching": service.settings.batching,
            "variables": service.settings.variables,
            "bytes_for_constants": service.engine.store.stats()["bytes_for_constants"],
            "state": service.engine.state_stats(),
            "limits": service.settings.limits(),
        }
    )


@router.get(
    "/metrics", **_server("Prometheus metrics", response_class=PlainTextResponse, responses={})
)
async def _metrics(request: Request) -> Reply:
    return Reply(prometheus.CONTENT_TYPE, [request.service.metrics.render()])


router.get("/", include_in_schema=False, response_model=None)(status.status)
router.get("/docs", include_in_schema=False, response_model=None)(status.docs)


@router.get("/openapi.json", include_in_schema=False, response_model=None)
async def _openapi(request: Request) -> Reply:
    return await openapi.reply(request, router.routes)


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
        {"name": "kernelserve", "version": __version__, "extensions": inference.EXTENSIONS}
    )


@router.get("/v2/models/stats", **_inference("Every model's statistics"))
async def _all_statistics(request: Request) -> Reply:
    if "stats" in request.service.models:  # the path is also that of this model's metadata
        return request.reply(metadata.metadata(request.service, "stats", ""))
    return request.reply(statistics.of_models(request.service, request.service.models))


router.post(
    "/v2/repository/index",
    **_inference("The models of --models, and their state", reply=named("Index")),
)(repository.index)


# The examples name an upload, so that trying one cannot take a real model away.
@router.post(
    "/v2/repository/models/{name}/load", **_inference("Load or reload a model", **_needs_upload)
)
async def _load_model(request: Request, name: _UploadName) -> Reply:
    return await repository.load(request, name)


@router.post("/v2/repository/models/{name}/unload", **_inference("Unload a model", **_needs_upload))
async def _unload_model(request: Request, name: _UploadName) -> Reply:
    return await repository.unload(request, name)


def _model_route(method: str, suffix: str, **options: Any) -> Callable[[_ModelHandler], None]:
    """Declares a route of a model, with and without /versions/{version}."""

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


_model_route(
    "POST",
    "/infer",
    **_inference("Infer", named("InferRequest"), examples.INFER, reply=named("InferReply")),
)(inference.infer)


@_model_route("GET", "", **_inference("Model metadata"))
async def _model_metadata(request: Request, name: str, version: str) -> Reply:
    return request.reply(metadata.metadata(request.service, name, version))


@_model_route("GET", "/config", **_inference("Model configuration"))
async def _model_config(request: Request, name: str, version: str) -> Reply:
    return request.reply(metadata.config(request.service, name, version))


@_model_route("GET", "/stats", **_inference("Model statistics"))
async def _model_statistics(request: Request, name: str, version: str) -> Reply:
    return request.reply(statistics.of_models(request.service, [name], version))


@_model_route("GET", "/ready", **_inference("Model readiness"))
async def _model_ready(request: Request, name: str, version: str) -> Reply:
    metadata.find_model(request.service, name, version)
    request.service.require_ready()
    return request.reply({"name": name, "ready": True})

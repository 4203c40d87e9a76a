"""Every route, on FastAPI. `openapi` describes them."""

from __future__ import annotations

import asyncio
import platform
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Any
from urllib.parse import parse_qsl

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import compile_path

from kernelserve import __version__, wire
from kernelserve.errors import ServiceError
from kernelserve.formats import requests
from kernelserve.ops import OPERATORS, describe

from . import compute, encoding, metrics, openapi, v2, v2_models
from .request import SCOPE_KEY, Exchange, Reply
from .service import Service
from .v2_models import VERSION

Handler = Callable[..., Awaitable[Reply]]

ROUTES: dict[str, dict[str, Handler]] = {}


def _route(method: str, path: str) -> Callable[[Handler], Handler]:
    """Register a handler, which takes the exchange and the path's parameters."""

    def register(handler: Handler) -> Handler:
        ROUTES.setdefault(path, {})[method] = handler
        return handler

    return register


def _model_route(method: str, suffix: str) -> Callable[[Handler], Handler]:
    plain = _route(method, "/v2/models/{name}" + suffix)
    versioned = _route(method, "/v2/models/{name}/versions/{version}" + suffix)
    return lambda handler: versioned(plain(handler))


_route("POST", "/v1/ops/{op}")(compute.call_operator)
_route("POST", "/v1/run")(compute.run_program)
_route("POST", "/v1/models/{name}")(compute.run_model)
_model_route("POST", "/infer")(v2.infer)


@_route("GET", "/v1/ops")
async def _list_operators(exchange: Exchange) -> Reply:
    return exchange.reply({"ops": {name: describe(each) for name, each in OPERATORS.items()}})


@_route("GET", "/v1/models")
async def _list_models(exchange: Exchange) -> Reply:
    return exchange.reply({"models": list(exchange.service.models.values())})


@_route("GET", "/v1/tensors")
async def _list_tensors(exchange: Exchange) -> Reply:
    query = dict(parse_qsl(exchange.scope["query_string"].decode("latin-1")))
    return exchange.reply({"tensors": exchange.service.engine.tensors(query.get("name"))})


@_route("POST", "/v1/tensors")
@_route("PUT", "/v1/tensors/{name:path}")  # a slash reaches the engine, which says what is wrong
async def _put_tensor(exchange: Exchange, name: str | None = None) -> Reply:
    condition = exchange.headers.get(b"if-none-match")
    if condition not in (None, b"*"):
        raise requests.invalid("If-None-Match must be *: tensors have no entity tags")
    tensor = await exchange.read(requests.read_stored)
    engine = exchange.service.engine
    stored = await engine.put(name, tensor, exchange.caller(), if_absent=condition is not None)
    return exchange.reply({**stored, "ref": stored["name"], **_stamp(stored)})


@_route("GET", "/v1/tensors/{name:path}")
async def _get_tensor(exchange: Exchange, name: str) -> Reply:
    tensor, stored = await exchange.service.engine.get(name, exchange.caller())
    document = wire.Annotated(tensor, {"name": stored["name"], **_stamp(stored)})
    if exchange.reply_as is encoding.MSGPACK:
        return exchange.reply(document)
    return Reply(encoding.JSON, await encoding.dump_json(document, [tensor]))


@_route("DELETE", "/v1/tensors/{name:path}")
async def _delete_tensor(exchange: Exchange, name: str) -> Reply:
    await exchange.service.engine.delete(name, exchange.caller())
    return exchange.reply({"deleted": name})


def _stamp(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["kind"] != "variable":
        return {}
    return {"variables": {stored["name"]: {key: stored[key] for key in ("epoch", "version")}}}


@_route("POST", "/v1/checkpoint")
async def _checkpoint(exchange: Exchange) -> Reply:
    return exchange.reply(await exchange.service.engine.checkpoint())


@_route("POST", "/v1/warmup")
async def _warm_up(exchange: Exchange) -> Reply:
    plans = await exchange.read(partial(requests.read_plans, exchange.service.settings))
    caller = exchange.caller()
    built = 0
    for index, plan in enumerate(plans):
        try:
            if caller.gone and caller.gone():
                raise ServiceError("caller_gone", "the caller has left")
            if caller.deadline and perf_counter() > caller.deadline:
                raise ServiceError("deadline_exceeded", "the deadline has passed")
            built += await exchange.service.engine.warm(plan, caller)
        except ServiceError as error:
            raise error.within(f"plan {index}") from None
        await asyncio.sleep(0)  # a plan that is cached already gives the loop no turn
    return exchange.reply({"built": built, "cached": len(plans) - built})


@_route("GET", "/v1/cache")
async def _show_cache(exchange: Exchange) -> Reply:
    return exchange.reply(exchange.service.engine.cache_stats())


@_route("DELETE", "/v1/cache")
async def _clear_cache(exchange: Exchange) -> Reply:
    exchange.service.engine.clear_cache()
    return exchange.reply(exchange.service.engine.cache_stats())


@_route("GET", "/v1/info")
async def _info(exchange: Exchange) -> Reply:
    service = exchange.service
    return exchange.reply(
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


@_route("GET", "/metrics")
async def _metrics(exchange: Exchange) -> Reply:
    return Reply(metrics.CONTENT_TYPE, [exchange.service.metrics.render()])


@_route("GET", "/healthz")
@_route("GET", "/v2/health/live")
async def _live(exchange: Exchange) -> Reply:
    return exchange.reply({"live": True})


@_route("GET", "/readyz")
@_route("GET", "/v2/health/ready")
async def _ready(exchange: Exchange) -> Reply:
    exchange.service.require_ready()
    return exchange.reply({"ready": True})


@_route("GET", "/v2")
async def _server_metadata(exchange: Exchange) -> Reply:
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return exchange.reply({"name": "kernelserve", "version": __version__, "extensions": extensions})


@_model_route("GET", "")
async def _model_metadata(exchange: Exchange, name: str, version: str = VERSION) -> Reply:
    return exchange.reply(v2_models.metadata(exchange.service, name, version))


@_model_route("GET", "/config")
async def _model_config(exchange: Exchange, name: str, version: str = VERSION) -> Reply:
    return exchange.reply(v2_models.config(exchange.service, name, version))


@_model_route("GET", "/ready")
async def _model_ready(exchange: Exchange, name: str, version: str = VERSION) -> Reply:
    v2_models.find_model(exchange.service, name, version)
    exchange.service.require_ready()
    return exchange.reply({"name": name, "ready": True})


def build_router(service: Service) -> FastAPI:
    router: FastAPI = FastAPIOffline(  # the page's scripts come from here, and not from a CDN
        title="kernelserve",
        static_url="/docs/assets",
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_route},
    )
    router.openapi = lambda: openapi.document(service)  # type: ignore[method-assign]
    for path, handlers in ROUTES.items():
        router.add_route(path, _endpoint(path, handlers), methods=list(handlers))
    return router


def _endpoint(path: str, handlers: dict[str, Handler]) -> Callable[[Request], Awaitable[Response]]:
    label = compile_path(path)[1]

    async def endpoint(request: Request) -> Response:
        exchange: Exchange = request.scope[SCOPE_KEY]
        exchange.route = label
        handler = handlers["GET" if request.method == "HEAD" else request.method]
        return await exchange.attempt(handler(exchange, **request.path_params))

    return endpoint


async def _no_route(request: Request, error: HTTPException) -> Response:
    exchange: Exchange = request.scope[SCOPE_KEY]
    path = request.scope["path"][:200]
    if error.status_code != 405:
        return exchange.refusal(ServiceError("not_found", f"no route {path!r}; see /docs"))
    allowed = ", ".join(sorted((error.headers or {}).get("Allow", "GET").split(", ")))
    message = f"{path!r} takes {allowed}, not {request.method}"
    return exchange.refusal(
        ServiceError("method_not_allowed", message), (b"allow", allowed.encode())
    )

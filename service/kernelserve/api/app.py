"""The ASGI entry point: what happens to every request, around its route."""

from __future__ import annotations

import logging
from collections.abc import Awaitable
from time import perf_counter_ns

from starlette.types import Message, Receive, Scope, Send

from kernelserve.errors import ServiceError

from . import access, compute, v2
from .request import SCOPE_KEY, Exchange, Reply
from .routes import build_router
from .service import Phase, Service

_log = logging.getLogger(__name__)


class App:
    def __init__(self, service: Service, loopback: bool) -> None:
        self._service = service
        self._access = access.Access(service.settings, loopback)
        self._router = build_router(service)
        self._access_log = service.settings.access_log or service.settings.log_level == "debug"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._router(scope, receive, send)
        service = self._service
        exchange = Exchange(service, scope, receive, send)
        service.active += 1
        try:
            if refusal := self._screen(exchange):
                await exchange.send_reply(refusal)
            elif scope["method"] == "POST" and (answer := _shortcut(exchange, scope["path"])):
                await exchange.send_reply(await exchange.attempt(answer))
            else:
                await self._route(exchange, send)
        finally:
            service.active -= 1
            exchange.share.keep_only(0)
        # The reply has left, so the caller does not wait for this.
        service.metrics.record(exchange)
        if exchange.error or exchange.traced or self._access_log:
            _log_request(exchange)
        return None

    def _screen(self, exchange: Exchange) -> Reply | None:
        """The refusal for a request that may not reach its route, before its body is read."""
        scope = exchange.scope
        path = scope["path"]
        if path.endswith("/") and len(path) > 1 and scope.get("raw_path", b"/").endswith(b"/"):
            scope["path"] = path = path[:-1]
        try:
            self._access.check(path, exchange.headers)
            if not path.isprintable():  # the router would take "a\n" for "a"
                raise ServiceError("invalid_name", f"{path[:200]!r} holds a control character")
            if self._service.phase is not Phase.READY and scope["method"] not in ("GET", "HEAD"):
                self._service.require_open()
        except ServiceError as error:
            headers = [access.challenge(path)] if error.status == 401 else []
            return exchange.refusal(error, *headers)
        return None

    async def _route(self, exchange: Exchange, send: Send) -> None:
        async def send_own(message: Message) -> None:
            """For the replies that FastAPI makes itself: the OpenAPI page and its assets."""
            if message["type"] == "http.response.start":
                await exchange.start_reply(message["status"], list(message["headers"]))
            else:
                await send(message)

        await self._router({**exchange.scope, SCOPE_KEY: exchange}, exchange.receive, send_own)


def _shortcut(exchange: Exchange, path: str) -> Awaitable[Reply] | None:
    """Reach the routes that compute without the router, which costs more than a small kernel."""
    match path.split("/"):
        case ["", "v1", "ops", op]:
            exchange.route = "/v1/ops/{op}"
            return compute.call_operator(exchange, op)
        case ["", "v1", "run"]:
            exchange.route = path
            return compute.run_program(exchange)
        case ["", "v1", "models", name]:
            exchange.route = "/v1/models/{name}"
            return compute.run_model(exchange, name)
        case ["", "v2", "models", name, "infer"]:
            exchange.route = "/v2/models/{name}/infer"
            return v2.infer(exchange, name)
        case ["", "v2", "models", name, "versions", version, "infer"]:
            exchange.route = "/v2/models/{name}/versions/{version}/infer"
            return v2.infer(exchange, name, version)
    return None


def _log_request(exchange: Exchange) -> None:
    scope, error = exchange.scope, exchange.error
    fields = {
        "request_id": exchange.id.decode(),
        "client": (scope.get("client") or ["local"])[0],
        "method": scope["method"],
        "path": scope["path"][:200],
        "status": exchange.status,
        "duration_us": (perf_counter_ns() - exchange.started) // 1000,
    }
    if error:
        fields |= {"code": error.code, "error": error.message[:500]}
    # A probe that finds the server not ready is the system working, and would fill the log.
    level = logging.DEBUG if error and scope["path"] in access.HEALTH_PATHS else logging.INFO
    if exchange.status in (500, 507):
        level = logging.ERROR
    _log.log(level, "request refused" if error else "request served", extra={"fields": fields})

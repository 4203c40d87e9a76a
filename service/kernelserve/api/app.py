"""The ASGI entry point: what happens to every request, around its route."""

from __future__ import annotations

import logging
from time import perf_counter_ns

from starlette.types import Receive, Scope, Send

from kernelserve import wire
from kernelserve.errors import ServiceError

from . import access, encoding
from .dispatch import Dispatcher, WrongMethod
from .request import Reply, Request
from .routes import build_api, router
from .service import Phase, Service

_log = logging.getLogger(__name__)


class App:
    def __init__(self, service: Service, loopback: bool) -> None:
        self._service = service
        self._access = access.Access(service.settings, loopback)
        self._api = build_api(service)
        self._dispatcher = Dispatcher(router, self._api)
        self._access_log = service.settings.access_log or service.settings.log_level == "debug"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        service = self._service
        request = Request(service, scope, receive)
        service.active += 1
        try:
            await self._send(request, await self._answer(request), send)
        finally:
            service.active -= 1
            request.share.keep_only(0)
        # The reply has left, so the caller does not wait for this.
        return self._record(request)

    async def _answer(self, request: Request) -> Reply:
        """The route's reply, or the refusal for whatever was raised."""
        try:
            self._screen(request)
            return await self._dispatcher.answer(request)
        except ServiceError as error:
            return _refusal(request, error)
        except MemoryError:
            message = "the server lacks the memory for this"
            return _refusal(request, ServiceError("too_large", message))
        except Exception:
            request_id = request.id.decode()
            _log.exception("request failed", extra={"fields": {"request_id": request_id}})
            message = f"a fault in the server; its log has the details under {request_id}"
            return _refusal(request, ServiceError("internal", message))

    def _screen(self, request: Request) -> None:
        """Refuses a request that may not reach its route, before its body is read."""
        scope = request.scope
        path = scope["path"]
        if path.endswith("/") and len(path) > 1 and scope.get("raw_path", b"/").endswith(b"/"):
            scope["path"] = path = path[:-1]
        self._access.check(path, request.raw_headers)
        if not path.isprintable():  # a route's pattern would take "a\n" for "a"
            raise ServiceError("invalid_name", f"{path[:200]!r} holds a control character")
        if self._service.phase is not Phase.READY and scope["method"] not in ("GET", "HEAD"):
            self._service.require_open()

    async def _send(self, request: Request, reply: Reply, send: Send) -> None:
        size = sum(map(len, reply.buffers))
        request.share.keep_only(size)
        request.status = reply.status
        headers = [*reply.headers, (b"content-length", b"%d" % size), (b"x-request-id", request.id)]
        if self._service.phase in (Phase.LEAVING, Phase.DRAINING):
            headers.append((b"connection", b"close"))  # the next connection may find a replica
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        *others, last = reply.buffers
        for buffer in others:
            await send({"type": "http.response.body", "body": buffer, "more_body": True})
        await send({"type": "http.response.body", "body": last})

    def _record(self, request: Request) -> None:
        metrics, usage, subject = self._service.metrics, self._service.usage, request.subject
        metrics.count_request(request.route, subject.label if subject else "", request.status)
        if request.error:
            metrics.count_error(request.error.code)
            if subject:
                usage.failed(subject, perf_counter_ns() - request.started)
        elif subject and request.kernels:
            metrics.observe(request.phases, request.batch_size)
            usage.succeeded(subject, request.phases, request.batch_size, request.kernels)
        if request.error or request.traced or self._access_log:
            _log_request(request)


def _refusal(request: Request, error: ServiceError) -> Reply:
    # The traceback's frames hold the body, in a cycle that only the collector would free.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    request.error = error
    longest = 32_000 if error.code == "invalid_model" else 2000  # which lists all of its causes
    path, message, headers = request.scope["path"], error.message[:longest], []
    if error.status == 401:
        headers.append(access.challenge(path))
    elif error.status in (429, 503):
        headers.append((b"retry-after", b"1"))
    elif isinstance(error, WrongMethod):
        headers.append((b"allow", error.allowed.encode()))
    if path.startswith("/v2"):
        body = wire.dump_json({"error": message})
        return Reply(encoding.JSON, [body], *headers, status=error.status)
    described = {"code": error.code, "message": message, **error.details}
    return request.reply({"error": described}, *headers, status=error.status)


def _log_request(request: Request) -> None:
    scope, error = request.scope, request.error
    fields = {
        "request_id": request.id.decode(),
        "client": (scope.get("client") or ["local"])[0],
        "method": scope["method"],
        "path": scope["path"][:200],
        "status": request.status,
        "duration_us": (perf_counter_ns() - request.started) // 1000,
    }
    if error:
        fields |= {"code": error.code, "error": error.message[:500]}
    # A probe that finds the server not ready is the system working, and would fill the log.
    level = logging.DEBUG if error and scope["path"] in access.HEALTH_PATHS else logging.INFO
    if request.status in (500, 507):
        level = logging.ERROR
    _log.log(level, "request refused" if error else "request served", extra={"fields": fields})

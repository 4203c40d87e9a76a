"""The ASGI entry point: what happens to every request, around its route."""

from __future__ import annotations

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from time import perf_counter_ns
from typing import Any

from starlette.types import Receive, Scope, Send

from kernelserve import wire
from kernelserve.errors import ServiceError

from .http import access, encoding
from .http.dispatch import Dispatcher, WrongMethod
from .http.request import Reply, Request
from .metrics.usage import Subject
from .routes import build_assets, router
from .service import Phase, Service

_log = logging.getLogger(__name__)
_TAKES_WORK = (Phase.READY, Phase.LEAVING)


class App:
    def __init__(self, service: Service, loopback: bool) -> None:
        self._service = service
        self._access = access.Access(service.settings, loopback)
        self._api = build_assets()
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
        # The reply has been sent, so the caller does not wait for the metrics and the log.
        return self._record(request)

    async def _answer(self, request: Request) -> Reply:
        """The route's reply, or the refusal for whatever was raised."""
        try:
            self._screen(request)
            return await self._dispatcher.answer(request)
        except Exception as error:
            return _refusal(request, _as_refusal(request, error))

    def _screen(self, request: Request) -> None:
        """Refuses a request that may not reach its route, before its body is read."""
        scope = request.scope
        path = scope["path"]
        if path.endswith("/") and len(path) > 1 and scope.get("raw_path", b"/").endswith(b"/"):
            scope["path"] = path = path[:-1]
        self._access.check(path, request.raw_headers)
        if not path.isprintable():  # a route's pattern would take "a\n" for "a"
            raise ServiceError("invalid_name", f"{path[:200]!r} holds a control character")
        if self._service.phase not in _TAKES_WORK and scope["method"] not in ("GET", "HEAD"):
            self._service.require_ready()

    async def _send(self, request: Request, reply: Reply, send: Send) -> None:
        size = sum(map(len, reply.buffers))
        request.share.keep_only(size)
        request.status = reply.status
        length = [] if reply.stream else [(b"content-length", b"%d" % size)]
        headers = [*reply.headers, *length, (b"x-request-id", request.id)]
        if self._service.phase in (Phase.LEAVING, Phase.DRAINING):
            headers.append((b"connection", b"close"))  # so that it reconnects to another replica
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        if reply.stream:
            await _stream(request, *reply.stream, send)
            return
        *others, last = reply.buffers
        for buffer in others:
            await send({"type": "http.response.body", "body": buffer, "more_body": True})
        await send({"type": "http.response.body", "body": last})

    def _record(self, request: Request) -> None:
        metrics, usage, error = self._service.metrics, self._service.usage, request.error
        if (subject := request.subject) and subject.kind == "model":
            subject = usage.resolved(subject, request.notes.version)
        metrics.requests[request.route, subject.label if subject else "", request.status] += 1
        if error:
            self._record_refusal(request, error, subject)
        elif subject and request.kernels:
            metrics.observe(request.phases, request.batch_size)
            usage.succeeded(subject, request.phases, request.batch_size, request.kernels)
            if subject.kind == "model":
                metrics.of_model(subject).latency.observe(request.phases[-1])
        if subject and (first_token := request.notes.first_token_ns):
            metrics.of_model(subject).first_token.observe(first_token - request.started)
        if error or request.traced or self._access_log:
            _log_request(request)

    def _record_refusal(
        self, request: Request, error: ServiceError, subject: Subject | None
    ) -> None:
        metrics, usage, path = self._service.metrics, self._service.usage, request.scope["path"]
        metrics.errors[error.code] += 1
        # A probe is no call, and nor is the 401 that makes a browser ask for the key.
        if path not in access.HEALTH_PATHS and not access.is_for_browsers(path):
            usage.refusals[error.code, error.status] += 1
        if subject:
            usage.failed(subject, perf_counter_ns() - request.started)
        elif "versions" in error.details:  # the version asked for could be any text, so is no label
            subject = Subject("model", str(error.details["model"]))
        if subject and subject.kind == "model":
            metrics.of_model(subject).errors[error.code] += 1


async def _stream(
    request: Request,
    documents: AsyncGenerator[Any, None],
    encode: Callable[[Any], bytes],
    send: Send,
) -> None:
    """Its status has gone out, so a failure becomes its last document."""
    last = b""
    try:
        async with aclosing(documents):
            async for document in documents:
                await send(
                    {"type": "http.response.body", "body": encode(document), "more_body": True}
                )
    except Exception as failure:
        error = _as_refusal(request, failure)
        last = encode(
            {"error": {"code": error.code, "message": error.message, "status": error.status}}
        )
    await send({"type": "http.response.body", "body": last})


def _as_refusal(request: Request, failure: Exception) -> ServiceError:
    """Notes what the caller is told. Call it while the failure is being handled."""
    if isinstance(failure, ServiceError):
        error = failure
    elif isinstance(failure, MemoryError):
        error = ServiceError("too_large", "the server lacks the memory for this")
    else:
        request_id = request.id.decode()
        _log.exception("request failed", extra={"fields": {"request_id": request_id}})
        message = f"a fault in the server; its log has the details under {request_id}"
        error = ServiceError("internal", message)
    # The traceback's frames hold the body, in a cycle that only the collector would free.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    request.error = error
    return error


def _refusal(request: Request, error: ServiceError) -> Reply:
    longest = 32_000 if error.code == "invalid_model" else 2000  # that one lists every cause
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

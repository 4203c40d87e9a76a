"""From a request to the handler that a FastAPI route declares for it.

FastAPI's own dispatch takes longer than a small kernel. See docs/architecture.md.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Awaitable, Iterable

from fastapi import APIRouter
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Message

from kernelserve.errors import ServiceError

from .access import is_documentation
from .request import Reply, Request


class WrongMethod(ServiceError):
    def __init__(self, path: str, method: str, allowed: Iterable[str]) -> None:
        self.allowed = ", ".join(sorted(allowed))
        message = f"{path[:200]!r} takes {self.allowed}, not {method}"
        super().__init__("method_not_allowed", message)


class Dispatcher:
    def __init__(self, router: APIRouter, pages: ASGIApp) -> None:
        """`pages` serves the assets of /docs."""
        self._pages = pages
        # By method. Paths without parameters are looked up, so that few patterns are tried.
        self._fixed = defaultdict[str, dict[str, APIRoute]](dict)
        self._patterns = defaultdict[str, list[APIRoute]](list)
        for route in router.routes:
            assert isinstance(route, APIRoute)
            _check_parameters(route)
            for method in route.methods or ():
                if route.param_convertors:
                    self._patterns[method].append(route)
                else:
                    self._fixed[method][route.path] = route
        self._fixed["HEAD"], self._patterns["HEAD"] = self._fixed["GET"], self._patterns["GET"]

    def answer(self, request: Request) -> Awaitable[Reply]:
        method, path = request.scope["method"], request.scope["path"]
        if method in self._fixed and (route := self._fixed[method].get(path)):
            request.route = path
            answer: Awaitable[Reply] = route.endpoint(request)
            return answer
        for route in self._patterns.get(method, ()):
            if match := route.path_regex.match(path):
                request.route = route.path_format
                reply: Awaitable[Reply] = route.endpoint(request, **match.groupdict())
                return reply
        if is_documentation(path):
            if method in ("GET", "HEAD"):
                return self._page(request)
            raise WrongMethod(path, method, ["GET", "HEAD"])
        allowed = {other for other, routes in self._fixed.items() if path in routes} | {
            other
            for other, routes in self._patterns.items()
            if any(route.path_regex.match(path) for route in routes)
        }
        raise WrongMethod(path, method, allowed) if allowed else _not_found(path)

    async def _page(self, request: Request) -> Reply:
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        # Without the caller's conditions and ranges, the answer is the whole page or none.
        await self._pages({**request.scope, "method": "GET", "headers": []}, request.receive, keep)
        start, *pieces = messages
        if start["status"] != 200:
            raise _not_found(request.scope["path"])
        return Reply(dict(start["headers"])[b"content-type"], [each["body"] for each in pieces])


def _check_parameters(route: APIRoute) -> None:
    """Refuses a handler with other parameters: FastAPI would document them, but none is filled."""
    _, *names = inspect.signature(route.endpoint).parameters
    if set(names) != set(route.param_convertors) or route.dependencies:
        raise TypeError(f"{route.name} must take just the request and the names in {route.path}")


def _not_found(path: str) -> ServiceError:
    return ServiceError("not_found", f"no route {path[:200]!r}; see /docs")

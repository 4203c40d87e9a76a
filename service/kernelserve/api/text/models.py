"""The served models as the text routes see them."""

from __future__ import annotations

import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

from kernelserve.api.http.request import Reply, Request
from kernelserve.api.metrics.usage import Subject
from kernelserve.errors import ServiceError
from kernelserve.formats.requests import invalid
from kernelserve.formats.text import TextConfig
from kernelserve.models.served import ServedModel

_Handler = Callable[[Request], Awaitable[Reply]]
_STARTED = int(time.time())


def text_route(handler: _Handler) -> _Handler:
    """Refuses with OpenAI's 400 in place of 422, since its users catch BadRequestError."""

    @functools.wraps(handler)
    async def answer(request: Request) -> Reply:
        try:
            return await handler(request)
        except ServiceError as error:
            if error.status not in (400, 422):
                raise
            details = {"type": "invalid_request_error", "param": None} | error.details
            refusal = ServiceError(error.code, error.message, **details)
            refusal.status = 400
            raise refusal from None

    return answer


def find(request: Request, name: str) -> tuple[ServedModel, TextConfig]:
    served = request.service.engine.registry.find(name)
    request.subject, request.notes.version = Subject("model", name), served.version
    if not served.model.text:
        why = served.model.text_problem or (
            "that needs the input input_ids, and a tokenizer.json in its folder under --models"
        )
        raise invalid(f"{name} takes no text: {why}")
    return served, served.model.text


def listed(name: str) -> dict[str, Any]:
    """OpenAI's description of a model."""
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "kernelserve"}

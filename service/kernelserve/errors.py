"""The refusals that a caller can meet: one exception, and the HTTP status of each code."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from .suggestions import closest_name

STATUS = {
    "unreadable": 400,
    "context_length_exceeded": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "operator_not_found": 404,
    "tensor_not_found": 404,
    "model_not_found": 404,
    "sequence_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "epoch_mismatch": 409,
    "variable_conflict": 409,
    "variables_elsewhere": 409,
    "already_applied": 409,
    "step_conflict": 409,
    "no_data_dir": 409,
    "too_large": 413,
    "unsupported_media_type": 415,
    "invalid_request": 422,
    "invalid_tensor": 422,
    "invalid_name": 422,
    "invalid_program": 422,
    "invalid_model": 422,
    "invalid_attribute": 422,
    "invalid_value": 422,
    "missing_input": 422,
    "unknown_input": 422,
    "unknown_attribute": 422,
    "unknown_output": 422,
    "shape_mismatch": 422,
    "dtype_mismatch": 422,
    "hash_mismatch": 422,
    "idempotency_key_reused": 422,
    "queue_full": 429,
    "overloaded": 429,
    "state_full": 429,
    "headers_too_large": 431,
    "caller_gone": 499,
    "internal": 500,
    "starting": 503,
    "draining": 503,
    "deadline_exceeded": 504,
    "store_full": 507,
    "checkpoint_failed": 507,
}


class ServiceError(Exception):
    """A refused request. `details` are extra, machine-readable keys of the error object."""

    def __init__(self, code: str, message: str, **details: object) -> None:
        super().__init__(message)
        self.code = code
        self.status = STATUS[code]
        self.message = message
        self.details = details

    def copy(self) -> ServiceError:
        return ServiceError(self.code, self.message, **self.details)

    def within(self, place: str) -> ServiceError:
        """The same error, with the operator or step that met it in front of the message."""
        return (
            ServiceError(self.code, f"{place}: {self.message}", **self.details) if place else self
        )


@contextmanager
def within(place: str) -> Iterator[None]:
    """Puts `place` in front of a refusal. Code that every call runs uses `try`, which is free."""
    try:
        yield
    except ServiceError as error:
        raise error.within(place) from None


class StartupError(Exception):
    """The server cannot start. The message is for whoever runs it."""


def unknown_name(code: str, kind: str, name: str, known: Iterable[str]) -> ServiceError:
    """An error for a name that is not among `known`, which suggests one that is near."""
    names = list(known)
    name = name[:80]
    choices = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 20 else ""
    return ServiceError(code, f"unknown {kind} {name!r}.{suggestion(name, names)}{choices}")


def check_names(code: str, kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise unknown_name(code, kind, name, known)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence to append to a message, or "" if no known name is close."""
    return f" Did you mean {likely!r}?" if (likely := closest_name(name, known)) else ""

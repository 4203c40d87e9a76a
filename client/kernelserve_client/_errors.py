"""The exception tree, and which exception a refusal becomes.

KernelserveError
    InvalidRequest        400, 415, 422
    Unauthorized          401, 403
    NotFound              404
        TensorNotFound
    Conflict              409
        VariableRolledBack
    TooLarge              413
    Overloaded            429
    ServerError           500, or a reply that makes no sense
    Unavailable           502, 503, or no connection
    TimedOut              408, 504, or no reply in time
    StoreFull             507
"""

from __future__ import annotations

from typing import Any


class KernelserveError(Exception):
    """A call failed. `status` and `code` are None unless a reply gave them."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.details = details or {}


class InvalidRequest(KernelserveError, ValueError):
    """The call is wrong, and would fail again."""


class Unauthorized(KernelserveError):
    """The API key is missing or wrong."""


class NotFound(KernelserveError):
    """There is no such operator, model, tensor or sequence."""


class TensorNotFound(NotFound):
    """A resident tensor is gone, and the SDK has no copy to send."""


class Conflict(KernelserveError):
    """The call disagrees with the server's state, such as a variable's shape."""


class VariableRolledBack(Conflict):
    """A variable may have lost writes. The call changed nothing; see `Variable.reattach`.

    `details` holds the variable's `name` and its current `epoch` and `version`.
    """


class TooLarge(KernelserveError):
    """The call is past one of the limits in `Client.info()`."""


class Overloaded(KernelserveError):
    """The server's queue, or its memory for state, stayed full through every retry."""


class ServerError(KernelserveError):
    """The server failed, or whatever answered is not a kernelserve server."""


class Unavailable(KernelserveError):
    """No server took the call, through every retry."""


class TimedOut(KernelserveError):
    """The call's time ran out. A write may or may not have been applied."""


class StoreFull(KernelserveError):
    """The server has no room for a tensor or a checkpoint."""


_BY_CODE = {"tensor_not_found": TensorNotFound, "epoch_mismatch": VariableRolledBack}
_BY_STATUS = {
    400: InvalidRequest,
    401: Unauthorized,
    403: Unauthorized,
    404: NotFound,
    408: TimedOut,
    409: Conflict,
    413: TooLarge,
    415: InvalidRequest,
    422: InvalidRequest,
    429: Overloaded,
    502: Unavailable,
    503: Unavailable,
    504: TimedOut,
    507: StoreFull,
}


def refusal(status: int, error: dict[str, Any]) -> KernelserveError:
    """The exception for a reply's status and error object."""
    details = dict(error)
    code, message = details.pop("code", None), str(details.pop("message"))
    kind = _BY_CODE.get(str(code)) or _BY_STATUS.get(status, ServerError)
    if kind is VariableRolledBack:
        message = f"{message.rstrip('.')}. Call reattach() on the variable to carry on from there."
    return kind(message, status=status, code=code, details=details)

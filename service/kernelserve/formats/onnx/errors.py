"""Why a model, or one of its nodes, does not become a graph."""

from __future__ import annotations

from kernelserve.errors import ServiceError

_MOST_CAUSES = 200
_MOST_PLACES = 10


class FatalImportError(ServiceError):
    """Ends the reading of a model at once, since looking for more causes would not end."""


def invalid(message: str) -> ServiceError:
    return ServiceError("invalid_model", message)


def unsupported(operator: str, why: str = "") -> ServiceError:
    """Each operator is a cause of its own, so that none hides behind another's many nodes."""
    return invalid(f"the operator {operator} is not supported{why}")


def require(condition: object, message: str, *arguments: object) -> None:
    """`arguments` fill the message's braces only on failure, since printing a shape is slow."""
    if not condition:
        raise invalid(message.format(*arguments) if arguments else message)


class Causes:
    """All that is wrong with a model, and where."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}

    def add(self, cause: str, place: str) -> None:
        self._places.setdefault(cause, {})[place[:200]] = None

    def __bool__(self) -> bool:
        return bool(self._places)

    def check(self, **details: object) -> None:
        lines = [
            f"{_some(list(places), _MOST_PLACES, ', ')}: {cause[:1000]}"
            for cause, places in self._places.items()
        ]
        if len(lines) > 1:
            listed = _some(lines, _MOST_CAUSES, "\n  ")
            lines = [f"the model cannot be served, for {len(lines)} reasons:\n  {listed}"]
        if lines:
            raise ServiceError("invalid_model", lines[0], **details)


def _some(texts: list[str], most: int, separator: str) -> str:
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + rest

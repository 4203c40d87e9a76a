"""The line of the caller's Python that made each step, for errors that name a step."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ._errors import KernelserveError
from ._waits import Waiting

T = TypeVar("T")

_STEP = re.compile(r"\bstep (\d{1,9}) \((\w+)\)")


class Origin(NamedTuple):
    op: str
    line: str  # such as train.py:41
    inner: Sequence[Origin] | None = None  # of the steps of the model that this one runs


def callers_line() -> str:
    """The file and line of the innermost frame that is outside this package."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "?"


def naming_lines(work: Waiting[T], origins: Sequence[Origin]) -> Waiting[T]:
    """If `work` is refused, each step that the message names gets its line."""
    try:
        return (yield from work)
    except KernelserveError as error:
        error.message = _with_lines(error.message, origins)
        error.args = (error.message,)
        raise


def _with_lines(message: str, origins: Sequence[Origin]) -> str:
    def with_line(step: re.Match[str]) -> str:
        nonlocal origins
        index = int(step[1])
        if index >= len(origins) or (origin := origins[index]).op != step[2]:
            return step[0]
        if origin.inner is not None:
            origins = origin.inner
        begins_a_clause = step.start() == 0 or message.endswith(": ", 0, step.start())
        return f"{origin.line}: {step[0]}" if begins_a_clause else f"{step[0]} at {origin.line}"

    return _STEP.sub(with_line, message)

"""Stops long work in Python, such as loading a model, once nobody waits for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_unwanted = ContextVar[Callable[[], bool]]("is_unwanted", default=bool)


class Interrupted(BaseException):
    """Not an Exception, so that code which notes a failure and goes on does not catch it."""


@contextmanager
def interruptible(is_unwanted: Callable[[], bool]) -> Iterator[None]:
    token = _is_unwanted.set(is_unwanted)
    try:
        yield
    finally:
        _is_unwanted.reset(token)


def check_interrupted() -> None:
    """Raises Interrupted if nobody waits. Call it in each loop over a model's nodes or tensors."""
    if _is_unwanted.get()():
        raise Interrupted

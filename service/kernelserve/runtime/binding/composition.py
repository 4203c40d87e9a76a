"""What one call gathers about its model, and about all the models that are steps of that."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from kernelserve.errors import ServiceError
from kernelserve.wire import Ref

from .binding import Binding

_DEEPEST = 8
_MOST_GRADIENTS = 16  # since each walks all that came before it
LONGEST_CONTENTS = 256  # bytes, of a feed that a key holds whole


class Composition:
    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.steps = 0  # of programs
        self.revisions: list[str] = []
        self.contents: dict[int, bytes] = {}  # as PlanKey has them
        self.literals: set[int] = set()  # feeds that are written in the inner models' own steps
        self.has_onnx = False
        self.gradients = 0  # steps of that kind
        self._variables: dict[str, int] = {}  # the first feed of each
        self._depth = 0

    def resident(self, ref: Ref) -> int:
        """Every use of a variable reads one feed, so that its gradient counts them all."""
        feed = self.binding.resident(ref)
        is_variable = feed in self.binding.variables
        return self._variables.setdefault(ref.name, feed) if is_variable else feed

    def depends_on(self, feed: int, data: memoryview) -> None:
        """Notes that other contents of this feed take another graph."""
        is_short = data.nbytes <= LONGEST_CONTENTS
        self.contents[feed] = bytes(data) if is_short else hashlib.sha256(data).digest()

    def count_gradients(self, steps: int) -> None:
        self.gradients += steps
        if self.gradients > _MOST_GRADIENTS:
            message = f"a program may have {_MOST_GRADIENTS} gradients steps; one takes many values"
            raise ServiceError("too_large", message)

    @contextmanager
    def inside(self, revision: str) -> Iterator[None]:
        """For binding a model that is a step."""
        if self._depth == _DEEPEST:
            raise ServiceError("too_large", f"models may be nested only {_DEEPEST} deep")
        self.revisions.append(revision)
        self._depth += 1
        yield
        self._depth -= 1
        check_steps(self.steps, self.binding.settings.max_steps)


def check_steps(steps: int, most: int) -> None:
    if steps > most:
        message = f"with its models' own, the program has {steps} steps, and max_steps is {most}"
        raise ServiceError("too_large", message)

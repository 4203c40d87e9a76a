"""Models as steps of a program: what one call gathers about all the models that it uses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from kernelserve.errors import ServiceError, check_names
from kernelserve.formats.program import GRADIENTS, RUN_MODEL
from kernelserve.formats.requests import read_fields
from kernelserve.formats.steps import BoundStep, Fed, Inline, Unnamed
from kernelserve.passes import Runnable
from kernelserve.wire import Ref, brief

from .binding import Binding
from .graphs import Graphs

_DEEPEST = 8
_MOST_GRADIENTS = 16  # since each walks all that came before it


class Part(Protocol):
    """A model, as the program that calls it sees it."""

    revision: str

    def dtype_of(self, name: str) -> str | None:
        """Of an input, if it is declared."""

    def enter(self, composition: Composition, given: Mapping[str, Fed | None]) -> Inline:
        """Binds what it needs in this call. `given` has None for an input that is computed."""


class Library(NamedTuple):
    """Where a program finds its models, and keeps the graphs that hold their weights."""

    find: Callable[[str], Part]
    graphs: Graphs[Runnable]


class Composition:
    def __init__(self, binding: Binding, steps: int) -> None:
        self.binding = binding
        self.steps = steps
        self.revisions: list[str] = []
        self.values: list[bytes] = []  # digests of the inputs that decide shapes
        self.literals: set[int] = set()  # feeds that are written in the models' own steps
        self.imported = False
        self.gradients = 0  # steps of that kind
        self.variables: dict[str, int] = {}  # the first feed of each
        self._depth = 0

    def resident(self, ref: Ref) -> int:
        """Every use of a variable reads one feed, so that its gradient counts them all."""
        feed = self.binding.resident(ref)
        return self.variables.setdefault(ref.name, feed) if feed in self.binding.variables else feed

    def count_gradients(self, steps: int) -> None:
        self.gradients += steps
        if self.gradients > _MOST_GRADIENTS:
            message = f"a program may have {_MOST_GRADIENTS} gradients steps; one takes many values"
            raise ServiceError("too_large", message)

    def add(self, part: Part, given: Mapping[str, Fed | None]) -> Inline:
        if self._depth == _DEEPEST:
            raise ServiceError("too_large", f"models may be nested only {_DEEPEST} deep")
        self.revisions.append(part.revision)
        self._depth += 1
        inline = part.enter(self, given)
        self._depth -= 1
        check_steps(self.steps, self.binding.settings.max_steps)
        return inline


def check_steps(steps: int, most: int) -> None:
    if steps > most:
        message = f"with its models' own, the program has {steps} steps, and max_steps is {most}"
        raise ServiceError("too_large", message)


def model_step(
    inputs: Mapping[str, Any], attrs: Mapping[str, Any], outputs: Mapping[str, str]
) -> BoundStep:
    """`inputs` are names, since only a call knows the model, and so the dtypes to read them as."""
    if type(name := read_fields(attrs, ["model"], "attrs").get("model")) is not str:
        message = f"the attribute model must be a model's name, but is {brief(name)}"
        raise ServiceError("invalid_attribute", message)
    sources = tuple((role, (source,)) for role, source in sorted(inputs.items()))
    return BoundStep(RUN_MODEL, sources, (("model", name),), tuple(sorted(outputs.items())))


def gradients_step(
    inputs: Mapping[str, Any], attrs: Mapping[str, Any], outputs: Mapping[str, str]
) -> BoundStep:
    """`inputs` has its refs set apart."""
    check_names("unknown_input", "input", inputs, dict.fromkeys(("loss", "values")))
    if attrs:
        message = f"there are no attributes, but {brief(next(iter(attrs)))} is given"
        raise ServiceError("unknown_attribute", message)
    loss, values = inputs.get("loss"), inputs.get("values")
    if type(loss) is not str:
        message = "the input loss must be the name of an earlier result"
        raise ServiceError("missing_input" if loss is None else "invalid_program", message)
    if type(values) is not list or not all(type(each) in (str, Unnamed) for each in values):
        message = "the input values must be a list of names and variables"
        raise ServiceError("missing_input" if values is None else "invalid_program", message)
    sources = ("loss", (loss,)), ("values", tuple(values))
    return BoundStep(GRADIENTS, sources, (), tuple(sorted(outputs.items())))

"""What an importer makes of a program or an ONNX file: its steps, ready to go into a graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelserve.formats.steps import BoundStep, Fed, Inline, Name, Reader
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.shapes import Shape
from kernelserve.ir.sizes import NeedsSizes, Size
from kernelserve.runtime.binding.binding import Binding
from kernelserve.runtime.binding.composition import Composition
from kernelserve.wire import Tensor

if TYPE_CHECKING:
    from .parts import Parts


class Site(NamedTuple):
    """One use of a model in a graph that is being built."""

    reader: Reader  # which has the model's inputs under their names
    dims: Mapping[str, Size] | None  # None if the inputs' shapes do not fit the named dimensions
    outputs: Sequence[str]
    place: str  # the step that runs the model, for names and errors. Empty for a call's own model.
    models: Mapping[int, Inline]  # for each of `Definition.model_steps`
    shape_tensors: Mapping[str, Tensor]


class Definition(ABC):
    """The defaults are those of a model that takes nothing but its inputs."""

    digest: Hashable  # stands for its steps and for the types of its own feeds
    feeds: Binding  # its own: a program's weights, and the values that are written in its steps
    is_onnx = False  # then its nodes have been through the passes, and `revision` covers them
    step_count = 0
    weights: Mapping[str, int] = {}  # its own feeds that have names
    defaults: Mapping[Name, Any] = {}  # values that each call binds anew, unless it gives others
    model_steps: Mapping[int, BoundStep] = {}  # by index, the steps that run another model
    shape_tensors: Sequence[str] = ()  # the inputs whose values decide a shape or a branch
    parts: Parts | None = None  # if data decides one. Then these run, and it has no one graph.

    @abstractmethod
    def add_nodes(self, site: Site) -> Mapping[str, Value]:
        """Returns the outputs. Raises NeedsSizes if the sizes are symbolic and must not be."""

    def outline(self, outputs: Sequence[str]) -> Graph | None:
        """A graph that shows how the outputs' sizes follow from the inputs', if one is at hand."""
        return None

    def optimized(
        self,
        outputs: Sequence[str],
        shapes: Mapping[str, Shape],
        tensors: Mapping[str, Tensor],
        edit: Callable[[Graph], Graph] | None,
    ) -> Graph:
        """A graph of its own for these shapes and shape tensors. `edit` comes before the passes."""
        raise NeedsSizes

    @property
    def writes(self) -> bool:
        """Whether its own steps update variables."""
        return False

    @property
    def literals(self) -> Set[int]:
        """Its own feeds that may go into a folded value."""
        return frozenset()

    def whole_dtype(self, name: Name) -> str | None:
        """The dtype for an undeclared input's numbers, if they all fit it."""
        return None

    def exact_operands(self, binding: Binding, values: Iterable[Any]) -> Container[Name]:
        """The inputs whose whole numbers may meet integers, in a call with these values."""
        return ()

    def check_call(self, whole: Composition, fed: Mapping[Name, Fed]) -> None:  # noqa: B027
        """For what only a call's own values can show."""

    def reads_constants(self, fed: Mapping[Name, Fed], binding: Binding) -> bool:
        """Whether the graph depends on which feeds are resident constants."""
        return False

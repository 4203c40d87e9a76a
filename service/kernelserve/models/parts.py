"""The optimised parts of a model whose sizes or branches depend on data."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Literal, NamedTuple

from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.shapes import Concrete, Shape
from kernelserve.ir.sizes import NeedsSizes
from kernelserve.wire import Tensor, to_array

from .graphs import Graphs
from .stage import Stage

if TYPE_CHECKING:
    from kernelserve.formats.onnx import OnnxModel
    from kernelserve.formats.onnx.measures import Finding
    from kernelserve.formats.onnx.parts import Cut

_MOST_PARTS = 64  # beside the usual ones
_MOST_USUAL = 32
_MOST_FLAGS = 2  # at one cut, for whose every value a part is made as the model loads


class First(NamedTuple):
    """Where a call starts. With `ranks`, its inputs' sizes do not fit their declared names."""

    outputs: tuple[str, ...]
    ranks: tuple[int, ...] | None = None


class Next(NamedTuple):
    cut: Cut
    findings: tuple[Finding, ...]


Start = First | Next


class Part:
    """A graph that runs as one plan. `cut` is None if its outputs are the call's."""

    def __init__(self, written: Graph, optimized: Graph, cut: Cut | None) -> None:
        self.stage = Stage(optimized)
        self.cut = cut
        self.inputs: list[Value] = list(written.inputs)
        self.outputs: dict[Value, str] = {value: name for name, value in written.outputs.items()}
        self._guards = list(written.guards)
        self._readings = cut.readings if cut else []

    def admits(self, dims: Mapping[str, int]) -> bool:
        return all(sizes.evaluate(guard, dims) >= 0 for guard in self._guards)

    def read(self, results: Mapping[str, Tensor], dims: dict[str, int]) -> Next:
        """Where to go on after a run that gave these results. It adds the new sizes to `dims`."""
        assert self.cut
        findings = []
        for each in self._readings:
            value, place = each.found_in
            number = to_array(results[self.outputs[value]]).item(place)
            finding, dims[each.dimension] = each.finding(number)
            findings.append(finding)
        return Next(self.cut, tuple(findings))

    def likely(self) -> Iterator[Next]:
        """The ways on in which no size is negative, if only sizes and a few flags were read."""
        numbers = [each.found_in.value for each in self._readings if each.kind == "number"]
        if self.cut and len(numbers) <= _MOST_FLAGS and all(x.dtype == "bool" for x in numbers):
            choices: list[Sequence[Finding]] = [
                (True, False) if each.kind == "number" else ("+",) for each in self._readings
            ]
            yield from map(partial(Next, self.cut), product(*choices))


class Parts:
    """Each part is made when a call first gets to it, bar the usual ones, which are made at once.

    `optimize` takes a graph, and whether it is a usual one.
    """

    def __init__(self, model: OnnxModel, optimize: Callable[[Graph, bool], Graph]) -> None:
        self._model = model
        self._optimize = optimize
        # False for a part that cannot be for any sizes.
        self._others = Graphs[Part | Literal[False]](_MOST_PARTS)
        self._usual: dict[Hashable, Part | Literal[False]] = {}
        is_ranked = all(port.shape is not None for port in model.inputs.values())
        pending = deque[Start]([First(tuple(model.outputs))] * is_ranked)
        while pending and len(self._usual) < _MOST_USUAL:
            start = pending.popleft()
            if part := self._usual.setdefault(start, self._for_any_size(start, is_usual=True)):
                pending += part.likely()

    def joined(self) -> Graph | None:
        """The nodes of all the usual parts, for describing them. None if one needs real sizes."""
        parts = [each for each in self._usual.values() if each]
        nodes = [node for part in parts for node in part.stage.planner.compiled.graph.nodes]
        return Graph(nodes=nodes) if parts and len(parts) == len(self._usual) else None

    def first(
        self,
        outputs: tuple[str, ...],
        shapes: Mapping[str, Concrete],
        dims: Mapping[str, int] | None,
    ) -> tuple[First, dict[str, int]]:
        """Where a call with these inputs starts, and its dimensions."""
        if dims is not None:
            return First(outputs), dict(dims)
        own = {_axis(x, at): n for x, shape in shapes.items() for at, n in enumerate(shape)}
        return First(outputs, tuple(len(shapes[name]) for name in self._model.inputs)), own

    def find(self, start: Start, dims: Mapping[str, int]) -> Part | None:
        """The part for these sizes, if it has been made."""
        part = self._usual[start] if start in self._usual else self._others.find(start)
        if part is None or (part and part.admits(dims)):
            return part
        return self._others.find(_key(start, dims)) or None

    def get(self, start: Start, dims: Mapping[str, int]) -> Part:
        """The part for any sizes, unless these need their own."""
        make = partial(self._for_any_size, start)
        part = self._usual[start] if start in self._usual else self._others.get(start, make)
        return part if part and part.admits(dims) else self.for_sizes(start, dims)

    def for_sizes(self, start: Start, dims: Mapping[str, int]) -> Part:
        """An error from this has the file's own nodes, and the call's own shapes."""
        part = self._others.get(_key(start, dims), partial(self._make, start, dict(dims), False))
        assert part
        return part

    def _for_any_size(self, start: Start, *, is_usual: bool = False) -> Part | Literal[False]:
        try:
            return self._make(start, None, is_usual)
        except NeedsSizes:
            return False
        except ServiceError as error:
            if error.code in ("too_large", "store_full"):
                raise
            return False

    def _make(self, start: Start, dims: Mapping[str, int] | None, is_usual: bool) -> Part:
        if isinstance(start, First):
            start = Next(self._model.first_cut(start.outputs, self._shapes(start.ranks)), ())
        written, cut = start.cut.following(start.findings, dims)
        return Part(written, replace(self._optimize(written, is_usual), guards=frozenset()), cut)

    def _shapes(self, ranks: Sequence[int] | None) -> dict[str, Shape]:
        """Of the inputs, if not as declared: with a name for each size that is not a number."""
        if ranks is None:
            return {}
        return {
            name: tuple(
                size if isinstance(size, int) else sizes.named(_axis(name, axis))
                for axis, size in enumerate(declared or [""] * rank)
            )
            for (name, (_, declared)), rank in zip(self._model.inputs.items(), ranks, strict=True)
        }


def _axis(name: str, axis: int) -> str:
    return f"size {axis} of {name}"


def _key(start: Start, dims: Mapping[str, int]) -> Hashable:
    return start, frozenset(dims.items())

"""An imported ONNX model and its optimised graphs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from weakref import proxy

import numpy as np

from kernelserve.errors import ServiceError, within
from kernelserve.formats.onnx import OnnxModel
from kernelserve.formats.options import Precision
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.shapes import Concrete, Shape
from kernelserve.ir.sizes import NeedsSizes, Size
from kernelserve.ir.types import SparseType
from kernelserve.ops import OPERATORS
from kernelserve.passes import optimize, release_originals
from kernelserve.passes.constants import bytes_of
from kernelserve.passes.inline import inline
from kernelserve.passes.precision import for_model
from kernelserve.passes.ties import Ties
from kernelserve.passes.weights import release, unmade_pack_bytes
from kernelserve.runtime.binding.binding import Binding
from kernelserve.runtime.binding.composition import check_steps
from kernelserve.wire import Tensor, brief, from_array

from .definition import Definition, Site
from .graphs import Graphs
from .parts import Parts
from .signature import Signature, concrete, corrected, described, dimensions

_MOST_GRAPHS = 8


def onnx_signature(model: OnnxModel) -> Signature:
    inputs = {name: described(*port) for name, port in model.inputs.items()}
    names = set(dimensions(inputs))
    outputs = {
        name: corrected(found, model.outputs[name].shape, names)
        if found
        else described(model.outputs[name].dtype or None, None)
        for name, found in model.output_types().items()
    }
    return Signature(inputs, outputs, inner_values=model.value_names, is_loose=True)


class OnnxDefinition(Definition):
    """Making one runs the passes and packs the weights, which may raise ServiceError."""

    is_onnx = True

    def __init__(
        self, model: OnnxModel, feeds: Binding, revision: str, precision: Precision
    ) -> None:
        self.digest = revision
        self.feeds = feeds
        self.shape_tensors = model.shape_tensors
        self._model = model
        self._outputs = tuple(model.outputs)
        self._graphs = Graphs[Graph | None](_MOST_GRAPHS)
        branches, whole = self._branches(), None
        with suppress(NeedsSizes):  # perhaps for a value that no output needs
            whole = _joined([model.whole(each) for each in branches])
        self._precision = for_model(whole or model.outline(self._outputs), precision, self._outputs)
        self._ties = Ties(whole or Graph(), self._precision)
        # The constants of its usual graphs. They stay, since most serve every other graph too.
        self._lasting: set[Value] = set()
        self._usual: dict[Hashable, Graph | None] = {}
        for tensors in branches:
            self._usual[_key(self._outputs, tensors)] = self._for_any_size(self._outputs, tensors)
            self._lasting |= self._made(_joined(filter(None, self._usual.values())))
        if model.is_cut:
            # Weakly, since a cycle would keep the weights until the next garbage collection.
            self.parts = Parts(model, partial(OnnxDefinition._optimized_part, proxy(self)))
        self._usual = {key: g and replace(g, held_bytes=0) for key, g in self._usual.items()}

        usual = _joined(filter(None, self._usual.values())) if all(self._usual.values()) else None
        if usual and whole:
            whole = self._ties.applied(whole)
            for table in self._ties.tables - whole.uses().keys():
                release(table)
            release_originals(whole, usual, model.evaluator, self._precision)
        model.footprint.reserve_packs(unmade_pack_bytes(usual) if usual else model.weight_bytes)

    def _branches(self) -> list[dict[str, Tensor]]:
        """Both values of a flag, if that is the only shape tensor, as in a merged decoder."""
        match [(name, *self._model.inputs[name]) for name in self.shape_tensors]:
            case [(name, "bool", [] | [1] as shape)]:
                return [
                    {name: from_array(np.full([1] * len(shape), flag))} for flag in (False, True)
                ]
        return [{}]

    def optimized(
        self,
        outputs: Sequence[str],
        shapes: Mapping[str, Shape],
        tensors: Mapping[str, Tensor],
        edit: Callable[[Graph], Graph] | None,
    ) -> Graph:
        with self._graphs.making:
            written = self._model.graph(outputs, shapes, tensors)
            return self._optimized(edit(written) if edit else written)

    def outline(self, outputs: Sequence[str]) -> Graph:
        return self._model.outline(outputs)

    def add_nodes(self, site: Site) -> Mapping[str, Value]:
        target, dims, place = site.reader.graph, site.dims or {}, site.place
        if self.parts and not place:
            raise NeedsSizes
        if self.parts:
            message = "a model whose sizes or branches depend on data cannot be a program's step"
            raise ServiceError("invalid_program", f"{message}; call it by itself").within(place)
        with within(place):
            check_steps(len(target.nodes), self.feeds.settings.max_steps)
            inputs = [self._input(site, name) for name in self._model.inputs]
            graph = self._graph(site, inputs)
        try:
            return inline(target, graph, inputs, dims, place)
        except ServiceError:
            # The passes change layouts and fuse nodes, so let the file's own nodes say it.
            with suppress(NeedsSizes):
                written = self._model.graph(site.outputs, None, site.shape_tensors)
                inline(Graph(), written, inputs, dims, place)
            raise

    def _input(self, site: Site, name: str) -> Value:
        """An int64 input may be given as int32."""
        value, dtype = site.reader.value(name), self._model.inputs[name].dtype
        if isinstance(value.type, SparseType):
            message = f"the input {brief(name)} must be a dense tensor, but is {value.type}"
            raise ServiceError("invalid_tensor", message)
        if value.dtype == dtype:
            return value
        place = site.place or f"input {brief(name)}"
        cast = site.reader.graph.add(
            OPERATORS["cast"], {"x": (value,)}, {"dtype": dtype}, None, place
        )
        return cast.out

    def _graph(self, site: Site, inputs: Sequence[Value]) -> Graph:
        """The one for any size, unless these sizes need their own."""
        outputs, tensors = tuple(site.outputs), site.shape_tensors
        key = _key(outputs, tensors)
        if site.dims is not None:
            make = partial(self._for_any_size, outputs, tensors)
            graph = self._usual[key] if key in self._usual else self._graphs.get(key, make)
            if graph and graph.admits(site.dims):
                return graph
            self._check_lengths(site.dims, self._model.longest(outputs))

        shapes = {
            name: concrete(x.shape) for name, x in zip(self._model.inputs, inputs, strict=True)
        }
        try:
            graph = self._graphs.get(
                (*key, *shapes.values()),
                lambda: self._optimized(self._model.graph(outputs, shapes, tensors)),
            )
        except ServiceError as error:
            raise error.within(self._clash(shapes)) from None
        assert graph
        return graph

    def _for_any_size(self, outputs: Sequence[str], tensors: Mapping[str, Tensor]) -> Graph | None:
        try:
            return self._optimized(self._model.graph(outputs, None, tensors))
        except NeedsSizes:
            return None

    def _optimized(self, written: Graph) -> Graph:
        graph = optimize(self._ties.applied(written), self._model.evaluator, self._precision)
        held_bytes = sum(map(bytes_of, self._made(graph) - self._lasting))
        return replace(graph, guards=written.guards, held_bytes=held_bytes)

    def _optimized_part(self, written: Graph, is_usual: bool) -> Graph:
        graph = self._optimized(written)
        if not is_usual:
            return graph
        self._lasting |= self._made(graph)
        return replace(graph, held_bytes=0)

    def _made(self, graph: Graph) -> set[Value]:
        return set(filter(self._model.evaluator.made, graph.constants()))

    def _clash(self, shapes: Mapping[str, Concrete]) -> str:
        """Two sizes under one name, if any. Some models take that, but it is a likely cause."""
        seen: dict[str, tuple[str, int]] = {}
        for name, port in self._model.inputs.items():
            for entry, size in zip(port.shape or (), shapes[name], strict=False):
                if isinstance(entry, str) and seen.setdefault(entry, (name, size))[1] != size:
                    first, its_size = seen[entry]
                    return f"{entry} is {its_size} in {brief(first)} but {size} in {brief(name)}"
        return ""

    def _check_lengths(self, dims: Mapping[str, Size], longest: Mapping[str, int]) -> None:
        for name, port in self._model.inputs.items():
            for axis, entry in enumerate(port.shape or ()):
                if not isinstance(entry, str) or entry not in longest:
                    continue
                if sizes.exceeds(size := dims[entry], longest[entry]):
                    raise ServiceError(
                        "shape_mismatch",
                        f"the input {brief(name)} is too long: its axis {axis} ({entry}) has the "
                        f"size {size}, and the model takes at most {longest[entry]}",
                    )


def _key(outputs: Sequence[str], tensors: Mapping[str, Tensor]) -> tuple[Hashable, ...]:
    return frozenset(outputs), *((each.shape, each.data.tobytes()) for each in tensors.values())


def _joined(graphs: Iterable[Graph]) -> Graph:
    """All their nodes and outputs. Of outputs with one name, the first keeps it."""
    whole = Graph()
    for index, graph in enumerate(graphs):
        whole.nodes += graph.nodes
        whole.outputs |= {"#" * index + name: value for name, value in graph.outputs.items()}
    return whole

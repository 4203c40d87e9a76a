"""An imported ONNX model: checking a call's inputs, and choosing the graph for them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from kernelserve.errors import ServiceError, check_names, unknown_name
from kernelserve.formats.onnx import NeedsSizes, OnnxModel
from kernelserve.formats.options import Precision
from kernelserve.formats.steps import Fed, Inline, Reader
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.shapes import Shape
from kernelserve.ir.types import TensorType
from kernelserve.messages import ModelRun
from kernelserve.ops import OPERATORS
from kernelserve.passes import Runnable, optimize, prepared, release_originals
from kernelserve.passes.constants import is_released
from kernelserve.passes.inline import inline
from kernelserve.passes.precision import saved_bytes
from kernelserve.wire import Ref, Sparse, Tensor, TensorSpec, brief

from . import literals, ports
from .binding import Binding, Bound
from .composing import Composition, check_steps
from .graphs import Graphs
from .key import ModelKey, PlanKey

_MOST_GRAPHS = 8
_TO_INT64 = {"dtype": "int64"}


class _Decided(NamedTuple):
    """The inputs whose values decide a shape or a branch."""

    values: Mapping[str, Tensor]
    digests: tuple[bytes, ...]


_NOTHING = _Decided({}, ())


class Network:
    """Slow to make. Raises ServiceError if the model cannot run."""

    writes = False
    can_tell_shapes = True  # of its outputs, as far as any call would

    def __init__(
        self, model: OnnxModel, empty: Binding, revision: str, precision: Precision
    ) -> None:
        self.revision = revision
        self.precision = precision
        self._model = model
        self._empty = empty
        self._outputs = tuple(model.outputs)
        self._graphs = Graphs[Graph | None](_MOST_GRAPHS)
        # Kept for good, since the weights that it has folded serve every other graph too.
        self._usual = graph = self._optimized(self._outputs, _NOTHING)
        if graph:
            with suppress(NeedsSizes):  # for a value that no output needs
                whole = model.graph(sorted(model.value_names))
                release_originals(whole, graph, model.evaluator, precision)
        packs = _pack_bytes(graph) - saved_bytes(graph) if graph else model.weight_bytes
        self.weight_bytes = model.weight_bytes + model.evaluator.nbytes + packs
        self.inputs = {name: ports.described(*port) for name, port in model.inputs.items()}
        self.outputs = {
            name: ports.inferred(graph.outputs[name].type)
            if graph and port.shape is None
            else ports.described(port.dtype or None, port.shape)
            for name, port in model.outputs.items()
        }

    def graph(self) -> Graph | None:
        """The one for the usual outputs, unless each call's sizes or values need their own."""
        return self._usual

    def graph_of_shapes(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> Graph | None:
        """One that is quick to get, and shows how these outputs' sizes follow from the inputs'."""
        try:
            return self._model.graph(outputs)
        except NeedsSizes:
            return None

    def feeds_of(self, bound: Bound) -> Mapping[str, Fed]:
        return {name: feed for feed, name in enumerate(self._model.inputs)}

    def bind(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> Bound:
        self._check_given(inputs)
        binding = self._empty.copy()
        try:
            for name, port in self._model.inputs.items():
                _feed(binding, inputs[name], port.dtype)
        except ServiceError as error:
            raise error.within(f"input {brief(name)}") from None
        binding.check_found()

        feeds = dict(zip(self._model.inputs, binding.feeds, strict=True))
        dims = self._fit(feeds)
        decided = self._decided(binding, {name: feed for feed, name in enumerate(feeds)})
        wanted = self._outputs if outputs is None else self._known_outputs(outputs)
        key = ModelKey((self.revision,), tuple(binding.feeds), wanted, decided.digests)
        prepare = partial(self._prepare, key, dims is not None, decided)
        return Bound(
            binding,
            key,
            cast("dict[str, int]", dims or {}),
            len(self._model.value_names),
            prepare,
            imported=True,
        )

    def request_for(self, key: PlanKey, name: str) -> ModelRun | None:
        """One that warms the sizes that another revision has a plan for."""
        if not isinstance(key, ModelKey) or len(key.feeds) != len(self.inputs):
            return None
        specs = (TensorSpec(*feed) for feed in key.feeds)
        return ModelRun(name, dict(zip(self.inputs, specs, strict=True)), list(key.outputs))

    def dtype_of(self, name: str) -> str | None:
        return port.dtype if (port := self._model.inputs.get(name)) else None

    def enter(self, composition: Composition, given: Mapping[str, Fed | None]) -> Inline:
        self._check_given(given)
        binding = composition.binding
        binding.check_found()
        # The program's graph may be for any size, so what can be is checked on each call.
        self._fit({name: binding.form(fed) for name, fed in given.items() if fed is not None})
        decided = self._decided(binding, given)
        composition.values += decided.digests
        composition.imported = True
        return partial(self._inline, decided)

    def _prepare(self, key: ModelKey, fits: bool, decided: _Decided) -> Runnable:
        graph = fits and self._for_any_size(key.outputs, decided)
        shapes = [shape for _, shape in key.feeds]
        try:
            graph = graph or self._for_shapes(key.outputs, shapes, decided)
        except ServiceError as error:
            clash = self._clash(shapes)
            raise (error.within(clash) if clash else error) from None
        return prepared(_widening(graph, [dtype for dtype, _ in key.feeds]))

    def _clash(self, shapes: Sequence[Shape]) -> str | None:
        """Two sizes under one name. Some models take that, but it is the likely cause if not."""
        seen: dict[str, tuple[str, sizes.Size]] = {}
        for (name, port), shape in zip(self._model.inputs.items(), shapes, strict=True):
            for entry, size in zip(port.shape or (), shape, strict=False):
                if isinstance(entry, str) and seen.setdefault(entry, (name, size))[1] != size:
                    first, its_size = seen[entry]
                    return f"{entry} is {its_size} in {brief(first)} but {size} in {brief(name)}"
        return None

    def _inline(
        self,
        decided: _Decided,
        reader: Reader,
        inputs: Mapping[str, Value],
        outputs: Sequence[str],
        place: str,
    ) -> Mapping[str, Value]:
        values = [inputs[name] for name in self._model.inputs]
        try:
            check_steps(len(reader.graph.nodes), self._empty.settings.max_steps)
            dims = self._fit({name: ports.dense(name, value) for name, value in inputs.items()})
            wanted = self._known_outputs(outputs)
            graph = dims is not None and self._for_any_size(wanted, decided)
            graph = graph or self._for_shapes(wanted, [v.type.shape for v in values], decided)
        except ServiceError as error:
            raise error.within(place) from None
        for index, declared in enumerate(graph.inputs):
            if values[index].type.dtype != declared.type.dtype:
                reads = {"x": (values[index],)}
                values[index] = reader.graph.add(
                    OPERATORS["cast"], reads, _TO_INT64, None, place
                ).out
        return inline(reader.graph, graph, values, dims or {}, place)

    def _for_any_size(self, outputs: tuple[str, ...], decided: _Decided) -> Graph | None:
        if outputs == self._outputs and not decided.digests:
            return self._usual
        make = partial(self._optimized, outputs, decided)
        return self._graphs.get((outputs, decided.digests), make)

    def _optimized(self, outputs: tuple[str, ...], decided: _Decided) -> Graph | None:
        try:
            graph = self._model.graph(outputs, None, decided.values)
        except NeedsSizes:
            return None
        return optimize(graph, self._model.evaluator, self.precision)

    def _for_shapes(
        self, outputs: tuple[str, ...], shapes: Sequence[Shape], decided: _Decided
    ) -> Graph:
        known = dict(zip(self._model.inputs, map(ports.concrete, shapes), strict=True))

        def make() -> Graph:
            graph = self._model.graph(outputs, known, decided.values)
            return optimize(graph, self._model.evaluator, self.precision)

        graph = self._graphs.get((outputs, decided.digests, *shapes), make)
        assert graph
        return graph

    def _check_given(self, given: Mapping[str, Any]) -> None:
        if given.keys() == self.inputs.keys():
            return
        check_names("unknown_input", "input", given, self.inputs)
        name = next(name for name in self.inputs if name not in given)
        declared = ports.text(*self._model.inputs[name])
        raise ServiceError("missing_input", f"the input {brief(name)} is required: {declared}")

    def _known_outputs(self, names: Sequence[str]) -> tuple[str, ...]:
        for name in names:
            if name not in self.outputs and name not in self._model.value_names:
                raise unknown_name("unknown_output", "output", name, self.outputs)
        declared = (name for name in self._outputs if name in names)
        return (*declared, *sorted(set(names) - self.outputs.keys()))

    def _fit(self, given: Mapping[str, tuple[str, Shape]]) -> dict[str, sizes.Size] | None:
        """Checks inputs, and gives the sizes of the named dimensions. None if only a graph for
        these very shapes will do: exporters often give one name to sizes that may differ."""
        dims: dict[str, sizes.Size] = {}
        fits = True
        for name, (dtype, shape) in given.items():
            port = self._model.inputs[name]
            if dtype != port.dtype and (dtype, port.dtype) != ("int32", "int64"):
                raise ports.mismatch(name, *port, dtype, shape)
            if port.shape is None:
                fits = False
                continue
            if len(shape) != len(port.shape):
                raise ports.mismatch(name, *port, port.dtype, shape)
            for axis, (entry, size) in enumerate(zip(port.shape, shape, strict=True)):
                if isinstance(entry, str):
                    self._check_length(name, axis, entry, size)
                    fits &= dims.setdefault(entry, size) == size and sizes.can_evaluate(size)
                elif sizes.differ(entry, size):
                    raise ports.mismatch(name, *port, port.dtype, shape)
                else:
                    fits &= entry == size
        return dims if fits else None

    def _check_length(self, name: str, axis: int, dimension: str, size: sizes.Size) -> None:
        most = self._model.longest.get(dimension)
        if most is not None and sizes.exceeds(size, most):
            raise ServiceError(
                "shape_mismatch",
                f"the input {brief(name)} is too long: its axis {axis} ({dimension}) has the size "
                f"{size}, and the model takes at most {most}",
            )

    def _decided(self, binding: Binding, given: Mapping[str, Fed | None]) -> _Decided:
        if not self._model.deciding:
            return _NOTHING
        values = {}
        for name in self._model.deciding:
            why, feed = f"the value of the input {brief(name)} decides a shape", given[name]
            if not isinstance(feed, int) or feed in binding.variables:
                message = f"{why}, so it cannot be a variable or the result of a step"
                raise ServiceError("invalid_request", message)
            if (buffer := binding.buffers[feed]) is None:
                raise ServiceError("missing_input", f"{why}, so its size alone is not enough")
            tensor = Tensor(*binding.feeds[feed], memoryview(bytes(buffer)))
            values[name] = literals.widened(tensor, self._model.inputs[name].dtype)
        digests = (
            hashlib.sha256(repr(t.shape).encode() + t.data).digest() for t in values.values()
        )
        return _Decided(values, tuple(digests))


def _feed(binding: Binding, value: Any, dtype: str) -> None:
    if type(value) is Sparse:
        raise ServiceError("invalid_tensor", "must be a dense tensor, but is sparse rows")
    is_typed = type(value) in (Tensor, Ref, TensorSpec)
    binding.value(value if is_typed else literals.read_as(value, dtype))


def _pack_bytes(graph: Graph) -> int:
    """About what is still to be packed, beside an original that has to stay."""
    weights = {
        value
        for node in graph.nodes
        if node.operator.name not in ("gather", "embedding")  # which read a table as it lies
        for spec in node.operator.inputs
        for value in node.inputs.get(spec.name, ())
        if spec.weight and value.constant and not is_released(value)
    }
    return sum(value.constant.data.nbytes for value in weights if value.constant)


def _widening(graph: Graph, dtypes: Sequence[str]) -> Graph:
    """The graph, taking int32 for those of its int64 inputs that come as that."""
    inputs, casts = {}, []
    for (value, feeds), dtype in zip(graph.inputs.items(), dtypes, strict=True):
        given = value
        if dtype != value.type.dtype:
            given = Value(value.name, TensorType(dtype, value.type.shape))
            name = f"input {brief(value.name)}"
            casts.append(
                Node(OPERATORS["cast"], {"x": (given,)}, _TO_INT64, {"out": value}, name, 0)
            )
        inputs[given] = feeds
    if not casts:
        return graph
    nodes = [replace(node, step=step) for step, node in enumerate([*casts, *graph.nodes])]
    return Graph(inputs, nodes, graph.outputs)

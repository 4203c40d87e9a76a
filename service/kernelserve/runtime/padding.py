"""`skip_padding`: cutting a padded batch into its rows, and putting their outputs back together.

Each row is a part of its own, even beside one of the same length. Nothing proves that a model
keeps the rows of a batch apart, and a dynamically quantised one does not.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernelserve.errors import ServiceError
from kernelserve.formats.steps import Fed, Inline, Reader
from kernelserve.ir.graph import Value
from kernelserve.messages import Extent, ModelRun, ModelShapes
from kernelserve.ops import OPERATORS
from kernelserve.wire import Sparse, Tensor, brief, from_array, to_array

from . import ports
from .binding import Binding, Bound
from .composing import Composition
from .graphs import Graphs
from .key import PlanKey
from .padding_axes import Axes, Layout, check_mask, find_layout

if TYPE_CHECKING:
    from kernelserve.ir.graph import Graph

    from .held_programs import HeldProgram
    from .networks import Network

_MOST_LAYOUTS = 8
_MOST_WARMED_LENGTHS = 512


class _Whole(NamedTuple):
    """An output of the padded batch."""

    dtype: str
    shape: tuple[int, ...]
    axes: Axes


@dataclass(slots=True)
class Split:
    """A call that runs as one part for each row of its batch."""

    parts: list[Bound]
    extents: list[Extent]  # of the whole reply
    content: Any  # of the model, which so stays until the call ends
    _lengths: Sequence[int]
    _outputs: Mapping[str, _Whole]

    def join(self, outputs: Sequence[Mapping[str, Tensor | Sparse]]) -> dict[str, Tensor | Sparse]:
        """The outputs of the whole call, from those of its parts in their order."""
        return {name: self._joined(name, [each[name] for each in outputs]) for name in outputs[0]}

    def _joined(self, name: str, rows: Sequence[Tensor | Sparse]) -> Tensor:
        _, shape, axes = self._outputs[name]
        whole = None
        for row, (part, length) in enumerate(zip(rows, self._lengths, strict=True)):
            assert isinstance(part, Tensor)
            _check_part(name, part.shape, axes.of_row(shape, length))
            array = to_array(part)
            whole = np.zeros(shape, array.dtype) if whole is None else whole
            whole[axes.spans(len(shape), row, length)] = array
        assert whole is not None
        return from_array(whole)


class _Batch(NamedTuple):
    """A call whose mask lets it be cut."""

    lengths: list[int]
    cut: dict[str, Axes]  # by input
    dims: dict[str, int]


class Unpadded:
    """A model that runs each row of a batch alone, at the length that its mask gives it.

    Raises ServiceError if the model does not allow that.
    """

    def __init__(self, inner: Network | HeldProgram, mask: str) -> None:
        self.inner = inner
        self.revision = inner.revision
        self.weight_bytes = inner.weight_bytes
        self.inputs, self.outputs = inner.inputs, inner.outputs
        self._mask = mask
        self._layouts = Graphs[Layout](_MOST_LAYOUTS)
        try:
            check_mask(mask, self.inputs)
            _check_read_only(inner.writes)
            # A program's shapes may depend on the tensors that its calls name.
            if inner.can_tell_shapes:
                self._layout({}, tuple(self.outputs))
        except ServiceError as error:
            raise error.within("skip_padding") from None

    def graph(self) -> Graph | None:
        return self.inner.graph()

    def request_for(self, key: PlanKey, name: str) -> ModelRun | ModelShapes | None:
        return self.inner.request_for(key, name)

    def dtype_of(self, name: str) -> str | None:
        return self.inner.dtype_of(name)

    def bind(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> Bound:
        """The padded run."""
        return self.inner.bind(inputs, outputs)

    def with_rows(self, warmup: Sequence[dict[str, int]]) -> list[dict[str, int]]:
        """The sizes to warm: those of the batches, and of each row that they may be cut into."""
        batch, length = self.inputs[self._mask]["shape"]
        layout = self._layout({}, tuple(self.outputs)) if self.inner.can_tell_shapes else None
        layout = layout or Layout(frozenset({batch} - {1}), frozenset({length}), {}, {})
        rows = (
            dims | layout.dims(1, size)
            for dims in warmup
            for size in range(1, min(dims[length], _MOST_WARMED_LENGTHS) + 1)
        )
        return list({tuple(dims.items()): dims for dims in (*warmup, *rows)}.values())

    def split(self, call: ModelRun, whole: Bound) -> Split | None:
        """None if the call, which is bound as `whole`, has to run padded or is one full row."""
        inputs, outputs = call.inputs, call.outputs
        binding, fed = whole.binding, self.inner.feeds_of(whole)
        try:
            if not (lengths := self._lengths(binding, fed)):
                return None
            layout = self._layout(inputs, tuple(self.outputs if outputs is None else outputs))
            if not (batch := self._batch(layout, lengths, binding, fed)):
                return None
            arrays = {name: _array(binding, fed, name) for name in batch.cut}
        except ServiceError as error:
            raise error.within("skip_padding") from None

        parts = []
        for row, length in enumerate(lengths):
            own = {
                name: from_array(array[batch.cut[name].spans(array.ndim, row, length)])
                for name, array in arrays.items()
            }
            parts.append(self.inner.bind({**inputs, **own}, outputs)._replace(content=self))
        wholes = {
            name: _Whole(each.dtype, each.evaluated(batch.dims), each.axes)
            for name, each in layout.outputs.items()
        }
        extents = [Extent(name, w.dtype, math.prod(w.shape)) for name, w in wholes.items()]
        return Split(parts, extents, self, lengths, wholes)

    def enter(self, composition: Composition, given: Mapping[str, Fed | None]) -> Inline:
        """As a step of a program, it is written out once for each row."""
        inline, binding = self.inner.enter(composition, given), composition.binding
        binding.check_found()
        try:
            if not (lengths := self._lengths(binding, given)):
                return inline
        except ServiceError as error:
            raise error.within("skip_padding") from None
        composition.values.append(repr(lengths).encode())
        composition.steps += len(lengths)
        return partial(self._inline, inline, lengths)

    def _inline(
        self,
        inline: Inline,
        lengths: list[int],
        reader: Reader,
        inputs: Mapping[str, Value],
        outputs: Sequence[str],
        place: str,
    ) -> Mapping[str, Value]:
        padded = inline(reader, inputs, outputs, place)  # which checks the step, and is pruned
        shapes = {name: ports.concrete(value.shape) for name, value in inputs.items()}
        try:
            layout = self._layout(inputs, tuple(outputs))
            cut = layout.cut(shapes, self._mask)
        except ServiceError as error:
            raise error.within(f"{place}: skip_padding") from None
        if cut is None:
            return padded

        def add(op: str, reads: Sequence[Value], **attrs: Any) -> Value:
            (role, *_) = OPERATORS[op].input_named
            return reader.graph.add(OPERATORS[op], {role: tuple(reads)}, attrs, None, place).out

        rows: dict[str, list[Value]] = {name: [] for name in outputs}
        for row, length in enumerate(lengths):
            own = dict(inputs)
            for name, axes in cut.items():
                spans = zip(axes.spans(len(shapes[name]), row, length), shapes[name], strict=True)
                starts, ends, _ = zip(*(span.indices(size) for span, size in spans), strict=True)
                own[name] = add("slice", [own[name]], starts=starts, ends=ends)
            for name, value in inline(reader, own, outputs, f"{place}: row {row}").items():
                shape, axes = ports.concrete(padded[name].shape), layout.outputs[name].axes
                _check_part(name, ports.concrete(value.shape), axes.of_row(shape, length))
                after = [(a in axes.lengths) * (size - length) for a, size in enumerate(shape)]
                pad = tuple(size for each in reversed(after) for size in (0, each))
                rows[name].append(add("pad", [value], pad=pad) if any(pad) else value)
        return {
            name: add("concat", values, axis=layout.outputs[name].axes.batch or 0)
            for name, values in rows.items()
        }

    def _lengths(self, binding: Binding, fed: Mapping[str, Fed | None]) -> list[int] | None:
        if isinstance(feed := fed.get(self._mask), int) and binding.buffers[feed] is None:
            return None  # a warm-up, which has sizes alone
        mask = _array(binding, fed, self._mask)
        if mask.ndim != 2 or not mask.size:
            return None
        lengths = (mask == 1).sum(axis=1)
        is_prefix = np.arange(mask.shape[1]) < lengths[:, None]
        if not lengths.all() or not (mask == is_prefix).all() or lengths[0] == mask.size:
            return None
        if len(lengths) > (most := binding.settings.max_steps):
            message = f"each of the {len(lengths)} rows is run by itself, and max_steps is {most}"
            raise ServiceError("too_large", message)
        return list(lengths.tolist())

    def _batch(
        self, layout: Layout, lengths: list[int], binding: Binding, fed: Mapping[str, Fed | None]
    ) -> _Batch | None:
        shapes = {name: binding.form(each)[1] for name, each in fed.items() if each is not None}
        if (cut := layout.cut(shapes, self._mask)) is None:
            return None
        dims = {
            entry: size
            for name, port in self.inputs.items()
            for entry, size in zip(port["shape"] or (), shapes.get(name, ()), strict=False)
            if isinstance(entry, str)
        }
        return _Batch(lengths, cut, dims | layout.dims(*shapes[self._mask]))

    def _layout(self, inputs: Mapping[str, Any], outputs: tuple[str, ...]) -> Layout:
        def find() -> Layout:
            graph = self.inner.graph_of_shapes(inputs, outputs)
            _check_read_only(graph is not None and any(node.write for node in graph.nodes))
            declared = {name: self.outputs.get(name) for name in outputs}
            return find_layout(self._mask, self.inputs, declared, graph)

        return self._layouts.get(outputs, find) if self.inner.can_tell_shapes else find()


def _array(binding: Binding, fed: Mapping[str, Fed | None], name: str) -> np.ndarray[Any, Any]:
    """An input as it is when the call arrives."""
    if not isinstance(feed := fed.get(name), int) or feed in binding.variables:
        message = f"the input {brief(name)} cannot be a variable, or the result of a step"
        raise ServiceError("invalid_request", message)
    if (buffer := binding.buffers[feed]) is None:
        raise ServiceError("missing_input", f"the size of {brief(name)} alone is not enough")
    return to_array(Tensor(*binding.feeds[feed], memoryview(buffer)))


def _check_read_only(writes: bool) -> None:
    if writes:
        raise ServiceError("invalid_model", "each row would update the variables again")


def _check_part(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """A model that needs real sizes was judged by the shapes that it declares."""
    if shape != expected:
        raise ServiceError(
            "invalid_model",
            f"skip_padding: for one row, the output {brief(name)} should be {list(expected)}, "
            f"but is {list(shape)}",
        )

"""`skip_padding`: cutting a padded batch into its rows, and putting their outputs back together.

Each row is a run of its own, even beside one of the same length. Nothing proves that a model
keeps the rows of a batch apart, and a dynamically quantised one does not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from kernelserve.errors import ServiceError, within
from kernelserve.formats.steps import Fed, Inline, Reader
from kernelserve.ir.graph import Graph, Value
from kernelserve.messages import Extent
from kernelserve.models.graphs import Graphs
from kernelserve.models.signature import Signature, concrete
from kernelserve.ops import OPERATORS
from kernelserve.runtime.binding.binding import Binding
from kernelserve.runtime.binding.composition import Composition
from kernelserve.runtime.binding.key import PlanKey
from kernelserve.wire import Sparse, Tensor, brief, from_array, to_array

from .axes import Layout, Output, check_mask, find_layout, other_masks

_MOST_LAYOUTS = 8
# Gives the graph for any size, for these outputs. A program may need a call's inputs to tell.
_Outline: TypeAlias = Callable[[Mapping[str, Any] | None, Sequence[str]], Graph]


@dataclass(slots=True)
class Split:
    """A call that runs once for each row of its batch."""

    rows: list[dict[str, Any]]  # the inputs of each
    extents: list[Extent]  # of the whole reply
    _lengths: Sequence[int]
    _outputs: Mapping[str, Output]  # at the sizes of the padded batch

    def join(self, outputs: Sequence[Mapping[str, Tensor | Sparse]]) -> dict[str, Tensor | Sparse]:
        """The outputs of the whole call, from those of its rows in their order."""
        return {name: self._joined(name, [each[name] for each in outputs]) for name in outputs[0]}

    def _joined(self, name: str, rows: Sequence[Tensor | Sparse]) -> Tensor:
        shape, axes = concrete(self._outputs[name].shape), self._outputs[name].axes
        whole = None
        for row, (part, length) in enumerate(zip(rows, self._lengths, strict=True)):
            assert isinstance(part, Tensor)
            _check_part(name, part.shape, axes.of_row(shape, length))
            array = to_array(part)
            whole = np.zeros(shape, array.dtype) if whole is None else whole
            whole[axes.spans(len(shape), row, length)] = array
        assert whole is not None
        return from_array(whole)


class Padding:
    """Runs each row of a model's batch alone, at the length that its mask gives it.

    Raises ServiceError if the model does not allow that.
    """

    def __init__(
        self, mask: str, signature: Signature, outline: _Outline, has_shapes: bool, writes: bool
    ) -> None:
        self._mask = mask
        self._inputs, self._outputs = signature.inputs, tuple(signature.outputs)
        self._outline = outline
        self._has_shapes = has_shapes  # of the outputs, whatever tensors a call names
        self._layouts = Graphs[Layout](_MOST_LAYOUTS)
        with within("skip_padding"):
            check_mask(mask, self._inputs)
            _check_read_only(writes)
            self._other_masks = other_masks(mask, self._inputs)
            if has_shapes:
                self._layout({}, self._outputs)

    def with_rows(self, warmup: Sequence[dict[str, int]]) -> list[dict[str, int]]:
        """The sizes to warm: each batch's, and one row's, whose lowering serves other lengths."""
        batch, length = self._inputs[self._mask]["shape"]
        layout = self._layout({}, self._outputs) if self._has_shapes else None
        layout = layout or Layout(frozenset({batch} - {1}), frozenset({length}), {}, {})
        rows = (dims | layout.dims(1, dims[length]) for dims in warmup)
        return list({tuple(dims.items()): dims for dims in (*warmup, *rows)}.values())

    def split(self, inputs: Mapping[str, Any], binding: Binding, key: PlanKey) -> Split | None:
        """Takes a call as it is bound to run padded. None if it has to, or is one full row."""
        fed = {name: feed for name, feed in key.inputs if isinstance(name, str)}
        try:
            if not (lengths := self._lengths(binding, fed)):
                return None
            layout = self._layout(inputs, key.outputs)
            shapes = {name: binding.form(feed)[1] for name, feed in fed.items()}
            if (cut := layout.cut(shapes, self._mask)) is None:
                return None
            arrays = {name: _array(binding, fed, name) for name in cut}
        except ServiceError as error:
            raise error.within("skip_padding") from None

        rows = []
        for row, length in enumerate(lengths):
            own = {
                name: from_array(array[cut[name].spans(array.ndim, row, length)])
                for name, array in arrays.items()
            }
            rows.append({**inputs, **own})
        dims = {
            entry: size
            for name, port in self._inputs.items()
            for entry, size in zip(port["shape"] or (), shapes.get(name, ()), strict=False)
            if isinstance(entry, str)
        } | layout.dims(*shapes[self._mask])
        wholes = {name: each.at(dims) for name, each in layout.outputs.items()}
        extents = [Extent(n, w.dtype, math.prod(concrete(w.shape))) for n, w in wholes.items()]
        return Split(rows, extents, lengths, wholes)

    def as_step(
        self, inline: Inline, whole: Composition, given: Mapping[str, Fed | None]
    ) -> Inline:
        """As a step of a program, the model is written out once for each row."""
        whole.binding.check_found()
        with within("skip_padding"):
            if not (lengths := self._lengths(whole.binding, given)):
                return inline
        mask = cast(int, given[self._mask])
        whole.depends_on(mask, memoryview(cast(bytes, whole.binding.buffers[mask])))
        whole.steps += len(lengths)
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
        shapes = {name: concrete(value.shape) for name, value in inputs.items()}
        with within(f"{place}: skip_padding"):
            layout = self._layout(inputs, tuple(outputs))
            cut = layout.cut(shapes, self._mask)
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
                shape, axes = concrete(padded[name].shape), layout.outputs[name].axes
                _check_part(name, concrete(value.shape), axes.of_row(shape, length))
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
        if any(_is_longer(binding, fed, name, mask) for name in self._other_masks):
            return None
        if len(lengths) > (most := binding.settings.max_steps):
            message = f"each of the {len(lengths)} rows is run by itself, and max_steps is {most}"
            raise ServiceError("too_large", message)
        return list(lengths.tolist())

    def _layout(self, inputs: Mapping[str, Any], outputs: tuple[str, ...]) -> Layout:
        def find() -> Layout:
            graph = self._outline(None if self._has_shapes else inputs, outputs)
            _check_read_only(any(node.write for node in graph.nodes))
            return find_layout(self._mask, self._inputs, outputs, graph)

        return self._layouts.get(outputs, find) if self._has_shapes else find()


def _array(binding: Binding, fed: Mapping[str, Fed | None], name: str) -> np.ndarray[Any, Any]:
    """An input as it is when the call arrives."""
    if not isinstance(feed := fed.get(name), int) or feed in binding.variables:
        message = f"the input {brief(name)} cannot be a variable, or the result of a step"
        raise ServiceError("invalid_request", message)
    if (buffer := binding.buffers[feed]) is None:
        raise ServiceError("missing_input", f"the size of {brief(name)} alone is not enough")
    return to_array(Tensor(*binding.feeds[feed], memoryview(buffer)))


def _is_longer(
    binding: Binding, fed: Mapping[str, Fed | None], name: str, mask: np.ndarray[Any, Any]
) -> bool:
    """Whether this input is the mask of a sequence that cutting by `mask` would shorten."""
    if name not in fed or (other := _array(binding, fed, name) != 0).shape != mask.shape:
        return False
    return bool((other[:, :-1] >= other[:, 1:]).all() and other[mask == 0].any())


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

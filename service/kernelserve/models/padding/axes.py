"""Which axes of a model's inputs and outputs follow the batch and the length of its mask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelserve.errors import ServiceError, check_names
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph
from kernelserve.ir.shapes import Concrete, Shape
from kernelserve.ir.types import TensorType
from kernelserve.models.signature import Ports, dimensions, text
from kernelserve.wire import brief

from .sequences import count_sequences

# An output's size may be a formula that only comes to the batch or the length, so it is tried
# at these. The last shows up a length that is capped.
_TRIALS = ((1, 1), (2, 7), (3, 64), (1009, 100_003))
_OTHER_SIZE = 720


class Axes(NamedTuple):
    batch: int | None
    lengths: tuple[int, ...]

    def spans(self, rank: int, row: int, length: int) -> tuple[slice, ...]:
        """Where a row lies in the padded tensor."""
        spans = {self.batch: slice(row, row + 1)} | dict.fromkeys(self.lengths, slice(0, length))
        return tuple(spans.get(axis, slice(None)) for axis in range(rank))

    def of_row(self, shape: Concrete, length: int) -> Concrete:
        own = {self.batch: 1} | dict.fromkeys(self.lengths, length)
        return tuple(own.get(axis, size) for axis, size in enumerate(shape))


class Output(NamedTuple):
    dtype: str
    shape: Shape
    axes: Axes

    def at(self, dims: Mapping[str, int]) -> Output:
        return self._replace(shape=tuple(sizes.evaluate(size, dims) for size in self.shape))


class Layout(NamedTuple):
    # The names of the mask's two dimensions. An exporter may give each input its own.
    batch_names: frozenset[str]
    length_names: frozenset[str]
    inputs: dict[str, Axes]
    outputs: dict[str, Output]
    has_one_sequence: bool = True  # no other shares the name of the mask's length

    def dims(self, batch: int, length: int) -> dict[str, int]:
        return dict.fromkeys(self.batch_names, batch) | dict.fromkeys(self.length_names, length)

    def cut(self, shapes: Mapping[str, Concrete], mask: str) -> dict[str, Axes] | None:
        """The axes to cut in one call, which leaves out those that it broadcasts. None if a size
        only shares its name with the mask's."""
        if not self.has_one_sequence:
            return None
        batch, length = shapes[mask]
        cut = {}
        for name, (row_axis, length_axes) in self.inputs.items():
            if (shape := shapes.get(name)) is None:
                raise ServiceError("missing_input", f"the step must give the input {brief(name)}")
            rows = 1 if row_axis is None else shape[row_axis]
            if rows not in (1, batch) or any(shape[a] not in (1, length) for a in length_axes):
                return None
            cut[name] = Axes(
                None if rows == 1 else row_axis, tuple(a for a in length_axes if shape[a] == length)
            )
        return cut


def check_mask(mask: str, inputs: Ports) -> None:
    check_names("invalid_model", "input", [mask], inputs)
    match inputs[mask]["shape"]:
        case [str() | 1 as batch, str(length)] if batch != length:
            return
    raise _refusal(
        f"the mask must be [batch, length], with both sizes free, but {brief(mask)} is "
        f"{text(**inputs[mask])}"
    )


def other_masks(mask: str, inputs: Ports) -> list[str]:
    """Those that may be a second sequence's, which the graph need not tell from the first."""
    return [
        name
        for name in inputs
        if "mask" in name.lower() and name != mask and inputs[name] == inputs[mask]
    ]


def find_layout(mask: str, inputs: Ports, outputs: Sequence[str], graph: Graph) -> Layout:
    """`graph` is the model's for any size, as far as that is known."""
    batch, length = inputs[mask]["shape"]
    groups = _stretched_together(graph)
    layout = Layout(_same_as(batch, groups), _same_as(length, groups), {}, {})
    if layout.batch_names & layout.length_names:
        raise _refusal(f"the model mixes the two sizes of {brief(mask)}")

    for name, port in inputs.items():
        shape = port["shape"] or ()
        rows = [axis for axis, size in enumerate(shape) if size in layout.batch_names]
        lengths = tuple(axis for axis, size in enumerate(shape) if size in layout.length_names)
        if len(rows) > 1:
            raise _refusal(f"the input {brief(name)} has the batch twice: {text(**port)}")
        if rows or lengths:
            layout.inputs[name] = Axes(rows[0] if rows else None, lengths)

    _check_shared(mask, inputs, layout)
    others = dict.fromkeys(dimensions(inputs), _OTHER_SIZE)
    trials = [others | layout.dims(*trial) for trial in _TRIALS]
    unrelated = others.keys() - layout.batch_names - layout.length_names
    hint = " Export the inputs with one name for each size that they share." if unrelated else ""
    for name in outputs:
        found = graph.outputs[name].type if name in graph.outputs else None
        if not isinstance(found, TensorType):
            raise _refusal(f"the output {brief(name)} has no known, dense shape")
        axes = _axes(found.shape, trials, is_batched=batch != 1)
        if axes is None:
            raise _refusal(
                f"the output {brief(name)} cannot be put back together from its rows. It is "
                f"{text(found.dtype, found.shape)}, and must have one axis of {batch}, and "
                f"others that are {length} or depend on neither.{hint}"
            )
        layout.outputs[name] = Output(found.dtype, found.shape, axes)
    is_alone = count_sequences(graph, layout.length_names, mask) <= 1
    return layout._replace(has_one_sequence=is_alone)


def _check_shared(mask: str, inputs: Ports, layout: Layout) -> None:
    """Cutting the mask alone would save nothing, and leave the padding in the other inputs."""
    if any(axes.lengths for name, axes in layout.inputs.items() if name != mask):
        return
    for name, port in inputs.items():
        if set(dimensions({name: port})) - layout.batch_names and name != mask:
            raise _refusal(
                f"no other input has the length of {brief(mask)}, {text(**inputs[mask])}. "
                f"If {brief(name)}, {text(**port)}, has it, give those sizes one name."
            )


def _axes(shape: Shape, trials: Sequence[Mapping[str, int]], *, is_batched: bool) -> Axes | None:
    batches, lengths = zip(*_TRIALS, strict=True)
    try:
        tried = [tuple(sizes.evaluate(size, dims) for dims in trials) for size in shape]
    except KeyError:  # a size that follows from no input's
        return None
    rows = [axis for axis, each in enumerate(tried) if each == batches]
    if len(rows) != is_batched or any(len(set(t)) > 1 for t in set(tried) - {batches, lengths}):
        return None
    return Axes(rows[0] if rows else None, tuple(a for a, t in enumerate(tried) if t == lengths))


def _stretched_together(graph: Graph) -> list[set[str]]:
    """Names that the model broadcasts against each other, and so takes to be one size."""
    values = (value for node in graph.nodes for value in node.outputs.values())
    every = {size for value in values for size in value.shape}
    return [{name for each in sizes.stretched(s) if (name := sizes.name_of(each))} for s in every]


def _same_as(size: str | int, groups: Sequence[set[str]]) -> frozenset[str]:
    names = {size} if isinstance(size, str) else set()
    while more := set[str]().union(*(group for group in groups if group & names)) - names:
        names |= more
    return frozenset(names)


def _refusal(message: str) -> ServiceError:
    return ServiceError("invalid_model", message)

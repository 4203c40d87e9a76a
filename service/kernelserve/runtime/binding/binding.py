"""Takes a request's values apart, into the buffers that feed a plan and the key of that plan.

This runs on every call, so it checks only what the key cannot prove.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from kernelserve import _native
from kernelserve.errors import ServiceError, unknown_name
from kernelserve.formats.steps import BoundStep, Fed, Source, SparseFeeds, Unnamed
from kernelserve.ir import attributes, sizes
from kernelserve.ir.operator import Operator
from kernelserve.ir.schema import Input
from kernelserve.ir.types import TensorType
from kernelserve.lowering.lowering import row_sizes
from kernelserve.lowering.slots import Slot, Slots
from kernelserve.messages import Call
from kernelserve.ops import find_operator
from kernelserve.settings import Settings
from kernelserve.state.store import Store, Stored, Variable, not_found
from kernelserve.wire import Ref, Sparse, Tensor, TensorSpec, brief

from . import literals
from .key import BARE, RAGGED, UNROUNDED, Feed

Buffer: TypeAlias = _native.Resident | memoryview | bytes | None

_float32 = struct.Struct("<f").pack
_FLOAT32_RANGE = 3e38
_BEYOND_FLOAT32 = ("int32", "int64", "float64")


@dataclass(slots=True, eq=False)
class Binding:
    """A call's feeds: the buffers that its plan reads, each with its dtype and shape."""

    _store: Store
    settings: Settings
    feeds: list[Feed] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    rows: dict[int, int] = field(default_factory=dict)  # of each ragged feed
    constants: list[int] = field(default_factory=list)  # the feeds that are resident, and immutable
    variables: dict[int, Variable] = field(default_factory=dict)  # by feed
    _missing: list[str] = field(default_factory=list)
    _attached: dict[str, Stored] = field(default_factory=dict)
    _keeps_digits: bool = True  # whether a step may need its bare numbers unrounded

    def copy(self) -> Binding:
        other = Binding(self._store, self.settings)
        other.feeds, other.buffers = self.feeds.copy(), self.buffers.copy()
        other.rows, other.variables = self.rows.copy(), self.variables.copy()
        other.constants = self.constants.copy()
        return other

    def extend(self, other: Binding) -> int:
        """Appends a program's own feeds, and returns where they start."""
        offset = len(self.feeds)
        self.feeds += other.feeds
        self.buffers += other.buffers
        self.constants += [offset + feed for feed in other.constants]
        return offset

    def shape(self, feed: int) -> tuple[int, ...]:
        shape = self.feeds[feed][1]
        return (self.rows[feed], *shape[1:]) if feed in self.rows else shape

    def shape_of(self, result: Slots) -> tuple[int, ...]:
        """In this call, which may have other rows than the one that the plan was built for."""
        if not isinstance(result, Slot) or result.rows is None:
            return result.shape
        return (sizes.evaluate(result.rows, self.row_sizes()), *result.shape[1:])

    def form(self, fed: Fed) -> Feed:
        """The dtype and the shape of a whole input, which sparse rows are only part of."""
        if isinstance(fed, int):
            dtype, shape = self.feeds[fed]
            return "float32" if dtype == BARE else dtype, shape
        dtype, shape = self.feeds[fed.values]
        return dtype, (fed.height, *shape[1:])

    def types(self) -> list[TensorType]:
        return [
            TensorType(
                "float32" if dtype == BARE else dtype.removeprefix(UNROUNDED),
                self.shape(feed),
                bare=dtype.startswith((BARE, UNROUNDED)),
            )
            for feed, (dtype, _) in enumerate(self.feeds)
        ]

    def row_sizes(self) -> dict[str, int]:
        return row_sizes(self.rows)

    @property
    def is_found(self) -> bool:
        """Whether every ref so far named a tensor that is here."""
        return not self._missing

    @property
    def literal_bytes(self) -> int:
        return sum(len(each) for each in self.buffers if isinstance(each, bytes | memoryview))

    def add(self, dtype: str, shape: tuple[int, ...], buffer: Buffer) -> int:
        if len(shape) > self.settings.max_rank:
            message = f"has rank {len(shape)}, and max_rank is {self.settings.max_rank}"
            raise ServiceError("too_large", message)
        self.feeds.append((dtype, shape))
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def weight(self, tensor: Tensor) -> int:
        """Makes a tensor resident for as long as this binding lives."""
        self.constants.append(len(self.feeds))
        return self.add(tensor.dtype, tensor.shape, _native.Resident(tensor.data, False))

    def call(self, call: Call) -> BoundStep:
        operator = find_operator(call.op)
        self._keeps_digits = any(map(self.is_wide, call.inputs.values()))
        try:
            for name, value in call.attrs.items():
                if type(value) is str and (attr := operator.attr_named.get(name)) and attr.runtime:
                    message = f"{name} must be a number, but is {brief(value)}"
                    raise ServiceError("invalid_attribute", message)
            step = self.step(operator, call.inputs, call.attrs, _own_names(operator, call.outputs))
        except ServiceError as error:
            raise error.within(call.op) from None
        if operator.packs_sequences:
            self._free_packed_steps(step)
        self.check_found()
        return step

    def step(
        self,
        operator: Operator,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any],
        outputs: tuple[tuple[str, str], ...] | None,
    ) -> BoundStep:
        """Everything goes in the declared order, so that the sender's order makes no new plan."""
        for name in inputs:
            if name not in operator.input_named:
                raise unknown_name("unknown_input", "input", name, operator.input_named)
        fixed, runtime = _parse_attrs(operator, attrs) if attrs else ({}, {})
        sources = [
            (name, self._input(operator, spec, value, fixed))
            for name, spec in operator.input_named.items()
            if (value := inputs.get(name)) is not None
        ]
        for name, value in runtime.items():
            if type(value) is not str:
                number, whole = value, literals.whole_dtype(operator, name, fixed)
                value = self._numbers(number, whole)
                if literals.may_be_exact(operator, name):
                    self._add_unrounded(number, not operator.written(fixed))
            sources.append((name, (value,)))
        return BoundStep(operator.name, tuple(sources), tuple(fixed.items()), outputs)

    def value(self, value: Any, whole: str | None = None, *, may_be_exact: bool = True) -> Fed:
        """`whole` is the dtype for bare numbers and lists whose numbers all fit it."""
        if type(value) is Sparse:
            return self._sparse(value, whole)
        feed = self._dense(value, whole)
        if isinstance(value, int | float) or (whole and isinstance(value, list)):
            self._add_unrounded(value, may_be_exact)
        return feed

    def check_found(self) -> None:
        """Missing tensors are reported together, so that one retry can bring them all."""
        # Attached constants are stored only now, since making room for one could evict another
        # that the same call names later.
        for constant in self._attached.values():
            self._store.keep(constant)
        if self._missing:
            raise not_found(*dict.fromkeys(self._missing))

    def resident(self, ref: Ref) -> int:
        stored: Stored | None
        if ref.tensor is not None:
            stored = self._attached[ref.name] = self._store.constant_for(ref.tensor, ref.name)
        elif (stored := self._store.find(ref.name) or self._attached.get(ref.name)) is None:
            self._missing.append(ref.name)
            return self.add("float32", (), None)
        feed = self.add(stored.dtype, stored.shape, stored.resident)
        if type(stored) is not Variable:
            self.constants.append(feed)
        elif ref.epoch in (None, stored.epoch):
            self.variables[feed] = stored
        else:
            raise ServiceError(
                "epoch_mismatch",
                f"the variable {ref.name!r} is in epoch {stored.epoch}, not {ref.epoch}: it "
                f"was restored or made anew, and is at version {stored.version}",
                name=ref.name,
                **stored.stamp(),
            )
        return feed

    def _input(
        self, operator: Operator, spec: Input, value: Any, attrs: Mapping[str, Any]
    ) -> tuple[Source, ...]:
        try:
            if not spec.many:
                return (self._source(value, operator, spec, attrs),)
            if not isinstance(value, list) or not value:
                raise ServiceError("invalid_tensor", "must be a list of one tensor or more")
            if len(value) > (most := self.settings.max_list_inputs):
                raise ServiceError(
                    "too_large", f"has {len(value)} entries; max_list_inputs is {most}"
                )
            return tuple([self._source(each, operator, spec, attrs) for each in value])
        except ServiceError as error:
            raise error.within(spec.name) from None

    def _source(
        self, value: Any, operator: Operator, spec: Input, attrs: Mapping[str, Any]
    ) -> Source:
        if type(value) is Tensor:
            return self.add(value.dtype, value.shape, value.data)
        if type(value) is Ref:
            return self.resident(value)
        if type(value) is str or type(value) is Unnamed:
            return value
        return self.value(value, literals.whole_dtype(operator, spec.name, attrs))

    def _dense(self, value: Any, whole: str | None) -> int:
        if isinstance(value, Ref):
            return self.resident(value)
        if isinstance(value, TensorSpec):
            return self.add(value.dtype, value.shape, None)
        if type(value) is float and not whole and abs(value) < _FLOAT32_RANGE:  # without NumPy
            return self.add(BARE, (), _float32(value))
        tensor = value if isinstance(value, Tensor) else literals.read(value, whole)
        bare = isinstance(value, int | float) and tensor.dtype == "float32"
        return self.add(BARE if bare else tensor.dtype, tensor.shape, tensor.data)

    def is_wide(self, value: Any) -> bool:
        """Whether a value has more digits than float32, and a number beside it may need them."""
        if type(value) is Ref:
            value = value.tensor or self._store.find(value.name)
        elif type(value) is Sparse:
            return self.is_wide(value.values)
        elif type(value) is list and value and not isinstance(value[0], list):
            return not {Tensor, TensorSpec, Ref, Sparse}.isdisjoint(map(type, value))
        return getattr(value, "dtype", None) in _BEYOND_FLOAT32

    def _add_unrounded(self, value: Any, may_be_exact: bool) -> None:
        """Follows the last feed, if that rounded `value`, with one that does not. Which of them a
        step reads depends on its other operands, whose dtypes a program does not know yet."""
        if self._keeps_digits and self.feeds[-1][0] in (BARE, "float32"):
            tensor = literals.unrounded(value, may_be_exact)
            self.add(UNROUNDED + tensor.dtype, tensor.shape, tensor.data)

    def _sparse(self, sparse: Sparse, whole: str | None) -> SparseFeeds:
        rows, values = self._dense(sparse.rows, "int64"), self._dense(sparse.values, whole)
        (row_dtype, row_shape), (_, shape) = self.feeds[rows], self.feeds[values]
        if self._missing:
            return SparseFeeds(rows, values, sparse.height)
        if "int" not in row_dtype:
            raise ServiceError("dtype_mismatch", f"rows must be integers, but is {row_dtype}")
        if len(row_shape) != 1 or row_shape != shape[:1]:
            raise ServiceError(
                "shape_mismatch",
                f"rows {list(row_shape)} and values {list(shape)} must be [n] and [n, ...]",
            )
        self._free_rows(rows)
        self._free_rows(values)
        return SparseFeeds(rows, values, sparse.height)

    def _numbers(self, parsed: Any, whole: str | None) -> int:
        if whole:
            tensor = literals.read(list(parsed) if isinstance(parsed, tuple) else parsed, whole)
            return self.add(tensor.dtype, tensor.shape, tensor.data)
        if isinstance(parsed, tuple):
            return self.add("float32", (len(parsed),), struct.pack(f"<{len(parsed)}f", *parsed))
        return self.add("float32", (), _float32(parsed))

    def _free_rows(self, feed: int) -> None:
        dtype, shape = self.feeds[feed]
        self.rows[feed] = shape[0]
        self.feeds[feed] = (dtype, (RAGGED, *shape[1:]))

    def _free_packed_steps(self, step: BoundStep) -> None:
        """Other lengths give a packed x another number of rows, which must not need a new plan."""
        match step.inputs:
            case (("x", (int(x),)), *_) if len(shape := self.shape(x)) == 2 and shape[1]:
                self._free_rows(x)


def _parse_attrs(
    operator: Operator, attrs: Mapping[str, Any]
) -> tuple[dict[str, Hashable], dict[str, Any]]:
    """Those that shape the plan, bar defaults, and the run-time ones, which may be names."""
    fixed, runtime = {}, {}
    for name in sorted(attrs):
        if (attr := operator.public_attr_named.get(name)) is None:
            raise unknown_name("unknown_attribute", "attribute", name, operator.public_attr_named)
        if (value := attrs[name]) is None:
            continue
        if attr.runtime:
            runtime[name] = value if isinstance(value, str) else attributes.parse(attr, value)
        elif (parsed := attributes.parse(attr, value)) != attr.default:
            fixed[name] = parsed
    return fixed, runtime


def _own_names(operator: Operator, outputs: list[str] | None) -> tuple[tuple[str, str], ...] | None:
    if outputs is None or frozenset(outputs) == operator.usual_outputs:
        return None
    return tuple((name, name) for name in sorted(set(outputs)))

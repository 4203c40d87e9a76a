"""Takes a request's values apart, into the buffers that feed a plan and a recipe for that plan.

This runs on every call, so it checks only what the recipe cannot prove.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from kernelserve import _native
from kernelserve.errors import ServiceError, unknown_name
from kernelserve.ir import attributes
from kernelserve.ir.operator import Input, Operator
from kernelserve.messages import Call, ModelRun, ModelShapes, Run
from kernelserve.ops import OPERATORS
from kernelserve.settings import Settings
from kernelserve.state.store import Store, Stored, Variable, not_found
from kernelserve.wire import Ref, Sparse, Tensor, TensorSpec

from . import literals
from .key import BARE, RAGGED, Feed, KeyStep, PlanKey, Source, SparseFeeds, rows_name

Buffer: TypeAlias = _native.Resident | memoryview | bytes | None

_float32 = struct.Struct("<f").pack


class Binding:
    __slots__ = (
        "_attached",
        "_missing",
        "_settings",
        "_store",
        "buffers",
        "feeds",
        "rows",
        "variables",
    )

    def __init__(self, store: Store, settings: Settings) -> None:
        self.feeds: list[Feed] = []
        self.buffers: list[Buffer] = []
        self.rows: dict[int, int] = {}  # of each ragged feed
        self.variables: dict[int, Variable] = {}  # by feed
        self._missing: list[str] = []
        self._attached: dict[str, Stored] = {}
        self._store = store
        self._settings = settings

    def copy(self) -> Binding:
        other = Binding(self._store, self._settings)
        other.feeds, other.buffers = self.feeds.copy(), self.buffers.copy()
        other.rows, other.variables = self.rows.copy(), self.variables.copy()
        other._missing, other._attached = self._missing.copy(), self._attached.copy()
        return other

    def shape(self, feed: int) -> tuple[int, ...]:
        shape = self.feeds[feed][1]
        return (self.rows[feed], *shape[1:]) if feed in self.rows else shape

    def sizes(self) -> dict[str, int]:
        """The values of the names that a plan has for the ragged feeds' rows."""
        return {rows_name(feed): rows for feed, rows in self.rows.items()}

    def add(self, dtype: str, shape: tuple[int, ...], buffer: Buffer) -> int:
        if len(shape) > self._settings.max_rank:
            message = f"has rank {len(shape)}, and max_rank is {self._settings.max_rank}"
            raise ServiceError("too_large", message)
        self.feeds.append((dtype, shape))
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def call(self, call: Call) -> PlanKey:
        operator = find_operator(call.op)
        try:
            step = self.step(operator, call.inputs, call.attrs, _own_names(operator, call.outputs))
        except ServiceError as error:
            raise error.within(call.op) from None
        if operator.batching == "sequences":
            self._free_packed_steps(step)
        self.check_found()
        return PlanKey(tuple(self.feeds), (step,))

    def step(
        self,
        operator: Operator,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any],
        outputs: tuple[tuple[str, str], ...] | None,
    ) -> KeyStep:
        """Everything goes in the declared order, so that the sender's order makes no new plan."""
        for name in inputs:
            if name not in operator.input_named:
                raise unknown_name("unknown_input", "input", name, operator.input_named)
        sources = tuple(
            [
                (name, self._input(spec, value))
                for name, spec in operator.input_named.items()
                if (value := inputs.get(name)) is not None
            ]
        )
        if not attrs:
            return KeyStep(operator.name, sources, (), (), outputs)

        fixed: list[tuple[str, Hashable]] = []
        runtime: list[tuple[str, Source]] = []
        for name in sorted(attrs):
            if (attr := operator.attr_named.get(name)) is None:
                raise unknown_name("unknown_attribute", "attribute", name, operator.attr_named)
            if (value := attrs[name]) is None:
                continue
            if attr.runtime and isinstance(value, str):
                runtime.append((name, value))
            elif attr.runtime:
                runtime.append((name, self._numbers(attributes.parse(attr, value))))
            elif (parsed := attributes.parse(attr, value)) != attr.default:
                fixed.append((name, parsed))
        return KeyStep(operator.name, sources, tuple(fixed), tuple(runtime), outputs)

    def value(self, value: Any, *, indices: bool = False) -> Source:
        if type(value) is Tensor:
            return self.add(value.dtype, value.shape, value.data)
        if type(value) is str:
            return value
        if type(value) is Sparse:
            return self._sparse(value)
        return self._dense(value, indices)

    def check_found(self) -> None:
        """Missing tensors are reported together, so that one retry can bring them all."""
        # Only now, since making room could evict a constant that the same call names later.
        for constant in self._attached.values():
            self._store.keep(constant)
        if self._missing:
            raise not_found(*dict.fromkeys(self._missing))

    def _input(self, spec: Input, value: Any) -> tuple[Source, ...]:
        try:
            if not spec.many:
                return (self.value(value, indices=spec.indices),)
            if not isinstance(value, list) or not value:
                raise ServiceError("invalid_tensor", "must be a list of one tensor or more")
            if len(value) > (most := self._settings.max_list_inputs):
                raise ServiceError(
                    "too_large", f"has {len(value)} entries; max_list_inputs is {most}"
                )
            return tuple(map(self.value, value))
        except ServiceError as error:
            raise error.within(spec.name) from None

    def _dense(self, value: Any, indices: bool) -> int:
        if isinstance(value, Ref):
            return self._resident(value)
        if isinstance(value, TensorSpec):
            return self.add(value.dtype, value.shape, None)
        tensor = value if isinstance(value, Tensor) else literals.read(value, indices=indices)
        bare = isinstance(value, int | float) and tensor.dtype == "float32"
        return self.add(BARE if bare else tensor.dtype, tensor.shape, tensor.data)

    def _resident(self, ref: Ref) -> int:
        stored: Stored | None
        if ref.tensor is not None:
            stored = self._attached[ref.name] = self._store.constant_for(ref.tensor, ref.name)
        elif (stored := self._store.find(ref.name) or self._attached.get(ref.name)) is None:
            self._missing.append(ref.name)
            return self.add("float32", (), None)
        feed = self.add(stored.dtype, stored.shape, stored.resident)
        if isinstance(stored, Variable):
            if ref.epoch not in (None, stored.epoch):
                raise ServiceError(
                    "epoch_mismatch",
                    f"the variable {ref.name!r} is in epoch {stored.epoch}, not {ref.epoch}: it "
                    f"was restored or made anew, and is at version {stored.version}",
                    name=ref.name,
                    **stored.stamp(),
                )
            self.variables[feed] = stored
        return feed

    def _sparse(self, sparse: Sparse) -> SparseFeeds:
        rows, values = self._dense(sparse.rows, True), self._dense(sparse.values, False)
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

    def _numbers(self, parsed: Any) -> int:
        if isinstance(parsed, tuple):
            return self.add("float32", (len(parsed),), struct.pack(f"<{len(parsed)}f", *parsed))
        return self.add("float32", (), _float32(parsed))

    def _free_rows(self, feed: int) -> None:
        dtype, shape = self.feeds[feed]
        self.rows[feed] = shape[0]
        self.feeds[feed] = (dtype, (RAGGED, *shape[1:]))

    def _free_packed_steps(self, step: KeyStep) -> None:
        """Other lengths give a packed x another number of rows, which must not need a new plan."""
        match step.inputs:
            case (("x", (int(x),)), *_) if len(shape := self.shape(x)) == 2 and shape[1]:
                self._free_rows(x)


def is_slow_to_bind(request: Call | Run | ModelRun | ModelShapes) -> bool:
    """Whether it has values that take time by their size: lists to convert, or tensors to hash."""
    if isinstance(request, ModelShapes):
        return False
    steps = request.program.steps if isinstance(request, Run) else []
    groups: list[Mapping[str, Any]] = [request.inputs, *(step.inputs for step in steps)]
    return any(_is_slow(value) for group in groups for value in group.values())


def _is_slow(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and (type(value[0]) in (int, float, bool) or any(map(_is_slow, value)))
    if type(value) is Sparse:
        return _is_slow(value.rows) or _is_slow(value.values)
    return type(value) is Ref and value.tensor is not None


def find_operator(name: str) -> Operator:
    if operator := OPERATORS.get(name):
        return operator
    raise unknown_name("operator_not_found", "operator", name, OPERATORS)


def _own_names(operator: Operator, outputs: list[str] | None) -> tuple[tuple[str, str], ...] | None:
    if outputs is None or frozenset(outputs) == operator.usual_outputs:
        return None
    return tuple((name, name) for name in sorted(set(outputs)))

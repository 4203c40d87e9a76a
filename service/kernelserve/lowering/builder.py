"""Collects the kernels that operators emit, counts their cost, and makes a native plan of them."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.sizes import Size
from kernelserve.wire import ITEM_SIZES

Shape: TypeAlias = tuple[int, ...]

# Work is counted in the floating-point operations of a product. This is one element's worth.
ELEMENT_WORK = 16
ROW_WORK = 2_000  # of starting a loop along a row, however short that is
SCATTERED_ROW_WORK = 10_000  # of reaching a row that may lie anywhere in memory
_ABSENT = -1
_STEP_BYTES = 1024


@dataclass(slots=True, frozen=True)
class Slot:
    """A tensor that will be in `slot` when the plan runs."""

    dtype: str
    shape: Shape
    slot: int
    rows: Size | None = None  # the most that the first dimension is, if that changes with the call
    bare: bool = False  # sent as a bare number, so it follows the other operands' dtype

    @property
    def ragged(self) -> bool:
        return self.rows is not None

    @property
    def height(self) -> Size:
        """The first dimension in any call. `shape` is that of the call that is being planned."""
        return self.shape[0] if self.rows is None else self.rows

    @property
    def elements(self) -> Size:
        """The size in any call."""
        return self.size if self.rows is None else self.rows * math.prod(self.shape[1:])

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_SIZES[self.dtype]

    def view(self, shape: Sequence[int]) -> Slot:
        """The same elements under another shape, which costs nothing."""
        return Slot(self.dtype, tuple(shape), self.slot)

    def __str__(self) -> str:
        return str(list(self.shape))


@dataclass(slots=True, frozen=True)
class SparseSlots:
    rows: Slot
    values: Slot
    height: int

    @property
    def dtype(self) -> str:
        return self.values.dtype

    @property
    def shape(self) -> Shape:
        """Of the dense tensor that the rows are part of."""
        return (self.height, *self.values.shape[1:])

    def __str__(self) -> str:
        return f"{list(self.shape)} (sparse rows with values {self.values})"


class Limits(NamedTuple):
    memory: int
    work: float
    rank: int

    def check(self, memory: int, work: float) -> None:
        if memory > self.memory:
            raise ServiceError(
                "too_large",
                f"this needs {memory:,} bytes of memory, and max_request_bytes is {self.memory:,}",
            )
        if work > self.work:
            raise ServiceError(
                "too_large",
                f"this needs {work:.3g} operations, and max_request_work is {self.work:.3g}",
            )


class Cost(NamedTuple):
    """In terms of the ragged feeds' rows."""

    memory: Size
    work: Size


class _Step(NamedTuple):
    kernel: _native.Kernel
    inputs: list[int]
    outputs: list[int]
    group: int
    scratch_bytes: int


@dataclass(slots=True)
class PlanBuilder:
    limits: Limits
    rows: Mapping[str, int] = field(default_factory=dict)  # in the call that is being planned
    group: int = 0  # the program step that is being lowered
    # For each feed that is written in place, the step that does it and the input's name there.
    updated: dict[int, tuple[int, str]] = field(default_factory=dict)
    # The feeds that an update reads. A variable among them is copied, lest a commit change it.
    copied: list[Slot] = field(default_factory=list)
    constants: dict[bytes, Slot] = field(default_factory=dict)
    _vars: list[Slot] = field(default_factory=list)
    _feed_count: int = 0
    _work: list[Size] = field(default_factory=list)
    _work_so_far: int = 0
    _held: list[Size] = field(default_factory=list)  # bytes that are taken to last the whole run
    _steps: list[_Step] = field(default_factory=list)
    _kernels: dict[Hashable, _native.Kernel] = field(default_factory=dict)

    def feed(
        self, dtype: str, shape: Shape, *, rows: Size | None = None, bare: bool = False
    ) -> Slot:
        """An input of the plan. All of them come before anything else."""
        self._feed_count += 1
        return self._add(Slot(dtype, shape, len(self._vars), rows, bare))

    def is_feed(self, var: Slot) -> bool:
        return var.slot < self._feed_count

    def new(self, dtype: str, shape: Sequence[int], *, rows: Size | None = None) -> Slot:
        """A tensor for a kernel to write. An empty one needs no kernel."""
        shape = self.checked(shape)
        var = self._add(Slot(dtype, shape, len(self._vars), rows))
        if var.nbytes > self.limits.memory:
            raise ServiceError(
                "too_large",
                f"a {dtype} result of shape {var} takes {var.nbytes:,} bytes, "
                f"and max_request_bytes is {self.limits.memory:,}",
            )
        return var

    def checked(self, shape: Sequence[int]) -> Shape:
        if len(shape) > self.limits.rank:
            message = f"a result would have rank {len(shape)}, and max_rank is {self.limits.rank}"
            raise ServiceError("too_large", message)
        if math.prod(filter(None, shape)) >= 1 << 59:
            raise ServiceError("too_large", f"the shape {list(shape)} is too large to address")
        return tuple(shape)

    def number(self, value: float) -> Slot:
        data = struct.pack("<f", value)
        if data not in self.constants:
            self.constants[data] = self._add(Slot("float32", (), len(self._vars)))
        return self.constants[data]

    def emit(
        self,
        build: partial[_native.Kernel],
        inputs: Sequence[Slot | None],
        outputs: Sequence[Slot | None],
        *,
        work: Size = 0,
        scratch_bytes: int = 0,
        held_bytes: Size = 0,
    ) -> None:
        """Adds a step. `work` comes on top of writing the outputs, and the bytes on top of what
        the kernel itself reports."""
        work += sum(var.elements * _writing_work(var.dtype) for var in outputs if var)
        self._work.append(work)
        self._held.append(held_bytes)
        self._work_so_far += sizes.evaluate(work, self.rows)
        self.limits.check(0, self._work_so_far)
        key = (build.func, build.args, tuple(build.keywords.values()))
        kernel = self._kernels.get(key) or self._kernels.setdefault(key, build())
        scratch_bytes += kernel.scratch_bytes
        self._steps.append(
            _Step(kernel, _slots(inputs), _slots(outputs), self.group, scratch_bytes)
        )

    def owned(self, var: Slot) -> Slot:
        """`var` in memory of its own, as a result must be: an input's may change or be reused."""
        if not self.is_feed(var):
            return var
        copy = self._add(Slot(var.dtype, var.shape, len(self._vars), var.rows))
        self.emit(partial(_native.cast, var.dtype, var.dtype), [var], [copy])
        return copy

    def finish(self, outputs: Sequence[Slot], groups: int) -> _native.Executable:
        """The plan, whose inputs are the feeds and then the constants."""
        inputs = [*self._vars[: self._feed_count], *self.constants.values()]
        given = [var.slot for var in inputs]
        made = sorted(set(range(len(self._vars))) - set(given))
        place = {slot: index for index, slot in enumerate(given + made)} | {_ABSENT: _ABSENT}
        return _native.Executable(
            [(-1 if var.ragged else var.nbytes, ITEM_SIZES[var.dtype]) for var in inputs],
            [
                (kernel, [place[slot] for slot in reads], [place[slot] for slot in writes], group)
                for kernel, reads, writes, group, _ in self._steps
            ],
            [place[var.slot] for var in outputs],
            groups,
        )

    def cost(self, outputs: Sequence[Slot]) -> Cost:
        """Ragged tensors are taken to be all alive at once: their peak moves with the call."""
        made = self._vars[self._feed_count :]
        ragged = (var.elements * ITEM_SIZES[var.dtype] for var in made if var.ragged)
        skipped = {var.slot for var in self._vars if var.ragged or self.is_feed(var)}
        peak = self._peak_memory(skipped | {var.slot for var in self.constants.values()}, outputs)
        return Cost(sizes.total([peak, *ragged, *self._held]), sizes.total(self._work))

    @property
    def held_bytes(self) -> int:
        """Roughly what the plan keeps in memory. Primitives that it shares are counted in full."""
        kernels = sum(kernel.held_bytes for kernel in self._kernels.values())
        return kernels + _STEP_BYTES * (len(self._steps) + len(self._vars))

    def _add(self, var: Slot) -> Slot:
        self._vars.append(var)
        return var

    def _peak_memory(self, given: set[int], outputs: Sequence[Slot]) -> int:
        """Walks back through the steps; a slot is alive from its step until its last use."""
        kept = {var.slot for var in outputs}
        for step in self._steps:
            if not step.outputs or step.outputs == [_ABSENT]:  # an update, held until the commit
                kept.update(step.inputs)
        skipped = given | {_ABSENT}
        alive = kept - skipped
        peak = total = sum(self._vars[slot].nbytes for slot in alive)
        for step in reversed(self._steps):
            for slot in {*step.inputs, *step.outputs} - skipped - alive:
                alive.add(slot)
                total += self._vars[slot].nbytes
            peak = max(peak, total + step.scratch_bytes)
            for slot in alive.intersection(step.outputs):
                alive.remove(slot)
                total -= self._vars[slot].nbytes
        return peak


def _writing_work(dtype: str) -> int:
    """Few CPUs convert to 64 bits in vectors."""
    return ELEMENT_WORK * (8 if ITEM_SIZES[dtype] == 8 else 1)


def _slots(variables: Sequence[Slot | None]) -> list[int]:
    return [var.slot if var else _ABSENT for var in variables]

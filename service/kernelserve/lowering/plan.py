"""A graph's kernels for one set of sizes, and what it takes to check and read a call."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

from kernelserve import _native
from kernelserve.ir import sizes
from kernelserve.ir.graph import Value
from kernelserve.ir.schema import Write
from kernelserve.ir.shapes import Shape
from kernelserve.ir.sizes import Size, Symbolic
from kernelserve.messages import Extent

from .cost import Cost, Limits
from .slots import Slots

_STEP_BYTES = 128


class Fold(NamedTuple):
    """How a value comes from constants. A plan keeps only this, and never the value."""

    sources: tuple[Value, ...]  # inputs of the graph
    steps: bytes  # a digest of their types, and of all that is done to them


class Sizing(NamedTuple):
    """A dataflow, and all that it takes to run it at one set of sizes."""

    dataflow: _native.Dataflow
    kernels: list[partial[_native.Kernel]]
    numbers: list[float]  # the last inputs, which the plan supplies itself
    slot_bytes: list[int]  # -1 for a ragged slot
    work: list[Size]  # of each launch
    scratch_bytes: list[int]  # of each launch, on top of its kernel's own
    held_bytes: list[Size]  # which are taken to last the whole run

    def build(
        self, limits: Limits, rows: Mapping[str, int] = {}
    ) -> tuple[_native.Executable, list[bytes], Cost]:
        """Makes the kernels. Also gives the numbers as inputs, and the cost of a run."""
        work = sizes.total(self.work) if rows else sum(self.work)
        # First, since a kernel may not cope with sizes that are far past the limits.
        made = self.slot_bytes[self.dataflow.input_count :]
        limits.check(max(made, default=0), sizes.evaluate(work, rows))
        each_work: list[Any] = self.work
        if rows:  # a launch over ragged rows may be long in some call
            each_work = [math.inf if isinstance(each, Symbolic) else each for each in each_work]
        executable = _native.Executable(
            self.dataflow,
            [build() for build in self.kernels],
            self.slot_bytes,
            each_work,
            self.scratch_bytes,
        )
        memory = sizes.total([int(executable.peak_memory), *self.held_bytes])
        limits.check(sizes.evaluate(memory, rows), 0)
        numbers = [struct.pack("<f", number) for number in self.numbers]
        return executable, numbers, Cost(memory, work)


class Steps(NamedTuple):
    """What a plan knows of the steps that it reports."""

    ops: tuple[str, ...]
    names: tuple[str, ...]  # as an error has them
    shapes: list[list[Shape]]  # of each one's results, in terms of `Plan.dims` and ragged rows
    writes: dict[int, tuple[int, Write]]  # for each feed that is updated, the step that does it
    trained: list[tuple[int, int]]  # the feed and the step of each update that needs moments
    copied: list[int]  # feeds that an update reads, and so copies if they are variables
    has_folds: bool
    fused: frozenset[int] = frozenset()  # the steps whose work another step's kernel does


class Shared(Protocol):
    """What all the plans of one graph keep alive."""

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Plan:
    executable: _native.Executable
    own_inputs: list[bytes | _native.Resident]  # after the feeds: weights, then numbers
    outputs: dict[str, Slots]
    steps: Steps
    dims: Mapping[str, int]
    cost: Cost
    shared: Shared

    @cached_property
    def held_bytes(self) -> int:
        return self.executable.held_bytes + _STEP_BYTES * len(self.steps.ops)

    @cached_property
    def own_weights(self) -> tuple[_native.Resident | None, int, int]:
        """The largest of the weights in `own_inputs`, its bytes or else -1, and those of all."""
        nbytes = {each: each.nbytes for each in self.own_inputs if type(each) is _native.Resident}
        largest = max(nbytes, key=nbytes.__getitem__, default=None)
        return largest, max(nbytes.values(), default=-1), sum(nbytes.values())

    def extents(self, rows: Mapping[str, int]) -> list[Extent]:
        """The most that a call returns, whose ragged feeds have these rows."""
        return [
            Extent(name, slot.dtype, sizes.evaluate(slot.elements, rows))
            for name, output in self.outputs.items()
            for slot in output.parts
        ]

    @cached_property
    def fixed_extents(self) -> list[Extent]:
        return self.extents({})

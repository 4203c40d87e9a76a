"""A graph's kernels for one set of sizes, and what it takes to check and read a call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kernelserve import _native
from kernelserve.ir import sizes
from kernelserve.ir.graph import Value
from kernelserve.ir.schema import Write
from kernelserve.messages import Extent

from .cost import Cost
from .slots import Slot, Slots


class Fold(NamedTuple):
    """How a value comes from constants. A plan keeps only this, and never the value."""

    sources: tuple[Value, ...]  # inputs of the graph
    steps: bytes  # a digest of their types, and of all that is done to them


@dataclass(frozen=True)
class Plan:
    executable: _native.Executable
    numbers: list[bytes | _native.Resident]  # its inputs after the feeds: weights, then numbers
    outputs: dict[str, Slots]
    # For each step that is reported, its operator and how an error names it.
    ops: tuple[str, ...]
    names: tuple[str, ...]
    results: list[list[Slots]]  # of each step, for a profile
    writes: dict[int, tuple[int, Write]]  # for each feed that is updated, the step that does it
    trained: list[tuple[int, int]]  # the feed and the step of each update that needs moments
    copied: list[Slot]  # feeds that an update reads, and so copies if they are variables
    cost: Cost
    held_bytes: int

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

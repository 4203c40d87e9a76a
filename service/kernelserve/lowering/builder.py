"""Collects the kernels that operators emit, counts their cost, and makes an executable of them."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.sizes import Size
from kernelserve.wire import ITEM_SIZES

from .cost import ELEMENT_WORK, Cost, Limits
from .slots import Slot

_ABSENT = -1
_LAUNCH_BYTES = 1024
# Merged calls take launches up to this long, about 100 µs, on a thread each.
_LIGHT_WORK = 1e7


class _Launch(NamedTuple):
    kernel: _native.Kernel
    inputs: list[int]
    outputs: list[int]
    scratch_bytes: int
    step: int
    is_light: bool


class PlanBuilder:
    """`rows` gives the ragged feeds' rows in the call that is being planned."""

    def __init__(self, limits: Limits, rows: Mapping[str, int]) -> None:
        self.numbers: dict[bytes, Slot] = {}
        self._limits = limits
        self._rows = rows
        self._slots: list[Slot] = []  # by index. Those from a part keep the index they had there.
        self._feed_count = 0
        self._launches: list[_Launch] = []
        self._kernels: dict[Hashable, _native.Kernel] = {}
        self._work: list[Size] = []
        self._work_so_far = 0
        self._held: list[Size] = []  # bytes that are taken to last the whole run

    def feed(self, like: Slot) -> Slot:
        """An input. All of them come before anything else."""
        self._feed_count += 1
        index = len(self._slots)
        return self._add(like if like.index == index else like.at(index))

    def is_feed(self, slot: Slot) -> bool:
        return slot.index < self._feed_count

    def new(self, dtype: str, shape: Sequence[int], *, rows: Size | None = None) -> Slot:
        """A tensor for a kernel to write. An empty one needs no kernel."""
        self._limits.check_shape(shape)
        slot = self._add(Slot(dtype, tuple(shape), len(self._slots), rows))
        if slot.nbytes > self._limits.memory:
            raise ServiceError(
                "too_large",
                f"a {dtype} result of shape {slot} takes {slot.nbytes:,} bytes, "
                f"and max_request_bytes is {self._limits.memory:,}",
            )
        return slot

    def number(self, value: float) -> Slot:
        """A float32 input that the plan supplies itself."""
        return self._number(struct.pack("<f", value))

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
        """Launches a kernel. `work` comes on top of writing the outputs, and the bytes on top of
        what the kernel itself reports."""
        work += sum(slot.elements * _writing_work(slot.dtype) for slot in outputs if slot)
        self._count([work], sizes.evaluate(work, self._rows), [held_bytes])
        key = (build.func, build.args, tuple(build.keywords.values()))
        kernel = self._kernels.get(key) or self._kernels.setdefault(key, build())
        scratch_bytes += kernel.scratch_bytes
        step = self._launches[-1].step if self._launches else 0
        is_light = isinstance(work, int) and work <= _LIGHT_WORK
        self._launches.append(
            _Launch(kernel, _indices(inputs), _indices(outputs), scratch_bytes, step, is_light)
        )

    def owned(self, slot: Slot) -> Slot:
        """`slot` in memory of its own, as a result must be: an input's may change or be reused."""
        if not self.is_feed(slot):
            return slot
        copy = self._add(Slot(slot.dtype, slot.shape, len(self._slots), slot.rows))
        self.emit(partial(_native.cast, slot.dtype, slot.dtype), [slot], [copy])
        return copy

    def part(self) -> PlanBuilder:
        """A builder for one node, whose kernels can then be included any number of times."""
        part = PlanBuilder(self._limits, self._rows)
        part._kernels = self._kernels
        return part

    def include(self, part: PlanBuilder, feeds: Sequence[Slot], step: int) -> list[int]:
        """Launches the part's kernels on `feeds`. Returns the index here of each slot there."""
        self._count(part._work, part._work_so_far, part._held)
        numbers = {slot.index: data for data, slot in part.numbers.items()}
        place = [slot.index for slot in feeds]
        for slot in part._slots[len(feeds) :]:
            if slot.index in numbers:
                place.append(self._number(numbers[slot.index]).index)
            else:
                place.append(len(self._slots))
                self._slots.append(slot)
        place.append(_ABSENT)  # which is where an index of -1 leads
        for kernel, reads, writes, scratch_bytes, _, is_light in part._launches:
            reads, writes = [place[each] for each in reads], [place[each] for each in writes]
            self._launches.append(_Launch(kernel, reads, writes, scratch_bytes, step, is_light))
        return place

    def cost(self, outputs: Sequence[Slot]) -> Cost:
        """Ragged tensors are taken to be all alive at once: their peak moves with the call."""
        given, ragged, fixed = set(self._given()), [], [0] * (len(self._slots) + 1)
        for index, slot in enumerate(self._slots):
            if index in given:
                continue
            if slot.ragged:
                ragged.append(slot.elements * ITEM_SIZES[slot.dtype])
            else:
                fixed[index] = slot.nbytes
        memory = sizes.total([self._peak_memory(fixed, outputs), *ragged, *self._held])
        cost = Cost(memory, sizes.total(self._work))
        self._limits.check(*(sizes.evaluate(each, self._rows) for each in cost))
        return cost

    def finish(
        self,
        outputs: Sequence[Slot],
        steps: int,
        folds: Mapping[int, tuple[list[int], bytes]],
    ) -> _native.Executable:
        """Its inputs are the feeds and then the numbers. `folds` gives, for the index of each
        folded slot, the feeds that it comes from and the digest of how."""
        given = self._given()
        made = sorted(set(range(len(self._slots))) - set(given))
        place = {index: new for new, index in enumerate(given + made)} | {_ABSENT: _ABSENT}
        inputs = (self._slots[index] for index in given)
        return _native.Executable(
            [(-1 if slot.ragged else slot.nbytes, ITEM_SIZES[slot.dtype]) for slot in inputs],
            [
                (kernel, [place[at] for at in reads], [place[at] for at in writes], step, is_light)
                for kernel, reads, writes, _, step, is_light in self._launches
            ],
            [place[slot.index] for slot in outputs],
            steps,
            [(place[index], sources, digest) for index, (sources, digest) in folds.items()],
        )

    @property
    def held_bytes(self) -> int:
        """Roughly what the plan keeps in memory. Primitives that it shares are counted in full."""
        kernels = sum(kernel.held_bytes for kernel in self._kernels.values())
        return kernels + _LAUNCH_BYTES * (len(self._launches) + len(self._slots))

    def _add(self, slot: Slot) -> Slot:
        self._slots.append(slot)
        return slot

    def _number(self, data: bytes) -> Slot:
        if data not in self.numbers:
            self.numbers[data] = self._add(Slot("float32", (), len(self._slots)))
        return self.numbers[data]

    def _count(self, work: Sequence[Size], work_now: int, held: Sequence[Size]) -> None:
        self._work += work
        self._held += held
        self._work_so_far += work_now
        self._limits.check(0, self._work_so_far)

    def _given(self) -> list[int]:
        return [*range(self._feed_count), *(slot.index for slot in self.numbers.values())]

    def _peak_memory(self, nbytes: Sequence[int], outputs: Sequence[Slot]) -> int:
        """Walks back through the launches; a slot is alive from its own until its last use.

        `nbytes` has an entry for each slot, and a last one of 0 for those that are absent.
        """
        alive = {slot.index for slot in outputs}
        for launch in self._launches:
            if launch.outputs == [_ABSENT]:  # an update, whose inputs are held until the commit
                alive.update(launch.inputs)
        peak = total = sum(nbytes[index] for index in alive)
        for launch in reversed(self._launches):
            for index in {*launch.inputs, *launch.outputs} - alive:
                alive.add(index)
                total += nbytes[index]
            peak = max(peak, total + launch.scratch_bytes)
            for index in alive.intersection(launch.outputs):
                alive.remove(index)
                total -= nbytes[index]
        return peak


def _writing_work(dtype: str) -> int:
    """Few CPUs convert to 64 bits in vectors."""
    return ELEMENT_WORK * (8 if ITEM_SIZES[dtype] == 8 else 1)


def _indices(slots: Sequence[Slot | None]) -> list[int]:
    return [slot.index if slot else _ABSENT for slot in slots]

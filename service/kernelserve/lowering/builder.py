"""Collects the kernels that operators emit, with their slots and their cost."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.sizes import Size
from kernelserve.wire import ITEM_SIZES

from .cost import ELEMENT_WORK, Limits
from .plan import Sizing
from .slots import Slot
from .tracing import identity, value_of

_ABSENT = -1


class _Launch(NamedTuple):
    kernel: int
    inputs: list[int]
    outputs: list[int]
    step: int
    work: Size
    scratch_bytes: int


class PlanBuilder:
    """`rows` gives the ragged feeds' rows in the call that is being planned. If `is_traced`, sizes
    may be traced ones."""

    def __init__(self, limits: Limits, rows: Mapping[str, int], *, is_traced: bool = False) -> None:
        self._limits = limits
        self._rows = rows
        self._is_traced = is_traced
        self._slots: list[Slot] = []  # by index. Those from a part keep the index they had there.
        self._feed_count = 0
        self._numbers: dict[Hashable, tuple[float, Slot]] = {}
        self._launches: list[_Launch] = []
        # Each distinct kernel's place among the plan's, and the call that makes it.
        self._kernels: dict[Hashable, tuple[int, partial[_native.Kernel]]] = {}
        self._work_so_far = 0
        self._held: list[Size] = []  # bytes that are taken to last the whole run

    def key(self, value: Hashable) -> Hashable:
        """For a dictionary, since hashing a traced size would pin it."""
        return identity(value) if self._is_traced else value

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
        if value_of(slot.nbytes) > self._limits.memory:
            raise ServiceError(
                "too_large",
                f"a {dtype} result of shape {slot} takes {slot.nbytes:,} bytes, "
                f"and max_request_bytes is {self._limits.memory:,}",
            )
        return slot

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
        self._count(value_of(sizes.evaluate(work, self._rows)), [held_bytes] if held_bytes else [])
        key = self.key((build.func, build.args, tuple(build.keywords.values())))
        kernel, _ = self._kernels.setdefault(key, (len(self._kernels), build))
        step = self._launches[-1].step if self._launches else 0
        self._launches.append(
            _Launch(kernel, _indices(inputs), _indices(outputs), step, work, scratch_bytes)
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
        part = PlanBuilder(self._limits, self._rows, is_traced=self._is_traced)
        part._kernels = self._kernels
        return part

    def include(self, part: PlanBuilder, feeds: Sequence[Slot], step: int) -> list[int]:
        """Launches the part's kernels on `feeds`. Returns the index here of each slot there."""
        self._count(part._work_so_far, part._held)
        numbers = {slot.index: number for number, slot in part._numbers.values()}
        place = [slot.index for slot in feeds]
        for slot in part._slots[len(feeds) :]:
            if slot.index in numbers:
                place.append(self.number(numbers[slot.index]).index)
            else:
                place.append(len(self._slots))
                self._slots.append(slot)
        place.append(_ABSENT)  # which is where an index of -1 leads
        for kernel, reads, writes, _, work, scratch_bytes in part._launches:
            reads, writes = [place[each] for each in reads], [place[each] for each in writes]
            self._launches.append(_Launch(kernel, reads, writes, step, work, scratch_bytes))
        return place

    def finish(
        self,
        outputs: Sequence[Slot],
        steps: int = 1,
        folds: Mapping[int, tuple[list[int], bytes]] = {},
    ) -> Sizing:
        """The inputs are the feeds and then the numbers. `folds` gives, for the index of each
        folded slot, the feeds that it comes from and the digest of how."""
        given = [*range(self._feed_count), *(slot.index for _, slot in self._numbers.values())]
        order = given + sorted(set(range(len(self._slots))) - set(given))
        place = {index: new for new, index in enumerate(order)} | {_ABSENT: _ABSENT}
        slots = [self._slots[index] for index in order]
        dataflow = _native.Dataflow(
            [ITEM_SIZES[slot.dtype] for slot in slots[: len(given)]],
            [
                (kernel, [place[at] for at in reads], [place[at] for at in writes], step)
                for kernel, reads, writes, step, _, _ in self._launches
            ],
            [place[slot.index] for slot in outputs],
            steps,
            [(place[index], sources, digest) for index, (sources, digest) in folds.items()],
        )
        # Ragged tensors are taken to be all alive at once: their peak moves with the call.
        ragged = (s.elements * ITEM_SIZES[s.dtype] for s in slots[len(given) :] if s.ragged)
        return Sizing(
            dataflow,
            kernels=[build for _, build in self._kernels.values()],
            numbers=[number for number, _ in self._numbers.values()],
            slot_bytes=[-1 if slot.ragged else slot.nbytes for slot in slots],
            work=[launch.work for launch in self._launches],
            scratch_bytes=[launch.scratch_bytes for launch in self._launches],
            held_bytes=[*ragged, *self._held],
        )

    def _add(self, slot: Slot) -> Slot:
        self._slots.append(slot)
        return slot

    def number(self, number: float) -> Slot:
        """A float32 input that the plan supplies itself."""
        key = repr(number) if isinstance(number, float) else self.key(number)  # -0.0 is not 0.0
        if key not in self._numbers:
            self._numbers[key] = number, self._add(Slot("float32", (), len(self._slots)))
        return self._numbers[key][1]

    def _count(self, work_now: int, held: Sequence[Size]) -> None:
        self._held += held
        self._work_so_far += work_now
        self._limits.check(0, self._work_so_far)


def _writing_work(dtype: str) -> int:
    """Few CPUs convert to 64 bits in vectors."""
    return ELEMENT_WORK * (8 if ITEM_SIZES[dtype] == 8 else 1)


def _indices(slots: Sequence[Slot | None]) -> list[int]:
    return [slot.index if slot else _ABSENT for slot in slots]

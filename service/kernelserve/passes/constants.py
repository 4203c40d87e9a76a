"""The tensors that a model's graph holds, and those that are computed from them as it loads."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

from numpy.typing import NDArray

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.planner import Prepared, Sizes, build_plan
from kernelserve.lowering.slots import Slot
from kernelserve.wire import ITEM_SIZES, Tensor, from_array

_MOST_COMPARED_BYTES = 256  # smaller constants are the same if their contents are
_serials = itertools.count()


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Value):
    origin: Hashable  # equal only for equal tensors


@dataclass(frozen=True, eq=False, kw_only=True)
class Held(Constant):
    resident: _native.Resident


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Deferred(Constant):
    """An output of a node that reads only constants. Rules can still see how it is made."""

    node: Node
    role: str


def constant(name: str, data: Tensor | NDArray[Any], origin: Hashable = None) -> Value:
    """A value with its own, resident copy of the data. Its packs last as long as it does."""
    tensor = data if isinstance(data, Tensor) else from_array(data)
    resident = _native.Resident(tensor.data, False)
    resident.pin()
    if tensor.data.nbytes <= _MOST_COMPARED_BYTES:
        origin = origin or (tensor.dtype, tensor.shape, tensor.data.tobytes())
    held = replace(tensor, data=memoryview(resident))
    type = TensorType(tensor.dtype, tensor.shape)
    return Held(name, type, held, origin=origin or next(_serials), resident=resident)


def resident_of(value: Value) -> _native.Resident:
    assert isinstance(value, Held)
    return value.resident


def is_released(value: Value) -> bool:
    """Whether only a pack of it is left."""
    return isinstance(value, Held) and value.resident.is_released


def deferred(node: Node) -> dict[str, Deferred]:
    """The outputs of a node whose inputs are constants and whose sizes are known."""
    origins = [
        (role, [value.origin for value in values if isinstance(value, Constant)])
        for role, values in node.inputs.items()
    ]
    digest = hashlib.sha256(repr((node.operator.name, origins, node.attrs)).encode()).digest()
    return {
        role: Deferred(value.name, value.type, origin=(digest, role), node=node, role=role)
        for role, value in node.outputs.items()
    }


class Evaluator:
    """Runs nodes on our own kernels. All of a model's graphs share one, and so share the results
    that any of them still holds."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.packed: dict[Hashable, Hashable] = {}  # by origin, how each released value is read
        self._results = WeakValueDictionary[Hashable, Value]()

    def run(self, node: Node) -> Mapping[str, Value]:
        """The outputs, as constants, of a node whose inputs are constants and sizes known."""
        outputs = deferred(node)
        held = self.evaluate(outputs.values())
        return {role: held[value] for role, value in outputs.items()}

    def evaluate(
        self, wanted: Iterable[Deferred], readings: Mapping[Value, Hashable] = {}
    ) -> dict[Value, Value]:
        """`readings` names the values that are read only through a pack, and how."""
        wanted = list(wanted)
        done, order = self._schedule(wanted, readings)
        uses = Counter([*wanted, *(each for value in order for each in value.node.reads())])
        latest: tuple[Node | None, Mapping[str, Value]] = None, {}
        for value in order:
            if value.node is not latest[0]:
                latest = value.node, self._compute(value.node, done)
            done[value] = self._results[value.origin] = latest[1][value.role]
            for each in value.node.reads():
                uses[each] -= 1
                if not uses[each]:
                    done.pop(each, None)
        return done

    @property
    def nbytes(self) -> int:
        """Of the results that are still held, or of the packs that replace them."""
        tensors = (each.constant for each in self._results.values() if each.constant)
        return sum(math.prod(each.shape) * ITEM_SIZES[each.dtype] for each in tensors)

    def made(self, value: Held) -> bool:
        return self._results.get(value.origin) is value

    def _schedule(
        self, wanted: list[Deferred], readings: Mapping[Value, Hashable]
    ) -> tuple[dict[Value, Value], list[Deferred]]:
        """The values that are at hand, and those to compute, each after what it reads."""
        at_hand: dict[Value, Value] = {}
        order: dict[Deferred, None] = {}
        pending = [(value, readings.get(value), False) for value in reversed(wanted)]
        while pending:
            value, reading, is_ready = pending.pop()
            found = self._results.get(value.origin)
            if is_ready or value in order:
                order[value] = None
            elif found and (not is_released(found) or reading == self.packed[value.origin]):
                at_hand[value] = found
            else:
                reads = (each for each in value.node.reads() if isinstance(each, Deferred))
                pending += [(value, None, True), *((each, None, False) for each in reads)]
        return at_hand, list(order)

    def _compute(self, node: Node, done: Mapping[Value, Value]) -> dict[str, Value]:
        inputs = {value: (feed,) for feed, value in enumerate(dict.fromkeys(node.reads()))}
        tensors = [each for value in inputs if (each := done.get(value, value).constant)]
        feeds = [Slot(each.dtype, each.shape, feed) for feed, each in enumerate(tensors)]
        graph = Graph({**inputs}, [replace(node, step=0)], dict(node.outputs))
        plan = build_plan(Prepared(graph, graph, {}, node.name), Sizes(feeds, {}, {}), self.limits)
        try:
            buffers, *_ = plan.executable.run([*(t.data for t in tensors), *plan.numbers], None)
        except _native.StepFailed as failure:
            raise ServiceError("invalid_value", failure.args[1]).within(node.name) from None
        outputs = deferred(node)
        return {
            role: constant(
                outputs[role].name, Tensor(slot.dtype, slot.shape, data), outputs[role].origin
            )
            for (role, slot), data in zip(plan.outputs.items(), buffers, strict=True)
        }

"""The tensors that a model's graph holds, and those that are computed from them as it loads."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast
from weakref import WeakValueDictionary

from numpy.typing import NDArray

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.interruption import check_interrupted
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.shapes import Concrete
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.lowering import Compiled
from kernelserve.lowering.planner import Planner
from kernelserve.wire import ITEM_SIZES, Tensor, from_array

from .footprint import Footprint

_MOST_COMPARED_BYTES = 256  # smaller constants are the same if their contents are
_LEAST_ADOPTED_BYTES = 2 << 20  # a smaller result may lie in a block of four times its size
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


def constant(
    name: str,
    data: Tensor | NDArray[Any],
    origin: Hashable = None,
    footprint: Footprint | None = None,
    *,
    adopt: bool = False,
) -> Value:
    """A value with its own, resident copy of the data, which counts in `footprint` with its packs.
    With `adopt`, the data is a whole native block that nothing else writes, and is not copied."""
    tensor = data if isinstance(data, Tensor) else from_array(data)
    resident = (
        _native.Resident.adopt(tensor.data) if adopt else _native.Resident(tensor.data, False)
    )
    resident.pin(footprint.holdings if footprint else _native.Holdings())
    if tensor.data.nbytes <= _MOST_COMPARED_BYTES:
        origin = origin or (tensor.dtype, tensor.shape, tensor.data.tobytes())
    held = replace(tensor, data=memoryview(resident))
    type = TensorType(tensor.dtype, tensor.shape)
    return Held(name, type, held, origin=origin or next(_serials), resident=resident)


def bytes_of(value: Value) -> int:
    """The value's sizes must not be symbolic."""
    return math.prod(cast(Concrete, value.shape)) * ITEM_SIZES[value.dtype]


def resident_of(value: Value) -> _native.Resident:
    assert isinstance(value, Held)
    return value.resident


def is_released(value: Value) -> bool:
    """Whether the value is a weight of which only a pack is left."""
    return isinstance(value, Held) and value.resident.is_released


def origin_of(node: Node, role: str, origins: Mapping[Value, object]) -> bytes:
    """A digest of how one of the node's outputs is computed, given that of each of its inputs."""
    inputs = [(name, [origins[value] for value in values]) for name, values in node.inputs.items()]
    steps = node.operator.name, role, inputs, sorted(node.attrs.items())
    return hashlib.sha256(repr(steps).encode()).digest()


def deferred(node: Node) -> dict[str, Deferred]:
    """The outputs of a node whose inputs are constants and whose sizes are known."""
    origins = {value: cast(Constant, value).origin for value in node.reads()}
    return {
        role: Deferred(v.name, v.type, origin=origin_of(node, role, origins), node=node, role=role)
        for role, v in node.outputs.items()
    }


class Evaluator:
    """Runs nodes on our own kernels. All of a model's graphs share one, and so share the results
    that any of them still holds.

    With `keeps_all`, it holds every result itself, up to the memory limit. That is for a caller who
    asks for many values along one chain, which would otherwise be computed again for each.
    """

    def __init__(
        self, limits: Limits, footprint: Footprint | None = None, *, keeps_all: bool = False
    ) -> None:
        self.limits = limits
        self.footprint = footprint or Footprint()
        self.packed: dict[Hashable, Hashable] = {}  # by origin, how each released value is read
        self._results = WeakValueDictionary[Hashable, Value]()
        self._kept: list[Value] | None = [] if keeps_all else None
        self._kept_bytes = 0

    def evaluate(
        self, wanted: Iterable[Deferred], readings: Mapping[Value, Hashable] = {}
    ) -> dict[Value, Value]:
        """`readings` names the values that are read only through a pack, and how."""
        wanted = list(wanted)
        done, order = self._schedule(wanted, readings)
        # All at once, so that what can never fit is refused before any of it is computed.
        self.footprint.expect(sum(map(bytes_of, set(wanted) - done.keys())))
        uses = Counter([*wanted, *(each for value in order for each in value.node.reads())])
        latest: tuple[Node | None, Mapping[str, Value]] = None, {}
        for value in order:
            check_interrupted()
            if self._kept is not None:
                self._kept_bytes += bytes_of(value)
                self.limits.check(self._kept_bytes, 0)
            if value.node is not latest[0]:
                latest = value.node, self._compute(value.node, done)
            done[value] = self._results[value.origin] = latest[1][value.role]
            if self._kept is not None:
                self._kept.append(done[value])
            for each in value.node.reads():
                uses[each] -= 1
                if not uses[each]:
                    done.pop(each, None)
        return done

    def made(self, value: Value) -> bool:
        return isinstance(value, Held) and self._results.get(value.origin) is value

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
        graph = Graph({**inputs}, [replace(node, step=0)], dict(node.outputs))
        feeds = [TensorType(each.dtype, each.shape) for each in tensors]
        planner = Planner(Compiled(graph, graph, {}, feeds, (), node.name), ())
        plan = planner.plan({}, {}, self.limits)
        self.footprint.expect(sum(map(bytes_of, node.outputs.values())))
        try:
            buffers, *_ = plan.executable.run([*(t.data for t in tensors), *plan.own_inputs], None)
        except _native.StepFailed as failure:
            raise ServiceError("invalid_value", failure.args[1]).within(node.name) from None
        results = {}
        for (role, value), data in zip(deferred(node).items(), buffers, strict=True):
            tensor = Tensor(plan.outputs[role].dtype, plan.outputs[role].shape, data)
            adopt = data.nbytes >= _LEAST_ADOPTED_BYTES
            results[role] = constant(value.name, tensor, value.origin, self.footprint, adopt=adopt)
        return results

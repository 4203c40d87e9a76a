"""The tensors that a model's graph holds, and those that are computed from them as it loads."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.planner import Prepared, Sizes, build_plan
from kernelserve.lowering.slots import Slot
from kernelserve.wire import Tensor, from_array


def constant(name: str, data: Tensor | NDArray[Any]) -> Value:
    """A value with its own, resident copy of the data."""
    tensor = data if isinstance(data, Tensor) else from_array(data)
    held = memoryview(_native.Resident(tensor.data, False))
    return Value(name, TensorType(tensor.dtype, tensor.shape), replace(tensor, data=held))


def resident_of(value: Value) -> _native.Resident:
    assert value.constant and isinstance(value.constant.data.obj, _native.Resident)
    return value.constant.data.obj


class Evaluator:
    """Runs nodes on our own kernels. All of a model's graphs share one, and so its results."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._results: dict[Hashable, Mapping[str, Value]] = {}

    def run(self, node: Node) -> Mapping[str, Value]:
        """The outputs, as constants, of a node whose inputs are constants and sizes known."""
        key = (node.operator, *node.inputs.items(), *node.attrs.items(), *node.outputs)
        if key not in self._results:
            self._results[key] = self._compute(replace(node, step=0))
        return self._results[key]

    def _compute(self, node: Node) -> dict[str, Value]:
        sources = enumerate(dict.fromkeys(node.reads()))
        inputs: dict[Value, tuple[int, ...]] = {value: (feed,) for feed, value in sources}
        tensors = [value.constant for value in inputs if value.constant]
        feeds = [Slot(each.dtype, each.shape, feed) for feed, each in enumerate(tensors)]
        graph = Graph(inputs, [node], dict(node.outputs))
        plan = build_plan(Prepared(graph, graph, {}, node.name), Sizes(feeds, {}, {}), self._limits)
        try:
            buffers = plan.executable.run([*(each.data for each in tensors), *plan.numbers], None)[
                0
            ]
        except _native.StepFailed as failure:
            raise ServiceError("invalid_value", failure.args[1]).within(node.name) from None
        return {
            role: constant(node.outputs[role].name, Tensor(slot.dtype, slot.shape, data))
            for (role, slot), data in zip(plan.outputs.items(), buffers, strict=True)
        }

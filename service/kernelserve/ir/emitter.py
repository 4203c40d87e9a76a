"""Adds nodes to a graph by their operators' names, for gradient rules and rewrite rules."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kernelserve.errors import ServiceError
from kernelserve.wire import FLOAT_DTYPES

from . import shapes, sizes
from .formula import Formula, Operand, encode, plain
from .graph import Graph, Value
from .operator import Operator
from .shapes import Shape
from .types import SparseType


@dataclass(eq=False)
class Emitter:
    """Adds nodes to a graph, all under one name. With `in_float64`, every float that they give is
    float64, whichever dtype is asked for."""

    graph: Graph
    operators: Mapping[str, Operator]
    name: str
    in_float64: bool = False
    step: int | None = None  # without one, a node's step is its place in the graph

    def call(self, operator: str, outputs: Collection[str], /, **given: Any) -> Mapping[str, Value]:
        """Takes inputs and attributes alike by name, and leaves out those that are None."""
        inputs, attrs, declared = {}, {}, self.operators[operator]
        for name, each in given.items():
            if isinstance(each, Value | Formula | list):
                inputs[name] = tuple(map(self.value, each if isinstance(each, list) else [each]))
            elif each is not None and each != declared.attr_named[name].default:
                attrs[name] = each
                if declared.attr_named[name].kind == "dims":
                    _check_known(each)
        names = {role: f"%{operator}{len(self.graph.nodes)}.{role}" for role in outputs}
        add = partial(self.graph.add, declared, inputs, names=names, name=self.name, step=self.step)
        results = add(attrs).outputs
        if self.in_float64 and any(each.dtype in FLOAT_DTYPES for each in results.values()):
            self.graph.nodes.pop()
            results = add({**attrs, "out_dtype": "float64"}).outputs
        return results

    def add(self, operator: str, /, **given: Any) -> Value:
        return self.call(operator, ["out"], **given)["out"]

    def value(self, operand: Operand, dtype: str | None = None) -> Value:
        """Computes a formula in one pass. It is stored as float32 unless `dtype` is given."""
        if self.in_float64 and dtype in FLOAT_DTYPES:
            dtype = "float64"
        if isinstance(operand := plain(operand), Value):
            if dtype in (None, operand.dtype):
                return operand
            if isinstance(operand.type, SparseType):
                return self.add("sum", xs=[operand], out_dtype=dtype)
            return self.add("cast", x=operand, out_dtype=dtype)
        xs, code = encode(operand)
        return self.add("formula", xs=xs, code=code, out_dtype=dtype or "float32")

    def full(self, number: float, shape: Shape, dtype: str) -> Value:
        return self.broadcast(self.value(number, dtype), shape)

    def positions(self, shape: Shape) -> Value:
        """Each element's number, as int64."""
        start, step = self.value(0, "int64"), self.value(1, "int64")
        numbers = self.add("range", start=start, step=step, count=(sizes.product(shape),))
        return self.reshape(numbers, shape)

    def count(self, size: sizes.Size) -> Operand:
        """A size as a number to compute with."""
        return size if isinstance(size, int) else self.add("sizes", values=(size,), shape=())

    def reshape(self, x: Operand, shape: Sequence[sizes.Size]) -> Value:
        return self._shaped("reshape", self.value(x), tuple(shape))

    def broadcast(self, x: Operand, shape: Sequence[sizes.Size]) -> Value:
        return self._shaped("broadcast_to", self.value(x), tuple(shape))

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        is_same = list(axes) == sorted(axes)
        return x if is_same else self.add("transpose", x=x, axes=tuple(axes), out_dtype=x.dtype)

    def total(self, x: Operand, axes: Collection[int]) -> Value:
        """The float32 sum over these axes, which stay as 1."""
        x = self.value(x)
        return self.add("reduce_sum", x=x, axis=tuple(axes), keepdims=True, out_dtype="float32")

    def sum_to(self, x: Operand, shape: Shape, dtype: str = "float32") -> Value:
        """Undoes a broadcast from `shape`. Which axes that sums may depend on the call's sizes."""
        if shapes.broadcast_all(each.shape for each in encode(x)[0]) == shape:
            return self.value(x, dtype)
        return self.add("sum_to", x=self.value(x), shape=shape, out_dtype=dtype)

    def _shaped(self, operator: str, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.add(operator, x=x, shape=shape, out_dtype=x.dtype)


def _check_known(shape: Shape) -> None:
    """A graph that cannot be built for symbolic sizes is built again with its call's real ones."""
    if not all(map(sizes.can_evaluate, shape)):
        raise ServiceError("shape_mismatch", f"the sizes {list(shape)} cannot be worked out")

"""What an operator's `vjp` is given: one node, its results' gradients, and a graph to add to."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from kernelserve.errors import ServiceError
from kernelserve.wire import FLOAT_DTYPES

from . import shapes, sizes
from .arguments import AnyArguments, Arguments
from .graph import Graph, Node, Value
from .operator import Operator
from .shapes import Shape
from .terms import Operand, Term, compiled, plain
from .types import SparseType

# By input, and for a list input one for each entry. A gradient may have any dtype, and the shape
# that its input was broadcast to. None is zero. An input that is left out has no gradient.
Gradients: TypeAlias = Mapping[str, "Term | Value | Sequence[Term | Value | None] | None"]


class NoGradient(Exception):
    """Carries what has none, as in "the reduction max"."""


class Emitter:
    """Adds nodes to a graph, all under one name."""

    def __init__(self, graph: Graph, operators: Mapping[str, Operator], name: str) -> None:
        self.graph = graph
        self._operators = operators
        self._name = name

    def call(self, operator: str, outputs: Collection[str], /, **given: Any) -> Mapping[str, Value]:
        """Takes inputs and attributes alike by name, and leaves out those that are None."""
        inputs, attrs, declared = {}, {}, self._operators[operator]
        for name, each in given.items():
            if isinstance(each, Value | Term | list):
                inputs[name] = tuple(map(self.value, each if isinstance(each, list) else [each]))
            elif each is not None and each != declared.attr_named[name].default:
                attrs[name] = each
                if declared.attr_named[name].kind == "dims":
                    _check_known(each)
        names = {role: f"%{operator}{len(self.graph.nodes)}.{role}" for role in outputs}
        return self.graph.add(declared, inputs, attrs, names, self._name).outputs

    def add(self, operator: str, /, **given: Any) -> Value:
        return self.call(operator, ["out"], **given)["out"]

    def value(self, operand: Operand, dtype: str | None = None) -> Value:
        """A term is computed in one pass, and stored as float32 unless `dtype` says otherwise."""
        if isinstance(operand := plain(operand), Value):
            if dtype in (None, operand.dtype):
                return operand
            if isinstance(operand.type, SparseType):
                return self.add("sum", xs=[operand], out_dtype=dtype)
            return self.add("cast", x=operand, out_dtype=dtype)
        xs, code = compiled(operand)
        return self.add("formula", xs=list(xs), code=code, out_dtype=dtype or "float32")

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
        stretched: Shape = ()
        for each in compiled(x)[0]:
            stretched = shapes.broadcast(stretched, each.shape) or ()
        if stretched == shape:
            return self.value(x, dtype)
        return self.add("sum_to", x=self.value(x), shape=shape, out_dtype=dtype)

    def _shaped(self, operator: str, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.add(operator, x=x, shape=shape, out_dtype=x.dtype)


class Backward(Emitter):
    """`grads` has the outputs that the loss depends on, and `wanted` the inputs' values that need
    a gradient, with its dtype. A rule may give others too: what nothing needs is pruned.

    Without `has_forward`, as in a `_grad` operator, the node runs only if the rule reads a result.
    """

    def __init__(
        self,
        graph: Graph,
        operators: Mapping[str, Operator],
        node: Node,
        grads: Mapping[str, Value],
        wanted: Mapping[Value, str],
        *,
        has_forward: bool = True,
    ) -> None:
        super().__init__(graph, operators, f"gradient of {node.name}")
        self.node = node
        self.grads = grads
        self.has_forward = has_forward
        self.forward = [node]  # what is to run in the node's place
        self._wanted = wanted
        self._first = len(graph.nodes)

    def __getitem__(self, role: str) -> Value:
        return self.node[role]

    def get(self, role: str) -> Value | None:
        return self.node.get(role)

    def attr(self, name: str) -> Any:
        return self.node.attr(name)

    @property
    def out(self) -> Value:
        return self.node.out

    @property
    def known_out(self) -> Value | None:
        """The result, if it costs nothing and is not rounded to integers."""
        return self.out if self.has_forward and self.out.dtype in FLOAT_DTYPES else None

    @property
    def grad(self) -> Value:
        return self.grads["out"]

    @property
    def arguments(self) -> dict[str, Any]:
        """The node's inputs and attributes, as `add` and `call` take them."""
        return {**{role: list(each) for role, each in self.node.inputs.items()}, **self.node.attrs}

    @property
    def types(self) -> AnyArguments:
        """The node as its `infer` saw it."""
        types = {role: [each.type for each in values] for role, values in self.node.inputs.items()}
        return Arguments(self.node.operator, types, self.node.attrs, self.node.outputs)

    def wants(self, role: str) -> bool:
        return any(map(self.varies, self.node.inputs.get(role, ())))

    def varies(self, value: Value) -> bool:
        return value in self._wanted

    def dtype(self, role: str) -> str:
        """That an input's gradient will get. A rule that gives it at once saves a cast."""
        return self._wanted.get(self[role], "float32")

    def output(self, role: str) -> Value:
        """A forward result, which the node now computes even if the program did not ask for it."""
        if role not in self.node.outputs:
            node = self.node
            extra = Graph().add(node.operator, node.inputs, node.attrs, {role: role}, node.name)
            self.node = replace(node, outputs={**node.outputs, **extra.outputs})
            self.forward = [self.node]
        return self.node.outputs[role]

    def replace_forward(self, **results: Operand) -> None:
        """Makes the nodes added so far, which must read no gradient, run in the node's place. So a
        fused node can keep what lies between its parts. `results` has each of its outputs."""
        for role, value in self.node.outputs.items():
            self.add("cast", x=self.value(results[role], value.dtype), out_dtype=value.dtype)
            self.graph.nodes[-1] = replace(self.graph.nodes[-1], outputs={"out": value})
        added = self.graph.nodes[self._first :]
        self.forward = [replace(each, name=self.node.name) for each in added]
        del self.graph.nodes[self._first :]

    def run(self) -> list[tuple[Value, Value]]:
        """Each wanted input with its gradient, once for each time that the node reads it."""
        if not (rule := self.node.operator.vjp):
            raise NoGradient(self.node.operator.name)
        given, gradients = rule(self), []
        for role in filter(self.wants, self.node.inputs):
            if role not in given:
                raise NoGradient(f"{self.node.operator.name}'s {role}")
            entries = each if isinstance(each := given[role], Sequence) else [each]
            for value, gradient in zip(self.node.inputs[role], entries, strict=False):
                if gradient is not None and value in self._wanted:
                    fitted = self.sum_to(gradient, value.shape, self._wanted[value])
                    gradients.append((value, fitted))
        return gradients


def _check_known(shape: Shape) -> None:
    """A program that fails for any size is read again with those of its call."""
    if not all(map(sizes.can_evaluate, shape)):
        raise ServiceError("shape_mismatch", f"the sizes {list(shape)} cannot be worked out")

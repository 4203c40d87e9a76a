"""What an operator's `vjp` is given: one node, its results' gradients, and a graph to add to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from kernelserve.wire import FLOAT_DTYPES

from .arguments import AnyArguments, Arguments
from .emitter import Emitter
from .formula import Formula, Operand
from .graph import Graph, Node, Value
from .operator import Operator

# By input, and for a list input one for each entry. A gradient may have any dtype, and the shape
# that its input was broadcast to. None is zero. An input that is left out has no gradient.
Gradients: TypeAlias = Mapping[str, "Formula | Value | Sequence[Formula | Value | None] | None"]


class NoGradient(Exception):
    """Its message names what has no gradient, as in "the reduction max"."""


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
        in_float64 = any(each.dtype == "float64" for each in node.outputs.values())
        super().__init__(graph, operators, f"gradient of {node.name}", in_float64=in_float64)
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
        """The dtype of an input's gradient. A rule that gives it at once saves a cast.

        A float64 input of a float32 step gets its gradient in float32, which is then widened.
        """
        dtype = self._wanted.get(self[role], "float32")
        return "float32" if dtype == "float64" else dtype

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

    def by_grad_operator(self) -> Gradients:
        """The rule for an operator whose `_grad` operator has a lowering of its own."""
        names = {role: f"grad_{role}" for role in filter(self.wants, self.node.inputs)}
        given = {**self.arguments, "grad_out": self.grad, "out_dtype": None}
        made = self.call(f"{self.node.operator.name}_grad", names.values(), **given)
        return {role: made[name] for role, name in names.items()}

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
                    gradients.append((value, self._fitted(gradient, value)))
        return gradients

    def _fitted(self, gradient: Formula | Value, value: Value) -> Value:
        """In the value's shape and wanted dtype, but computed as precisely as the node was."""
        dtype = self._wanted[value]
        if self.in_float64 or dtype == "float64":
            gradient = self.value(gradient)
        return Emitter(self.graph, self.operators, self.name).sum_to(gradient, value.shape, dtype)

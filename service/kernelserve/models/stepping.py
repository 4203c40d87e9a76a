"""A decoder's step on a key-value cache that is written in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.emitter import Emitter
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.shapes import Concrete, Shape
from kernelserve.ir.sizes import NeedsSizes
from kernelserve.ir.types import TensorType
from kernelserve.ops import ALL_OPERATORS
from kernelserve.passes.constants import constant
from kernelserve.passes.kv_cache import InPlace, in_place
from kernelserve.wire import from_array

from .definition import Definition
from .stage import Stage
from .state import BRANCH, MASKS, StatePorts

LOGITS = "logits"
# The inputs that sampling adds, and its output.
SAMPLING, LISTED, TOKEN = "%sampling", "%listed", "%token"
PAST_LENGTH = "%past length"


@dataclass(eq=False)
class Stepper:
    masks: Stage  # the arithmetic that depends on the past's length. It may have no outputs.
    step: Stage  # whose plans serve any past
    heads: Mapping[str, tuple[int, int]]  # of the cache's tensors: their count and size
    shapes: Mapping[str, Shape]  # of the model's other inputs
    guards: Graph
    pair_work: int  # of all the layers, for one query and one key

    def dims(self, shapes: Mapping[str, Concrete], past: int) -> dict[str, int] | None:
        """None unless the step can take inputs of these shapes."""
        dims = {PAST_LENGTH: past}
        for name, declared in self.shapes.items():
            for entry, size in zip(declared, shapes[name], strict=False):
                if dimension := sizes.name_of(entry):
                    dims.setdefault(dimension, size)
        if not sizes.names_among(n for shape in self.shapes.values() for n in shape) <= dims.keys():
            return None
        for name, declared in self.shapes.items():
            if tuple(sizes.evaluate(entry, dims) for entry in declared) != shapes[name]:
                return None
        return dims if self.guards.admits(dims) else None


def stepper(definition: Definition, ports: StatePorts, outputs: Sequence[str]) -> Stepper | None:
    """For some of the model's values, or for TOKEN. None if the cache cannot stay in place."""
    growing, inputs = ports.growing, ports.signature.inputs
    if set(definition.shape_tensors) - {BRANCH} or not (shapes := _shapes(ports)):
        return None
    cached = {BRANCH: from_array(ports.supplied(BRANCH, 1, 1, 1))} if BRANCH in inputs else {}
    names = [*(LOGITS if name == TOKEN else name for name in outputs), *growing.values()]
    try:
        graph = definition.optimized(names, shapes, cached, _sampled if TOKEN in outputs else None)
    except (NeedsSizes, ServiceError):  # which the usual way of running it will explain
        return None
    if not (found := in_place(graph, growing, PAST_LENGTH)):
        return None
    others = {name: shape for name, shape in shapes.items() if name not in growing}
    guards = Graph(guards=graph.guards)
    return Stepper(
        Stage(found.masks), Stage(found.step), found.heads, others, guards, _pair_work(found)
    )


def tokens_input(ports: StatePorts) -> str | None:
    """The input that has the new positions: ids, or their embeddings."""
    others = (name for name in ports.signature.inputs if name not in ports.outputs)
    first = next((name for name in others if name not in MASKS and "encoder" not in name), None)
    name = "input_ids" if "input_ids" in ports.signature.inputs else first
    return name if name and len(ports.signature.inputs[name]["shape"] or ()) >= 2 else None


def _shapes(ports: StatePorts) -> dict[str, Shape] | None:
    """The inputs' shapes, with what exporters' names leave out: how the mask's length follows."""
    inputs, tokens = ports.signature.inputs, tokens_input(ports)
    if not tokens or any(port["shape"] is None for port in inputs.values()):
        return None
    shapes = {
        name: tuple(sizes.named(n) if isinstance(n, str) else n for n in port["shape"])
        for name, port in inputs.items()
    }
    (batch, count, *_), past = shapes[tokens], sizes.named(PAST_LENGTH)
    for name in ports.growing:
        if len(first := ports.first_shape(name, {})) != 4:
            return None
        shapes[name] = (batch, first[1] or 0, past, first[3] or 0)
    for name in shapes.keys() & MASKS:
        shapes[name] = (batch, past + count) if len(shapes[name]) == 2 else shapes[name]
    return shapes


def _sampled(graph: Graph) -> Graph:
    """With the next token in place of the logits."""
    outputs = dict(graph.outputs)
    result = replace(graph, inputs=dict(graph.inputs), nodes=list(graph.nodes), outputs=outputs)
    outputs[TOKEN] = add_sampling(result, outputs.pop(LOGITS))
    return result


def add_sampling(graph: Graph, logits: Value) -> Value:
    """Samples from the last position of [1, length, vocabulary]. It adds two inputs."""
    add = Emitter(graph, ALL_OPERATORS, "sampling").add
    given = Value(SAMPLING, TensorType("float64", (5,))), Value(LISTED, TensorType("int64", (0,)))
    for value in given:
        graph.inputs[value] = (len(graph.inputs),)
    if logits.rank == 3:
        logits = add("gather", x=logits, indices=constant("last", np.array(-1)), axis=1)
    return add("sample", logits=logits, sampling=given[0], listed=given[1])


def _pair_work(found: InPlace) -> int:
    layers = (node for node in found.step.nodes if node.operator.name == "cached_attention")
    widths = (sizes.product(node.out.shape[1::2]) for node in layers)
    return sum(4 * width for width in widths if isinstance(width, int))

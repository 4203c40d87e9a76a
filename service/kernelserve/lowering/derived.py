"""`<op>_grad` operators, for a backward pass that is written by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from kernelserve.ir.backward import Backward
from kernelserve.ir.graph import Graph, Value, needed
from kernelserve.ir.inference import InferenceContext
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import OUT_DTYPE, Input, Output
from kernelserve.ir.types import TensorType

from .context import LoweringContext
from .slots import Slot, Slots


def gradient_of(
    forward: Operator,
    out_shape: tuple[int, ...],
    lower: Callable[[LoweringContext], None],
    infer: Callable[[InferenceContext], Types] | None = None,
) -> Operator:
    """Declares `<forward>_grad`. `out_shape` is that of the result of the forward example."""
    grad_out = Input("grad_out", "Gradient of the loss with respect to `out`", data=False)
    example = dict(forward.example)
    example["inputs"] = {**example["inputs"], "grad_out": np.ones(out_shape).tolist()}
    return Operator(
        name=f"{forward.name}_grad",
        doc=f"The gradients of `{forward.name}`.",
        inputs=(*forward.inputs, grad_out),
        attrs=tuple(a for a in forward.attrs if a.differentiable and a is not OUT_DTYPE),
        outputs=tuple(
            Output(
                f"grad_{each.name}", f"Shaped like `{each.name}`", needs=each.name, many=each.many
            )
            for each in forward.inputs
            if each.differentiable
        ),
        infer=infer or partial(_infer, forward),
        lower=lower,
        example=example,
        has_float64=forward.has_float64,
    )


def _gradients(
    forward: Operator, ctx: InferenceContext | LoweringContext
) -> Iterator[tuple[str, str, int]]:
    """Each wanted output, with the input and the entry that it is for."""
    for spec in forward.inputs:
        for index in range(len(ctx.inputs.get(spec.name, ()))):
            name = f"grad_{spec.name}_{index}" if spec.many else f"grad_{spec.name}"
            if ctx.wants(name):
                yield name, spec.name, index


def _infer(forward: Operator, ctx: InferenceContext) -> Types:
    """The forward operator makes the checks, and each gradient is shaped like its input."""
    inputs = {name: types for name, types in ctx.inputs.items() if name != "grad_out"}
    attrs = {**ctx.attrs, "out_dtype": "float32"}
    ctx.grad_out(forward.output_types(inputs, attrs, ["out"])["out"].shape)
    return {
        name: TensorType(ctx.gradient_dtype(role, index), inputs[role][index].shape)
        for name, role, index in _gradients(forward, ctx)
    }


def lower_rule(forward: Operator, operators: Mapping[str, Operator], ctx: LoweringContext) -> None:
    """Lowers a `_grad` operator as the nodes of `forward`'s rule, in one step."""
    inputs = {
        role: tuple(Value(role, each.type) for each in entries)
        for role, entries in ctx.inputs.items()
    }
    slots: dict[Value, Slots] = {
        value: slot
        for role, values in inputs.items()
        for value, slot in zip(values, ctx.inputs[role], strict=True)
    }
    names = {inputs[role][index]: name for name, role, index in _gradients(forward, ctx)}
    (grad,) = inputs.pop("grad_out")
    attrs = {**ctx.attrs, "out_dtype": "float64" if ctx.is_float64 else "float32"}
    node = Graph().add(forward, inputs, attrs, {"out": "out"}, forward.name)
    wanted = {value: ctx.types[name].dtype for value, name in names.items()}
    backward = Backward(Graph(), operators, node, {"out": grad}, wanted, has_forward=False)
    gradients = dict(backward.run())

    for each in needed([*backward.forward, *backward.graph.nodes], gradients.values()):
        reads = {role: [slots[value] for value in values] for role, values in each.inputs.items()}
        types = each.operator.output_types(reads, each.attrs, each.outputs)
        inner = LoweringContext(each.operator, reads, each.attrs, types, ctx.builder)
        each.operator.lower(inner)
        slots |= {value: inner.results[role] for role, value in each.outputs.items()}
    for value, name in names.items():
        result = slots[gradients[value]]
        assert isinstance(result, Slot)
        ctx.give(result, name)

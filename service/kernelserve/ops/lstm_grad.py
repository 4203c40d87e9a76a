"""The LSTM's gradients, from the tape that a forward pass leaves."""

from __future__ import annotations

from dataclasses import replace

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.inference import InferenceContext
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.recurrence import check_optional
from kernelserve.ir.schema import Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.recurrence import Layer

from . import lstm

_GIVEN = tuple(f"grad_{name}" for name in lstm.STATES)


def _infer(ctx: InferenceContext) -> Types:
    shapes = lstm.check_shapes(ctx)
    if lstm.has_only_bytes(ctx):
        raise ServiceError(
            "dtype_mismatch",
            "a quantised LSTM has no gradient, but x, weight_x and weight_h are "
            f"{', '.join(lstm.factor_dtypes(ctx))}. Dequantize them first.",
        )
    if not any(name in ctx.inputs for name in _GIVEN):
        message = f"one of the inputs {', '.join(_GIVEN)} is required: the loss's gradient there"
        raise ServiceError("missing_input", message)
    for name in lstm.STATES:
        check_optional(ctx, f"grad_{name}", shapes[name], f"like {name}")
    return {
        f"grad_{name}": TensorType(ctx.gradient_dtype(name), ctx[name].shape)
        for name in lstm.DIFFERENTIABLE
        if ctx.wants(f"grad_{name}")
    }


def _lower(ctx: LoweringContext) -> None:
    builder, layer = ctx.builder, Layer(ctx, lstm.GATES)
    wanted = [name for name in lstm.DIFFERENTIABLE if ctx.wants(f"grad_{name}")]
    if layer.units == 0:
        for name in wanted:
            ctx.compute(0, f"grad_{name}")
        return
    if not (tape := ctx.get("tape")):
        tape = builder.new("float32", lstm.tape_shape(ctx))
        lstm.emit_forward(ctx, layer, {"tape": tape})

    grads = {name: builder.new("float32", ctx[name].shape) for name in wanted}
    layer.emit(
        _native.lstm_grad,
        [lstm.activations(ctx)],
        [ctx.floats("c0"), ctx.floats("peepholes"), tape, *map(ctx.floats, _GIVEN)],
        [grad if (grad := grads.get(name)) and grad.size else None for name in lstm.DIFFERENTIABLE],
        products=2,
    )
    for name, grad in grads.items():
        ctx.compute(grad, f"grad_{name}")


_PUBLIC = Operator(
    name="lstm_grad",
    has_float64=False,
    doc="The gradients of a float `lstm`, given those of one or more of its outputs.",
    inputs=(
        *lstm.LSTM.inputs,
        *(
            Input(
                f"grad_{each.name}",
                f"Gradient of the loss with respect to `{each.name}`; zeros if absent",
                optional=True,
                data=False,
            )
            for each in lstm.LSTM.outputs
        ),
    ),
    attrs=lstm.FLOAT_ATTRS,
    outputs=tuple(
        Output(f"grad_{name}", f"Shaped like `{name}`", needs=name) for name in lstm.DIFFERENTIABLE
    ),
    infer=_infer,
    lower=_lower,
    example={"inputs": {**lstm.LSTM.example["inputs"], "grad_hidden": [[1], [1], [1]]}},
)

OPERATORS = (
    _PUBLIC,
    replace(
        _PUBLIC,
        name="taped_lstm_grad",
        doc="`lstm_grad`, without a forward pass of its own.",
        inputs=(*_PUBLIC.inputs, Input("tape", "From `taped_lstm`", data=False)),
        attrs=lstm.FLOAT_ATTRS,
        private=True,
    ),
)

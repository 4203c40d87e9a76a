"""One LSTM layer over a ragged batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations
from typing import Any

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import recurrence
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.backward import Backward, Gradients, NoGradient
from kernelserve.ir.inference import InferenceContext, invalid_attribute
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.shapes import Shape
from kernelserve.ir.sizes import Size
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.recurrence import Layer, new_outputs
from kernelserve.lowering.slots import Slot
from kernelserve.wire import FLOAT_DTYPES

from .quantization import BYTE_DTYPES, PRECISION, check_depth, scale_attrs

GATES = "ifco"
# In the order in which the kernels take them.
STATES = ("hidden", "h_n", "cell", "c_n")
DIFFERENTIABLE = ("x", "weight_x", "weight_h", "bias", "peepholes", "h0", "c0")

_ROLES = {"gate": "sigmoid", "candidate": "tanh", "cell": "tanh"}
_SCALES = ("x_scale", "x_zero_point", "weight_scale")
_QUANTIZED = ("uint8", "int8", "int8")


def factor_dtypes(ctx: AnyArguments) -> tuple[str, ...]:
    return tuple(ctx[name].dtype for name in ("x", "weight_x", "weight_h"))


def has_only_bytes(ctx: AnyArguments) -> bool:
    return BYTE_DTYPES.issuperset(factor_dtypes(ctx))


def activations(ctx: AnyArguments) -> tuple[str, ...]:
    return tuple(ctx.attr(f"{role}_activation") for role in _ROLES)


def tape_shape(ctx: AnyArguments) -> tuple[Any, ...]:
    """The tape keeps each step's four gates and its cell, for the gradient."""
    return (*ctx["x"].shape[:-1], 5 * ctx["weight_h"].shape[0])


def _state_dtypes(ctx: AnyArguments) -> tuple[str, str]:
    """The dtypes of h and of c, as they are returned."""
    return (
        (ctx.dtype("uint8"), "float32") if factor_dtypes(ctx) == _QUANTIZED else (ctx.dtype(),) * 2
    )


def _check_quantization(ctx: InferenceContext, units: Size) -> None:
    dtypes = factor_dtypes(ctx)
    if dtypes == _QUANTIZED:
        for depth in ctx["weight_x"].shape[0], units:
            check_depth(depth, lambda: f"weight_x {ctx['weight_x']} or weight_h")
        if (dtype := ctx.dtype("uint8")) not in {"uint8", *FLOAT_DTYPES}:
            raise invalid_attribute(f"out_dtype must be uint8 or a float dtype, but is {dtype}")
        ctx.per_column("weight_scale", 4 * units)
    elif has_only_bytes(ctx) or any(name in ctx.inputs for name in _SCALES):
        raise ServiceError(
            "dtype_mismatch",
            "a quantised LSTM takes a uint8 x and int8 weights, but x, weight_x and weight_h are "
            + ", ".join(dtypes),
        )


def check_shapes(ctx: InferenceContext) -> dict[str, Shape]:
    """Checks the inputs' shapes, and returns those of the outputs."""
    _, _, sequences, units = recurrence.check_layer(ctx, gates=4)
    each_step, final = (*ctx["x"].shape[:-1], units), (sequences, units)
    recurrence.check_optional(ctx, "bias", (4 * units,), "4D")
    recurrence.check_optional(ctx, "peepholes", (3 * units,), "3D")
    recurrence.check_optional(ctx, "h0", final, "N, D")
    recurrence.check_optional(ctx, "c0", final, "N, D")
    return {"hidden": each_step, "h_n": final, "cell": each_step, "c_n": final}


def _infer(ctx: InferenceContext) -> Types:
    shapes = check_shapes(ctx)
    _check_quantization(ctx, shapes["h_n"][1])
    hidden, cell = _state_dtypes(ctx)
    dtypes = {"hidden": hidden, "h_n": hidden, "cell": cell, "c_n": cell}
    states = {name: TensorType(dtypes[name], shapes[name]) for name in STATES}
    return {**states, "tape": TensorType("float32", tape_shape(ctx))}


def emit_forward(ctx: LoweringContext, layer: Layer, outputs: Mapping[str, Slot]) -> None:
    layer.emit(
        _native.lstm,
        [activations(ctx), *_state_dtypes(ctx)],
        [*map(ctx.floats, ("bias", "c0", "peepholes")), *map(ctx.runtime, _SCALES)],
        [outputs.get(name) for name in (*STATES, "tape")],
    )


def _lower(ctx: LoweringContext) -> None:
    emit_forward(ctx, Layer(ctx, GATES, quantized=has_only_bytes(ctx)), new_outputs(ctx))


def _vjp(ctx: Backward) -> Gradients:
    if has_only_bytes(ctx.types):
        raise NoGradient("a quantised lstm")
    ctx.node = replace(ctx.node, operator=_TAPED)
    given: dict[str, Any] = {f"grad_{name}": grad for name, grad in ctx.grads.items()}
    given |= {**ctx.arguments, "tape": ctx.output("tape"), "out_dtype": None}
    wanted = {f"grad_{name}": name for name in DIFFERENTIABLE if ctx.wants(name)}
    grads = ctx.call("taped_lstm_grad", wanted, **given)
    return {name: grads[output] for output, name in wanted.items()}


FLOAT_ATTRS = (
    Attr(
        "gate_order",
        "choice",
        "ifco",
        "The order of the gates' blocks of columns: any arrangement of i, f, c and o",
        choices=tuple("".join(order) for order in permutations("ifco")),
        expected="an arrangement of i, f, c and o: 'ifco' for PyTorch and Keras, "
        "'cifo' for PaddlePaddle, 'iofc' for ONNX",
    ),
    *recurrence.DIRECTION,
    PRECISION,
    *recurrence.activation_attrs(_ROLES),
)

LSTM = Operator(
    name="lstm",
    has_float64=False,
    doc="One LSTM layer, with optional peepholes, over a packed or padded ragged batch.",
    inputs=(
        recurrence.SEQUENCES,
        Input("weight_x", "[M, 4D]", data=False, weight=True),
        Input("weight_h", "[D, 4D]", data=False, weight=True),
        Input("bias", "[4D]", optional=True, data=False, weight=True),
        Input("peepholes", "[3D], for i, f, o", optional=True, data=False, weight=True),
        recurrence.H0,
        Input("c0", "[N, D]; zeros if absent", optional=True, data=False),
        recurrence.LENGTHS,
    ),
    attrs=(
        *FLOAT_ATTRS,
        *scale_attrs("x"),
        Attr("weight_scale", "scale", 1, "Of both int8 weights: one per column", runtime=True),
    ),
    outputs=(
        *recurrence.HIDDEN,
        Output("c_n", "[N, D], `c` after each sequence's last step"),
        Output("cell", "`c` at every step", optional=True),
    ),
    infer=_infer,
    lower=_lower,
    vjp=_vjp,
    example={
        "inputs": {
            "x": [[1, 0], [0, 1], [1, 1]],
            "weight_x": [[0.1, 0.2, 0.3, 0.4], [0.5, 0.6, 0.7, 0.8]],
            "weight_h": [[0.1, 0.1, 0.1, 0.1]],
            "lengths": [2, 1],
        }
    },
    packs_sequences=True,
)

_TAPED = replace(
    LSTM,
    name="taped_lstm",
    doc="A float `lstm` that also keeps what its gradient needs.",
    attrs=FLOAT_ATTRS,
    outputs=(*LSTM.outputs, Output("tape", "For `taped_lstm_grad`", optional=True)),
    private=True,
)

OPERATORS = (LSTM, _TAPED)

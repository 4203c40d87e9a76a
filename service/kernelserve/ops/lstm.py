"""One LSTM layer over a ragged batch."""

from __future__ import annotations

import math
from functools import partial
from itertools import permutations

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.inference import InferenceContext, invalid_attribute
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.recurrence import (
    DIRECTION,
    activation_attrs,
    check_layer,
    check_optional,
    recurrence_of,
)
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.sizes import Size
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK, STEP_WORK
from kernelserve.lowering.formula import evaluate
from kernelserve.wire import FLOAT_DTYPES

from .quantization import BYTE_DTYPES, check_depth, scale_attrs

_ROLES = {"gate": "sigmoid", "candidate": "tanh", "cell": "tanh"}
_SCALES = ("x_scale", "x_zero_point", "weight_scale")
_QUANTIZED = ("uint8", "int8", "int8")
_OUTPUTS = ("hidden", "h_n", "c_n", "cell")


def _dtypes(ctx: AnyArguments) -> tuple[str, ...]:
    return tuple(ctx[name].dtype for name in ("x", "weight_x", "weight_h"))


def _state_dtypes(ctx: AnyArguments) -> tuple[str, str]:
    """Those of h and of c, as they are returned."""
    return (ctx.dtype("uint8"), "float32") if _dtypes(ctx) == _QUANTIZED else (ctx.dtype(),) * 2


def _check_quantization(ctx: InferenceContext, units: Size) -> None:
    dtypes = _dtypes(ctx)
    if dtypes == _QUANTIZED:
        for depth in ctx["weight_x"].shape[0], units:
            check_depth(depth, f"weight_x {ctx['weight_x']} or weight_h")
        if (dtype := ctx.dtype("uint8")) not in {"uint8", *FLOAT_DTYPES}:
            raise invalid_attribute(f"out_dtype must be uint8 or a float dtype, but is {dtype}")
        ctx.per_column("weight_scale", 4 * units)
    elif BYTE_DTYPES.issuperset(dtypes) or any(name in ctx.inputs for name in _SCALES):
        raise ServiceError(
            "dtype_mismatch",
            "a quantised LSTM takes a uint8 x and int8 weights, but x, weight_x and weight_h are "
            + ", ".join(dtypes),
        )


def _infer(ctx: InferenceContext) -> Types:
    _, _, sequences, units = check_layer(ctx, gates=4)
    each_step, final = (*ctx["x"].shape[:-1], units), (sequences, units)
    check_optional(ctx, "bias", (4 * units,), "4D")
    check_optional(ctx, "peepholes", (3 * units,), "3D")
    check_optional(ctx, "h0", final, "N, D")
    check_optional(ctx, "c0", final, "N, D")
    _check_quantization(ctx, units)
    hidden, cell = _state_dtypes(ctx)
    return {
        "hidden": TensorType(hidden, each_step),
        "h_n": TensorType(hidden, final),
        "c_n": TensorType(cell, final),
        "cell": TensorType(cell, each_step),
    }


def _gate_blocks(ctx: LoweringContext) -> tuple[int, ...]:
    order: str = ctx.attr("gate_order")
    return tuple(order.index(gate) for gate in "ifco")


def _lower(ctx: LoweringContext) -> None:
    builder, x, weight_x, weight_h = ctx.builder, ctx["x"], ctx["weight_x"], ctx["weight_h"]
    layout, steps, sequences, units = recurrence_of(ctx)
    hidden, cell = _state_dtypes(ctx)
    optional = [ctx.floats(name) for name in ("bias", "peepholes", "h0", "c0")]
    optional += [ctx.get("lengths") and ctx.indices("lengths"), *map(ctx.runtime, _SCALES)]
    if x.dtype in BYTE_DTYPES and _dtypes(ctx) != _QUANTIZED:
        x = cast(builder, x, "float32")

    outputs = {
        name: builder.new(*ctx.form(name), rows=None if name.endswith("_n") else x.rows)
        for name in ctx.wanted
    }
    ctx.results.update(outputs)
    if units == 0:
        return
    if x.shape[-1] == 0:  # oneDNN cannot multiply by nothing, and zeros come to the same
        x = evaluate(builder, 0, (*x.shape[:-1], 1), x.dtype)
        weight_x = evaluate(builder, 0, (1, 4 * units), weight_x.dtype)

    build = partial(
        _native.lstm,
        layout=layout,
        steps=None if x.ragged else steps,
        sequences=sequences,
        inputs=x.shape[-1],
        units=units,
        gate_blocks=_gate_blocks(ctx),
        reverse=ctx.attr("reverse"),
        activations=tuple(ctx.attr(f"{role}_activation") for role in _ROLES),
        x=x.dtype,
        weight_x=weight_x.dtype,
        weight_h=weight_h.dtype,
        hidden=hidden,
        cell=cell,
    )
    weights = weight_x.size + weight_h.size
    row_work = 2 * weights + 20 * units * ELEMENT_WORK + STEP_WORK
    builder.emit(
        build,
        [x, weight_x, weight_h, *optional],
        [outputs.get(name) for name in _OUTPUTS],
        work=(x.height * math.prod(x.shape[1:-1]) + sequences) * row_work + weights * ELEMENT_WORK,
    )


OPERATORS = (
    Operator(
        name="lstm",
        doc="One LSTM layer, with optional peepholes, over a packed or padded ragged batch.",
        inputs=(
            Input("x", "Packed [steps, M], or padded [T, N, M]"),
            Input("weight_x", "[M, 4D]", data=False, weight=True),
            Input("weight_h", "[D, 4D]", data=False, weight=True),
            Input("bias", "[4D]", optional=True, data=False, weight=True),
            Input("peepholes", "[3D], for i, f, o", optional=True, data=False, weight=True),
            Input("h0", "[N, D]; zeros if absent", optional=True, data=False),
            Input("c0", "[N, D]; zeros if absent", optional=True, data=False),
            Input(
                "lengths",
                "[N], the steps in each sequence",
                optional=True,
                data=False,
                indices=True,
            ),
        ),
        attrs=(
            Attr(
                "gate_order",
                "choice",
                "ifco",
                "The order of the gates' blocks of columns: any arrangement of i, f, c and o",
                choices=tuple("".join(order) for order in permutations("ifco")),
                expected="an arrangement of i, f, c and o: 'ifco' for PyTorch and Keras, "
                "'cifo' for PaddlePaddle, 'iofc' for ONNX",
            ),
            *DIRECTION,
            *activation_attrs(_ROLES),
            *scale_attrs("x"),
            Attr("weight_scale", "scale", 1, "Of both int8 weights: one per column", runtime=True),
        ),
        outputs=(
            Output("hidden", "`h` at every step, laid out like `x`; zeros in the padding"),
            Output("h_n", "[N, D], `h` after each sequence's last step"),
            Output("c_n", "[N, D], `c` after each sequence's last step"),
            Output("cell", "`c` at every step", optional=True),
        ),
        infer=_infer,
        lower=_lower,
        example={
            "inputs": {
                "x": [[1, 0], [0, 1], [1, 1]],
                "weight_x": [[0.1, 0.2, 0.3, 0.4], [0.5, 0.6, 0.7, 0.8]],
                "weight_h": [[0.1, 0.1, 0.1, 0.1]],
                "lengths": [2, 1],
            }
        },
        batching="sequences",
    ),
)

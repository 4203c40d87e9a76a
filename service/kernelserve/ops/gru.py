"""One GRU layer over a ragged batch."""

from __future__ import annotations

from itertools import permutations

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import recurrence
from kernelserve.ir.inference import InferenceContext
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input
from kernelserve.ir.types import TensorType
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.recurrence import Layer, new_outputs

from .quantization import BYTE_DTYPES, PRECISION

_ROLES = {"gate": "sigmoid", "candidate": "tanh"}


def _infer(ctx: InferenceContext) -> Types:
    layer = recurrence.check_layer(ctx, gates=3)
    state = (layer.sequences, layer.units)
    recurrence.check_optional(ctx, "bias", (3 * layer.units,), "3D")
    recurrence.check_optional(ctx, "bias_h", (3 * layer.units,), "3D")
    recurrence.check_optional(ctx, "h0", state, "N, D")
    dtypes = [ctx[name].dtype for name in ("x", "weight_x", "weight_h")]
    if BYTE_DTYPES.issuperset(dtypes):
        raise ServiceError(
            "dtype_mismatch",
            f"there is no quantised GRU, but x, weight_x and weight_h are {', '.join(dtypes)}. "
            "Dequantize them first.",
        )
    return {
        "hidden": TensorType(ctx.dtype(), (*ctx["x"].shape[:-1], layer.units)),
        "h_n": TensorType(ctx.dtype(), state),
    }


def _lower(ctx: LoweringContext) -> None:
    outputs = new_outputs(ctx)
    activations = tuple(ctx.attr(f"{role}_activation") for role in _ROLES)
    Layer(ctx, "rzn").emit(
        _native.gru,
        [activations, ctx.attr("linear_before_reset"), ctx.dtype()],
        [ctx.floats("bias"), ctx.floats("bias_h")],
        [outputs.get("hidden"), outputs.get("h_n")],
    )


OPERATORS = (
    Operator(
        name="gru",
        has_float64=False,
        doc="One GRU layer over a packed or padded ragged batch: `h = (1 - z) * n + z * h`.",
        inputs=(
            recurrence.SEQUENCES,
            Input("weight_x", "[M, 3D]", data=False, weight=True),
            Input("weight_h", "[D, 3D]", data=False, weight=True),
            recurrence.optional("bias", "[3D], added to the product of `x`", weight=True),
            recurrence.optional("bias_h", "[3D], added to the product of `h`", weight=True),
            recurrence.H0,
            recurrence.LENGTHS,
        ),
        attrs=(
            Attr(
                "gate_order",
                "choice",
                "rzn",
                "The order of the blocks of columns: r (reset), z (update) and n (candidate)",
                choices=tuple("".join(order) for order in permutations("rzn")),
                expected="an arrangement of r, z and n: 'rzn' for PyTorch, "
                "'zrn' for ONNX and Keras",
            ),
            Attr(
                "linear_before_reset",
                "flag",
                True,
                "`n` takes `r * (h @ weight_h + bias_h)`, as in PyTorch. "
                "If false it takes `(r * h) @ weight_h + bias_h`, which is ONNX's default",
            ),
            *recurrence.DIRECTION,
            PRECISION,
            *recurrence.activation_attrs(_ROLES),
        ),
        outputs=(*recurrence.HIDDEN,),
        infer=_infer,
        lower=_lower,
        example={
            "inputs": {
                "x": [[1, 0], [0, 1], [1, 1]],
                "weight_x": [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]],
                "weight_h": [[0.1, 0.1, 0.1]],
                "lengths": [2, 1],
            }
        },
        packs_sequences=True,
    ),
)

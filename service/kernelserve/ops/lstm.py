"""One LSTM layer over a ragged batch."""

from __future__ import annotations

import math
from functools import partial
from itertools import permutations

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.operator import Attr, Input, Operator, Output
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.builder import ELEMENT_WORK, Slot
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import evaluate
from kernelserve.wire import FLOAT_DTYPES

from .quantization import BYTE_DTYPES, check_depth, scale_attrs

_ACTIVATIONS = ("sigmoid", "tanh", "relu", "identity")
_ROLES = {"gate": "sigmoid", "candidate": "tanh", "cell": "tanh"}
_SCALES = ("x_scale", "x_zero_point", "weight_scale")
# A step takes as long as this much work, however narrow it is.
_STEP_WORK = 50_000
_WIDEST = 1 << 20  # beyond this, oneDNN's 32-bit offsets could overflow


def _mismatch(message: str) -> ServiceError:
    return ServiceError("shape_mismatch", message)


def _units(ctx: LoweringContext) -> int:
    """Checks the weights against x and each other, and returns D."""
    x, weight_x, weight_h = ctx["x"], ctx["weight_x"], ctx["weight_h"]
    if x.rank not in (2, 3):
        raise _mismatch(f"x must be packed [steps, M] or padded [T, N, M], but is {x}")
    transposed = ". PyTorch stores it transposed."
    inputs = x.shape[-1]
    if weight_x.rank != 2 or weight_x.shape[0] != inputs or weight_x.shape[1] % 4:
        hint = transposed if weight_x.shape[1:] == (inputs,) else ""
        raise _mismatch(
            f"weight_x must be [M, 4D] = [{inputs}, 4D] to match x {x}, but is {weight_x}{hint}"
        )
    units = weight_x.shape[1] // 4
    if weight_h.shape != (units, 4 * units):
        hint = (
            transposed if weight_h.rank == 2 and weight_h.shape[0] == 4 * weight_h.shape[1] else ""
        )
        raise _mismatch(
            f"weight_h must be [D, 4D] = [{units}, {4 * units}] to match weight_x {weight_x}, "
            f"but is {weight_h}{hint}"
        )
    if max(inputs, units) > _WIDEST:
        message = f"M and D may be at most {_WIDEST:,}, but weight_x is {weight_x}"
        raise ServiceError("too_large", message)
    return units


def _layout(ctx: LoweringContext) -> tuple[str, int, int]:
    """x's layout, its steps (in all if it is packed), and the number of sequences."""
    x, lengths = ctx["x"], ctx.get("lengths")
    if x.rank == 2:
        if lengths and lengths.rank != 1:
            raise _mismatch(f"lengths must be [N], a length for each sequence, but is {lengths}")
        return "packed", x.shape[0], lengths.size if lengths else 1
    batch_first = ctx.attr("batch_first")
    steps, sequences = x.shape[1::-1] if batch_first else x.shape[:2]
    if lengths:
        ctx.shaped("lengths", (sequences,), f"for the sequences of x {x}")
    return "batch_major" if batch_first else "time_major", steps, sequences


def _floats(ctx: LoweringContext, name: str, shape: tuple[int, ...], form: str) -> Slot | None:
    if not ctx.get(name):
        return None
    why = f"({form}) to match x {ctx['x']} and weight_h {ctx['weight_h']}"
    return cast(ctx.builder, ctx.shaped(name, shape, why), "float32")


def _is_quantized(ctx: LoweringContext) -> bool:
    x, weight_x, weight_h = ctx["x"], ctx["weight_x"], ctx["weight_h"]
    dtypes = (x.dtype, weight_x.dtype, weight_h.dtype)
    if dtypes == ("uint8", "int8", "int8"):
        check_depth(max(weight_x.shape[0], weight_h.shape[0]), f"weight_x {weight_x} or weight_h")
        if ctx.dtype("uint8") not in {"uint8", *FLOAT_DTYPES}:
            message = f"out_dtype must be uint8 or a float dtype, but is {ctx.dtype()}"
            raise ServiceError("invalid_attribute", message)
        return True
    if BYTE_DTYPES.issuperset(dtypes) or any(isinstance(ctx.attr(n), Slot) for n in _SCALES):
        raise ServiceError(
            "dtype_mismatch",
            "a quantised LSTM takes a uint8 x and int8 weights, but x, weight_x and weight_h are "
            + ", ".join(dtypes),
        )
    return False


def _gate_blocks(ctx: LoweringContext) -> tuple[int, ...]:
    order: str = ctx.attr("gate_order")
    return tuple(order.index(gate) for gate in "ifco")


def _lower(ctx: LoweringContext) -> None:
    builder, x, weight_x, weight_h = ctx.builder, ctx["x"], ctx["weight_x"], ctx["weight_h"]
    units, (layout, steps, sequences) = _units(ctx), _layout(ctx)
    optional = [
        _floats(ctx, "bias", (4 * units,), "4D"),
        _floats(ctx, "peepholes", (3 * units,), "3D"),
        _floats(ctx, "h0", (sequences, units), "N, D"),
        _floats(ctx, "c0", (sequences, units), "N, D"),
        ctx.get("lengths") and ctx.indices("lengths"),
    ]
    if _is_quantized(ctx):
        hidden, cell = ctx.dtype("uint8"), "float32"
        optional += [
            ctx.runtime(name, 4 * units if name == "weight_scale" else 1) for name in _SCALES
        ]
    else:
        hidden = cell = ctx.dtype()
        x = cast(builder, x, "float32") if x.dtype in BYTE_DTYPES else x

    each_step, final = (*x.shape[:-1], units), (sequences, units)
    forms = {
        "hidden": (hidden, each_step),
        "h_n": (hidden, final),
        "c_n": (cell, final),
        "cell": (cell, each_step),
    }
    outputs = {
        name: builder.new(dtype, shape, rows=x.rows if shape is each_step else None)
        for name, (dtype, shape) in forms.items()
        if ctx.wants(name)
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
    row_work = 2 * weights + 20 * units * ELEMENT_WORK + _STEP_WORK
    builder.emit(
        build,
        [x, weight_x, weight_h, *optional],
        [outputs.get(name) for name in forms],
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
            Attr("reverse", "flag", False, "Walk each sequence from its own last step"),
            Attr("batch_first", "flag", False, "A padded `x` is [N, T, M]"),
            *(
                Attr(
                    f"{role}_activation", "choice", default, f"Of the {role}", choices=_ACTIVATIONS
                )
                for role, default in _ROLES.items()
            ),
            *scale_attrs("x"),
            Attr("weight_scale", "scale", 1, "Of both int8 weights: one per column", runtime=True),
        ),
        outputs=(
            Output("hidden", "`h` at every step, laid out like `x`; zeros in the padding"),
            Output("h_n", "[N, D], `h` after each sequence's last step"),
            Output("c_n", "[N, D], `c` after each sequence's last step"),
            Output("cell", "`c` at every step", optional=True),
        ),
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

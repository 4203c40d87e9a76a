"""The shapes of a recurrent layer's inputs, which the LSTM and the GRU share."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Generic, NamedTuple

from kernelserve.errors import ServiceError

from . import shapes, sizes
from .arguments import AnyArguments
from .inference import InferenceContext, mismatch
from .schema import Attr, Input, Output
from .shapes import S, Shape
from .sizes import Size

_WIDEST = 1 << 20  # beyond this, oneDNN's 32-bit offsets could overflow

SEQUENCES = Input("x", "Packed [steps, M], or padded [T, N, M]")
optional = partial(Input, optional=True, data=False)
H0 = optional("h0", "[N, D]; zeros if absent")
LENGTHS = optional("lengths", "[N], the steps in each sequence", indices=True)
HIDDEN = (
    Output("hidden", "`h` at every step, laid out like `x`; zeros in the padding"),
    Output("h_n", "[N, D], `h` after each sequence's last step"),
)
DIRECTION = (
    Attr("reverse", "flag", False, "Walk each sequence from its own last step"),
    Attr("batch_first", "flag", False, "A padded `x` is [N, T, M]"),
)


class Recurrence(NamedTuple, Generic[S]):
    layout: str
    steps: S  # in all, if x is packed
    sequences: S
    units: S


def activation_attrs(defaults: Mapping[str, str]) -> list[Attr]:
    choices = ("sigmoid", "tanh", "relu", "identity")
    return [
        Attr(f"{role}_activation", "choice", default, f"Of the {role}", choices=choices)
        for role, default in defaults.items()
    ]


def recurrence_of(ctx: AnyArguments) -> Recurrence[Any]:
    x, lengths, units = ctx["x"], ctx.get("lengths"), ctx["weight_h"].shape[0]
    if x.rank == 2:
        return Recurrence("packed", x.shape[0], lengths.size if lengths else 1, units)
    if ctx.attr("batch_first"):
        return Recurrence("batch_major", x.shape[1], x.shape[0], units)
    return Recurrence("time_major", x.shape[0], x.shape[1], units)


def check_layer(ctx: InferenceContext, gates: int) -> Recurrence[Size]:
    """Checks x, lengths and the two weights, whose columns are `gates` blocks."""
    _check_weights(ctx, gates)
    x, layer = ctx["x"], recurrence_of(ctx)
    if lengths := ctx.get("lengths"):
        if x.rank == 2 and lengths.rank != 1:
            raise mismatch(f"lengths must be [N], a length for each sequence, but is {lengths}")
        ctx.shaped("lengths", (layer.sequences,), "for the sequences of", "x")
        ctx.indices("lengths")
    return layer


def check_optional(ctx: InferenceContext, name: str, shape: Shape, form: str) -> None:
    if name in ctx.inputs:
        ctx.shaped(name, shape, f"({form}) to match", "x", "weight_h")


def _check_weights(ctx: InferenceContext, gates: int) -> None:
    x, weight_x, weight_h = ctx["x"], ctx["weight_x"], ctx["weight_h"]
    if x.rank not in (2, 3):
        raise mismatch(f"x must be packed [steps, M] or padded [T, N, M], but is {x}")
    transposed = ". PyTorch stores it transposed."
    inputs, units = x.shape[-1], weight_x.shape[-1] // gates if weight_x.rank else 0
    if shapes.differ(weight_x.shape, (inputs, gates * units)):
        hint = transposed if weight_x.shape[1:] == (inputs,) else ""
        raise mismatch(
            f"weight_x must be [M, {gates}D] = [{inputs}, {gates}D] to match x {x}, "
            f"but is {weight_x}{hint}"
        )
    if shapes.differ(weight_h.shape, (units, gates * units)):
        is_transposed = weight_h.rank == 2 and weight_h.shape[0] == gates * weight_h.shape[1]
        raise mismatch(
            f"weight_h must be [D, {gates}D] = [{units}, {gates * units}] to match weight_x "
            f"{weight_x}, but is {weight_h}{transposed * is_transposed}"
        )
    if sizes.exceeds(inputs, _WIDEST) or sizes.exceeds(units, _WIDEST):
        message = f"M and D may be at most {_WIDEST:,}, but weight_x is {weight_x}"
        raise ServiceError("too_large", message)

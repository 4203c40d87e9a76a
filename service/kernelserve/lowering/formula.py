"""Lowers an elementwise formula to one fused kernel."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

from kernelserve import _native
from kernelserve.ir.formula import Code, Formula, apply, encode, of
from kernelserve.wire import FLOAT_DTYPES

from .builder import PlanBuilder
from .cost import ELEMENT_WORK
from .slots import Slot

Expression: TypeAlias = "Formula | Slot | float"

# How many additions these take as long as.
_SLOW = {"fmod": 512, "mod": 512, "pow": 128, "sin": 16, "cos": 16, "truncating_divide": 32}
# In float64 these call the C library for each element, as their slopes do.
_SLOW_IN_FLOAT64 = (
    *("exp", "log", "erf", "sin", "cos"),
    *("tanh", "sigmoid", "swish", "softplus", "gelu"),
)


def wrapped(value: Expression, dtype: str) -> Formula:
    """An exact value brought into an integer `dtype`'s range as ndarray.astype does it."""
    return apply(None if dtype == "int64" else f"wrap_{dtype}", value)


def exact_dtype(*operands: Slot) -> str:
    """The dtype that exact arithmetic on them is done in."""
    return "float64" if any(each.dtype in FLOAT_DTYPES for each in operands) else "int64"


def evaluate(
    builder: PlanBuilder,
    value: Expression,
    shape: Sequence[int],
    dtype: str,
    *,
    exact: bool = False,
) -> Slot:
    """Computes `value` broadcast to `shape`, and rounds it once to `dtype`.

    It is computed in float32, or for a float64 result in that. If `exact`, it is computed in 64
    bits whatever the result: in float64 if a tensor in it is floats, and else in int64. There, as
    in any store to an integer, what does not fit saturates.
    """
    formula = of(value)
    plain: Slot | None = formula.plain
    if plain and (plain.shape, plain.dtype) == (tuple(shape), dtype):
        return plain
    out = builder.new(dtype, shape)
    if out.size == 0:
        return out

    xs, code = encode(formula)
    arithmetic = exact_dtype(*xs) if exact else "float64" if dtype == "float64" else "float32"
    leaves, instructions = _numbered(builder, xs, code, arithmetic)
    inputs = [each for each in leaves if isinstance(each, Slot)]
    literals = tuple(leaves[len(inputs) :])
    dtypes = tuple(slot.dtype for slot in inputs)
    shapes = tuple((1,) * (out.rank - slot.rank) + slot.shape for slot in inputs)
    build = partial(
        _native.map, instructions, literals, arithmetic, dtypes, shapes, out.shape, dtype
    )
    passes = 1 + sum(len(operands) for _, operands in instructions)
    passes *= 1 if arithmetic == "float32" else 8
    passes += sum(_SLOW.get(function, 0) for function, _ in instructions)
    if arithmetic == "float64":
        passes += 128 * sum(name.startswith(_SLOW_IN_FLOAT64) for name, _ in instructions)
    builder.emit(build, inputs, [out], work=out.size * passes * ELEMENT_WORK // 2)
    return out


def _numbered(
    builder: PlanBuilder, xs: Sequence[Slot], code: Code, arithmetic: str
) -> tuple[list[Any], tuple[Any, ...]]:
    """A formula as the kernel takes it: its inputs, literals and instructions in one numbering,
    with each distinct value once."""
    numbers = {
        at: _number(builder, operands[0], arithmetic)
        for at, (function, *operands) in enumerate(code)
        if function == "number"
    }
    leaves = {builder.key(each): each for each in (*xs, *numbers.values())}
    places = {key: place for place, key in enumerate(leaves)}
    moved = list(range(len(xs)))  # for each place in `code`, the kernel's
    for at, (function, *operands) in enumerate(code):
        if at in numbers:
            moved.append(places[builder.key(numbers[at])])
        elif function != "identity":  # which is a whole formula, and needs no instruction
            instruction = function, tuple(moved[each] for each in operands)
            moved.append(places.setdefault(instruction, len(places)))
    return list(leaves.values()), tuple(places)[len(leaves) :]


def _number(builder: PlanBuilder, number: float, arithmetic: str) -> Slot | int:
    """In float32 it is an input. Otherwise it is a literal: an int64, or a float64's bits."""
    if arithmetic == "float32":
        return builder.number(number)
    if arithmetic == "float64":
        return int(*struct.unpack("q", struct.pack("d", number)))
    if not -(2**63) <= number < 2**63 or number % 1:
        raise ValueError(f"an exact formula takes only numbers that fit int64, not {number}")
    return number if isinstance(number, int) else int(number)

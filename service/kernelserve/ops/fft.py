"""The discrete Fourier transform. A last dimension of 2 holds real and imaginary parts."""

from __future__ import annotations

import math
from functools import partial

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import cast
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK, ROW_WORK

_LONGEST = 1 << 30
_POINT_WORK = 1024 * ELEMENT_WORK  # between a power of two's and a large prime's


def _infer(ctx: InferenceContext) -> Types:
    x, (length,) = ctx["x"], ctx.attr("length")
    (axis,) = ctx.axes("axis", x)
    if axis == x.rank - 1:
        raise invalid_attribute(f"axis cannot be the last of x {x}, which holds a number's parts")
    onesided, inverse = ctx.attr("onesided"), ctx.attr("inverse")
    allowed = [2 if inverse else 1] if onesided else [1, 2]
    if all(sizes.differ(x.shape[-1], parts) for parts in allowed):
        kinds = " or ".join("1 (real)" if parts == 1 else "2 (complex)" for parts in allowed)
        transform = "a onesided transform" if onesided else "a transform"
        raise mismatch(f"the last size of x must be {kinds} for {transform}, but x is {x}")
    if sizes.exceeds(1 - length, 0):
        raise mismatch(f"the transform's length must be positive, but is {length} for x {x}")
    if sizes.exceeds(length, _LONGEST):
        message = f"a transform can have {_LONGEST:,} points, but this has {length:,}"
        raise ServiceError("too_large", message)
    count = length // 2 + 1 if onesided and not inverse else length
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 : -1], 1 if onesided and inverse else 2)
    return {"out": TensorType(ctx.dtype(), shape)}


def _lower(ctx: LoweringContext) -> None:
    x, (length,) = cast(ctx.builder, ctx["x"], ctx.arithmetic), ctx.attr("length")
    (axis,) = ctx.axes("axis", x)
    out = ctx.builder.new(x.dtype, ctx.form()[1])
    if out.size:
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 : -1])
        given, made = ((each.shape[axis], each.shape[-1]) for each in (x, out))
        ctx.builder.emit(
            partial(_native.fft, outer, given, inner, length, made, ctx.attr("inverse"), x.dtype),
            [x],
            [out],
            work=outer * inner * (length * _POINT_WORK + ROW_WORK),
        )
    ctx.give(out)


OPERATORS = (
    Operator(
        name="fft",
        doc="As NumPy's `fft` and `ifft`, or if `onesided` its `rfft` and `irfft`.",
        inputs=(Input("x", "[..., 1] if real, or [..., 2]"),),
        attrs=(
            Attr("length", "dims", None, "The signal is cut or padded to this", required=True),
            Attr("axis", "int", -2, "The axis to transform"),
            Attr("inverse", "flag", False, "From the spectrum to the signal"),
            Attr("onesided", "flag", False, "The signal is real, and has half a spectrum"),
        ),
        outputs=(Output("out", "[..., 2], or [..., 1] if it is a real signal"),),
        infer=_infer,
        lower=_lower,
        private=True,
    ),
)

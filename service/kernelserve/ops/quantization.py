"""8-bit tensors, by ONNX's convention: real = (q - zero_point) * scale."""

from __future__ import annotations

from kernelserve.errors import ServiceError
from kernelserve.ir.operator import Attr, Input, Operator, Output
from kernelserve.lowering.builder import Slot
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.formula import Expression, Formula, apply, evaluate, of
from kernelserve.lowering.gemm import DEEPEST

BYTE_DTYPES = frozenset({"int8", "uint8"})


def scale_attrs(
    name: str, *, per_column: bool = False, gradient: bool = False
) -> tuple[Attr, Attr]:
    doc = f"The real size of one step of `{name}`" + (", or one per column" if per_column else "")
    zero = f"The value of `{name}` that stands for zero"
    return (
        Attr(f"{name}_scale", "scale", 1, doc, runtime=True, differentiable=gradient),
        Attr(f"{name}_zero_point", "int", 0, zero, runtime=True, differentiable=False),
    )


def real(
    ctx: LoweringContext, name: str, q: Slot, columns: int = 1, *, transposed: bool = False
) -> Formula:
    """The real values of `q`, by the attributes that start with `name`."""
    value = of(q)
    if zero_point := ctx.runtime(f"{name}_zero_point"):
        value -= zero_point
    if scale := ctx.runtime(f"{name}_scale", columns):
        value *= scale.view((scale.size, 1)) if transposed else scale
    return value


def to_output(ctx: LoweringContext, value: Expression, dtype: str, columns: int = 1) -> Formula:
    """Applies out_scale and out_zero_point, for a result that will be stored as `dtype`."""
    result = of(value)
    if scale := ctx.runtime("out_scale", columns):
        result /= scale
    if zero_point := ctx.runtime("out_zero_point"):
        # Left to the store, rounding would send every tie the wrong way after an odd zero point.
        result = apply("round" if "int" in dtype else None, result) + zero_point
    return result


def check_depth(depth: int, described: str) -> None:
    if depth > DEEPEST:
        raise ServiceError(
            "shape_mismatch",
            f"an int8 product is exact only up to an inner size of {DEEPEST}, "
            f"but {described} has {depth}. Split it, or cast to float32.",
        )


def _columns(x: Slot) -> int:
    return x.shape[-1] if x.shape else 1


def _quantize(ctx: LoweringContext) -> None:
    x, dtype = ctx["x"], ctx.dtype("uint8")
    if dtype not in BYTE_DTYPES:
        raise ServiceError("invalid_attribute", f"out_dtype must be uint8 or int8, but is {dtype}")
    steps = to_output(ctx, x, dtype, _columns(x))
    ctx.results["out"] = evaluate(ctx.builder, steps, x.shape, dtype)


def _dequantize(ctx: LoweringContext) -> None:
    x = ctx["x"]
    values = real(ctx, "x", x, _columns(x))
    ctx.results["out"] = evaluate(ctx.builder, values, x.shape, ctx.dtype("float32"))


OPERATORS = (
    Operator(
        name="quantize",
        doc="`round(x / out_scale) + out_zero_point`, to nearest even and saturating.",
        inputs=(Input("x", "Real values"),),
        attrs=scale_attrs("out", per_column=True),
        outputs=(Output("out", "uint8, or int8 with `out_dtype`"),),
        lower=_quantize,
        example={"inputs": {"x": [-1, 0, 1]}, "attrs": {"out_scale": 0.01, "out_zero_point": 128}},
    ),
    Operator(
        name="dequantize",
        doc="`(x - x_zero_point) * x_scale`.",
        inputs=(Input("x", "Quantised values"),),
        attrs=scale_attrs("x", per_column=True),
        outputs=(Output("out", "float32"),),
        lower=_dequantize,
        example={
            "inputs": {"x": {"dtype": "uint8", "shape": [3], "data": [28, 128, 228]}},
            "attrs": {"x_scale": 0.01, "x_zero_point": 128},
        },
    ),
)

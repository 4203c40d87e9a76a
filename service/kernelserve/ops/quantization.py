"""8-bit tensors, by ONNX's convention: real = (q - zero_point) * scale."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kernelserve import _native
from kernelserve.ir import sizes
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.formula import Formula, apply, of
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Output
from kernelserve.ir.sizes import Size
from kernelserve.ir.types import TensorType
from kernelserve.lowering import gemm
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.lowering.formula import Expression
from kernelserve.lowering.slots import Slot

from . import scaling

BYTE_DTYPES = frozenset({"int8", "uint8"})
BYTE_VALUES = 256
# What a layer rounds its float factors to. passes/precision.py decides.
PRECISION = Attr(
    "precision", "dtype", "float32", "Of the products", differentiable=False, private=True
)


def scale_attrs(
    name: str, *, per_column: bool = False, gradient: bool = False
) -> tuple[Attr, Attr]:
    doc = f"The real size of one step of `{name}`" + (", or one per column" if per_column else "")
    zero = f"The value of `{name}` that stands for zero"
    return (
        Attr(f"{name}_scale", "scale", 1, doc, runtime=True, differentiable=gradient),
        Attr(f"{name}_zero_point", "int", 0, zero, runtime=True, differentiable=False),
    )


def real(ctx: LoweringContext, name: str, q: Slot, *, transposed: bool = False) -> Formula:
    """The real values of `q`, by the attributes that start with `name`."""
    value = of(q)
    if zero_point := ctx.runtime(f"{name}_zero_point"):
        value -= zero_point.view((zero_point.size, 1)) if transposed else zero_point
    if scale := ctx.runtime(f"{name}_scale"):
        value *= scale.view((scale.size, 1)) if transposed else scale
    return value


def to_output(ctx: LoweringContext, value: Expression) -> Formula:
    """Applies out_scale and out_zero_point."""
    result = of(value)
    if scale := ctx.runtime("out_scale"):
        result /= scale
    if zero_point := ctx.runtime("out_zero_point"):
        # Left to the store, rounding would send every tie the wrong way after an odd zero point.
        result = apply("round" if "int" in ctx.types["out"].dtype else None, result) + zero_point
    return result


def is_scaled(ctx: AnyArguments, *names: str) -> bool:
    """Whether any of these operands has a scale or a zero point."""
    return any(f"{name}_{part}" in ctx.inputs for name in names for part in ("scale", "zero_point"))


def check_depth(depth: Size, described: Callable[[], str]) -> None:
    if sizes.exceeds(depth, gemm.DEEPEST):
        raise mismatch(
            f"an int8 product is exact only up to an inner size of {gemm.DEEPEST}, "
            f"but {described()} has {depth}. Split it, or cast to float32."
        )


def _infer_quantize(ctx: InferenceContext) -> Types:
    x, dtype = ctx["x"], ctx.dtype("uint8")
    if dtype not in BYTE_DTYPES:
        raise invalid_attribute(f"out_dtype must be uint8 or int8, but is {dtype}")
    for name in ("out_scale", "out_zero_point"):
        ctx.per_column(name, x.shape[-1] if x.shape else 1)
    return {"out": TensorType(dtype, x.shape)}


def _infer_dequantize(ctx: InferenceContext) -> Types:
    x = ctx["x"]
    for name in ("x_scale", "x_zero_point"):
        ctx.per_column(name, x.shape[-1] if x.shape else 1)
    return {"out": TensorType(ctx.dtype("float32"), x.shape)}


def _infer_dynamic(ctx: InferenceContext) -> Types:
    return {
        "out": TensorType("uint8", ctx["x"].shape),
        "scale": TensorType("float32", ()),
        "zero_point": TensorType("uint8", ()),
    }


def _lower_dynamic(ctx: LoweringContext) -> None:
    outputs = {name: ctx.builder.new(*ctx.form(name)) for name in ctx.wanted}
    ctx.results.update(outputs)
    ctx.builder.emit(
        partial(_native.dynamic_quantize),
        [ctx.floats("x")],
        [outputs.get(name) for name in ("out", "scale", "zero_point")],
        work=ctx["x"].size * ELEMENT_WORK,
    )


def _infer_lookup(ctx: InferenceContext) -> Types:
    x, table = ctx["x"], ctx["table"]
    if {x.dtype, table.dtype} - BYTE_DTYPES:
        raise mismatch(f"x and table must be 8-bit, but are {x.dtype} and {table.dtype}")
    fits = len(table.shape) > 1 and table.shape[-1] in (1, *x.shape[-1:])
    if not fits or table.shape[:-1] != (BYTE_VALUES, *[1] * (len(table.shape) - 2)):
        raise mismatch(
            f"table must have {BYTE_VALUES} rows, and one column or those of x {list(x.shape)}, "
            f"but is {list(table.shape)}"
        )
    return {"out": TensorType(table.dtype, x.shape)}


def _lower_lookup(ctx: LoweringContext) -> None:
    x, table, out = ctx["x"], ctx["table"], ctx.builder.new(*ctx.form("out"))
    kernel = partial(_native.byte_lookup, table.shape[-1])
    ctx.builder.emit(kernel, [x, table], [out], work=x.size * ELEMENT_WORK)
    ctx.give(out)


OPERATORS = (
    Operator(
        name="quantize",
        doc="`round(x / out_scale) + out_zero_point`, to nearest even and saturating.",
        inputs=(Input("x", "Real values"),),
        attrs=scale_attrs("out", per_column=True),
        outputs=(Output("out", "uint8, or int8 with `out_dtype`"),),
        infer=_infer_quantize,
        lower=lambda ctx: ctx.compute(to_output(ctx, ctx["x"])),
        example={"inputs": {"x": [-1, 0, 1]}, "attrs": {"out_scale": 0.01, "out_zero_point": 128}},
    ),
    Operator(
        name="dequantize",
        doc="`(x - x_zero_point) * x_scale`.",
        inputs=(Input("x", "Quantised values"),),
        attrs=scale_attrs("x", per_column=True),
        outputs=(Output("out", "float32"),),
        infer=_infer_dequantize,
        lower=lambda ctx: ctx.compute(real(ctx, "x", ctx["x"])),
        vjp=lambda ctx: {"x": scaling.scaled(ctx, "x", ctx.grad)},
        example={
            "inputs": {"x": {"dtype": "uint8", "shape": [3], "data": [28, 128, 228]}},
            "attrs": {"x_scale": 0.01, "x_zero_point": 128},
        },
    ),
    Operator(
        name="dynamic_quantize",
        doc="ONNX's DynamicQuantizeLinear: spreads the range of `x`, with zero, over a uint8.",
        inputs=(Input("x", "Real values"),),
        outputs=(
            Output("out", "uint8, shaped like `x`"),
            Output("scale", "One float32; 1 if `x` is empty or all zeros"),
            Output("zero_point", "One uint8"),
        ),
        infer=_infer_dynamic,
        lower=_lower_dynamic,
        private=True,
    ),
    Operator(
        name="byte_lookup",
        doc="`table[x, column]`, with the bits of `x` read as unsigned.",
        inputs=(
            Input("x", "int8 or uint8"),
            Input("table", "int8 or uint8 [256, 1, ..., C]. C is 1 or the last size of `x`"),
        ),
        outputs=(Output("out", "Shaped like `x`, of the dtype of `table`"),),
        infer=_infer_lookup,
        lower=_lower_lookup,
        private=True,
    ),
)

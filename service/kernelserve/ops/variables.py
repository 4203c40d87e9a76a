"""adam and assign, which do nothing but write a variable."""

from __future__ import annotations

from functools import partial

from kernelserve import _native
from kernelserve.ir import shapes
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import Attr, Input, Write
from kernelserve.lowering import blocks
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.lowering.slots import SparseSlots
from kernelserve.lowering.sparse import SORTED_ROW_BYTES, SORTED_ROW_WORK, checked, width_of

_ADAM_WORK = 7 * ELEMENT_WORK  # it reads four tensors, and writes three


def _infer_adam(ctx: InferenceContext) -> Types:
    param, (grad,) = ctx["param"], ctx.inputs["grad"]
    if shapes.differ(grad.shape, param.shape):
        raise mismatch(f"grad and param must have the same shape, but are {grad} and {param}")
    for name in ("beta1", "beta2"):
        if not 0 <= (beta := ctx.attr(name)) < 1:
            raise invalid_attribute(f"{name} must be at least 0 and under 1, but is {beta}")
    for name in ("epsilon", "weight_decay"):
        if ctx.attr(name) < 0:
            raise invalid_attribute(f"{name} cannot be negative, but is {ctx.attr(name)}")
    return {}


def _lower_adam(ctx: LoweringContext) -> None:
    param, grad = ctx["param"], checked(ctx.builder, "grad", ctx.inputs["grad"][0])
    rows, values = (grad.rows, grad.values) if isinstance(grad, SparseSlots) else (None, grad)
    options = ctx.attr("beta1"), ctx.attr("beta2"), ctx.attr("epsilon"), ctx.attr("weight_decay")
    height, count = param.shape[0] if param.shape else 1, rows.height if rows else 0
    ctx.builder.emit(
        partial(_native.adam, *options, param.dtype, grad.dtype, height, width_of(param)),
        [ctx.runtime("learning_rate"), param, values, rows],
        [None],
        work=values.elements * _ADAM_WORK + count * SORTED_ROW_WORK,
        held_bytes=count * SORTED_ROW_BYTES,
    )


def _infer_assign(ctx: InferenceContext) -> Types:
    variable, value = ctx["variable"], ctx["value"]
    if not shapes.may_stretch(value.shape, variable.shape):
        raise mismatch(f"value {value} does not broadcast to the shape of variable, {variable}")
    return {}


def _lower_assign(ctx: LoweringContext) -> None:
    builder, variable = ctx.builder, ctx["variable"]
    if not variable.size:
        return
    value = blocks.broadcast(builder, ctx["value"], variable.dtype, variable.shape)
    work = 2 * variable.size * ELEMENT_WORK
    builder.emit(partial(_native.assign, variable.dtype), [variable, value], [None], work=work)


OPERATORS = (
    Operator(
        name="adam",
        doc="One step of Adam, as PyTorch's `AdamW`. The server keeps the moments with `param`.",
        inputs=(
            Input("param", "A float variable, which is updated in place"),
            Input("grad", "Shaped like `param`; sparse rows update only those rows", sparse=True),
        ),
        attrs=(
            Attr("learning_rate", "number", None, "The step size", required=True, runtime=True),
            Attr("beta1", "number", 0.9, "How much of the first moment a step keeps"),
            Attr("beta2", "number", 0.999, "How much of the second moment a step keeps"),
            Attr("epsilon", "number", 1e-8, "Added to the root of the second moment"),
            Attr("weight_decay", "number", 0, "A step takes `learning_rate` times this of `param`"),
        ),
        outputs=(),
        writes=Write("param", moments=True),
        infer=_infer_adam,
        lower=_lower_adam,
        has_float64=False,
        example={
            "inputs": {"param": {"ref": "example"}, "grad": [[1, -2], [0, 3]]},
            "attrs": {"learning_rate": 0.001},
        },
    ),
    Operator(
        name="assign",
        doc="Overwrites a variable, as `variable[...] = value`.",
        inputs=(
            Input("variable", "A variable of any dtype"),
            Input("value", "Broadcast to the variable's shape, and cast to its dtype"),
        ),
        outputs=(),
        writes=Write("variable", any_dtype=True),
        integers="stores",
        infer=_infer_assign,
        lower=_lower_assign,
        example={"inputs": {"variable": {"ref": "example"}, "value": [1, 2]}},
    ),
)

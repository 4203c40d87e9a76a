"""An operator: a schema, the rule for its types, and the way to its kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from kernelserve.errors import ServiceError
from kernelserve.wire import FLOAT_DTYPES

from .inference import InferenceContext
from .schema import OUT_DTYPE, Input, Output, Schema, Write
from .types import TensorType, Type

Types: TypeAlias = Mapping[str, Type]


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator(Schema):
    # Makes every check, and gives the type of each output that is wanted, or of more.
    infer: Callable[[InferenceContext], Types]
    # Emits kernels for a use that `infer` has passed. It takes a LoweringContext.
    lower: Callable[[Any], None]
    batching: Literal["rows", "sequences"] | None = None  # how calls merge along x's first axis

    def output_types(
        self,
        inputs: Mapping[str, Sequence[Type]],
        attrs: Mapping[str, Any],
        wanted: Collection[str] | None,
    ) -> Types:
        """Checks a use of the operator. `wanted` of None asks for the usual outputs."""
        ctx = InferenceContext(self, inputs, attrs, wanted)
        types = self.infer(ctx)
        ctx.check_runtime_attrs()
        if write := self.written(attrs):
            _check_write(ctx, write)
        return {name: types[name] for name in ctx.wanted}


def not_a_variable(write: Write) -> ServiceError:
    message = f'{write.flag} needs {write.input} to be a variable, as in {{"ref": "table"}}'
    return ServiceError("invalid_request", message)


def _check_write(ctx: InferenceContext, write: Write) -> None:
    """Whether the input is indeed a variable is checked on every call."""
    name, (x,) = write.input, ctx.inputs[write.input]
    if not isinstance(x, TensorType):
        raise not_a_variable(write)
    if x.dtype not in FLOAT_DTYPES:
        message = f"{write.flag} needs floats, but {name} is {x.dtype} {x}"
        raise ServiceError("dtype_mismatch", message)
    if (dtype := ctx.dtype(x.dtype)) != x.dtype:
        message = f"a variable keeps its dtype: {name} is {x.dtype}, and out_dtype {dtype}"
        raise ServiceError("variable_conflict", message)


def gradient_of(
    forward: Operator,
    lower: Callable[[Any], None],
    out_shape: tuple[int, ...],
    infer: Callable[[InferenceContext], Types] | None = None,
) -> Operator:
    """Declares `<forward>_grad`. `out_shape` is that of the result of the forward example."""
    grad_out = Input("grad_out", "Gradient of the loss with respect to `out`", data=False)
    example = dict(forward.example)
    example["inputs"] = {**example["inputs"], "grad_out": np.ones(out_shape).tolist()}
    return Operator(
        name=f"{forward.name}_grad",
        doc=f"The gradients of `{forward.name}`.",
        inputs=(*forward.inputs, grad_out),
        attrs=tuple(a for a in forward.attrs if a.differentiable and a is not OUT_DTYPE),
        outputs=tuple(
            Output(
                f"grad_{each.name}", f"Shaped like `{each.name}`", needs=each.name, many=each.many
            )
            for each in forward.inputs
            if each.differentiable
        ),
        infer=infer or partial(_infer_gradients, forward),
        lower=lower,
        example=example,
    )


def _infer_gradients(forward: Operator, ctx: InferenceContext) -> Types:
    """The forward operator makes the checks, and each gradient is shaped like its input."""
    inputs = {name: types for name, types in ctx.inputs.items() if name != "grad_out"}
    attrs = {**ctx.attrs, "out_dtype": "float32"}
    ctx.grad_out(forward.output_types(inputs, attrs, ["out"])["out"].shape)
    gradients = {}
    for spec in forward.inputs:
        for index, x in enumerate(inputs.get(spec.name, ())):
            name = f"grad_{spec.name}_{index}" if spec.many else f"grad_{spec.name}"
            if ctx.wants(name):
                gradients[name] = TensorType(ctx.gradient_dtype(spec.name, index), x.shape)
    return gradients

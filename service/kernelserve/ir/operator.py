"""An operator: a schema, the rule for its types, and the way to its kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from kernelserve.errors import ServiceError
from kernelserve.wire import FLOAT_DTYPES

from .inference import InferenceContext
from .schema import Schema, Write
from .types import TensorType, Type

Types: TypeAlias = Mapping[str, Type]


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator(Schema):
    # Makes every check, and gives the type of each output that is wanted, or of more.
    infer: Callable[[InferenceContext], Types]
    # Emits kernels for a use that `infer` has passed. It takes a LoweringContext.
    lower: Callable[[Any], None]
    # Adds the nodes that take its outputs' gradients to its inputs. It takes a Backward.
    vjp: Callable[[Any], Mapping[str, Any]] | None = None
    packs_sequences: bool = False  # whether a 2-D x's rows stay out of a lone call's key
    is_random: bool = False  # then no pass folds its nodes, or merges two that are equal

    def output_types(
        self,
        inputs: Mapping[str, Sequence[Type]],
        attrs: Mapping[str, Any],
        wanted: Collection[str] | None,
    ) -> Types:
        """Checks a use of the operator. `wanted` of None asks for the usual outputs."""
        ctx = InferenceContext(self, inputs, attrs, wanted)
        if not self.has_float64:
            ctx.refuse_float64(self.name)
        types = self.infer(ctx)
        ctx.check_runtime_attrs()
        if write := self.written(attrs):
            _check_write(ctx, write)
        return {name: types[name] for name in ctx.wanted}


def not_a_variable(write: Write) -> ServiceError:
    rule = f"{write.flag} needs {write.input} to" if write.flag else f"{write.input} must"
    return ServiceError("invalid_request", f'{rule} be a variable, as in {{"ref": "table"}}')


def _check_write(ctx: InferenceContext, write: Write) -> None:
    """Checks an update's types. Each call checks that its target is indeed a variable."""
    name, (x,) = write.input, ctx.inputs[write.input]
    if not isinstance(x, TensorType):
        raise not_a_variable(write)
    if x.dtype not in FLOAT_DTYPES and not write.any_dtype:
        message = f"{write.flag or 'the update'} needs floats, but {name} is {x.dtype} {x}"
        raise ServiceError("dtype_mismatch", message)
    if (dtype := ctx.dtype(x.dtype)) != x.dtype:
        message = f"a variable keeps its dtype: {name} is {x.dtype}, and out_dtype {dtype}"
        raise ServiceError("variable_conflict", message)

"""How an operator is declared. Checks, /v1/ops, OpenAPI and the reference all come from here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from kernelserve.lowering.context import LoweringContext

# "scale" is one number or a list of them. "dims" is a list of integers and dimension names.
AttrKind = Literal["flag", "int", "number", "scale", "choice", "dtype", "axes", "dims"]


@dataclass(frozen=True, slots=True)
class Input:
    name: str
    doc: str
    optional: bool = False
    indices: bool = False  # a bare list is read as int64
    data: bool = True  # takes part in deciding the result's dtype
    sparse: bool = False  # may be sparse rows
    many: bool = False  # a list of values
    weight: bool = False  # worth keeping resident; calls that share it can be merged
    differentiable: bool = True


@dataclass(frozen=True, slots=True)
class Attr:
    name: str
    kind: AttrKind
    default: Any
    doc: str
    required: bool = False
    choices: tuple[str, ...] = ()
    expected: str = ""  # describes the choices where suggesting the nearest one would mislead
    runtime: bool = False  # read on every call, so that a new value needs no new plan
    differentiable: bool = True  # the gradient operator takes it too


@dataclass(frozen=True, slots=True)
class Output:
    name: str
    doc: str
    optional: bool = False  # returned only when asked for
    needs: str | None = None  # exists only if this input is given and is a float tensor
    many: bool = False  # one for each entry of a list input: name_0, name_1, ...


OUT_DTYPE = Attr("out_dtype", "dtype", None, "Overrides the dtype of the results")


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    doc: str
    inputs: tuple[Input, ...]
    attrs: tuple[Attr, ...]
    outputs: tuple[Output, ...]
    lower: Callable[[LoweringContext], None]  # checks a use of the operator and emits its kernels
    example: Mapping[str, Any]  # a request body that runs
    batching: Literal["rows", "sequences"] | None = None  # how calls merge along x's first axis
    input_named: Mapping[str, Input] = field(init=False)
    attr_named: Mapping[str, Attr] = field(init=False)
    usual_outputs: frozenset[str] | None = field(init=False)  # None if they depend on the inputs

    def __post_init__(self) -> None:
        object.__setattr__(self, "attrs", (*self.attrs, OUT_DTYPE))
        object.__setattr__(self, "input_named", {each.name: each for each in self.inputs})
        object.__setattr__(self, "attr_named", {each.name: each for each in self.attrs})
        usual = frozenset(each.name for each in self.outputs if not each.optional)
        depends = "in_place" in self.attr_named or any(each.needs for each in self.outputs)
        object.__setattr__(self, "usual_outputs", None if depends else usual)


def gradient_of(
    forward: Operator, lower: Callable[[LoweringContext], None], out_shape: tuple[int, ...]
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
        lower=lower,
        example=example,
    )

"""An operator's inputs, attributes and outputs. The checks of names, /v1/ops, OpenAPI, the SDK's
methods and the reference all come from here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# "scale" is one number or a list of them. "dims" is a list of integers and dimension names.
# "padding" is as "axes", or one of the choices.
AttrKind = Literal["flag", "int", "number", "scale", "choice", "dtype", "axes", "dims", "padding"]


@dataclass(frozen=True, slots=True)
class Input:
    name: str
    doc: str
    optional: bool = False
    indices: bool = False  # a bare list is read as int64
    flags: bool = False  # a bare list of true and false is read as bool
    data: bool = True  # takes part in deciding the result's dtype
    sparse: bool = False  # may be sparse rows
    many: bool = False  # a list of values
    weight: bool = False  # worth keeping resident, and packing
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
    exact: bool = False  # a run-time number that is read as int64
    differentiable: bool = True  # the gradient operator takes it too
    private: bool = False  # only models' graphs set it, and no request can


@dataclass(frozen=True, slots=True)
class Output:
    name: str
    doc: str
    optional: bool = False  # returned only when asked for
    needs: str | None = None  # exists only if this input is given and is a float tensor
    many: bool = False  # one for each entry of a list input: name_0, name_1, ...


@dataclass(frozen=True, slots=True)
class Write:
    """The operator updates `input`, and has no outputs: always, or with the attribute `flag`."""

    input: str
    flag: str | None = None
    any_dtype: bool = False  # otherwise only floats
    moments: bool = False  # it also updates the moments that the variable has for Adam


X = Input("x", "Any tensor")
OUT_DTYPE = Attr("out_dtype", "dtype", None, "Overrides the dtype of the results")


@dataclass(frozen=True, eq=False, kw_only=True)
class Schema:
    name: str
    doc: str
    inputs: tuple[Input, ...] = (X,)
    attrs: tuple[Attr, ...] = ()  # once it is made, only the public ones
    outputs: tuple[Output, ...] = (Output("out", "Shaped like `x`"),)
    example: Mapping[str, Any] = field(default_factory=dict)  # a request body that runs
    private: bool = False  # only models' graphs use it, and no request can
    writes: Write | None = None
    # What it does with integers, if it can keep them exact. One that "rounds", as a quotient does,
    # gives them only if out_dtype asks. One that compares or stores them is always exact.
    integers: Literal["computes", "rounds", "moves", "compares", "stores"] | None = None
    has_float64: bool = True  # otherwise that out_dtype is refused
    input_named: Mapping[str, Input] = field(init=False)
    attr_named: Mapping[str, Attr] = field(init=False)
    public_attr_named: Mapping[str, Attr] = field(init=False)
    usual_outputs: frozenset[str] | None = field(init=False)  # None if they depend on the inputs

    def __post_init__(self) -> None:
        attrs = (*self.attrs, OUT_DTYPE)
        object.__setattr__(self, "attrs", tuple(each for each in attrs if not each.private))
        object.__setattr__(self, "input_named", {each.name: each for each in self.inputs})
        object.__setattr__(self, "attr_named", {each.name: each for each in attrs})
        object.__setattr__(self, "public_attr_named", {each.name: each for each in self.attrs})
        usual = frozenset(each.name for each in self.outputs if not each.optional)
        depends = self.writes or any(each.needs for each in self.outputs)
        object.__setattr__(self, "usual_outputs", None if depends else usual)

    def written(self, attrs: Mapping[str, Any]) -> Write | None:
        """What a use with these attributes writes."""
        write = self.writes
        return write if write and (write.flag is None or attrs.get(write.flag)) else None

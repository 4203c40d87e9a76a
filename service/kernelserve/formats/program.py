"""The one definition of a program. Requests, model.json and the OpenAPI document all use it."""

from __future__ import annotations

import hashlib
from typing import Annotated, Any, TypeVar

import msgspec
import pydantic
from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, WithJsonSchema

from kernelserve import wire
from kernelserve.errors import ServiceError, suggestion, unknown_name
from kernelserve.ops import OPERATORS
from kernelserve.wire import brief

T = TypeVar("T")

RUN_MODEL = "run_model"  # the op of a step that is a whole model, which its one attribute names
GRADIENTS = "gradients"  # the op of a step that differentiates earlier ones


def _without_nulls(node: object) -> object:
    if type(node) is not dict or None not in node.values():
        return node
    return {key: value for key, value in node.items() if value is not None}


def _dtype(spelling: object) -> str:
    try:
        return wire.parse_dtype(spelling)[0]
    except wire.WireError as error:
        hint = suggestion(spelling, wire.ITEM_SIZES) if isinstance(spelling, str) else ""
        raise wire.WireError(f"{error}.{hint}") from None


def _dimension(size: object) -> object:
    if (type(size) is int and 0 <= size < 1 << 62) or (type(size) is str and size):
        return size
    raise ValueError(f'a dimension is a size or a name such as "batch", not {brief(size)}')


def _value(node: object, info: pydantic.ValidationInfo, names: bool = False) -> wire.Value:
    """Reads a wire value. The context may allow `specs`, which are tensors without data, or name
    the `weights` file that takes the place of refs."""
    context = info.context or {}
    value = wire.read_value(node, specs=context.get("specs", False), names=names)
    if "weights" in context and any(type(each) is wire.Ref for each in leaves(value)):
        raise ValueError(f"a model has no refs; its tensors go in {context['weights']}")
    return value


def _step_input(node: object, info: pydantic.ValidationInfo) -> wire.Value | str:
    return node if type(node) is str else _value(node, info, names=True)


def leaves(value: Any) -> list[Any]:
    """The entries of a list input and the halves of sparse rows. Nested numbers are one leaf."""
    if type(value) is wire.Sparse:
        return [value.rows, value.values]
    if type(value) is list and not {int, float, bool, list}.issuperset(map(type, value)):
        return [leaf for entry in value for leaf in leaves(entry)]
    return [value]


def _described(name: str) -> WithJsonSchema:
    """A placeholder, which the OpenAPI document replaces with a hand-written schema."""
    return WithJsonSchema({"x-schema": name})


Map = Annotated[dict[str, T], BeforeValidator(_without_nulls)]
DType = Annotated[str, PlainValidator(_dtype), _described("DType")]
Dimension = Annotated[int | str, PlainValidator(_dimension), _described("Dimension")]
InputValue = Annotated[Any, PlainValidator(_value), _described("Value")]
StepInput = Annotated[Any, PlainValidator(_step_input), _described("StepInput")]


class Section(pydantic.BaseModel):
    """A field's description also ends the sentence "It must be ..." in a refusal."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, fields: object) -> object:
        return _without_nulls(fields)


class Declared(Section):
    """An input's dtype and shape. A string in the shape names a dimension."""

    dtype: DType = Field(description="a dtype")
    shape: list[Dimension] = Field(description="a list of sizes and dimension names")


class Step(Section):
    """A string among `inputs`, alone or in a list, names a program input or an earlier result."""

    op: str = Field(description="an operator's name")
    inputs: Map[StepInput] = Field({}, description="a map of the operator's inputs")
    attrs: Map[Any] = Field({}, description="a map of its attributes")
    outputs: Map[str] = Field({}, description='a map that names results, as in {"out": "h"}')


class Program(Section):
    """Steps that run in order, and the results to return."""

    signature: Map[Declared] = Field({}, description="a map of inputs' dtypes and shapes")
    inputs: Map[InputValue] = Field({}, description="a map of values by name")
    steps: list[Step] = Field(description="a list of steps")
    outputs: list[str] = Field(description="a list of the names to return, which may be empty")

    def content_name(self) -> str:
        """The program's hash, which does not depend on its format or its order of keys."""
        try:
            content = msgspec.msgpack.encode(self, enc_hook=vars, order="deterministic")
        except OverflowError:
            message = "a stored program's whole numbers must fit in 64 bits"
            raise ServiceError("invalid_request", message) from None
        return wire.CONSTANT_PREFIX + hashlib.sha256(content).hexdigest()


def read_program(document: Any, *, specs: bool = False) -> Program:
    """The program in a request's body."""
    try:
        return Program.model_validate(document, context={"specs": specs})
    except pydantic.ValidationError as invalid:
        problems = invalid.errors(include_url=False)
    # A misspelt key is also a missing one, and the spelling is what helps.
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    raise _refusal(document, problem) from None


def _refusal(document: Any, problem: Any) -> ServiceError:
    section: type[Section] = Program
    node, path, place = document, problem["loc"], "a program"
    match path:
        case ("steps", int(index), *path):
            section, node, place = Step, node["steps"][index], f"step {index}"
            if type(node) is dict and type(op := node.get("op")) is str and op in OPERATORS:
                place += f" ({op})"
        case ("signature", str(name), *path) if path != ["[key]"]:
            section, node, place = Declared, node["signature"][name], f"signature of {brief(name)}"
    error = _field_refusal(section, node, list(path), problem)
    return error if section is Program and path else error.within(place)


def _field_refusal(
    section: type[Section], node: Any, path: list[Any], problem: Any
) -> ServiceError:
    fields, cause = section.model_fields, problem.get("ctx", {}).get("error")
    if not path:
        message = f"must be a map of {', '.join(fields)}, but is {brief(node)}"
    elif path[0] not in fields:
        return unknown_name("invalid_request", "key", str(path[0]), fields)
    elif isinstance(cause, wire.WireError):
        code = "too_large" if isinstance(cause, wire.TooLarge) else "invalid_tensor"
        error = ServiceError(code, str(cause))
        return error.within(f"input {brief(path[1])}") if path[0] == "inputs" else error
    elif problem["type"] == "missing":
        message = f"{path[0]} is required: {fields[path[0]].description}"
    else:
        message = f"{path[0]} must be {fields[path[0]].description}, but is {brief(node[path[0]])}"
    return ServiceError("invalid_request", message)

"""What each converter accepts, as its signature says, and what ONNX's schema allows.

A converter takes the builder, then the node's inputs in order, then its attributes by name. A
`Literal` lists the values of an attribute that are supported.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from onnx import AttributeProto, TensorProto, defs

from .builder import Builder
from .converters import CONVERTERS
from .errors import invalid, require, unsupported
from .tensors import DTYPES, FOUR_BITS
from .terms import Term

_MOST_OUTPUTS = 4  # of an operator of another domain
OLDEST = 9
NEWEST = min(29, defs.onnx_opset_version())  # a later one may change what an operator means

# Attributes that only matter to dtypes or modes that are refused, or that ask for less precision
# or less order than is always given.
_IMMATERIAL = frozenset(
    {
        "activation_alpha",
        "activation_beta",
        "extrapolation_value",
        "momentum",
        "precision",
        "round_mode",
        "saturate",
        "seed",
        "softmax_precision",
        "sorted",
        "stash_type",
    }
)
_LIST_TYPES: Mapping[int, int] = {
    AttributeProto.INT: AttributeProto.INTS,
    AttributeProto.FLOAT: AttributeProto.FLOATS,
    AttributeProto.STRING: AttributeProto.STRINGS,
}
_TYPE_NAMES = {
    dtype: f"tensor({TensorProto.DataType.Name(code).lower()})"
    for code, dtype in {**DTYPES, **FOUR_BITS}.items()
}


@dataclass(frozen=True, slots=True)
class Signature:
    convert: Callable[..., Term | Sequence[Term | None]]
    inputs: tuple[str, ...]  # without a last one that takes any number
    reads: Mapping[int, str]  # the inputs whose values it needs, and how it takes them
    choices: Mapping[str, tuple[object, ...]]  # for each parameter; none if anything will do
    defaults: Mapping[str, float]  # of the float attributes, rounded to float32 as ONNX has them

    def refusals(self, attrs: Mapping[str, Any]) -> Iterator[str]:
        for name, value in attrs.items():
            if name not in self.choices and name not in _IMMATERIAL:
                yield f"the attribute {name} is not supported"
            elif choices := self.choices.get(name):
                for each in value if isinstance(value, list) else [value]:
                    if each not in choices:
                        yield f"{name}={each!r} is not supported (only {_listed(choices)})"

    def call(
        self, builder: Builder, inputs: Sequence[Term | None], attrs: Mapping[str, Any]
    ) -> Sequence[Term | None]:
        given: list[Any] = list(inputs)
        for index, kind in self.reads.items():
            if kind != "known" and index < len(inputs) and (x := inputs[index]):
                given[index] = builder.sizes(x) if kind == "sizes" else builder.numbers(x)
        named = {name: value for name, value in attrs.items() if name in self.choices}
        results = self.convert(builder, *given, **{**self.defaults, **named})
        return [results] if isinstance(results, Term) else results


def signature_of(operator: str, opset: int) -> Signature:
    is_renamed = (operator, opset) == ("Resize", 10)  # it had only the new name yet
    return _signature("Upsample" if is_renamed else operator)


@cache
def _signature(operator: str) -> Signature:
    convert = CONVERTERS[operator]
    hints = get_type_hints(convert, include_extras=True)
    _, *parameters = inspect.signature(convert).parameters.values()
    inputs = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    reads = {
        index: marks[-1]
        for index, name in enumerate(inputs)
        if (marks := _within(hints[name], Annotated))
    }
    for each in parameters:
        if each.kind is each.VAR_KEYWORD:  # as Unpack[a TypedDict]
            hints |= get_type_hints(*get_args(hints.pop(each.name)))
    choices = {name: _within(hint, Literal) for name, hint in hints.items()}
    defaults = {
        each.name: float(np.float32(each.default))
        for each in parameters
        if each.kind is each.KEYWORD_ONLY and isinstance(each.default, float)
    }
    return Signature(convert, inputs, reads, choices, defaults)


def _within(hint: object, form: object) -> tuple[Any, ...]:
    """The arguments of the first such form in a type hint."""
    if get_origin(hint) is form:
        return get_args(hint)
    return next(filter(None, (_within(each, form) for each in get_args(hint))), ())


def _listed(choices: Sequence[object]) -> str:
    return ", ".join(str(each) for each in choices if each not in (None, ""))


class Schema:
    """An operator's definition in one opset. Asking `onnx` each time would be slow."""

    def __init__(self, definition: Any) -> None:  # an OpSchema, whose stubs lack its functions
        self.definition = definition
        self.attributes = {name: int(each.type) for name, each in definition.attributes.items()}
        self._required = [name for name, each in definition.attributes.items() if each.required]
        self._inputs = definition.inputs
        option = defs.OpSchema.FormalParameterOption
        self._optional: list[bool] = [each.option == option.Optional for each in self._inputs]
        self._input_counts = range(definition.min_input, definition.max_input + 1)
        self._output_counts = range(1, definition.max_output + 1)
        self._fitting: set[tuple[str | None, ...]] = set()

    def refusals(
        self, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, int]
    ) -> Iterator[str]:
        """What is wrong with a node that has these names, and attributes of these types."""
        if len(inputs) not in self._input_counts:
            yield f"it cannot have {len(inputs)} inputs"
        elif not all(name or self._is_optional(index) for index, name in enumerate(inputs)):
            yield "an input that it requires is left out"
        if len(outputs) not in self._output_counts:
            yield f"it cannot have {len(outputs)} outputs"
        for name in self._required:
            if name not in attributes:
                yield f"the attribute {name} is required"
        for name, kind in attributes.items():
            if name not in self.attributes:
                yield f"it has no attribute {name!r} in the model's opset"
            elif kind != self.attributes[name]:
                yield f"the attribute {name} has the wrong type"

    def _is_optional(self, index: int) -> bool:
        return self._optional[min(index, len(self._optional) - 1)]

    def check_dtypes(self, inputs: Sequence[Term | None]) -> None:
        dtypes = tuple(x.dtype if x else None for x in inputs)
        if dtypes in self._fitting:
            return
        bound: dict[str, str] = {}
        for index, dtype in enumerate(dtypes):
            formal = self._inputs[min(index, len(self._inputs) - 1)]
            if dtype is None:
                continue
            require(_TYPE_NAMES[dtype] in formal.types, f"its {formal.name} cannot be {dtype}")
            if formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
                other = bound[formal.type_str]
                raise invalid(f"its inputs must have one dtype, but have {other} and {dtype}")
        if len(dtypes) <= len(self._inputs) + 1:  # lists of any length would pile up
            self._fitting.add(dtypes)


class _OwnSchema(Schema):
    """For an operator that ONNX does not define. Its converter's signature stands in."""

    def __init__(self, convert: Callable[..., Any]) -> None:
        hints = get_type_hints(convert)
        _, *parameters = inspect.signature(convert).parameters.values()
        inputs = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        named = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
        kinds, most = {each.name: hints[each.name] for each in named}, len(inputs)
        self._optional = [NoneType in get_args(hints[each.name]) for each in inputs]
        for each in parameters:
            if each.kind is each.VAR_KEYWORD:
                kinds |= get_type_hints(*get_args(hints[each.name]))
            elif each.kind is each.VAR_POSITIONAL:
                self._optional, most = [*self._optional, False], sys.maxsize - 1
        self.definition = None
        self.attributes = {name: _attribute_type(hint) for name, hint in kinds.items()}
        self._required = [each.name for each in named if each.default is each.empty]
        self._input_counts = range(self._optional.count(False), most + 1)
        self._output_counts = range(1, _MOST_OUTPUTS + 1)

    def refusals(
        self, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, int]
    ) -> Iterator[str]:
        known = {name: kind for name, kind in attributes.items() if name in self.attributes}
        for name in sorted(attributes.keys() - known.keys() - _IMMATERIAL):
            yield f"the attribute {name} is not supported"
        yield from super().refusals(inputs, outputs, known)
        if len(inputs) in self._input_counts and not all(self._optional[len(inputs) :]):
            yield "an input that it requires is left out"

    def check_dtypes(self, inputs: Sequence[Term | None]) -> None:
        """Our own operators do."""


def _attribute_type(hint: object) -> int:
    if NoneType in get_args(hint):
        return _attribute_type(get_args(hint)[0])
    if get_origin(hint) is list:
        return _LIST_TYPES[_attribute_type(*get_args(hint))]
    choices = _within(hint, Literal)
    kind: Any = type(choices[0]) if choices else hint
    return {int: AttributeProto.INT, float: AttributeProto.FLOAT, str: AttributeProto.STRING}[kind]


@lru_cache(4096)
def schema_of(operator: str, opset: int) -> Schema:
    if not defs.has(operator):
        if operator not in CONVERTERS:
            raise unsupported(operator)
        return _OwnSchema(CONVERTERS[operator])
    if operator == "LayerNormalization":  # which ONNX Runtime's optimiser writes in any opset
        opset = max(opset, 17)
    require(opset <= NEWEST, f"opset {opset} is not supported; the newest is {NEWEST}")
    require(opset > 0 and defs.has(operator, opset), f"opset {opset} has no {operator}")
    definition = defs.get_schema(operator, opset)
    # Nothing that is supported changed its meaning from 7 to 9.
    if opset < 7 and definition.since_version != defs.get_schema(operator, 7).since_version:
        raise invalid(f"opset {opset} is not supported; export the model with {OLDEST} or later")
    return Schema(definition)

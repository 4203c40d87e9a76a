"""From protobuf to checked steps in running order, with functions written out where called."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx
from kernelserve.errors import ServiceError
from kernelserve.interruption import check_interrupted
from kernelserve.ir.graph import Value
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, helper

from .converters import CONVERTERS
from .errors import Causes, FatalImportError, require, unsupported
from .signatures import Schema, schema_of, signature_of
from .tensors import Tensors, dtype_of

_MOST_STEPS = 200_000
_DEEPEST = 50  # of functions and branches inside each other
_STANDARD = ("", "ai.onnx")
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


class Port(NamedTuple):
    """An input or an output, as the model declares it."""

    dtype: str
    shape: list[int | str] | None


@dataclass(slots=True, eq=False)
class Step:
    """An ONNX node. An empty name stands for an input or an output that is left out."""

    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    opset: int = 0
    schema: Schema | None = None  # None if it was refused
    attrs: dict[str, Any] = field(default_factory=dict)
    call: bytes = b""  # the node itself, if its definition depends on its inputs' types

    @property
    def place(self) -> str:
        return f"{self.operator} {self.name!r}"

    def reads(self) -> Iterator[str]:
        yield from filter(None, self.inputs)
        for branch in self.attrs.values():
            if isinstance(branch, Block):
                yield from branch.captured


@dataclass(slots=True, eq=False)
class Block:
    """A model's graph, or a branch."""

    constants: dict[str, Value | None]  # None if it was refused
    steps: list[Step]
    outputs: list[str]
    captured: list[str]  # what it reads from around it


class _Scope(NamedTuple):
    """Inside a function, names are its own, and attributes may refer to the caller's."""

    opset: int | None
    prefix: str = ""
    arguments: Mapping[str, str] = {}
    attributes: Mapping[str, AttributeProto] = {}
    callers: tuple[object, ...] = ()
    depth: int = 0

    def name(self, name: str) -> str:
        return self.arguments.get(name, text(name) and self.prefix + name)


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    if not isinstance(name, str):
        raise FatalImportError(
            "unreadable", f"the ONNX file is damaged: {name[:80]!r} is not a name"
        )
    return name


def opset_of(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    """A file may import ONNX's own operators several times, and then the highest version counts."""
    return max((each.version for each in imports if each.domain in _STANDARD), default=None)


class Reader:
    """Reads a model's nodes. It goes on after a fault, and leaves it in `causes`."""

    def __init__(
        self, tensors: Tensors, causes: Causes, functions: Iterable[FunctionProto] = ()
    ) -> None:
        self._tensors = tensors
        self._causes = causes
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._serials = itertools.count(1)

    @contextmanager
    def _at(self, place: str) -> Iterator[None]:
        check_interrupted()
        try:
            yield
        except FatalImportError:
            raise
        except ServiceError as error:
            self._causes.add(error.message, place)

    def ports(self, kind: str, declared: Iterable[onnx.ValueInfoProto]) -> dict[str, Port]:
        """The dtype of a port is empty if it is refused, or is an output's and not declared."""
        ports = {}
        for each in declared:
            name, place = text(each.name), f"the {kind} {each.name!r}"
            is_repeated, ports[name] = name in ports, Port("", None)
            with self._at(place):
                require(name, "it has no name")
                require(kind == "output" or not is_repeated, "it is declared twice")
                if kind == "input" or each.type.WhichOneof("value"):
                    ports[name] = _port(name, each.type)
        return ports

    def graph(self, graph: GraphProto, opset: int | None, inputs: Iterable[str]) -> Block:
        return self._block(graph, _Scope(opset), set(inputs))

    def definition(self, step: Step, body: FunctionProto) -> Block:
        """What a step stands for, by the function that its schema gave for its inputs' types."""
        assert step.schema
        given = {each.name: each for each in NodeProto.FromString(step.call).attribute}
        steps = self._inline(step, body, given | _defaults(step.schema, given), _Scope(step.opset))
        return Block({}, steps, list(step.outputs), [])

    def _block(self, graph: GraphProto, scope: _Scope, inputs: set[str]) -> Block:
        constants: dict[str, Value | None] = {}
        for tensor in graph.initializer:
            constants[name := scope.name(tensor.name)] = None
            with self._at(f"the initializer {name!r}"):
                constants[name] = self._tensors.initializer(tensor, name)
        for sparse in graph.sparse_initializer:
            constants[name := scope.name(sparse.values.name)] = None
            self._causes.add("sparse tensors are not supported", f"the initializer {name!r}")
        steps = [step for node in graph.node for step in self._steps(node, scope)]
        defined = inputs | constants.keys()
        for step in steps:
            for name in filter(None, step.outputs):
                if name in defined:
                    self._causes.add(f"its output {name!r} is defined twice", step.place)
                defined.add(name)
        outputs = [scope.name(each.name) for each in graph.output]
        read = dict.fromkeys([*(name for step in steps for name in step.reads()), *outputs])
        captured = [name for name in read if name not in defined]
        return Block(constants, self._ordered(steps), outputs, captured)

    def _ordered(self, steps: list[Step]) -> list[Step]:
        """The file's own order, if that is one in which they can run."""
        places = {name: index for index, step in enumerate(steps) for name in step.outputs}
        needs = {
            index: [places[name] for name in step.reads() if name in places]
            for index, step in enumerate(steps)
        }
        if all(each < index for index, needed in needs.items() for each in needed):
            return steps
        try:
            return [steps[index] for index in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError as error:
            for index in error.args[1]:
                self._causes.add("they form a cycle", steps[index].place)
            return [Step(step.operator, step.name, (), step.outputs) for step in steps]

    def _steps(self, node: NodeProto, scope: _Scope) -> list[Step]:
        if next(self._serials) > _MOST_STEPS or scope.depth > _DEEPEST:
            raise FatalImportError(
                "invalid_model",
                f"with its functions written out, the model has more than {_MOST_STEPS:,} nodes, "
                f"or nests them more than {_DEEPEST} deep",
            )
        inputs, outputs = (
            _without_absent(map(scope.name, names)) for names in (node.input, node.output)
        )
        is_standard = text(node.domain) in _STANDARD
        operator = text(node.op_type) if is_standard else f"{node.domain}.{text(node.op_type)}"
        name = scope.prefix + text(node.name) if node.name else next(filter(None, outputs), "")
        step = Step(operator, name, inputs, outputs, scope.opset or 0)
        with self._at(step.place):
            attributes = _attributes(node, scope)
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                defaults = {each.name: each for each in function.attribute_proto}
                return self._inline(step, function, defaults | attributes, scope)
            if not is_standard and operator not in CONVERTERS:
                raise unsupported(operator)
            require(scope.opset is not None, "the model imports no opset of ONNX's own operators")
            return self._standard(step, attributes, scope)
        return [step]

    def _standard(
        self, step: Step, attributes: dict[str, AttributeProto], scope: _Scope
    ) -> list[Step]:
        schema = schema_of(step.operator, step.opset)
        is_converted = step.operator in CONVERTERS or step.operator == "If"
        defined = schema.definition
        if not (is_converted or defined.has_function or defined.has_context_dependent_function):
            raise unsupported(step.operator)
        kinds = {name: int(each.type) for name, each in attributes.items()}
        refusals = list(schema.refusals(step.inputs, step.outputs, kinds))
        if is_converted and not refusals:
            step.attrs = {n: self._value(n, each, step, scope) for n, each in attributes.items()}
            if step.operator != "If":
                refusals += signature_of(step.operator, step.opset).refusals(step.attrs)
        for cause in refusals:
            self._causes.add(cause, step.place)
        if refusals:
            return [step]
        if not is_converted and defined.has_function:
            opset = version_for(step.opset, defined.function_opset_versions)
            body = FunctionProto.FromString(defined.get_function_with_opset_version(opset))
            return self._inline(step, body, attributes | _defaults(schema, attributes), scope)
        if not is_converted:
            call = helper.make_node(step.operator, step.inputs, step.outputs)
            for name, each in attributes.items():
                call.attribute.append(each)
                call.attribute[-1].name = name
            step.call = call.SerializeToString()
        step.schema = schema
        return [step]

    def _value(self, name: str, attribute: AttributeProto, step: Step, scope: _Scope) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            return self._tensors.read(value, step.outputs[0])
        if isinstance(value, GraphProto):
            require(not value.input, f"its {name} cannot have inputs")
            return self._block(value, scope._replace(depth=scope.depth + 1), set())
        if name in _DTYPE_ATTRIBUTES:
            return dtype_of(value) if value or name == "to" else None
        if isinstance(value, list | bytes):
            self._tensors.count(len(value))
        return _decoded(value)

    def _inline(
        self,
        call: Step,
        function: FunctionProto,
        attributes: Mapping[str, AttributeProto],
        scope: _Scope,
    ) -> list[Step]:
        key = (function.domain, function.name, function.overload)
        require(key not in scope.callers, "this function calls itself")
        fits = len(call.inputs) <= len(function.input) and len(call.outputs) <= len(function.output)
        require(fits, "it has more inputs or outputs than its function")
        inner = _Scope(
            opset=opset_of(function.opset_import) or scope.opset,
            prefix=f"{call.name[-200:]}#{next(self._serials)}/",
            arguments=dict(itertools.zip_longest(function.input, call.inputs, fillvalue="")),
            attributes=attributes,
            callers=(*scope.callers, key),
            depth=scope.depth + 1,
        )
        steps = [step for node in function.node for step in self._steps(node, inner)]
        identity = schema_of("Identity", 16)
        for formal, actual in zip(function.output, call.outputs, strict=False):
            if actual:
                require(result := inner.name(formal), f"its function leaves out {actual!r}")
                steps.append(Step("Identity", call.name, (result,), (actual,), 16, identity))
        return steps


def version_for(opset: int, versions: Sequence[int]) -> int:
    """Which of an operator's definitions to use. Each brings the opset that it is written in."""
    return max((each for each in versions if each <= opset), default=min(versions))


def _without_absent(names: Iterable[str]) -> tuple[str, ...]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


def _attributes(node: NodeProto, scope: _Scope) -> dict[str, AttributeProto]:
    attributes = {}
    for each in node.attribute:
        given = scope.attributes.get(each.ref_attr_name) if each.ref_attr_name else each
        if given is not None:
            require(not given.ref_attr_name, f"the attribute {each.name!r} has no value")
            attributes[text(each.name)] = given
    return attributes


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _defaults(schema: Schema, given: Mapping[str, AttributeProto]) -> dict[str, AttributeProto]:
    defaults = {name: each.default_value for name, each in schema.definition.attributes.items()}
    return {name: each for name, each in defaults.items() if each.type and name not in given}


def _port(name: str, declared: onnx.TypeProto) -> Port:
    kind = (declared.WhichOneof("value") or "missing").removesuffix("_type").replace("_", " ")
    require(kind == "tensor", f"its type is {kind}, and only tensors are supported")
    tensor = declared.tensor_type
    dtype = dtype_of(tensor.elem_type)
    if not tensor.HasField("shape"):
        return Port(dtype, None)
    return Port(dtype, [_size(each, f"{name}[{i}]") for i, each in enumerate(tensor.shape.dim)])


def _size(dimension: onnx.TensorShapeProto.Dimension, fallback: str) -> int | str:
    """Some exporters write -1 or "?" for any size at all."""
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    return text(dimension.dim_param).lstrip("?") or fallback.lstrip("?")

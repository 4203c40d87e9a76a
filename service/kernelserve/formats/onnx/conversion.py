"""One walk through a model's steps, for symbolic sizes or for real ones."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import NamedTuple, TypeAlias

from onnx.shape_inference import InferenceError

from kernelserve.errors import ServiceError
from kernelserve.interruption import check_interrupted
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Node
from kernelserve.ir.shapes import Shape
from kernelserve.ir.sizes import NeedsSizes
from kernelserve.wire import FLOAT_DTYPES, Tensor
from onnx import FunctionProto, TypeProto, helper

from .builder import MOST_ENTRIES, Builder, is_concrete
from .errors import Causes, FatalImportError, invalid, require
from .reader import Block, Port, Reader, Step, version_for
from .signatures import signature_of
from .tensors import DTYPES, FourBits, Tensors
from .terms import Term

# Operators that read the elements of only their first inputs, and of how many.
_READS = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}
# The inputs that may be weights of int4 or uint4.
_FOUR_BIT_INPUTS = {
    "DequantizeLinear": (0, 2),
    "com.microsoft.DequantizeLinear": (0, 2),
    "com.microsoft.GatherBlockQuantized": (0, 3),
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_COUNTING = ("NonZero", "Compress", "NonMaxSuppression")
_DRAWING = ("Random", "Bernoulli", "Multinomial")  # how the random operators' names begin
_CHANCE = "?chance"  # the source of their results
_MOST_FLOATS = 8  # in a shape tensor, such as Resize's scales

# The names of inputs, nested so that values share them. A set for each value would be quadratic.
_Sources: TypeAlias = "str | tuple[_Sources, ...]"


class Converted(NamedTuple):
    """A converted value: its term, the error that prevents one, or None if it needs real sizes."""

    term: Term | ServiceError | None
    sources: _Sources = ()  # the inputs whose elements go into it


Names: TypeAlias = MutableMapping[str, Converted]
_REFUSED = invalid("it was refused")  # where the cause is already known


class Conversion:
    """Converts a model's steps. It goes on past what fails or needs real sizes, to find every
    cause and every shape tensor."""

    def __init__(
        self, ports: Mapping[str, Port], tensors: Tensors, builder: Builder, causes: Causes
    ) -> None:
        self.shape_tensors: set[str] = set()
        self._ports = ports
        self._tensors = tensors
        self._causes = causes
        self._builder = builder
        self._names: dict[str, Converted] = {}

    def run(
        self, block: Block, shapes: Mapping[str, Shape | None], values: Mapping[str, Tensor]
    ) -> None:
        for name, (dtype, _) in self._ports.items():
            term: Term | ServiceError | None = None if dtype else _REFUSED
            if dtype and (shape := shapes[name]) is not None:
                term = self._builder.input(name, dtype, shape, values.get(name))
            self._names[name] = Converted(term, name)
        self._block(block, self._names)

    @property
    def nodes(self) -> Sequence[Node]:
        return self._builder.graph.nodes

    def term(self, name: str) -> Term | None:
        result = self._names.get(name)
        return result.term if result and isinstance(result.term, Term) else None

    def graph(self, outputs: Sequence[str]) -> Graph:
        if self._builder.measures:  # then it runs in parts
            raise NeedsSizes
        results = {name: self._names[name].term for name in outputs}
        for term in results.values():
            if isinstance(term, ServiceError):
                raise term.copy()
            _refuse_four_bits(term)
        terms = {name: term for name, term in results.items() if isinstance(term, Term)}
        if len(terms) < len(results) or len(self._builder.graph.inputs) < len(self._ports):
            raise NeedsSizes
        values = {}
        for name, term in terms.items():
            self._builder.node_name, self._builder.outputs = name, [name]
            values[name] = self._builder.value(term)
        return Graph(dict(self._builder.graph.inputs), self._builder.graph.nodes, values).pruned()

    def _block(self, block: Block, names: Names) -> None:
        for name, value in block.constants.items():
            names[name] = Converted(Term.of(value) if value else _REFUSED)
        for step in block.steps:
            check_interrupted()
            results = self._step(step, names)
            names.update(pair for pair in zip(step.outputs, results, strict=False) if pair[0])

    def _step(self, step: Step, names: Names) -> list[Converted]:
        inputs = [self._find(name, step.place, names) if name else None for name in step.inputs]
        sources = _sources(inputs[: _READS.get(step.operator)])
        sources = _CHANCE if step.operator.startswith(_DRAWING) else sources
        terms: Sequence[Term | ServiceError | None]
        try:
            if step.schema is None:
                return [Converted(_REFUSED, sources)] * len(step.outputs)
            for index, each in enumerate(inputs):
                if each and index not in _FOUR_BIT_INPUTS.get(step.operator, ()):
                    _refuse_four_bits(each.term)
            if step.operator == "If":
                return self._branch(step, inputs[0] or Converted(None), names)
            if step.call:
                return self._results(self._definition(step, inputs), step, names)
            terms = self._convert(step, inputs)
        except FatalImportError:
            raise
        except NeedsSizes:
            if step.operator in _COUNTING:
                self._builder.cut()
            terms = [_obstacle(inputs)] * len(step.outputs)
        except ServiceError as error:
            self._causes.add(error.message, step.place)
            terms = [error.within(step.place)] * len(step.outputs)
        return [Converted(term, sources) for term in terms]

    def _find(self, name: str, place: str, names: Names) -> Converted:
        if (result := names.get(name)) is None:
            self._causes.add(f"nothing defines {name!r}", place)
        return result or Converted(_REFUSED)

    def _convert(self, step: Step, inputs: Sequence[Converted | None]) -> Sequence[Term | None]:
        assert step.schema
        signature, builder = signature_of(step.operator, step.opset), self._builder
        for index in signature.reads:
            if index < len(inputs) and (given := inputs[index]):
                self._note_shape_tensors(given)
        terms = _terms(inputs)
        step.schema.check_dtypes(terms)
        builder.node_name, builder.outputs, builder.opset = step.name, step.outputs, step.opset
        try:
            results = signature.call(builder, terms, step.attrs)
        except (ArithmeticError, IndexError, ValueError):
            # Converters unpack shapes and lists as the operator's definition has them.
            given_as = ", ".join(str(x) for x in terms if x)
            raise invalid(f"its attributes and inputs ({given_as}) do not fit together") from None
        made = [index for index, result in enumerate(results) if result]
        wanted = [index for index, name in enumerate(step.outputs) if name]
        require(set(wanted) <= set(made), f"only {len(made)} of its outputs can be given")
        return results

    def _note_shape_tensors(self, result: Converted) -> None:
        """Notes that a shape or a branch hangs on this value. If that takes more than a few of the
        inputs' numbers, the model is cut."""
        inputs = _inputs_in(result.sources)
        if _CHANCE in inputs or not all(_may_be_shape_tensor(self._ports[n]) for n in inputs):
            self._builder.cut()
        self.shape_tensors |= inputs

    def _branch(self, step: Step, condition: Converted, names: Names) -> list[Converted]:
        branches: list[Block] = [step.attrs["else_branch"], step.attrs["then_branch"]]
        fits = all(len(each.outputs) >= len(step.outputs) for each in branches)
        require(fits, "its branches have fewer outputs than it has")
        self._note_shape_tensors(condition)
        try:
            return self._results(self._taken(step, [condition]), step, names)
        except NeedsSizes:
            pass
        # A branch may not suit the sizes for which it is not taken, so neither is converted.
        waiting = {
            name: Converted(None, self._find(name, step.place, names).sources)
            for name in step.reads()
        }
        either = zip(*(self._results(each, step, waiting) for each in branches), strict=False)
        return [Converted(_obstacle([condition]), _sources(results)) for results in either]

    def _taken(self, step: Step, inputs: Sequence[Converted | None]) -> Block:
        """The branch that an If takes."""
        (term,) = _terms(inputs)
        assert term
        is_flag = term.dtype == "bool" and not sizes.differ(term.size, 1)
        require(is_flag, f"its condition must be one bool, but is {term}")
        branch: Block = step.attrs[
            "then_branch" if any(self._builder.numbers(term)) else "else_branch"
        ]
        return branch

    def _results(self, block: Block, step: Step, around: Names) -> list[Converted]:
        names = ChainMap({}, around)
        self._block(block, names)
        return [
            self._find(name, step.place, names) if name else Converted(None)
            for name in block.outputs
        ]

    def _definition(self, step: Step, inputs: Sequence[Converted | None]) -> Block:
        """The steps that ONNX defines an operator by, for its inputs' types."""
        assert step.schema
        terms, defined = _terms(inputs), step.schema.definition
        step.schema.check_dtypes(terms)
        opset = version_for(step.opset, defined.context_dependent_function_opset_versions)
        types = [_type_of(x).SerializeToString() for x in terms]
        try:
            body = defined.get_context_dependent_function_with_opset_version(
                opset, step.call, types
            )
        except (InferenceError, RuntimeError, ValueError, IndexError):
            body = b""
        if not body and not all(is_concrete(x.shape) for x in terms if x):
            raise NeedsSizes
        require(body, "ONNX does not define it for these inputs and attributes")
        causes = Causes()
        block = Reader(self._tensors, causes).definition(step, FunctionProto.FromString(body))
        causes.check()
        return block


def _refuse_four_bits(term: Term | ServiceError | None) -> None:
    if isinstance(term, Term) and isinstance(term.value, FourBits):
        raise invalid(f"the dtype {term.dtype} is not supported, except in a weight to dequantise")


def _may_be_shape_tensor(port: Port) -> bool:
    """Whether an input is small enough to join a plan's key, and not a model's ordinary data."""
    if port.shape is None or not port.dtype:
        return port.dtype not in FLOAT_DTYPES
    is_float, long = port.dtype in FLOAT_DTYPES, [size for size in port.shape if size != 1]
    match long:
        case []:
            return True
        case [int(size)] if len(port.shape) == 1:
            return size <= (_MOST_FLOATS if is_float else MOST_ENTRIES)
        case _:  # such as a shape of any rank, or a length for each of a batch
            return len(port.shape) == 1 and not is_float


def _sources(results: Sequence[Converted | None]) -> _Sources:
    parts = tuple({id(r.sources): r.sources for r in results if r and r.sources}.values())
    return parts[0] if len(parts) == 1 else parts


def _inputs_in(sources: _Sources) -> set[str]:
    names, seen, pending = set(), set(), [sources]
    while pending:
        if isinstance(each := pending.pop(), str):
            names.add(each)
        elif id(each) not in seen:
            seen.add(id(each))
            pending += each
    return names


def _terms(results: Sequence[Converted | None]) -> list[Term | None]:
    terms = [each.term for each in results if each]
    if not all(isinstance(term, Term) for term in terms):
        raise NeedsSizes
    return [each.term if each and isinstance(each.term, Term) else None for each in results]


def _obstacle(results: Sequence[Converted | None]) -> ServiceError | None:
    return next((r.term for r in results if r and isinstance(r.term, ServiceError)), None)


def _type_of(x: Term | None) -> TypeProto:
    if x is None:
        return TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return helper.make_tensor_type_proto(_CODES[x.dtype], shape)

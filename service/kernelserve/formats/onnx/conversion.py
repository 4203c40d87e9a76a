"""One walk through a model's steps, for symbolic sizes or for real ones."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import NamedTuple, TypeAlias

from onnx.shape_inference import InferenceError

from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Node
from kernelserve.ir.shapes import Shape
from kernelserve.passes.prune import prune
from kernelserve.wire import FLOAT_DTYPES, Tensor
from onnx import FunctionProto, TypeProto, helper

from .builder import MOST_ENTRIES, Builder, is_concrete
from .errors import Causes, Hopeless, NeedsSizes, invalid, require
from .reader import Block, Port, Reader, Step, version_for
from .signatures import signature_of
from .tensors import DTYPES, Tensors
from .terms import Term

# How many of their inputs these take elements from, if not from all.
_READS = {"Shape": 0, "Size": 0, "CastLike": 1}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_MOST_DECIDING_FLOATS = 8


class _Result(NamedTuple):
    """What became of a value. In place of a term it has why there is none; None is to wait."""

    term: Term | ServiceError | None
    sources: frozenset[str] = frozenset()  # the inputs whose elements go into it


_Names: TypeAlias = MutableMapping[str, _Result]
_REFUSED = invalid("it was refused")  # where the cause is already known


class Conversion:
    """It goes on past what fails or has to wait, to find every cause and every deciding input."""

    def __init__(
        self, ports: Mapping[str, Port], tensors: Tensors, builder: Builder, causes: Causes
    ) -> None:
        self.deciding: set[str] = set()
        self._ports = ports
        self._tensors = tensors
        self._causes = causes
        self._builder = builder
        self._names: dict[str, _Result] = {}

    def run(
        self, block: Block, shapes: Mapping[str, Shape | None], values: Mapping[str, Tensor]
    ) -> None:
        for name, (dtype, _) in self._ports.items():
            term: Term | ServiceError | None = None if dtype else _REFUSED
            if dtype and (shape := shapes[name]) is not None:
                term = self._builder.input(name, dtype, shape, values.get(name))
            self._names[name] = _Result(term, frozenset({name}))
        self._block(block, self._names)

    @property
    def nodes(self) -> Sequence[Node]:
        return self._builder.graph.nodes

    def term(self, name: str) -> Term | None:
        result = self._names.get(name)
        return result.term if result and isinstance(result.term, Term) else None

    def graph(self, outputs: Sequence[str]) -> Graph:
        results = {name: self._names[name].term for name in outputs}
        for term in results.values():
            if isinstance(term, ServiceError):
                raise term.copy()
        terms = {name: term for name, term in results.items() if isinstance(term, Term)}
        if len(terms) < len(results) or len(self._builder.graph.inputs) < len(self._ports):
            raise NeedsSizes
        values = {}
        for name, term in terms.items():
            self._builder.node_name, self._builder.outputs = name, [name]
            values[name] = self._builder.value(term)
        return prune(Graph(dict(self._builder.graph.inputs), self._builder.graph.nodes, values))

    def _block(self, block: Block, names: _Names) -> None:
        for name, value in block.constants.items():
            names[name] = _Result(Term.of(value) if value else _REFUSED)
        for step in block.steps:
            results = self._step(step, names)
            names.update(pair for pair in zip(step.outputs, results, strict=False) if pair[0])

    def _step(self, step: Step, names: _Names) -> list[_Result]:
        inputs = [self._find(name, step.place, names) if name else None for name in step.inputs]
        sources = _sources(inputs[: _READS.get(step.operator)])
        terms: Sequence[Term | ServiceError | None]
        try:
            if step.schema is None:
                return [_Result(_REFUSED, sources)] * len(step.outputs)
            if step.operator == "If":
                return self._branch(step, inputs[0] or _Result(None), names)
            if step.call:
                return self._expand(step, inputs, names)
            terms = self._convert(step, inputs)
        except Hopeless:
            raise
        except NeedsSizes:
            terms = [_obstacle(inputs)] * len(step.outputs)
        except ServiceError as error:
            self._causes.add(error.message, step.place)
            terms = [error.within(step.place)] * len(step.outputs)
        return [_Result(term, sources) for term in terms]

    def _find(self, name: str, place: str, names: _Names) -> _Result:
        if (result := names.get(name)) is None:
            self._causes.add(f"nothing defines {name!r}", place)
        return result or _Result(_REFUSED)

    def _convert(self, step: Step, inputs: Sequence[_Result | None]) -> Sequence[Term | None]:
        assert step.schema
        signature, builder = signature_of(step.operator, step.opset), self._builder
        for index in signature.reads:
            if index < len(inputs) and (given := inputs[index]):
                self._decide(signature.inputs[index], given)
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

    def _decide(self, role: str, result: _Result) -> None:
        """Notes that a shape or a branch hangs on this value."""
        if data := sorted(name for name in result.sources if not _may_decide(self._ports[name])):
            raise invalid(
                f"its {role} depends on the data in {', '.join(map(repr, data))}, but a shape or "
                "a branch may depend only on sizes, and on inputs that are a few numbers"
            )
        self.deciding |= result.sources

    def _branch(self, step: Step, condition: _Result, names: _Names) -> list[_Result]:
        branches: list[Block] = [step.attrs["else_branch"], step.attrs["then_branch"]]
        fits = all(len(each.outputs) >= len(step.outputs) for each in branches)
        require(fits, "its branches have fewer outputs than it has")
        self._decide("condition", condition)
        try:
            (term,) = _terms([condition])
            assert term
            is_flag = term.dtype == "bool" and not sizes.differ(term.size, 1)
            require(is_flag, f"its condition must be one bool, but is {term}")
            return self._results(branches[any(self._builder.numbers(term))], step, names)
        except NeedsSizes:
            pass
        # A branch may not suit the sizes for which it is not taken, so neither is converted.
        waiting = {
            name: _Result(None, self._find(name, step.place, names).sources)
            for name in step.reads()
        }
        either = zip(*(self._results(each, step, waiting) for each in branches), strict=False)
        return [_Result(_obstacle([condition]), _sources(results)) for results in either]

    def _results(self, block: Block, step: Step, around: _Names) -> list[_Result]:
        names = ChainMap({}, around)
        self._block(block, names)
        return [
            self._find(name, step.place, names) if name else _Result(None) for name in block.outputs
        ]

    def _expand(self, step: Step, inputs: Sequence[_Result | None], names: _Names) -> list[_Result]:
        """An operator that ONNX defines by others, in a way that depends on its inputs' types."""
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
        return self._results(block, step, names)


def _may_decide(port: Port) -> bool:
    """Whether an input is small enough to join a plan's key, and not a model's ordinary data."""
    if port.shape is None or not port.dtype:
        return port.dtype not in FLOAT_DTYPES
    is_float, long = port.dtype in FLOAT_DTYPES, [size for size in port.shape if size != 1]
    match long:
        case []:
            return True
        case [int(size)] if len(port.shape) == 1:
            return size <= (_MOST_DECIDING_FLOATS if is_float else MOST_ENTRIES)
        case _:  # such as a shape of any rank, or a length for each of a batch
            return len(port.shape) == 1 and not is_float


def _sources(results: Sequence[_Result | None]) -> frozenset[str]:
    return frozenset().union(*(each.sources for each in results if each))


def _terms(results: Sequence[_Result | None]) -> list[Term | None]:
    terms = [each.term for each in results if each]
    if not all(isinstance(term, Term) for term in terms):
        raise NeedsSizes
    return [each.term if each and isinstance(each.term, Term) else None for each in results]


def _obstacle(results: Sequence[_Result | None]) -> ServiceError | None:
    return next((r.term for r in results if r and isinstance(r.term, ServiceError)), None)


def _type_of(x: Term | None) -> TypeProto:
    if x is None:
        return TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return helper.make_tensor_type_proto(_CODES[x.dtype], shape)

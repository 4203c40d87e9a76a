"""The graph that converters add to. Shape arithmetic is folded here, and adds no node."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernelserve.errors import ServiceError
from kernelserve.ir import shapes, sizes
from kernelserve.ir.formula import Formula, encode
from kernelserve.ir.graph import Graph, Node, Value
from kernelserve.ir.shapes import Concrete
from kernelserve.ir.sizes import NeedsSizes, Size, Symbolic
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.ops import ALL_OPERATORS
from kernelserve.passes.constants import Deferred, Evaluator, bytes_of, constant, deferred
from kernelserve.wire import ITEM_SIZES, NUMPY_DTYPES, Tensor, to_array

from .errors import invalid, require
from .measures import Element, Kind, Measures
from .tensors import Tensors
from .terms import Entries, Term

MOST_ENTRIES = 64  # of a tensor that is taken for shape arithmetic
_SIZE_DTYPES = ("int64", "int32", "bool")
_MOST_NUMBERS = 4096  # of an input that a converter reads, such as a Split's sizes


class Builder:
    def __init__(self, tensors: Tensors, limits: Limits, floors: Mapping[str, int]) -> None:
        self.graph = Graph()
        self.limits = limits
        self._naturals: set[Size] = set()  # sizes that are assumed not to be negative
        self.floors = dict(floors)  # the least that some dimensions can be
        self.hidden: set[str] = set()  # the names of values that callers cannot have
        self.measures: Measures | None = None  # once a size or a branch has depended on data
        # Of the ONNX node that is being converted.
        self.node_name = ""
        self.outputs: Sequence[str] = ("",)
        self.opset = 0
        self._tensors = tensors
        self._evaluator = Evaluator(limits, tensors.footprint, keeps_all=True)
        # For each value that comes from constants and shape tensors alone, the constant that it is.
        self._constants: dict[Value, Value] = {}

    def cut(self) -> Measures:
        """Notes that the model has to run in parts."""
        self.measures = self.measures or Measures(guesses=True)
        return self.measures

    def fork(self, measures: Measures, floors: Mapping[str, int]) -> Builder:
        """One that goes on from here, for the model's next part."""
        other = copy(self)
        other.graph = Graph(self.graph.inputs, list(self.graph.nodes))
        other.measures, other.floors = measures, dict(floors)
        other._naturals, other._constants = set(self._naturals), dict(self._constants)
        other._evaluator = Evaluator(self.limits, self._tensors.footprint, keeps_all=True)
        return other

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])

    def input(self, name: str, dtype: str, shape: shapes.Shape, given: Tensor | None) -> Term:
        value = Value(name, TensorType(dtype, given.shape if given else shape))
        self.graph.inputs[value] = (len(self.graph.inputs),)
        if given:
            self._constants[value] = constant(name, given)
        return Term.of(value)

    def literal(self, numbers: ArrayLike, dtype: str) -> Term:
        with np.errstate(over="ignore"):
            array = np.asarray(numbers).astype(NUMPY_DTYPES[dtype])
        return Term.of(self._tensors.constant(self.outputs[0], array))

    def known(self, entries: Any, dtype: str = "int64") -> Term:
        """A tensor of sizes."""
        array = np.array(entries, object)
        self.limits.check_shape(array.shape)
        return Term(dtype, array.shape, entries=array)

    def value(self, x: Term) -> Value:
        if x.value is None:
            assert x.entries is not None
            flat = list(x.entries.flat)
            if is_concrete(flat):
                wide = np.array([wrapped(each, "int64") for each in flat], np.int64)
                x.value = self.literal(wide.reshape(x.entries.shape), x.dtype).value
            else:
                x.value = self.emit("sizes", x.dtype, values=flat, shape=x.shape).value
        assert x.value
        return x.value

    # What is known of a tensor's elements.

    def entries(self, x: Term) -> Entries | None:
        """The elements of a few integers that depend on no request's data."""
        is_small = x.dtype in _SIZE_DTYPES and is_few(x.shape)
        if x.entries is None and is_small and self.is_computable(x):
            x.entries = self._array(x).astype(np.int64).astype(object)
        return x.entries

    def sizes(self, x: Term) -> list[Size]:
        entries = self.entries(x)
        if entries is None:
            return self.numbers(x, "size" if is_few(x.shape) and not x.is_float else "number")
        return list(entries.flat)

    def numbers(self, x: Term, kind: Kind = "number") -> list[Any]:
        if x.entries is not None and is_concrete(flat := list(x.entries.flat)):
            return flat
        if not self.is_computable(x) and not self.measures:
            raise NeedsSizes
        require(not sizes.exceeds(x.size, _MOST_NUMBERS), "{} is too large to decide a shape", x)
        if self.measures and not self.is_computable(x):
            return self.measures.read(self.value(x), self._elements(x), kind)
        return list(self._array(x).astype(np.float64 if x.is_float else np.int64).ravel().tolist())

    def _elements(self, x: Term) -> list[Any]:
        """Each as a number or a size if it is known, and else as the element that it copies. So a
        shape that was put together from a constant and a computed size keeps its constant."""
        elements: list[Any] = []
        pending = [x]
        while pending:
            if not isinstance(count := (x := pending.pop()).size, int):
                raise NeedsSizes
            node = self.producer(x := self.source(Term.of(self.value(x)), "reshape"))
            if self.is_computable(x):
                elements += self.numbers(x)
            elif node and node.operator.name == "sizes" and x.dtype == "int64":
                elements += node.attr("values")
            elif node and node.operator.name == "concat" and x.shape == (count,):
                pending += (Term.of(each) for each in node.inputs["xs"][::-1] if each.shape != (0,))
            else:
                elements += (Element(self.value(x), place) for place in range(count))
        return elements

    def count(self, x: Term, of: Term) -> Size:
        """One int64 that is not negative, as a size. It is the same whenever `of` is."""
        if self.is_computable(x):
            return self.sizes(x)[0]
        return self.cut().count(self.value(x), self.value(of))

    def producer(self, x: Term) -> Node | None:
        return next((n for n in reversed(self.graph.nodes) if x.value in n.outputs.values()), None)

    def source(self, x: Term, *operators: str) -> Term:
        """What `x` was before these operators, each of which has one input."""
        while (node := self.producer(x)) and node.operator.name in operators:
            x = Term.of(node["x"])
        return x

    def is_computable(self, x: Term) -> bool:
        return x.value is not None and self.is_fixed(x.value)

    def is_natural(self, size: Size) -> bool:
        return size in self._naturals or sizes.is_natural(size, self.floors)

    def assume_natural(self, size: Size) -> None:
        """Notes that this node fails if the size is negative. It becomes a guard, since a call
        may not need the node."""
        if isinstance(size, Symbolic) and not self.is_natural(size) and sizes.can_evaluate(size):
            self._naturals.add(size)
            if (bound := sizes.solve(size, -1)) and bound[1] >= 0:
                name, too_small = bound
                self.floors[name] = max(self.floors.get(name, 0), too_small + 1)

    def guards(self) -> frozenset[Size]:
        """The assumptions about sizes so far, as sizes that must not be negative."""
        others = (each for each in self._naturals if not sizes.is_natural(each, self.floors))
        return frozenset([*(sizes.named(name) - n for name, n in self.floors.items()), *others])

    def minimum(self, a: Size, b: Size) -> Size:
        return a if self.is_natural(b - a) else sizes.minimum(a, b, self.floors)

    def maximum(self, a: Size, b: Size) -> Size:
        return a if self.is_natural(a - b) else sizes.maximum(a, b, self.floors)

    def is_fixed(self, value: Value) -> bool:
        return bool(value.constant) or value in self._constants

    def _array(self, x: Term) -> NDArray[Any]:
        value = self._constants.get(value := self.value(x), value)
        if isinstance(value, Deferred):
            value = self._evaluator.evaluate([value])[value]
        return to_array(cast(Tensor, value.constant))

    # Nodes.

    def emit(self, operator: str, dtype: str | None = None, /, **arguments: Any) -> Term:
        """One of our operators, with its inputs and attributes. None leaves one out."""
        return self.emit_all(operator, ["out"], dtype, **arguments)[0]

    def emit_all(
        self, name: str, outputs: Sequence[str], dtype: str | None = None, /, **arguments: Any
    ) -> list[Term]:
        """`dtype` is that of the first output. It is spelled out only if it has to be."""
        operator = ALL_OPERATORS[name]
        inputs: dict[str, tuple[Value, ...]] = {}
        attrs: dict[str, Hashable] = {}
        for role, given in arguments.items():
            if given is None:
                continue
            if isinstance(given, Term):
                inputs[role] = (self.value(given),)
            elif role in operator.input_named:
                inputs[role] = tuple(map(self.value, given))
            elif given != operator.attr_named[role].default:
                attrs[role] = tuple(given) if isinstance(given, list) else given
                if operator.attr_named[role].kind == "dims":
                    _check_evaluable(given)
        names = dict.fromkeys(outputs, self.outputs[0] or self.node_name)
        try:
            node = self.graph.add(operator, inputs, attrs, names, self.node_name)
            if dtype and node.outputs[outputs[0]].dtype != dtype:
                self.graph.nodes.pop()
                attrs["out_dtype"] = dtype
                node = self.graph.add(operator, inputs, attrs, names, self.node_name)
        except ServiceError as error:  # whoever reports it names the node
            message = error.message.removeprefix(f"{self.node_name}: ")
            raise ServiceError(error.code, message) from None
        self._note(node)
        return [Term.of(value) for value in node.outputs.values()]

    def _note(self, node: Node) -> None:
        for value in node.outputs.values():
            for size in value.shape:
                if isinstance(size, Symbolic) and not sizes.is_simple(size):
                    raise NeedsSizes
                self.assume_natural(size)
            self.limits.check_shape([s if isinstance(s, int) else 1 for s in value.shape])
            self._note_tables(node, value.shape)
        if all(map(self.is_fixed, node.reads())) and node.is_foldable:
            needed = sum(map(bytes_of, node.outputs.values()))
            if needed > max(self.limits.memory, 4 * sum(map(bytes_of, node.reads()))):
                raise invalid(
                    f"it makes a constant of {needed:,} bytes, "
                    f"and max_request_bytes is {self.limits.memory:,}"
                )
            results = deferred(node.reading(self._constants))
            self._constants |= {value: results[role] for role, value in node.outputs.items()}

    def _note_tables(self, node: Node, shape: shapes.Shape) -> None:
        """`sizes.broadcast` takes a table that is cut to a length not to be empty."""
        for value in node.reads():
            for part, whole in zip(value.shape[::-1], shape[::-1], strict=False):
                rows = sizes.cap(part, whole) if isinstance(part, Symbolic) else None
                if isinstance(rows, Symbolic) and sizes.can_evaluate(rows):
                    self._naturals.add(rows - 1)

    def compute(self, formula: Formula, dtype: str | None = None) -> Term:
        """One pass over the elements: in int64 if nothing is a float, and else in float32.

        Unless it is given, the dtype is that of the first tensor in the formula.
        """
        xs, code = encode(formula)
        result = Term(dtype or next(_tensors(formula)).dtype, ())
        exact = not any(x.is_float for x in (*xs, result))
        return self.emit("formula", result.dtype, xs=xs, code=code, exact=exact)

    def fold(self, function: Callable[..., Size | None], dtype: str, *xs: Term) -> Term | None:
        """`function` of each element, if these are all sizes and it never gives None."""
        if dtype not in _SIZE_DTYPES or not all(
            x.entries is not None or (is_few(x.shape) and self.is_computable(x)) for x in xs
        ):
            return None
        operands = [self.entries(x) for x in xs]
        shape = shapes.broadcast_all(x.shape for x in xs)
        if shape is None or not is_few(shape) or any(each is None for each in operands):
            return None
        results = [function(*each) for each in np.broadcast(*cast(Any, operands))]
        if not all(isinstance(n, int) or (n and sizes.is_simple(n)) for n in results):
            return None
        flat = np.array([wrapped(cast(Size, each), dtype) for each in results], object)
        return self.known(flat.reshape(cast(Concrete, shape)), dtype)

    # Moving elements, which most converters have to.

    def reshape(self, x: Term, shape: Sequence[Size]) -> Term:
        if tuple(shape) == x.shape:
            return x
        if is_concrete(shape) and min(cast(Concrete, shape), default=0) >= -1:
            entries = self.entries(x)
            if entries is not None and (-1 in shape or x.size == sizes.product(shape)):
                return self.known(entries.reshape(cast(Concrete, shape)), x.dtype)
        return self.emit("reshape", x.dtype, x=x, shape=tuple(shape))

    def unreshaped(self, x: Term) -> Term:
        """The weight that `x` is a reshape of, or else `x`. That reshape cannot be asked for."""
        node = self.producer(x)
        if not node or node.operator.name != "reshape" or not node["x"].constant:
            return x
        self.hidden.add(node.out.name)
        return Term.of(node["x"])

    def transpose(self, x: Term, axes: Sequence[int]) -> Term:
        if list(axes) == list(range(x.rank)):
            return x
        if (entries := self.entries(x)) is not None:
            return self.known(entries.transpose(axes), x.dtype)
        return self.emit("transpose", x.dtype, x=x, axes=tuple(axes))

    def slice(self, x: Term, axis: int, start: Size, end: Size) -> Term:
        return self.slices(x, [axis], [start], [end], [1])

    def slices(
        self, x: Term, axes: list[int], starts: list[Size], ends: list[Size], steps: list[int]
    ) -> Term:
        """`x[start:end:step]` along each of the axes, by Python's rules."""
        axes = x.axes(axes)
        if is_concrete([*starts, *ends]) and (entries := self.entries(x)) is not None:
            cuts = dict(zip(axes, map(slice, starts, ends, steps), strict=True))
            index = tuple(cuts.get(axis, slice(None)) for axis in range(x.rank))
            return self.known(entries[index], x.dtype)
        if all(
            start == 0 and step == 1 and (end == x.shape[axis] or sizes.exceeds(end, sizes.LARGEST))
            for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
        ):
            return x
        strides = steps if set(steps) != {1} else None
        out = self.emit("slice", x.dtype, x=x, starts=starts, ends=ends, axes=axes, steps=strides)
        shape = list(out.shape)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            if step == 1 and isinstance(shape[axis], Symbolic):
                shape[axis] = self._span(x.shape[axis], start, end) or shape[axis]
        return self.reshape(out, shape)

    def _span(self, size: Size, start: Size, end: Size) -> Size | None:
        """A slice's length, in simpler terms than the operator can find on its own."""
        if not all(self.is_natural(each) or self.is_natural(-1 - each) for each in (start, end)):
            return None
        first = start if self.is_natural(start) else self.maximum(size + start, 0)
        if sizes.exceeds(end, sizes.LARGEST):
            end = size
        last = self.minimum(size, end) if self.is_natural(end) else size + end
        return last if first == 0 and self.is_natural(end) else self.maximum(last - first, 0)

    def pick(self, x: Term, axis: int, index: int) -> Term:
        """One position along an axis, without that axis."""
        part = self.slice(x, axis, index, index + 1)
        return self.reshape(part, x.shape[:axis] + x.shape[axis + 1 :])

    def concat(self, xs: Sequence[Term], axis: int) -> Term:
        axis = xs[0].axis(axis)
        if len(xs) == 1:
            return xs[0]
        if all(is_few(x.shape) for x in xs) and is_few([sizes.total(x.size for x in xs)]):
            parts = [entries for x in xs if (entries := self.entries(x)) is not None]
            if len(parts) == len(xs):
                return self.known(np.concatenate(parts, axis), xs[0].dtype)
        return self.emit("concat", xs[0].dtype, xs=xs, axis=axis)

    def broadcast(self, x: Term, shape: Sequence[Size]) -> Term:
        if tuple(shape) == x.shape:
            return x
        if is_few(shape) and (entries := self.entries(x)) is not None:
            return self.known(np.broadcast_to(entries, cast(Concrete, shape)), x.dtype)
        return self.emit("broadcast_to", x.dtype, x=x, shape=tuple(shape))

    def cast(self, x: Term, dtype: str) -> Term:
        if x.dtype == dtype:
            return x
        is_flag = dtype == "bool"
        folded = self.fold(lambda n: None if is_flag and isinstance(n, Symbolic) else n, dtype, x)
        return folded or self.emit("cast", x=x, dtype=dtype)

    def along(self, x: Term, axis: int, rank: int) -> Term:
        """A vector, shaped to broadcast along one axis of a tensor of this rank."""
        return self.reshape(x, (x.size, *[1] * (rank - axis - 1)))

    def positions(self, count: Size) -> Term:
        zero, one = self.literal(0, "int64"), self.literal(1, "int64")
        return self.emit("range", start=zero, step=one, count=(count,))


def is_concrete(entries: Sequence[object]) -> bool:
    return not any(isinstance(each, Symbolic) for each in entries)


def is_few(shape: Sequence[Size]) -> bool:
    return all(isinstance(size, int) and 0 <= size <= MOST_ENTRIES for size in shape) and (
        math.prod(cast(Concrete, shape)) <= MOST_ENTRIES
    )


def wrapped(size: Size, dtype: str) -> Size:
    """A number as `dtype` would hold it."""
    if isinstance(size, Symbolic):
        return size
    if dtype == "bool":
        return int(size != 0)
    half = 1 << (8 * ITEM_SIZES[dtype] - 1)
    return (size + half) % (2 * half) - half


def _check_evaluable(entries: Sequence[Size]) -> None:
    if not all(map(sizes.can_evaluate, entries)):
        raise NeedsSizes


def _tensors(formula: Formula) -> Iterator[Term]:
    """From left to right."""
    for each in formula.operands:
        if isinstance(each, Formula):
            yield from _tensors(each)
        elif isinstance(each, Term):
            yield each

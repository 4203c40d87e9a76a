"""An ONNX model that has been read and checked."""

from __future__ import annotations

import hashlib
import threading
from collections import ChainMap, Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.shapes import Shape
from kernelserve.ir.sizes import NeedsSizes
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.passes.constants import Evaluator
from kernelserve.passes.footprint import Footprint
from kernelserve.wire import Tensor
from onnx import ModelProto

from . import lengths
from .builder import Builder, is_concrete
from .conversion import Conversion
from .errors import Causes, invalid
from .measures import is_computed
from .parts import Cut
from .ports import confirmed, named_apart, shapes_of
from .reader import Block, Port, Reader, opset_of
from .skeleton import Bytes, InMemory, OnDisk, Skeleton, Source
from .tensors import External, Folder, FourBits, Tensors, Uploaded

_LARGEST_FILE = (1 << 31) - 1  # protobuf's limit
_LFS_POINTER = b"version https://git-lfs"
_HASHED_BYTES = 8 << 20  # at a time, after each of which the hasher waits for the GIL
_MOST_NAMES_TRIED = 4  # one by one, since each takes a conversion

_Converted: TypeAlias = tuple[Conversion, Builder]


def read_file(path: Path, limits: Limits, footprint: Footprint | None = None) -> OnnxModel:
    try:
        if not path.is_file():
            raise _unreadable("it is not a file" if path.exists() else "it does not exist")
        with path.open("rb") as file:
            if (source := OnDisk(file.fileno())).size > _LARGEST_FILE:
                raise _unreadable("it is over 2 GB, so its weights have to be external data")
            model = OnnxModel(source, Folder(path.parent), limits, footprint or Footprint())
    except OSError as error:
        raise _unreadable(error.strerror or str(error)) from None
    model.files = [path, *(path.parent / location for location in model.locations)]
    return model


def read_bytes(
    data: Bytes,
    limits: Limits,
    external: Mapping[str, Bytes] = {},
    footprint: Footprint | None = None,
) -> OnnxModel:
    """`external` has the files of external data by their locations. No other file is read."""
    return OnnxModel(InMemory(data), Uploaded(external), limits, footprint or Footprint())


class OnnxModel:
    def __init__(
        self, source: Source, external: External, limits: Limits, footprint: Footprint
    ) -> None:
        self.files: list[Path] = []
        self.footprint = footprint
        self.evaluator = Evaluator(limits, footprint)
        self._limits = limits
        self._tensors = Tensors(skeleton := Skeleton(source), external, limits, footprint)
        self._lock = threading.Lock()
        causes = Causes()
        with ThreadPoolExecutor(1) as pool:  # hashing takes about as long as all the rest
            hashing = pool.submit(_hashed, source)
            self._read(_parse(skeleton.read()), causes)
            if (symbolic := self._convert_cleanly(self.inputs) or self._with_own_names()) is None:
                symbolic = self._convert(shapes_of(self.inputs), {}, causes)
        self._symbolic, self._builder = symbolic
        self.value_names -= self._builder.hidden - self.outputs.keys()
        self._check_outputs(causes)
        missing = list(self._tensors.missing)
        causes.check(**({"missing_files": missing} if missing else {}))

        digest = hashing.result()
        self.locations = list(self._tensors.locations)  # of its external data
        if self.locations:
            digest.update(self._tensors.digest.digest())
        self.revision = digest.hexdigest()
        self.weight_bytes = self._tensors.bytes
        self.is_cut = self._builder.measures is not None  # then it has parts, and no `graph`
        # The inputs whose values decide a shape or a branch. Parts read those as any other tensor.
        self.shape_tensors = tuple(
            name for name in self.inputs if name in self._symbolic.shape_tensors and not self.is_cut
        )

    def first_cut(self, outputs: Sequence[str], shapes: Mapping[str, Shape]) -> Cut:
        """Where the parts for these outputs start. Without `shapes`, the inputs are as declared."""
        given = {**shapes_of(self.inputs), **shapes}
        ports = {name: (port.dtype, given[name] or ()) for name, port in self.inputs.items()}
        builder = Builder(self._tensors, self._limits, {})
        return Cut.first(self._block, ports, outputs, self._tensors, builder)

    def graph(
        self,
        outputs: Sequence[str],
        shapes: Mapping[str, Shape] | None = None,
        values: Mapping[str, Tensor] = {},
    ) -> Graph:
        """The unfused graph for any of `value_names`. Without `shapes`, its sizes are symbolic,
        and it serves only the calls that pass its guards.

        It raises NeedsSizes if that takes real shapes, or the `values` of the shape tensors.
        """
        for name in outputs:
            if name not in self.value_names:
                raise unknown_name("unknown_output", "output", name, self.outputs)
        if shapes is None and not values:
            with self._lock:
                return _guarded(self._symbolic.graph(outputs), self._builder)
        if self.is_cut:
            raise NeedsSizes
        try:
            given = {**shapes_of(self.inputs), **(shapes or {})}
            conversion, builder = self._convert(given, values, Causes())
            return _guarded(conversion.graph(outputs), builder)
        except NeedsSizes:
            are_real = shapes is not None and all(map(is_concrete, shapes.values()))
            if not are_real or not values.keys() >= set(self.shape_tensors):
                raise
            raise invalid("a shape in the model depends on its inputs' data") from None
        except ServiceError as error:  # the model has loaded, so these inputs are at fault
            code = "invalid_value" if error.code == "invalid_model" else error.code
            raise ServiceError(code, error.message) from None

    def whole(self, values: Mapping[str, Tensor] = {}) -> Graph:
        """Every node, for any sizes. It returns the weights that branches read, unless `values`
        decide those, since other sizes may take a branch that it lacks."""
        graph = self.graph(sorted(self.value_names), None, values)
        weights = _read_by_branches(self._block, {}, values)
        read = (each.packed if isinstance(each, FourBits) else each for each in weights)
        return replace(graph, outputs=graph.outputs | {f"#{i}": v for i, v in enumerate(read)})

    def outline(self, outputs: Sequence[str]) -> Graph:
        """The graph as far as it is known for any sizes. An output that is not known has its
        declared type, and is missing if it has none."""
        with suppress(NeedsSizes):
            return self.graph(outputs)
        declared, known = shapes_of(self.outputs), {}
        for name in outputs:
            if term := self._symbolic.term(name):
                known[name] = Value(name, TensorType(term.dtype, term.shape))
            elif (shape := declared.get(name)) is not None and self.outputs[name].dtype:
                known[name] = Value(name, TensorType(self.outputs[name].dtype, shape))
        read = {name for step in self._block.steps for name in step.reads()}
        inputs = self._builder.graph.inputs
        known |= {each.name: each for each in inputs if each.name in read}
        return Graph(inputs, list(self._symbolic.nodes), known)

    def output_types(self) -> dict[str, TensorType | None]:
        """The outputs' inferred types. Where inferring takes real sizes, a declared number stands
        only if a trial at other sizes gives it too."""
        trial = cache(self._trial)
        types: dict[str, TensorType | None] = dict.fromkeys(self.outputs)
        for name, (dtype, declared) in self.outputs.items():
            if term := self._symbolic.term(name):
                shape = (sizes.unknown() if is_computed(size) else size for size in term.shape)
                types[name] = TensorType(term.dtype, tuple(shape))
            elif declared is not None:
                tried = trial().term(name) if any(isinstance(n, int) for n in declared) else None
                types[name] = TensorType(dtype, confirmed(declared, tried.shape if tried else None))
        return types

    def longest(self, outputs: Sequence[str]) -> dict[str, int]:
        """The most that named dimensions may be, in a call for these outputs."""
        try:
            return lengths.longest(self.graph(outputs).nodes)
        except NeedsSizes:
            return lengths.longest(self._symbolic.nodes)

    def _read(self, proto: ModelProto, causes: Causes) -> None:
        reader, graph = Reader(self._tensors, causes, proto.functions), proto.graph
        # Old files list their weights among the inputs.
        weights = {each.name for each in graph.initializer}
        self.inputs = reader.ports("input", (i for i in graph.input if i.name not in weights))
        self.outputs = reader.ports("output", graph.output)
        self._block = reader.graph(graph, opset_of(proto.opset_import), self.inputs)
        self._tensors.close()
        computed = (name for step in self._block.steps for name in step.outputs if name)
        # If any weight could be asked for, none could give way to its packed form.
        returned = self._block.constants.keys() & self.outputs
        self.value_names = frozenset((*self.inputs, *computed, *returned))

    def _convert(
        self, shapes: Mapping[str, Shape | None], values: Mapping[str, Tensor], causes: Causes
    ) -> _Converted:
        def walk(floors: Mapping[str, int]) -> _Converted:
            builder = Builder(self._tensors, self._limits, floors)
            conversion = Conversion(self.inputs, self._tensors, builder, causes)
            conversion.run(self._block, shapes, values)
            return conversion, builder

        conversion, builder = walk({})
        # The sizes that came before the floors were found may be simpler now.
        return walk(builder.floors) if builder.floors else (conversion, builder)

    def _convert_cleanly(self, inputs: Mapping[str, Port]) -> _Converted | None:
        converted = self._convert(shapes_of(inputs), {}, causes := Causes())
        return None if causes else converted

    def _with_own_names(self) -> _Converted | None:
        """For a model that cannot run with equal sizes under one name: names them apart."""
        counts = Counter(size for port in self.inputs.values() for size in port.shape or ())
        shared = [size for size, n in counts.items() if isinstance(size, str) and n > 1]
        if not shared or not self._convert_cleanly(named_apart(self.inputs, shared)):
            return None
        for names in *([name] for name in shared[:_MOST_NAMES_TRIED]), shared:
            if converted := self._convert_cleanly(inputs := named_apart(self.inputs, names)):
                self.inputs = inputs
                break
        return converted

    def _trial(self) -> Conversion:
        """A conversion at a size that no output declares, and that suits most strides."""
        declared = {size for port in self.outputs.values() for size in port.shape or ()}
        size = next(n for n in count(96, 32) if n not in declared)
        longest = lengths.longest(self._symbolic.nodes)
        shapes = shapes_of(self.inputs, lambda name: min(size, longest.get(name, size)))
        return self._convert(shapes, {}, Causes())[0]

    def _check_outputs(self, causes: Causes) -> None:
        if not self.outputs:
            causes.add("it has no outputs", "the graph")
        for name, (dtype, shape) in self.outputs.items():
            place, term = f"the output {name!r}", self._symbolic.term(name)
            if name not in self.value_names:
                causes.add("nothing defines it", place)
            elif term and not dtype:
                self.outputs[name] = Port(term.dtype, shape)
            elif term and term.dtype != dtype:
                causes.add(f"it is declared as {dtype}, but is {term.dtype}", place)


def _guarded(graph: Graph, builder: Builder) -> Graph:
    longest = (most - sizes.named(name) for name, most in lengths.longest(graph.nodes).items())
    return replace(graph, guards=builder.guards().union(longest))


def _read_by_branches(
    block: Block, around: Mapping[str, Value | None], decided: Container[str]
) -> Iterator[Value]:
    """The weights that a branch takes from around it, unless its condition is `decided`."""
    constants = ChainMap(block.constants, dict(around))
    for step in block.steps:
        for branch in step.attrs.values():
            if isinstance(branch, Block):
                if step.inputs[0] not in decided:
                    yield from filter(None, map(constants.get, branch.captured))
                yield from _read_by_branches(branch, constants, decided)


def _hashed(source: Source) -> hashlib._Hash:
    digest = hashlib.sha256()
    for offset in range(0, source.size, _HASHED_BYTES):
        digest.update(source.read(offset, _HASHED_BYTES))
    return digest


def _parse(data: Bytes) -> ModelProto:
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise _unreadable("it is a Git LFS pointer; `git lfs pull` fetches the model itself")
    if not data:
        raise _unreadable("it is empty")
    try:
        proto: ModelProto = ModelProto.FromString(data)
    except DecodeError:
        raise _unreadable("it is truncated, damaged, or in another format") from None
    if not proto.HasField("graph") or not proto.opset_import:
        raise _unreadable("it has no graph or no opset, so it may be truncated")
    return proto


def _unreadable(why: str) -> ServiceError:
    return ServiceError("unreadable", f"the ONNX file cannot be read: {why}")

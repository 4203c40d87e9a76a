"""An ONNX model that has been read and checked."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from google.protobuf.message import DecodeError

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph
from kernelserve.ir.shapes import Concrete, Shape
from kernelserve.lowering.cost import Limits
from kernelserve.passes.constants import Evaluator
from kernelserve.wire import Tensor
from onnx import ModelProto

from . import lengths
from .builder import Builder
from .conversion import Conversion
from .errors import Causes, NeedsSizes, invalid
from .reader import Port, Reader, opset_of
from .tensors import Bytes, External, Folder, Tensors, Uploaded

_LARGEST_FILE = (1 << 31) - 1  # protobuf's limit
_LFS_POINTER = b"version https://git-lfs"


def read_file(path: Path, limits: Limits) -> OnnxModel:
    try:
        if not path.is_file():
            raise _unreadable("it is not a file" if path.exists() else "it does not exist")
        if path.stat().st_size > _LARGEST_FILE:
            raise _unreadable("it is over 2 GB, so its weights have to be external data")
        data = path.read_bytes()
    except OSError as error:
        raise _unreadable(error.strerror or str(error)) from None
    model = OnnxModel(data, Folder(path.parent), limits)
    model.files = [path, *(path.parent / location for location in model.locations)]
    return model


def read_bytes(data: Bytes, limits: Limits, external: Mapping[str, Bytes] = {}) -> OnnxModel:
    """`external` has the files of external data by their locations. No other file is read."""
    return OnnxModel(data, Uploaded(external), limits)


class OnnxModel:
    def __init__(self, data: Bytes, external: External, limits: Limits) -> None:
        self.files: list[Path] = []
        self.evaluator = Evaluator(limits)
        self._limits = limits
        self._tensors = Tensors(len(data), external, limits)
        self._floors: Mapping[str, int] = {}
        self._lock = threading.Lock()
        causes = Causes()
        with ThreadPoolExecutor(1) as pool:  # hashing takes about as long as all the rest
            hashing = pool.submit(hashlib.sha256, data)
            self._read(_parse(data), causes)
            self._symbolic = self._convert(self._declared_shapes(), {}, causes)
            if self._floors:  # the sizes that came before they were found may be simpler now
                self._symbolic = self._convert(self._declared_shapes(), {}, causes)
        self._check_outputs(causes)
        missing = list(self._tensors.missing)
        causes.check(**({"missing_files": missing} if missing else {}))

        digest = hashing.result()
        self.locations = list(self._tensors.locations)  # of its external data
        if self.locations:
            digest.update(self._tensors.digest.digest())
        self.revision = digest.hexdigest()
        self.weight_bytes = self._tensors.bytes
        # The inputs whose values decide a shape or a branch.
        self.deciding = tuple(name for name in self.inputs if name in self._symbolic.deciding)
        self.longest = lengths.longest(self._symbolic.nodes)  # the most that dimensions may be

    def graph(
        self,
        outputs: Sequence[str],
        shapes: Mapping[str, Concrete] | None = None,
        values: Mapping[str, Tensor] = {},
    ) -> Graph:
        """The unfused graph for any of `value_names`. Without `shapes`, its sizes are symbolic.

        It raises NeedsSizes if that takes real shapes, or the `values` of the deciding inputs.
        """
        for name in outputs:
            if name not in self.value_names:
                raise unknown_name("unknown_output", "output", name, self.outputs)
        if shapes is None and not values:
            with self._lock:
                return self._symbolic.graph(outputs)
        given = {**self._declared_shapes(), **(shapes or {})}
        try:
            return self._convert(given, values, Causes()).graph(outputs)
        except NeedsSizes:
            if shapes is None or not values.keys() >= set(self.deciding):
                raise
            raise invalid("a shape in the model depends on its inputs' data") from None
        except ServiceError as error:  # the model has loaded, so these inputs are at fault
            code = "invalid_value" if error.code == "invalid_model" else error.code
            raise ServiceError(code, error.message) from None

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

    def _declared_shapes(self) -> dict[str, Shape | None]:
        return {
            name: None
            if shape is None
            else tuple(sizes.named(size) if isinstance(size, str) else size for size in shape)
            for name, (_, shape) in self.inputs.items()
        }

    def _convert(
        self, shapes: Mapping[str, Shape | None], values: Mapping[str, Tensor], causes: Causes
    ) -> Conversion:
        builder = Builder(self._tensors, self._limits, self._floors)
        conversion = Conversion(self.inputs, self._tensors, builder, causes)
        conversion.run(self._block, shapes, values)
        self._floors = builder.floors
        return conversion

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

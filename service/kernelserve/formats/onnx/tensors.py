"""A model's tensors as constants, whether they are in its file or beside it."""

from __future__ import annotations

import hashlib
import math
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.graph import Value
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.passes.constants import constant
from kernelserve.passes.footprint import Footprint
from kernelserve.wire import ITEM_SIZES, NUMPY_DTYPES, Tensor, from_array, to_array
from onnx import TensorProto, helper, numpy_helper

from .errors import FatalImportError, invalid, require
from .skeleton import Bytes, InMemory, Skeleton, Source

_Fill: TypeAlias = Callable[[memoryview], None]

DTYPES: Mapping[int, str] = {
    helper.np_dtype_to_tensor_dtype(each): name for name, each in NUMPY_DTYPES.items()
}
FOUR_BITS: Mapping[int, str] = {TensorProto.INT4: "int4", TensorProto.UINT4: "uint4"}
_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}
# The fields that hold numbers of a dtype as they lie in memory, beside raw_data.
_PLAIN_FIELDS = {"float32": "float_data", "float64": "double_data"}
_LITERAL = 16  # equal tensors with up to this many elements are one constant
_MOST_LITERALS = 8192


def dtype_of(code: int) -> str:
    require(code in DTYPES, f"the dtype {_NAMES.get(code, code)} is not supported")
    return DTYPES[code]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class FourBits(Value):
    """An initializer of int4 or uint4. No graph holds it, since no kernel takes those dtypes."""

    packed: Value  # uint8, with the earlier of two elements in the low half


class Folder:
    """Files are read and not mapped, so that overwriting one cannot reach a served model."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def size(self, location: str) -> int:
        if not (path := self._path / location).is_file():
            raise invalid(f"the external data {location!r} is missing from the model's folder")
        return path.stat().st_size

    def read_into(self, location: str, offset: int, into: memoryview) -> int:
        with (self._path / location).open("rb") as file:
            file.seek(offset)
            return file.readinto(into)


class Uploaded:
    def __init__(self, files: Mapping[str, Bytes]) -> None:
        self._files = {posixpath.normpath(name): InMemory(data) for name, data in files.items()}

    def size(self, location: str) -> int:
        missing = f"the external data {location!r} was not sent with the model; ks.load sends it"
        require(location in self._files, missing)
        return self._files[location].size

    def read_into(self, location: str, offset: int, into: memoryview) -> int:
        return self._files[location].read_into(offset, into)


# Where the tensors that are not in the model's file come from.
External: TypeAlias = Folder | Uploaded


class Tensors:
    def __init__(
        self, skeleton: Skeleton, external: External, limits: Limits, footprint: Footprint
    ) -> None:
        self.footprint = footprint
        self.bytes = 0
        self.locations: dict[str, int] = {}  # of the external data that was read, with its size
        self.digest = hashlib.sha256()  # of that data
        self.missing: dict[str, None] = {}  # the locations, as written, that were not found
        self._skeleton: Skeleton | None = skeleton
        self._external: External | None = external
        self._limits = limits
        # A number may take one byte in the file and eight here. Beyond that, something is read
        # over and over: a function's constant, or one stretch of external data.
        self._most_bytes = 8 * skeleton.source.size + limits.memory
        self._literal = lru_cache(_MOST_LITERALS)(_literal)

    def close(self) -> None:
        """Lets go of the file and the external data."""
        self._skeleton = self._external = None

    def constant(self, name: str, array: NDArray[Any]) -> Value:
        if array.size > _LITERAL:
            self.footprint.expect(array.nbytes)
            return constant(name, array, footprint=self.footprint)
        tensor = from_array(array)
        return self._literal(tensor.dtype, tensor.shape, bytes(tensor.data))

    def initializer(self, proto: TensorProto, name: str) -> Value:
        if proto.data_type not in FOUR_BITS:
            return self.read(proto, name)
        shape = self._shape(proto)
        packed = self._read(proto, name, "uint8", ((math.prod(shape) + 1) // 2,))
        return FourBits(name, TensorType(FOUR_BITS[proto.data_type], shape), packed=packed)

    def read(self, proto: TensorProto, name: str) -> Value:
        return self._read(proto, name, dtype_of(proto.data_type), self._shape(proto))

    def _shape(self, proto: TensorProto) -> tuple[int, ...]:
        shape = tuple(proto.dims)
        require(not proto.HasField("segment"), "a tensor in segments is not supported")
        require(min(shape, default=0) >= 0, f"the shape {list(shape)} has a negative size")
        self._limits.check_shape(shape)
        return shape

    def _read(self, proto: TensorProto, name: str, dtype: str, shape: tuple[int, ...]) -> Value:
        length = math.prod(shape) * ITEM_SIZES[dtype]
        try:
            found = self._find(proto, dtype, length)
            found = found if callable(found) else found.reshape(shape)
        except (ValueError, DecodeError):
            raise invalid(f"its data is not that of a tensor of {dtype}{list(shape)}") from None
        self._count(length)
        with _fatally():
            self.footprint.expect(length)
        if not callable(found):
            return self.constant(name, found)
        found(data := _native.allocate(length))
        tensor = Tensor(dtype, shape, data)
        if dtype == "bool" or math.prod(shape) <= _LITERAL:  # which are normalised, or shared
            return self.constant(name, to_array(tensor))
        return constant(name, tensor, footprint=self.footprint, adopt=True)

    def count(self, length: int) -> None:
        """Counts the memory of an attribute with this many entries."""
        self._count(length)
        with _fatally():
            self.footprint.add(8 * length)

    def _count(self, length: int) -> None:
        self.bytes += length
        if self.bytes > self._most_bytes:
            message = f"the model's tensors repeat its data, to more than {self.bytes:,} bytes"
            raise FatalImportError("invalid_model", message)

    def _find(self, proto: TensorProto, dtype: str, length: int) -> NDArray[Any] | _Fill:
        """A tensor's numbers, or a way to read them straight to where they will stay."""
        if proto.data_location == TensorProto.EXTERNAL:
            return self._outside(proto, length)
        raw = proto.raw_data
        if self._skeleton and (left_out := self._skeleton.left_out.get(raw)):
            source = self._skeleton.source
            span = left_out.data.get("raw_data") or left_out.data.get(_PLAIN_FIELDS.get(dtype, ""))
            if span and span.length == length:
                return partial(_read_inside, source, span.offset)
            proto = TensorProto.FromString(source.read(*left_out.message))
            raw = proto.raw_data
        if proto.HasField("raw_data"):
            return np.frombuffer(raw, NUMPY_DTYPES[dtype])
        if proto.data_type in FOUR_BITS:
            return np.array(proto.int32_data).astype(np.uint8)
        return numpy_helper.to_array(proto)

    def _outside(self, proto: TensorProto, length: int) -> _Fill:
        assert self._external
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = _inside_folder(entries.get("location", ""))
        offset = int(entries.get("offset", 0))
        if offset < 0 or int(entries.get("length", length)) != length:
            raise ValueError
        if location not in self.locations:
            self.missing[entries["location"]] = None
            with _reading(location):
                self.locations[location] = self._external.size(location)
            del self.missing[entries["location"]]
            self._most_bytes += self.locations[location]
        external, size = self._external, self.locations[location]
        short = f"the external data {location!r} is cut short, at {size:,} bytes"
        require(offset + length <= size, short)

        def fill(into: memoryview) -> None:
            with _reading(location):
                require(external.read_into(location, offset, into) == length, short)
            self.digest.update(into)

        return fill


def _read_inside(source: Source, offset: int, into: memoryview) -> None:
    require(source.read_into(offset, into) == len(into), "the file shrank while it was being read")


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise invalid(f"the external data {location!r} cannot be read: {error.strerror}") from None


@contextmanager
def _fatally() -> Iterator[None]:
    """Makes a lack of memory a fatal import error, since it is no one tensor's fault."""
    try:
        yield
    except ServiceError as error:
        raise FatalImportError(error.code, error.message) from None


def _inside_folder(location: str | bytes) -> str:
    """Judges the path as written. Caches and ConfigMaps are made of links, which are followed."""
    if not isinstance(location, str) or not location or "\0" in location:
        raise invalid(f"the external data {location!r} is not the name of a file")
    normal = posixpath.normpath(location)
    if normal.partition("/")[0] in ("", ".."):
        raise invalid(f"the external data {location!r} is outside the model's folder")
    return normal


def _literal(dtype: str, shape: tuple[int, ...], data: bytes) -> Value:
    array = np.frombuffer(data, NUMPY_DTYPES[dtype]).reshape(shape)
    return constant(str(array.tolist()), array)

"""A model's tensors as constants, whether they are in its file or beside it."""

from __future__ import annotations

import hashlib
import math
import posixpath
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelserve.ir.graph import Value
from kernelserve.lowering.cost import Limits
from kernelserve.passes.constants import constant
from kernelserve.wire import ITEM_SIZES, NUMPY_DTYPES, from_array
from onnx import TensorProto, numpy_helper

from .errors import Hopeless, invalid, require

Bytes: TypeAlias = bytes | bytearray | memoryview

DTYPES: Mapping[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.FLOAT16: "float16",
    TensorProto.DOUBLE: "float64",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "uint8",
    TensorProto.INT32: "int32",
    TensorProto.INT64: "int64",
    TensorProto.BOOL: "bool",
}
_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}
_LITERAL = 16  # equal tensors with up to this many elements are one constant
_MOST_LITERALS = 8192


def dtype_of(code: int) -> str:
    require(code in DTYPES, f"the dtype {_NAMES.get(code, code)} is not supported")
    return DTYPES[code]


class External(Protocol):
    """Where the tensors that are not in the model's file come from."""

    def size(self, location: str) -> int: ...
    def read(self, location: str, offset: int, length: int) -> Bytes: ...


class Folder:
    """Files are read and not mapped, so that overwriting one cannot reach a served model."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def size(self, location: str) -> int:
        if not (path := self._path / location).is_file():
            raise invalid(f"the external data {location!r} is missing from the model's folder")
        return path.stat().st_size

    def read(self, location: str, offset: int, length: int) -> Bytes:
        with (self._path / location).open("rb") as file:
            file.seek(offset)
            return file.read(length)


class Uploaded:
    def __init__(self, files: Mapping[str, Bytes]) -> None:
        self._files = {posixpath.normpath(name): memoryview(data) for name, data in files.items()}

    def size(self, location: str) -> int:
        missing = f"the external data {location!r} was not sent with the model; ks.load sends it"
        require(location in self._files, missing)
        return self._files[location].nbytes

    def read(self, location: str, offset: int, length: int) -> Bytes:
        return self._files[location][offset : offset + length]


class Tensors:
    def __init__(self, file_bytes: int, external: External, limits: Limits) -> None:
        self.bytes = 0
        self.locations: dict[str, int] = {}  # of the external data that was read, with its size
        self.digest = hashlib.sha256()  # of that data
        self.missing: dict[str, None] = {}  # the locations, as written, that were not found
        self._external: External | None = external
        self._limits = limits
        # A number may take one byte in the file and eight here. Beyond that, something is read
        # over and over: a function's constant, or one stretch of external data.
        self._most_bytes = 8 * file_bytes + limits.memory
        self._literal = lru_cache(_MOST_LITERALS)(_literal)

    def close(self) -> None:
        """Lets go of the external data."""
        self._external = None

    def constant(self, name: str, array: NDArray[Any]) -> Value:
        if array.size > _LITERAL:
            return constant(name, array)
        tensor = from_array(array)
        return self._literal(tensor.dtype, tensor.shape, bytes(tensor.data))

    def read(self, proto: TensorProto, name: str) -> Value:
        dtype, shape = dtype_of(proto.data_type), tuple(proto.dims)
        require(not proto.HasField("segment"), "a tensor in segments is not supported")
        require(min(shape, default=0) >= 0, f"the shape {list(shape)} has a negative size")
        self._limits.check_shape(shape)
        length = math.prod(shape) * ITEM_SIZES[dtype]
        unfit = f"its data is not that of a tensor of {dtype}{list(shape)}"
        try:
            if proto.data_location == TensorProto.EXTERNAL:
                array = np.frombuffer(self._outside(proto, length), NUMPY_DTYPES[dtype])
            elif proto.HasField("raw_data"):
                array = np.frombuffer(proto.raw_data, NUMPY_DTYPES[dtype])
            else:
                array = numpy_helper.to_array(proto)
            array = array.reshape(shape)
        except ValueError:
            raise invalid(unfit) from None
        self.count(length)
        return self.constant(name, array)

    def count(self, length: int) -> None:
        self.bytes += length
        if self.bytes > self._most_bytes:
            message = f"the model's tensors repeat its data, to more than {self.bytes:,} bytes"
            raise Hopeless("invalid_model", message)

    def _outside(self, proto: TensorProto, length: int) -> Bytes:
        assert self._external
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = _inside_folder(entries.get("location", ""))
        offset = int(entries.get("offset", 0))
        if offset < 0 or int(entries.get("length", length)) != length:
            raise ValueError
        try:
            if location not in self.locations:
                self.missing[entries["location"]] = None
                self.locations[location] = self._external.size(location)
                del self.missing[entries["location"]]
                self._most_bytes += self.locations[location]
            size = self.locations[location]
            data = self._external.read(location, offset, length) if offset + length <= size else b""
        except OSError as error:
            message = f"the external data {location!r} cannot be read: {error.strerror}"
            raise invalid(message) from None
        short = f"the external data {location!r} is cut short, at {size:,} bytes"
        require(len(data) == length, short)
        self.digest.update(data)
        return data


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

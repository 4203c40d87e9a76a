"""Named tensors in a safetensors file, the format of both checkpoints and models' weights."""

from __future__ import annotations

import stat
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import safetensors

from kernelserve.wire import Tensor

_DTYPES = {
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "F64": "float64",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
    "BOOL": "bool",
}


class TensorFileError(Exception):
    """The file's content is not tensors that we can use."""


def require_real_file(path: Path) -> None:
    """Raises TensorFileError for a pipe, which would block, and for a Git LFS pointer.
    Raises OSError if the file cannot be opened."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise TensorFileError("it is not a regular file")
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs.github.com/spec/"):
            raise TensorFileError("it is a Git LFS pointer; run `git lfs pull` to fetch the file")


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, copied into writable memory, and its metadata."""
    require_real_file(path)  # also since safetensors reports any failure to open as a missing file
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = file.keys()
            return {name: _read_tensor(file, name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise TensorFileError(f"it is not a whole safetensors file ({error})") from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Writes straight from the tensors' memory. Raises OSError."""
    specs = {
        name: safetensors.TensorSpec(
            dtype=tensor.dtype,
            shape=tensor.shape,
            data_ptr=np.frombuffer(tensor.data, np.uint8).ctypes.data,
            data_len=tensor.data.nbytes,
        )
        for name, tensor in tensors.items()
    }
    try:
        safetensors.serialize_file(specs, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def _read_tensor(file: safetensors.safe_open, name: str) -> Tensor:
    header = file.get_slice(name)  # type: ignore[no-untyped-call]
    code, shape = header.get_dtype(), tuple(header.get_shape())
    if code not in _DTYPES:
        raise TensorFileError(f"tensor {name!r} is {code}, not one of {', '.join(_DTYPES)}")
    if 0 in shape:  # its other dimensions may be too large for NumPy
        return Tensor(_DTYPES[code], shape, memoryview(bytearray()))
    array = file.get_tensor(name)  # type: ignore[no-untyped-call]
    return Tensor(_DTYPES[code], shape, array.reshape(-1).view(np.uint8).data)

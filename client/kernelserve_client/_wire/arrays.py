"""dtypes and their spellings, and the way between tensors and NumPy arrays."""

from __future__ import annotations

import hashlib
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._values import CONSTANT_PREFIX, ITEM_SIZES, Tensor
from .errors import WireError, brief

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in ITEM_SIZES
}
_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}

_SPELLINGS = {
    "float32": ("f32", "fp32", "single", "f4"),
    "bfloat16": ("bf16",),
    "float16": ("f16", "fp16", "half", "f2"),
    "float64": ("f64", "fp64", "double", "f8"),
    "int8": ("s8", "i1"),
    "uint8": ("u8", "u1"),
    "int32": ("i32", "s32", "i4"),
    "int64": ("i64", "s64", "long"),
    "bool": ("boolean", "bool_", "b1", "?"),
}
_ALIASES = {alias: name for name, others in _SPELLINGS.items() for alias in (name, *others)}
# After a byte-order mark the digit counts bytes, as in NumPy: "<i8" is int64 and "<u8" is uint64.
_TYPE_STRINGS = {dtype.str[1:]: name for dtype, name in _NAMES.items() if name != "bfloat16"}
_AMBIGUOUS = {"float": "float32 or float64", "int": "int32 or int64", "i8": "int8 or int64"}


def parse_dtype(spelling: object) -> tuple[str, bool]:
    """The dtype that `spelling` means, and whether it says big-endian."""
    if isinstance(spelling, str):
        text = spelling.strip().lower()
        if text[:1] in ("<", ">", "=", "|"):
            name = _TYPE_STRINGS.get(text[1:])
        else:
            text = text.rpartition(".")[2]  # torch.float32, np.float32
            name = _ALIASES.get(text)
        if name:
            return name, text[0] == ">"
        if text in _AMBIGUOUS:
            raise WireError(f"dtype {brief(spelling)} is ambiguous: write {_AMBIGUOUS[text]}")
    raise WireError(f"dtype must be one of {', '.join(ITEM_SIZES)}, but is {brief(spelling)}")


def to_array(tensor: Tensor) -> NDArray[Any]:
    """A view of the tensor's data. It is read-only if the data is."""
    return np.frombuffer(tensor.data, NUMPY_DTYPES[tensor.dtype]).reshape(tensor.shape)


def from_array(array: NDArray[Any]) -> Tensor:
    """The array as a tensor. Its data is copied only if strided, big-endian or column-major."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    name = _NAMES.get(dtype)
    if name is None:
        raise WireError(f"dtype must be one of {', '.join(ITEM_SIZES)}, but is {array.dtype}")
    data = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
    return Tensor(name, array.shape, plain_bools(data) if name == "bool" else data)


def plain_bools(data: memoryview) -> memoryview:
    """`data` with every true value as 1, since any other byte is undefined as a C++ bool."""
    flags = np.frombuffer(data, np.uint8)
    return np.minimum(flags, 1).data if flags.max(initial=0) > 1 else data


def constant_name(tensor: Tensor) -> str:
    """The name under which a server keeps this tensor as a constant."""
    digest = hashlib.sha256(f"{tensor.dtype}:{','.join(map(str, tensor.shape))}:".encode())
    digest.update(tensor.data)
    return CONSTANT_PREFIX + digest.hexdigest()

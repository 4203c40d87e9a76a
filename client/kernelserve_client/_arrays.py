"""From whatever array a caller has to one that the wire can carry."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._values import Tensor
from ._wire import NUMPY_DTYPES, WireError, from_array, read_tensor, to_array

# Dtypes that the wire lacks, but whose every value fits one that it has.
_WIDER = {"int16": "int32", "uint16": "int32", "uint32": "int64"}


def as_array(value: object, *, indices: bool = False) -> NDArray[Any]:
    """`value` as an array, uncopied if it can be.

    Python's numbers and lists follow the server's rule: float32, or int64 if they are `indices`.
    """
    array = _from_anything(value)
    if not is_bare(value):
        return array
    whole = array.dtype.kind in "iub" or not array.size
    return array.astype(np.int64 if indices and whole else np.float32)


def as_tensor(value: object) -> Tensor:
    if type(value) is np.ndarray:
        try:
            return from_array(value)
        except WireError:
            pass  # It may yet be widened.
    return from_array(as_array(value))


def as_dtype(numbers: object, dtype: str) -> NDArray[Any]:
    """Bare numbers as an array of `dtype`. Integers must fit exactly."""
    return to_array(read_tensor({"dtype": dtype, "data": as_list(numbers)}))


def as_list(value: object) -> Any:
    """Nested Python numbers, for the server to give a dtype."""
    return _from_anything(value).tolist()


def is_bare(value: object) -> bool:
    """Whether this is a number, or nested lists of numbers, that states no dtype."""
    while isinstance(value, list | tuple | range):
        if not value:
            return True
        value = value[0]
    return type(value) in (float, int)


def dtype_name(dtype: object) -> str:
    """The name of a dtype of NumPy's or PyTorch's."""
    if isinstance(dtype, str):
        return dtype
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)  # type: ignore[call-overload]


def _from_anything(value: Any) -> NDArray[Any]:
    # Whoever holds a torch tensor has imported torch.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.dtype is torch.bfloat16:
            bits = value.detach().resolve_neg().view(torch.int16).numpy(force=True)
            return np.asarray(bits).view(NUMPY_DTYPES["bfloat16"])
        value = value.numpy(force=True)
    elif isinstance(value, list | tuple) and not is_bare(value):
        value = [_from_anything(item) for item in value]
    elif np.ma.is_masked(value):
        raise TypeError("a tensor has no mask; fill the masked array first")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"nested lists must be rectangular: {error}") from None

    name = array.dtype.name
    if name in NUMPY_DTYPES:
        return array
    if name in _WIDER:
        return array.astype(_WIDER[name])
    if name == "uint64" and array.max(initial=0) < 1 << 63:
        return array.astype(np.int64)
    raise TypeError(
        f"expected numbers of dtype {', '.join(NUMPY_DTYPES)}, "
        f"but got {type(value).__name__} of dtype {array.dtype}"
    )

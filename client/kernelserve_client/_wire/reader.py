"""From decoded dicts and lists to checked values."""

from __future__ import annotations

import math
from itertools import chain
from typing import Any

import numpy as np

from .._values import FLOAT_DTYPES, ITEM_SIZES, Ref, Sparse, Tensor, TensorSpec, Value
from .arrays import NUMPY_DTYPES, parse_dtype, plain_bools
from .errors import TooLarge, WireError, brief

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

_MAX_RANK = 64  # NumPy's; a server's own limit is lower
_MAX_ELEMENTS = 1 << 62
_NUMBERS = frozenset({float, int, bool})
# `name` and `variables` come with a tensor that was read from a server, and may go back with it.
_TENSOR_KEYS = frozenset({"dtype", "shape", "data", "pad", "name", "variables"})
_REF_KEYS = frozenset({"ref", "tensor", "epoch"})
_SPARSE_KEYS = frozenset({"rows", "values", "height"})


def read_value(node: Any, *, specs: bool = False, names: bool = False) -> Value:
    """A tensor, ref, sparse rows, number or list.

    With `specs` a tensor may lack data. With `names` a string is kept, alone or in a list.
    """
    kind = type(node)
    if kind is dict:
        if node.get("ref") is not None:
            return _read_ref(node)
        if node.get("rows") is not None or node.get("values") is not None:
            return _read_sparse(node, specs)
        if specs and node.get("data") is None and b"data" not in node:
            _check_keys(node, _TENSOR_KEYS, "a tensor has dtype, shape and data")
            return TensorSpec(parse_dtype(node.get("dtype"))[0], _read_shape(node.get("shape")))
        return read_tensor(node)
    if kind is list:
        if _NUMBERS.issuperset(map(type, node)):
            return node  # type: ignore[no-any-return]
        return [read_value(item, specs=specs, names=names and type(item) is str) for item in node]
    if kind in _NUMBERS or (names and kind is str):
        return node  # type: ignore[no-any-return]
    if kind is str and node in NON_FINITE:
        return NON_FINITE[node]
    raise _not_a("a tensor, a ref, sparse rows, a number or a list", node)


def read_tensor(node: Any) -> Tensor:
    """A tensor whose dtype is canonical and whose data is little-endian and of the exact size."""
    if type(node) is not dict:
        raise _not_a("a tensor: a map of dtype, shape and data", node)
    if not _TENSOR_KEYS.issuperset(node):
        if b"nd" in node or "nd" in node:
            return read_tensor(_from_msgpack_numpy(node))
        _check_keys(node, _TENSOR_KEYS, "a tensor has dtype, shape and data")

    dtype, shape, data = node.get("dtype"), node.get("shape"), node.get("data")
    big_endian = False
    if type(dtype) is not str or dtype not in ITEM_SIZES:
        dtype, big_endian = parse_dtype(dtype)
    if type(data) is not bytes and type(data) is not memoryview:
        return _read_listed(dtype, shape, data)

    shape = _read_shape(shape)
    item_size = ITEM_SIZES[dtype]
    size = math.prod(shape) * item_size
    if len(data) != size:
        raise WireError(f"{dtype} {list(shape)} takes {size} bytes, but data has {len(data)}")
    view = memoryview(data)
    if big_endian:
        view = np.frombuffer(view, f"u{item_size}").byteswap().view(np.uint8).data
    return Tensor(dtype, shape, plain_bools(view) if dtype == "bool" else view)


def _read_shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is not list:
        raise WireError(f"shape must be a list of sizes, but is {brief(shape)}")
    if len(shape) > _MAX_RANK:
        raise TooLarge(f"a rank of {len(shape)} is past the limit")
    elements = 1
    for size in shape:
        if type(size) is not int or size < 0:
            if _whole(size) is not size:
                return _read_shape([_whole(each) for each in shape])
            raise WireError(f"shape must hold whole numbers from 0 up, but is {brief(shape)}")
        elements *= size or 1
    if elements >= _MAX_ELEMENTS:
        raise WireError(f"shape {brief(shape)} has more elements than can be addressed")
    return tuple(shape)


def _read_listed(dtype: str, shape: Any, data: Any) -> Tensor:
    """A tensor whose data is a number, or a flat or nested list of them."""
    if data is None:
        raise WireError("the tensor has no data; only a warm-up may leave it out")
    found: list[int] = []
    items = [data]
    while (kinds := set(map(type, items))) == {list}:
        if len(set(map(len, items))) > 1:
            raise WireError(f"data is ragged: its lists at depth {len(found)} differ in length")
        found.append(len(items[0]))
        items = list(chain.from_iterable(items))
    if not kinds <= _NUMBERS:
        items = [item if type(item) in _NUMBERS else _read_non_finite(item) for item in items]

    shape = _read_shape(found if shape is None else shape)
    if len(items) != math.prod(shape):
        raise WireError(
            f"shape {list(shape)} takes {math.prod(shape)} elements, but data has {len(items)}"
        )
    if len(found) > 1 and items and tuple(found) != shape:
        raise WireError(f"shape is {list(shape)}, but data is nested as {brief(found)}")
    return Tensor(dtype, shape, _to_bytes(items, dtype, whole=kinds <= {int, bool}))


def _read_non_finite(item: Any) -> float:
    if type(item) is str and item in NON_FINITE:
        return NON_FINITE[item]
    if type(item) is list:
        raise WireError("data is ragged: it has numbers and lists side by side")
    raise _not_a("numbers in data", item)


def _to_bytes(items: list[Any], dtype: str, whole: bool) -> memoryview:
    target = NUMPY_DTYPES[dtype]
    if dtype in FLOAT_DTYPES:
        try:
            with np.errstate(all="ignore"):  # too large for the dtype is infinity, as in NumPy
                return np.array(items, np.float64).astype(target).view(np.uint8).data
        except OverflowError:
            raise WireError(f"data holds an integer too large for {dtype}") from None

    low, high = (0, 1) if dtype == "bool" else (np.iinfo(target).min, np.iinfo(target).max)
    if not whole or (items and not low <= min(items) <= max(items) <= high):
        for item in items:
            if not low <= item <= high or item != int(item):
                raise WireError(
                    f"{dtype} holds whole numbers in [{low}, {high}], not {brief(item)}"
                )
    return np.array(items, target).view(np.uint8).data


def _from_msgpack_numpy(node: dict[Any, Any]) -> dict[str, Any]:
    """The map that msgpack-numpy writes, as ours. Its object arrays are pickles: never load one."""
    fields = {_text(key): value for key, value in node.items()}
    if _text(fields.get("kind")) or not isinstance(_text(fields.get("type")), str):
        raise WireError("a msgpack-numpy array must be numeric, not of objects or records")
    shape = fields.get("shape") if fields.get("nd") else []
    return {"dtype": _text(fields["type"]), "shape": shape, "data": fields.get("data")}


def _text(value: Any) -> Any:
    return value.decode("latin-1") if type(value) is bytes else value


def _read_ref(node: dict[Any, Any]) -> Ref:
    if not _REF_KEYS.issuperset(node):
        _check_keys(node, _REF_KEYS, "a ref has ref, and optionally tensor or epoch")
    name, tensor, epoch = node["ref"], node.get("tensor"), node.get("epoch")
    if type(name) is not str:
        raise WireError(f"ref must be a tensor's name, but is {brief(name)}")
    if epoch is not None:
        epoch = _read_count(epoch, "epoch")
    return Ref(name, None if tensor is None else read_tensor(tensor), epoch)


def _read_sparse(node: dict[Any, Any], specs: bool) -> Sparse:
    _check_keys(node, _SPARSE_KEYS, "sparse rows have rows, values and height")
    parts = []
    for key in ("rows", "values"):
        try:
            part = read_value(node.get(key), specs=specs)
            if not isinstance(part, Tensor | TensorSpec | Ref | list):
                raise _not_a("a tensor or a list", node[key])
        except WireError as error:
            raise type(error)(f"{key}: {error}") from None
        parts.append(part)
    return Sparse(parts[0], parts[1], _read_count(node.get("height"), "height"))


def _read_count(value: Any, name: str) -> int:
    value = _whole(value)
    if type(value) is not int or not 0 <= value < _MAX_ELEMENTS:
        raise WireError(f"{name} must be a whole number in [0, 2**62), but is {brief(value)}")
    return value


def _whole(value: Any) -> Any:
    """2 for 2.0, since languages with one kind of number may write an integer either way."""
    return int(value) if type(value) is float and value.is_integer() else value


def _check_keys(node: dict[Any, Any], known: frozenset[str], rule: str) -> None:
    # Ignoring a key such as "strides" or "byteorder" would misread the data without a word.
    for key, value in node.items():
        if key not in known and value is not None:
            raise WireError(f"unknown key {brief(_text(key))}: {rule}")


def _not_a(expected: str, node: Any) -> WireError:
    if node is None:
        return WireError(f'expected {expected}, but got null (JSON spells NaN as "NaN")')
    return WireError(f"expected {expected}, but got {brief(node)}")

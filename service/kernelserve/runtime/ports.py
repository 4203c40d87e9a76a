"""A model's inputs and outputs: describing them, and checking a call's against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from kernelserve.errors import ServiceError, check_names
from kernelserve.formats.program import Declared
from kernelserve.ir import sizes
from kernelserve.ir.graph import Value
from kernelserve.ir.shapes import Concrete, Shape
from kernelserve.ir.types import SparseType, Type
from kernelserve.wire import TensorSpec, brief

Ports = Mapping[str, Mapping[str, Any]]


def described(dtype: str | None, shape: Sequence[int | str] | None) -> dict[str, Any]:
    return {"dtype": dtype, "shape": None if shape is None else list(shape)}


def inferred(value: Type) -> dict[str, Any]:
    """A size is a number, the name of one of the inputs' dimensions, or else -1."""
    shape = [size if isinstance(size, int) else sizes.name_of(size) or -1 for size in value.shape]
    return described(value.dtype, shape)


def text(dtype: str | None, shape: Sequence[object] | None) -> str:
    form = "of any shape" if shape is None else f"[{', '.join(map(str, shape))}]"
    return f"{dtype or 'a tensor'} {form}"


def dimensions(inputs: Ports) -> list[str]:
    sizes = (size for port in inputs.values() for size in port["shape"] or ())
    return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))


def specs(inputs: Ports, dims: Mapping[str, int]) -> dict[str, Any]:
    """The inputs that have a declared shape, at these sizes and without their data."""
    names = dimensions(inputs)
    check_names("invalid_request", "dimension", dims, names)
    if missing := [name for name in names if name not in dims]:
        raise ServiceError("invalid_request", f"dims lacks a size for {', '.join(missing)}")
    return {
        name: TensorSpec(port["dtype"], tuple(dims.get(size, size) for size in port["shape"]))
        for name, port in inputs.items()
        if port["shape"] is not None
    }


def match(name: str, declared: Declared, dtype: str, shape: Shape, dims: dict[str, Any]) -> None:
    """Checks a program's input, and notes in `dims` the sizes that it gives."""
    known = {entry: dims[entry] for entry in declared.shape if entry in dims}
    if dtype == declared.dtype and len(shape) == len(declared.shape):
        expected = tuple(
            dims.setdefault(entry, size) if isinstance(entry, str) else entry
            for entry, size in zip(declared.shape, shape, strict=True)
        )
        if expected == shape:
            return
        if not any(map(sizes.differ, expected, shape)):
            raise _needs_sizes()
    given = ", ".join(f"{entry} = {size}" for entry, size in known.items())
    raise mismatch(name, declared.dtype, declared.shape, dtype, shape, given and f" with {given}")


def mismatch(
    name: str,
    declared_dtype: str,
    declared_shape: Sequence[object] | None,
    dtype: str,
    shape: Shape,
    note: str = "",
) -> ServiceError:
    return ServiceError(
        "shape_mismatch" if dtype == declared_dtype else "dtype_mismatch",
        f"the input {brief(name)} must be {text(declared_dtype, declared_shape)}{note}, "
        f"but is {text(dtype, shape)}",
    )


def dense(name: str, value: Value) -> tuple[str, Shape]:
    if isinstance(value.type, SparseType):
        message = f"the input {brief(name)} must be a dense tensor, but is {value.type}"
        raise ServiceError("invalid_tensor", message)
    return value.type.dtype, value.type.shape


def concrete(shape: Shape) -> Concrete:
    if not all(isinstance(size, int) for size in shape):
        raise _needs_sizes()
    return cast(Concrete, shape)


def _needs_sizes() -> ServiceError:
    """No caller sees it: a program that meets it for any size goes on with the call's own."""
    return ServiceError("missing_input", "this takes the sizes of a call")

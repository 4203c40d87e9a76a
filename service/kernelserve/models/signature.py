"""A model's inputs and outputs: describing them, and checking a call's against them."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias, cast

import numpy as np

from kernelserve.errors import ServiceError, check_names, suggestion, unknown_name
from kernelserve.ir import sizes
from kernelserve.ir.shapes import Concrete, Shape
from kernelserve.ir.sizes import NeedsSizes, Size
from kernelserve.ir.types import Type
from kernelserve.wire import TensorSpec, brief

Port: TypeAlias = Mapping[str, Any]  # a dtype and a shape, as a description has them
Ports: TypeAlias = Mapping[str, Port]
UNKNOWN: Port = {"dtype": None, "shape": None}


@dataclass(slots=True)
class Signature:
    """A loose one, as an ONNX file has, takes int32 for int64, and unequal sizes under one name:
    exporters often give one name to sizes that may differ."""

    inputs: Ports
    outputs: Ports
    optional: Container[str] = ()  # the inputs that the model has values for
    replaceable: Collection[str] = ()  # its own values that a call may give, beside the inputs
    inner_values: Collection[str] = ()  # which a call may ask for, beside the outputs
    is_loose: bool = False

    @property
    def declared(self) -> list[str]:
        return [name for name, port in self.inputs.items() if port["dtype"]]

    def dtype_of(self, name: Any) -> str | None:
        return cast("str | None", self.inputs.get(name, UNKNOWN)["dtype"])

    def check_names(self, given: Mapping[str, Any]) -> None:
        if given.keys() == self.inputs.keys():
            return
        accepted = dict.fromkeys((*self.inputs, *self.replaceable))
        check_names("unknown_input", "input", given, accepted)
        for name, port in self.inputs.items():
            if name not in given and name not in self.optional:
                form = f": {text(**port)}" if port["dtype"] else ""
                raise ServiceError("missing_input", f"the input {brief(name)} is required{form}")

    def known_outputs(self, names: Sequence[str] | None) -> tuple[str, ...]:
        """In one order, however they were asked for. None asks for all the declared ones."""
        if names is None:
            return tuple(self.outputs)
        for name in names:
            if name not in self.outputs and name not in self.inner_values:
                raise self._unknown_output(name)
        wanted = set(names)
        return (*filter(wanted.__contains__, self.outputs), *sorted(wanted - self.outputs.keys()))

    def match(self, given: Mapping[str, tuple[str, Shape]]) -> dict[str, Size] | None:
        """Checks the inputs' dtypes and shapes, and gives the sizes of the named dimensions.

        None if only a graph for these very shapes will do.
        """
        dims: dict[str, Size] = {}
        fits = True
        for name, (dtype, shape) in given.items():
            port, known = self.inputs[name], len(dims)
            if self.is_loose and (dtype, port["dtype"]) == ("int32", "int64"):
                dtype = "int64"
            if (declared := port["shape"]) is None and port["dtype"] in (None, dtype):
                fits &= not port["dtype"]
                continue
            if dtype != port["dtype"] or len(shape) != len(declared):
                raise self._mismatch(name, dtype, shape, dims)
            for entry, size in zip(declared, shape, strict=True):
                is_named = type(entry) is str
                if (wanted := dims.setdefault(entry, size) if is_named else entry) != size:
                    if sizes.differ(wanted, size) and not (is_named and self.is_loose):
                        raise self._mismatch(name, dtype, shape, dict(islice(dims.items(), known)))
                    fits = False
        return dims if fits and all(map(sizes.can_evaluate, dims.values())) else None

    def specs(
        self, dims: Mapping[str, int] | None = None, shape_tensors: Sequence[str] = ()
    ) -> dict[str, Any]:
        """The inputs that have a declared shape, without their data, at these sizes or else at 1.

        `dims` must also give the `shape_tensors` their values, which serves those of one element.
        """
        names = dict.fromkeys((*dimensions(self.inputs), *shape_tensors), 1)
        dims = names if dims is None else dims
        check_names("invalid_request", "dimension", dims, names)
        if missing := [name for name in names if name not in dims]:
            message = f"dims lacks a size for {', '.join(missing)}"
            if missing[0] in shape_tensors:
                message = f"dims lacks a value for {brief(missing[0])}, which decides a shape"
            raise ServiceError("invalid_request", message)
        specs: dict[str, Any] = {
            name: TensorSpec(port["dtype"], tuple(dims.get(size, size) for size in port["shape"]))
            for name, port in self.inputs.items()
            if port["shape"] is not None
        }
        for name in specs.keys() & shape_tensors:
            if math.prod(specs[name].shape) == 1:
                specs[name] = np.full(specs[name].shape, dims[name], object).tolist()
        return specs

    def _mismatch(
        self, name: str, dtype: str, shape: Shape, dims: Mapping[str, Size]
    ) -> ServiceError:
        """`dims` are those that earlier inputs gave."""
        port = self.inputs[name]
        fixed = [f"{n} = {dims[n]}" for n in dict.fromkeys(port["shape"] or ()) if n in dims]
        note = f" with {', '.join(fixed)}" if fixed and not self.is_loose else ""
        return ServiceError(
            "shape_mismatch" if dtype == port["dtype"] else "dtype_mismatch",
            f"the input {brief(name)} must be {text(**port)}{note}, but is {text(dtype, shape)}",
        )

    def _unknown_output(self, name: str) -> ServiceError:
        if not self.inner_values:
            return unknown_name("unknown_output", "output", name, self.outputs)
        near = suggestion(name, (*sorted(self.inner_values), *self.outputs))
        choices = f"{', '.join(self.outputs)}," if len(self.outputs) <= 20 else "the outputs"
        return ServiceError(
            "unknown_output",
            f"unknown output {name[:200]!r}.{near} Choose from: {choices} or any value that a node "
            "of the graph gives.",
        )


def described(dtype: str | None, shape: Sequence[int | str] | None) -> dict[str, Any]:
    return {"dtype": dtype, "shape": None if shape is None else list(shape)}


def inferred(value: Type) -> dict[str, Any]:
    """A size is a number, the name of one of the inputs' dimensions, or else -1."""
    shape = [size if isinstance(size, int) else sizes.name_of(size) or -1 for size in value.shape]
    return described(value.dtype, shape)


def corrected(
    value: Type, declared: Sequence[int | str] | None, dimensions: Container[str]
) -> dict[str, Any]:
    """As `inferred`, but a free size keeps its declared name, unless that is an input's."""
    port = inferred(value)
    if declared is not None and len(declared) == len(value.shape):
        for axis, name in enumerate(declared):
            if port["shape"][axis] == -1 and isinstance(name, str) and name not in dimensions:
                port["shape"][axis] = name
    return described(value.dtype or None, port["shape"])


def text(dtype: str | None, shape: Sequence[object] | None) -> str:
    form = "of any shape" if shape is None else f"[{', '.join(map(str, shape))}]"
    return f"{dtype or 'a tensor'} {form}"


def dimensions(inputs: Ports) -> list[str]:
    sizes = (size for port in inputs.values() for size in port["shape"] or ())
    return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))


def concrete(shape: Shape) -> Concrete:
    if not all(isinstance(size, int) for size in shape):
        raise NeedsSizes
    return cast(Concrete, shape)

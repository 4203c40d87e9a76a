"""One use of an operator: what its `lower` function reads, and where it leaves its results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.ir.operator import Operator
from kernelserve.wire import FLOAT_DTYPES

from .blocks import cast
from .builder import PlanBuilder, Shape, Slot, SparseSlots

Slots: TypeAlias = Slot | SparseSlots

_HALVES = ("bfloat16", "float16")


class LoweringContext:
    """Run-time attributes are among `attrs` as the tensors that will hold their values."""

    def __init__(
        self,
        operator: Operator,
        builder: PlanBuilder,
        inputs: Mapping[str, list[Slots]],
        attrs: Mapping[str, Any],
        wanted: Collection[str] | None,
        dims: Mapping[str, int],
    ) -> None:
        self.operator = operator
        self.builder = builder
        self.results: dict[str, Slots] = {}
        self._inputs = dict(inputs)
        self._attrs = attrs
        self._dims = dims
        self._check_given()
        self._wanted = self._resolve_outputs(wanted)

    def __getitem__(self, name: str) -> Slot:
        """A dense input that must be there."""
        operand = self._inputs[name][0]
        assert isinstance(operand, Slot)
        return operand

    def get(self, name: str) -> Slot | None:
        return self[name] if name in self._inputs else None

    def operands(self, name: str) -> list[Slots]:
        """An input that may be sparse, or a list."""
        return self._inputs[name]

    def indices(self, name: str) -> Slot:
        var = self[name]
        if var.dtype in FLOAT_DTYPES or var.dtype == "bool":
            raise ServiceError(
                "dtype_mismatch", f"{name} must be integers, but is {var.dtype} {var}"
            )
        return cast(self.builder, var, "int64")

    def shaped(self, name: str, shape: Shape, why: str) -> Slot:
        """An input that must have exactly this shape, for the reason given."""
        var = self[name]
        if var.shape != shape:
            raise ServiceError(
                "shape_mismatch", f"{name} must be {list(shape)} {why}, but is {var}"
            )
        return var

    def grad_out(self, shape: Shape) -> Slot:
        given = " and ".join(
            f"{name} {operands[0]}" for name, operands in self._inputs.items() if name != "grad_out"
        )
        return self.shaped("grad_out", shape, f"like the forward result for {given}")

    def attr(self, name: str) -> Any:
        return self._attrs.get(name, self.operator.attr_named[name].default)

    def runtime(self, name: str, count: int = 1) -> Slot | None:
        """A run-time attribute as float32: one number, or else `count`. None if it is not given."""
        var: Slot | None = self._attrs.get(name)
        if var is None:
            return None
        if var.size != 1 and var.shape != (count,):
            expected = "one number" + (f", or {count}, one per column" if count != 1 else "")
            raise ServiceError("invalid_attribute", f"{name} must be {expected}, but is {var}")
        return cast(self.builder, var.view(() if var.size == 1 else var.shape), "float32")

    def sizes(self, name: str) -> list[int]:
        """A "dims" attribute, with its names looked up in the program's signature."""
        for entry in self.attr(name):
            if isinstance(entry, str) and entry not in self._dims:
                raise unknown_name("invalid_attribute", "dimension", entry, self._dims).within(name)
        return [self._dims[entry] if isinstance(entry, str) else entry for entry in self.attr(name)]

    def axes(self, name: str, x: Slot) -> list[int]:
        """An attribute that names distinct axes of `x`, counted from the front."""
        given = self.attr(name)
        axes = list(given) if isinstance(given, tuple) else [given]
        shown = axes if len(axes) != 1 else axes[0]
        if any(not -x.rank <= axis < x.rank for axis in axes):
            message = f"{name} {shown} is out of range for an input of shape {x}"
            raise ServiceError("invalid_attribute", message)
        axes = [axis % x.rank for axis in axes]
        if len(set(axes)) < len(axes):
            raise ServiceError("invalid_attribute", f"{name} {shown} repeats an axis of {x}")
        return axes

    def data_dtypes(self) -> set[str]:
        return {self._nominal_dtype(operand) for operand in self._data_operands()}

    def dtype(self, natural: str | None = None) -> str:
        """out_dtype if it is given, else `natural`, else what arithmetic on the data gives."""
        dtypes = self.data_dtypes()
        shared = dtypes.pop() if len(dtypes) == 1 else None
        computed = shared if shared in _HALVES else "float32"
        return self._attrs.get("out_dtype") or natural or computed

    def moved_dtype(self) -> str:
        """As dtype(), for an operator that only moves elements: integers stay what they are."""
        dtypes = self.data_dtypes()
        return self.dtype(dtypes.pop() if len(dtypes) == 1 and "float64" not in dtypes else None)

    def wants(self, output: str) -> bool:
        return output in self._wanted

    def gradient(self, name: str, compute: Callable[[str], Slot]) -> None:
        """Sets grad_<name>, if it is wanted, to `compute(its dtype)` in the input's shape."""
        if self.wants(f"grad_{name}"):
            var = self[name]
            is_data = self.operator.input_named[name].data
            dtype = self.dtype(self._nominal_dtype(var) if is_data else var.dtype)
            self.results[f"grad_{name}"] = compute(dtype).view(var.shape)

    def _data_operands(self) -> Iterator[Slots]:
        for name, operands in self._inputs.items():
            if self.operator.input_named[name].data:
                yield from operands

    def _check_given(self) -> None:
        for spec in self.operator.inputs:
            if spec.name not in self._inputs and not spec.optional:
                raise ServiceError(
                    "missing_input", f"the input {spec.name} is required: {spec.doc}"
                )
            for operand in self._inputs.get(spec.name, ()):
                if isinstance(operand, SparseSlots) and not spec.sparse:
                    message = f"{spec.name} must be a dense tensor, but is {operand}"
                    raise ServiceError("invalid_tensor", message)
        for attr in self.operator.attrs:
            if attr.required and attr.name not in self._attrs:
                message = f"the attribute {attr.name} is required: {attr.doc}"
                raise ServiceError("invalid_attribute", message)

    def _nominal_dtype(self, operand: Slots) -> str:
        """A bare number counts as the halves beside it, though its value stays float32."""
        if not _is_bare(operand):
            return operand.dtype
        typed = {each.dtype for each in self._data_operands() if not _is_bare(each)} & FLOAT_DTYPES
        return typed.pop() if len(typed) == 1 and typed.issubset(_HALVES) else operand.dtype

    def _resolve_outputs(self, wanted: Collection[str] | None) -> set[str]:
        possible: dict[str, bool] = {}  # whether each is returned unasked
        for output in self.operator.outputs:
            if output.needs is None:
                possible[output.name] = not output.optional
                continue
            for index, operand in enumerate(self._inputs.get(output.needs, ())):
                if operand.dtype in FLOAT_DTYPES:
                    possible[f"{output.name}_{index}" if output.many else output.name] = True
        if self._attrs.get("in_place"):
            possible.clear()
        if wanted is None:
            return {name for name, usual in possible.items() if usual}
        for name in wanted:
            if name not in possible:
                raise self._no_such_output(name, possible)
        return set(wanted)

    def _no_such_output(self, name: str, possible: Collection[str]) -> ServiceError:
        for output in self.operator.outputs:
            if output.name == name and not output.many:
                why = (
                    f"{output.needs} is not given as floats" if output.needs else "in_place is set"
                )
                return ServiceError("unknown_output", f"there is no {name}, since {why}")
        return unknown_name("unknown_output", "output", name, possible)


def _is_bare(operand: Slots) -> bool:
    return isinstance(operand, Slot) and operand.bare

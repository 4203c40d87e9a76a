"""One use of an operator, as both `infer` and `lower` read it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, cast

from kernelserve.errors import ServiceError
from kernelserve.wire import FLOAT_DTYPES

from .schema import Schema
from .types import SparseType, TensorType

Dense = TypeVar("Dense", bound=TensorType, covariant=True)
Sparse = TypeVar("Sparse", bound=SparseType, covariant=True)

_HALVES = ("bfloat16", "float16")
_WIDE_INTEGERS = frozenset({"int32", "int64"})


@dataclass(eq=False)
class Arguments(Generic[Dense, Sparse]):
    """A run-time attribute is among `inputs`, as the tensor that will hold its value."""

    schema: Schema
    inputs: Mapping[str, Sequence[Dense | Sparse]]
    attrs: Mapping[str, Any]
    wanted: Collection[str]

    def __getitem__(self, name: str) -> Dense:
        """A dense input that must be there."""
        return cast(Dense, self.inputs[name][0])

    def get(self, name: str) -> Dense | None:
        return self[name] if name in self.inputs else None

    def tensors(self, name: str) -> Sequence[Dense]:
        """A list of dense inputs."""
        return cast("Sequence[Dense]", self.inputs[name])

    def attr(self, name: str) -> Any:
        return self.attrs.get(name, self.schema.attr_named[name].default)

    def axes(self, name: str, x: TensorType) -> list[int]:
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

    def wants(self, output: str) -> bool:
        return output in self.wanted

    @property
    def writes(self) -> bool:
        return self.schema.written(self.attrs) is not None

    def data_dtypes(self) -> set[str]:
        return set(map(self._nominal_dtype, self._data()))

    def dtype(self, natural: str | None = None) -> str:
        """out_dtype if it is given, else `natural`, else what arithmetic on the data gives."""
        dtypes = self.data_dtypes()
        shared = dtypes.pop() if len(dtypes) == 1 else None
        computed = shared if shared in _HALVES else "float32"
        return self.attrs.get("out_dtype") or natural or self._integer_dtype() or computed

    def moved_dtype(self) -> str:
        """As dtype(), for an operator that only moves elements: integers stay what they are."""
        dtypes = self.data_dtypes()
        return self.dtype(dtypes.pop() if len(dtypes) == 1 and "float64" not in dtypes else None)

    def gradient_dtype(self, name: str, index: int = 0) -> str:
        operand = self.inputs[name][index]
        is_data = self.schema.input_named[name].data
        return self.dtype(self._nominal_dtype(operand) if is_data else operand.dtype)

    @property
    def is_exact(self) -> bool:
        """Whether only integers and bools come in, unscaled, and the result is integers."""
        dtype = self.attrs.get("out_dtype") or self._integer_dtype() or ""
        return "int" in dtype and self._is_integral()

    @property
    def is_float64(self) -> bool:
        """Whether it computes in float64: for that out_dtype, or to update such a variable."""
        write = self.schema.written(self.attrs) if self.schema.has_float64 else None
        if write and any(each.dtype == "float64" for each in self.inputs.get(write.input, ())):
            return True
        return self.attrs.get("out_dtype") == "float64"

    @property
    def arithmetic(self) -> str:
        """The dtype that it computes in."""
        return "int64" if self.is_exact else "float64" if self.is_float64 else "float32"

    @property
    def compares_exactly(self) -> bool:
        """Whether a comparison needs 64 bits. A float32 tensor meets a bare number in float32."""
        tensors = {each.dtype for each in self._data() if not _is_bare(each)}
        is_wide = FLOAT_DTYPES.isdisjoint(tensors) and not _WIDE_INTEGERS.isdisjoint(tensors)
        return is_wide or "float64" in tensors or self._is_integral()

    @property
    def needs_every_digit(self) -> bool:
        """Whether its bare numbers must not be rounded to float32."""
        if self.schema.integers == "compares":
            return self.compares_exactly
        if self.writes:
            return self.is_float64 or self.schema.integers == "stores"
        return "out_dtype" not in self.attrs and self._integer_dtype() is not None

    def _operands(self) -> Iterator[Dense | Sparse]:
        return (each for entries in self.inputs.values() for each in entries)

    def _is_integral(self) -> bool:
        is_scaled = any(name.endswith(("_scale", "_zero_point")) for name in self.inputs)
        return not is_scaled and not any(each.dtype in FLOAT_DTYPES for each in self._operands())

    def _integer_dtype(self) -> str | None:
        """The widest integer, if an int32 or int64 tensor has only integers and bools beside it."""
        if not any(each.dtype in _WIDE_INTEGERS and not _is_bare(each) for each in self._data()):
            return None
        if self.schema.integers == "moves":
            dtypes = {each.dtype for each in self._data()}
        elif self.schema.integers == "computes" and self.attrs.get("activation") in (None, "relu"):
            dtypes = {each.dtype for each in self._operands()} if self._is_integral() else set()
        else:
            return None
        return max(dtypes & _WIDE_INTEGERS, default=None) if not dtypes & FLOAT_DTYPES else None

    def _data(self) -> Iterator[Dense | Sparse]:
        for spec in self.schema.inputs:
            if spec.data:
                yield from self.inputs.get(spec.name, ())

    def _nominal_dtype(self, operand: Dense | Sparse) -> str:
        """A bare number counts as the halves beside it, though its value stays float32."""
        if not _is_bare(operand):
            return operand.dtype
        typed = {each.dtype for each in self._data() if not _is_bare(each)} & FLOAT_DTYPES
        return typed.pop() if len(typed) == 1 and typed.issubset(_HALVES) else operand.dtype


AnyArguments: TypeAlias = Arguments[TensorType, SparseType]


def _is_bare(operand: TensorType | SparseType) -> bool:
    return isinstance(operand, TensorType) and operand.bare

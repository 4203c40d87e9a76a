"""One use of an operator, as both `infer` and `lower` read it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar, cast

from kernelserve.errors import ServiceError
from kernelserve.wire import FLOAT_DTYPES

from .schema import Schema
from .types import SparseType, TensorType

Dense = TypeVar("Dense", bound=TensorType, covariant=True)
Sparse = TypeVar("Sparse", bound=SparseType, covariant=True)

_HALVES = ("bfloat16", "float16")


class Arguments(Generic[Dense, Sparse]):
    """A run-time attribute is among `inputs`, as the tensor that will hold its value."""

    def __init__(
        self,
        schema: Schema,
        inputs: Mapping[str, Sequence[Dense | Sparse]],
        attrs: Mapping[str, Any],
        wanted: Collection[str],
    ) -> None:
        self.schema = schema
        self.inputs = inputs
        self.attrs = attrs
        self.wanted = wanted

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
        return self.attrs.get("out_dtype") or natural or computed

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
        """Whether only integers and bools come in, unscaled, and integers are asked for."""
        if any(name.endswith(("_scale", "_zero_point")) for name in self.inputs):
            return False
        operands = (each for entries in self.inputs.values() for each in entries)
        wants_integers = "int" in (self.attrs.get("out_dtype") or "")
        return wants_integers and not any(each.dtype in FLOAT_DTYPES for each in operands)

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

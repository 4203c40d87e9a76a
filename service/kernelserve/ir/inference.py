"""What an operator's `infer` is given: types and attributes, and the checks that many need.

Sizes may be symbolic here, so a check refuses only what is wrong for every value of them. It runs
again with the real sizes when a plan is built.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.wire import FLOAT_DTYPES

from . import shapes, sizes
from .arguments import Arguments
from .schema import Schema
from .shapes import Shape
from .sizes import Size
from .types import SparseType, TensorType, Type


def mismatch(message: str) -> ServiceError:
    return ServiceError("shape_mismatch", message)


def invalid_attribute(message: str) -> ServiceError:
    return ServiceError("invalid_attribute", message)


class InferenceContext(Arguments[TensorType, SparseType]):
    """One use of an operator that is being checked. `wanted` of None asks for the usual outputs."""

    def __init__(
        self,
        schema: Schema,
        inputs: Mapping[str, Sequence[Type]],
        attrs: Mapping[str, Any],
        wanted: Collection[str] | None,
    ) -> None:
        super().__init__(schema, inputs, attrs, ())
        self._columns: dict[str, Size] = {}
        self._check_given()
        self.wanted = self._resolve_outputs(wanted)

    def indices(self, name: str) -> TensorType:
        x = self[name]
        if "int" not in x.dtype:
            raise ServiceError("dtype_mismatch", f"{name} must be integers, but is {x.dtype} {x}")
        return x

    def shaped(self, name: str, shape: Shape, why: str, *others: str) -> TensorType:
        """An input that must have exactly this shape, for the reason given. In the error, that ends
        with the shapes of the `others`."""
        x = self[name]
        if shapes.differ(x.shape, shape):
            why = f"{why} {self._described(others)}".rstrip()
            raise mismatch(f"{name} must be {list(shape)} {why}, but is {x}")
        return x

    def broadcast(self, *names: str) -> Shape:
        """The shape that these inputs stretch to. Those that are absent do not count."""
        given = [name for name in names if name in self.inputs]
        if (shape := shapes.broadcast_all(self[name].shape for name in given)) is None:
            rule = "facing sizes must be equal, or one must be 1"
            raise mismatch(f"{self._described(given)} do not broadcast: {rule}")
        return shape

    def grad_out(self, shape: Shape) -> TensorType:
        names = (n for n in self.schema.input_named if n in self.inputs and n != "grad_out")
        return self.shaped("grad_out", shape, "like the forward result for", *names)

    def refuse_float64(self, what: str) -> None:
        if self.is_float64:
            message = f"there is no float64 kernel for {what}. Use float32."
            raise ServiceError("dtype_mismatch", message)

    def per_column(self, name: str, columns: Size) -> None:
        """Lets a run-time attribute have a number for each column, instead of just one."""
        self._columns[name] = columns

    def check_runtime_attrs(self) -> None:
        for attr in self.schema.attr_named.values():
            if not attr.runtime or not (x := self.get(attr.name)):
                continue
            count = self._columns.get(attr.name, 1)
            if sizes.differ(x.size, 1) and shapes.differ(x.shape, (count,)):
                expected = "one number" + (f", or {count}, one per column" if count != 1 else "")
                raise invalid_attribute(f"{attr.name} must be {expected}, but is {x}")

    def _described(self, names: Sequence[str]) -> str:
        return " and ".join(f"{name} {self[name]}" for name in names)

    def _check_given(self) -> None:
        for spec in self.schema.inputs:
            if spec.name not in self.inputs and not spec.optional:
                message = f"the input {spec.name} is required: {spec.doc}"
                raise ServiceError("missing_input", message)
            for x in self.inputs.get(spec.name, ()):
                if isinstance(x, SparseType) and not spec.sparse:
                    message = f"{spec.name} must be a dense tensor, but is {x}"
                    raise ServiceError("invalid_tensor", message)
        for attr in self.schema.attr_named.values():
            if attr.required and attr.name not in self.attrs and attr.name not in self.inputs:
                raise invalid_attribute(f"the attribute {attr.name} is required: {attr.doc}")
            if attr.runtime and isinstance(given := self.get(attr.name), SparseType):
                raise invalid_attribute(f"{attr.name} must be a number, but is {given}")

    def _resolve_outputs(self, wanted: Collection[str] | None) -> list[str]:
        possible: dict[str, bool] = {}  # whether each is returned unasked
        for output in () if self.writes else self.schema.outputs:
            if output.needs is None:
                possible[output.name] = not output.optional
                continue
            for index, x in enumerate(self.inputs.get(output.needs, ())):
                if x.dtype in FLOAT_DTYPES:
                    possible[f"{output.name}_{index}" if output.many else output.name] = True
        if wanted is None:
            return [name for name, usual in possible.items() if usual]
        for name in wanted:
            if name not in possible:
                raise self._no_such_output(name, possible)
        return list(wanted)

    def _no_such_output(self, name: str, possible: Collection[str]) -> ServiceError:
        write = self.schema.written(self.attrs)
        for output in self.schema.outputs:
            if output.name == name and not output.many:
                why = f"{write.flag} is set" if write else f"{output.needs} is not given as floats"
                return ServiceError("unknown_output", f"there is no {name}, since {why}")
        return unknown_name("unknown_output", "output", name, possible)

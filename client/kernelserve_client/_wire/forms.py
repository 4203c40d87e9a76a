"""The maps that stand for values, in either format."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._values import Ref, Sparse, Tensor, TensorSpec
from .errors import WireError


@dataclass(slots=True)
class Annotated:
    """A tensor whose map has further keys."""

    tensor: Tensor
    extra: dict[str, object]


@dataclass(slots=True)
class Elements:
    """In JSON, only the flat list of a tensor's elements."""

    tensor: Tensor


def as_plain(value: object) -> object:
    """The map or scalar that stands for a value other than a tensor, in either format."""
    if isinstance(value, Ref):
        fields = {"ref": value.name, "tensor": value.tensor, "epoch": value.epoch}
        return {key: field for key, field in fields.items() if field is not None}
    if isinstance(value, Sparse):
        return {"rows": value.rows, "values": value.values, "height": value.height}
    if isinstance(value, TensorSpec):
        return {"dtype": value.dtype, "shape": value.shape}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int):
        raise WireError("an integer must fit in 64 bits")
    raise WireError(f"cannot send a value of type {type(value).__name__}")

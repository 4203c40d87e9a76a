"""Small inputs that a model accepts, to show someone how it is called."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.types import TensorType
from kernelserve.passes.inline import inline
from kernelserve.wire import FLOAT_DTYPES

from . import ports
from .models import Model

# A convolution may need a long side, and a dense layer after it the side of a usual image.
_SIDES = (1, 2, 4, 8, 16, 28, 32, 64, 128, 224, 256, 512, 1024, 16000)
_ZERO_MEANS_NOTHING = re.compile("mask|len", re.IGNORECASE)


class Sample(NamedTuple):
    dtype: str
    shape: list[int]
    element: int  # all of them


_known = weakref.WeakKeyDictionary[Model, dict[str, Sample]]()


def sample_inputs(model: Model) -> dict[str, Sample]:
    """Builds no plan, and runs nothing."""
    if model not in _known:
        dims = _sizes_that_fit(model)
        _known[model] = {
            name: Sample(
                dtype := port["dtype"] or "float32",
                [1] if port["shape"] is None else [dims.get(size, size) for size in port["shape"]],
                int(dtype in FLOAT_DTYPES or bool(_ZERO_MEANS_NOTHING.search(name))),  # 0 is an id
            )
            for name, port in model.content.inputs.items()
        }
    return _known[model]


def _sizes_that_fit(model: Model) -> Mapping[str, int]:
    """Failing that, those that its author warms."""
    graph, tries = model.content.graph(), list(_tries(model.content.inputs))
    fitting = (dims for dims in tries if graph and _fits(graph, dims))
    return next(fitting, model.warmup[0] if model.warmup else tries[0])


def _tries(inputs: ports.Ports) -> Iterator[dict[str, int]]:
    names = ports.dimensions(inputs)
    leading = {port["shape"][0] for port in inputs.values() if port["shape"]}
    for batches in (leading, ()):
        yield from ({name: 1 if name in batches else side for name in names} for side in _SIDES)


def _fits(graph: Graph, dims: Mapping[str, int]) -> bool:
    inputs = [
        Value(
            each.name, TensorType(each.dtype, tuple(sizes.substitute(n, dims) for n in each.shape))
        )
        for each in graph.inputs
    ]
    try:
        inline(Graph(), graph, inputs, dims, "")
    except ServiceError:
        return False
    return True

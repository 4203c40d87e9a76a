"""Small inputs that a model accepts, to show someone how it is called."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kernelserve.errors import ServiceError
from kernelserve.ir.sizes import NeedsSizes
from kernelserve.wire import FLOAT_DTYPES, NUMPY_DTYPES, Tensor, TensorSpec, from_array

from .binder import bind
from .compiler import check_shapes
from .model import Model
from .served import ServedModel
from .signature import Ports, dimensions

# A convolution may need a long side, and a dense layer after it the side of a usual image.
_SIDES = (1, 2, 4, 8, 16, 28, 32, 48, 64, 96, 128, 224, 256, 299, 384, 512, 640, 1024, 16000)
# By an input's rank, the sizes after the batch of Whisper's features and of a colour image.
_USUAL_SHAPES: dict[int, list[tuple[int, ...]]] = {
    3: [(80, 3000), (128, 3000)],
    4: [(3, side, side) for side in _SIDES[:-1]],
}
_LONGEST_SHAPE_TENSOR = 64
_SAMPLE_RATE = re.compile("sr|sampl(e|ing)_rate")
_ZERO_MEANS_NOTHING = re.compile("mask|len", re.IGNORECASE)


class Sample(NamedTuple):
    dtype: str
    shape: list[int]
    element: int  # all of them


Samples = dict[str, Sample]

_known = weakref.WeakKeyDictionary[Model, Samples | None]()


def fitting_inputs(served: ServedModel) -> Samples | None:
    """The first guess whose shapes the model takes, if any. Slow the first time, though it builds
    no plan and runs nothing."""
    model = served.model
    if model not in _known:
        try:
            _known[model] = next((x for x in _guesses(served) if _fits(model, x)), None)
        except ServiceError:  # which may pass, as the lack of a variable or of memory does
            return None
    return _known[model]


def sample_inputs(served: ServedModel) -> Samples:
    """Those that fit, or else the smallest."""
    return fitting_inputs(served) or next(_guesses(served))


def _guesses(served: ServedModel) -> Iterator[Samples]:
    """Small ones first, and last those that the model's author warms."""
    model, seen = served.model, list[Samples]()
    for dims in (*_sizes(model.signature.inputs), *served.warmup):
        if (guess := _samples(model, dims)) not in seen:
            seen.append(guess)
            yield guess


def _sizes(inputs: Ports) -> Iterator[dict[str, int]]:
    names = dimensions(inputs)
    shapes = [port["shape"] for port in inputs.values() if port["shape"]]
    batches = {shape[0] for shape in shapes}
    yield from ({name: 1 if name in batches else side for name in names} for side in _SIDES)
    for shape in shapes:
        for usual in _USUAL_SHAPES.get(len(shape), ()):
            given = dict(zip(shape[1:], usual, strict=True))
            yield {name: given.get(name, 1) for name in names}
    for grown in {shape[-1] for shape in shapes}, names:  # a state's batch may be its second axis
        yield from ({name: side if name in grown else 1 for name in names} for side in _SIDES)


def _samples(model: Model, dims: Mapping[str, int]) -> Samples:
    samples = {}
    for name, port in model.signature.inputs.items():
        dtype = port["dtype"] or "float32"
        shape = [1] if port["shape"] is None else [dims.get(size, size) for size in port["shape"]]
        element = int(dtype in FLOAT_DTYPES or bool(_ZERO_MEANS_NOTHING.search(name)))  # 0 is an id
        if name in model.definition.shape_tensors and dtype != "bool":
            element = dims.get(name, 16000 if _SAMPLE_RATE.fullmatch(name) else 1)
        samples[name] = Sample(dtype, shape, element)
    return samples


def _fits(model: Model, samples: Samples) -> bool:
    inputs: dict[str, Tensor | TensorSpec] = {}
    for name, (dtype, shape, element) in samples.items():
        inputs[name] = TensorSpec(dtype, tuple(shape))
        if name in model.definition.shape_tensors and math.prod(shape) <= _LONGEST_SHAPE_TENSOR:
            inputs[name] = from_array(np.full(shape, element, NUMPY_DTYPES[dtype]))
    try:
        check_shapes(bind(model, inputs, None))
    except NeedsSizes:
        return False
    except ServiceError as error:
        if error.status != 422:
            raise
        return False
    return True

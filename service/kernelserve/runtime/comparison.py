"""Runs a model at two precisions, and says how its outputs, speed and memory differ."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import cast

import numpy as np
from pydantic import ByteSize

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.lowering.cost import Limits
from kernelserve.messages import ModelRun, Result
from kernelserve.wire import FLOAT_DTYPES, Sparse, Tensor, to_array

from . import ports, runs
from .cache import PlanCache
from .models import Model

_ROUNDS, _TURN_SECONDS = 5, 0.05


class _Trial:
    def __init__(self, model: Model, inputs: Mapping[str, Tensor], limits: Limits) -> None:
        bound = model.bind(ModelRun(model.name, dict(inputs)))
        plan = PlanCache(1, 0, limits).build(bound, limits)
        self._part = runs.admit(plan, bound.binding, "hit", limits)
        _, packed, _ = _native.pack_stats()
        self.outputs = self._run().outputs
        # An ONNX model counts its own packs, and a program's are in the cache.
        self.nbytes = model.content.weight_bytes + _native.pack_stats()[1] - packed
        self.milliseconds: list[float] = []

    def take_turn(self) -> None:
        self._run()  # which brings its weights back into the caches
        end = perf_counter() + _TURN_SECONDS
        while True:
            self.milliseconds.append(self._run().compute_us / 1000)
            if perf_counter() > end:
                return

    def _run(self) -> Result:
        return runs.run(self._part, None)


def compare(
    exact: Model, rounded: Model, choices: Iterable[Mapping[str, Tensor]], limits: Limits
) -> list[str]:
    """On the first of the `choices` of inputs that the model takes, or else raises the first's
    error."""
    errors = []
    for inputs in choices:
        try:
            before = _Trial(exact, inputs, limits)
            break
        except ServiceError as error:
            errors.append(error)
    else:
        raise errors[0]
    after = _Trial(rounded, inputs, limits)
    for _ in range(_ROUNDS):
        before.take_turn()
        after.take_turn()

    slow, fast = (statistics.median(each.milliseconds) for each in (before, after))
    large, small = (ByteSize(each.nbytes).human_readable() for each in (before, after))
    return [
        *(f"input {name}: {ports.text(each.dtype, each.shape)}" for name, each in inputs.items()),
        *(f"output {n}: {_change(each, after.outputs[n])}" for n, each in before.outputs.items()),
        f"time: {slow:.3g} ms -> {fast:.3g} ms, {slow / fast if fast else 1:.2f} times the speed",
        f"memory: about {large} -> {small}",
    ]


def _change(before: Tensor | Sparse, after: Tensor | Sparse) -> str:
    dense = [
        cast(Tensor, each.values) if isinstance(each, Sparse) else each for each in (before, after)
    ]
    x, y = (to_array(each).ravel() for each in dense)
    if x.tobytes() == y.tobytes():
        return "the same"
    if x.size != y.size:
        return "other rows"
    if dense[0].dtype not in FLOAT_DTYPES:
        return f"{np.count_nonzero(x != y):,} of {x.size:,} elements differ"
    x, y = x.astype(np.float64), y.astype(np.float64)
    finite = np.isfinite(x) & np.isfinite(y)
    lost = np.count_nonzero(~finite & (x != y) & ~(np.isnan(x) & np.isnan(y)))
    x, y = x[finite], y[finite]
    lengths = float(np.linalg.norm(x) * np.linalg.norm(y))
    cosine = float(x @ y) / lengths if lengths else float(np.array_equal(x, y))
    error, largest = np.abs(x - y).max(initial=0), np.abs(x).max(initial=0)
    text = f"cosine {cosine:.5f}, largest change {error:.3g} among values up to {largest:.3g}"
    return f"{text}; {lost:,} elements differ by NaN or infinity" if lost else text

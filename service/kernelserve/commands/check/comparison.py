"""Runs a model at two precisions, and says how its outputs, speed and memory differ."""

from __future__ import annotations

import asyncio
import statistics
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter

import numpy as np
from pydantic import ByteSize

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.lowering.cost import Limits
from kernelserve.messages import Caller, Result, dense_parts
from kernelserve.models.binder import Bound, bind
from kernelserve.models.compiler import Compiler
from kernelserve.models.served import ServedModel
from kernelserve.models.signature import text
from kernelserve.runtime.plans import invocation
from kernelserve.wire import FLOAT_DTYPES, Sparse, Tensor, to_array

from .parts import lone_runner

_ROUNDS, _TURN_SECONDS = 5, 0.05


class _Trial:
    def __init__(self, served: ServedModel, inputs: Mapping[str, Tensor], limits: Limits) -> None:
        bound = bind(served.model, inputs, None)
        self._run = _runner(bound, limits)
        _, packed, _ = _native.pack_stats()
        self.outputs = self._run().outputs
        # An ONNX model counts its own packs, and a program's are in the cache.
        self.nbytes = served.model.weight_bytes + _native.pack_stats()[1] - packed
        self.milliseconds: list[float] = []

    def take_turn(self) -> None:
        self._run()  # untimed, to bring its weights back into the CPU's caches
        end = perf_counter() + _TURN_SECONDS
        while True:
            self.milliseconds.append(self._run().compute_us / 1000)
            if perf_counter() > end:
                return


def _runner(bound: Bound, limits: Limits) -> Callable[[], Result]:
    if bound.model and bound.model.definition.parts:
        runner = lone_runner(limits)
        return lambda: asyncio.run(runner.run(bound, Caller()))
    call = invocation.admit(Compiler().compile(bound, limits), bound.binding, "hit", limits)
    return lambda: invocation.run(call, None)


def compare(
    exact: ServedModel,
    rounded: ServedModel,
    choices: Iterable[Mapping[str, Tensor]],
    limits: Limits,
) -> list[str]:
    """The differences as lines of text, on the first of the `choices` of inputs that the model
    accepts. If it accepts none, the first one's error is raised."""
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
        *(f"input {name}: {text(each.dtype, each.shape)}" for name, each in inputs.items()),
        *(f"output {n}: {_change(each, after.outputs[n])}" for n, each in before.outputs.items()),
        f"time: {slow:.3g} ms -> {fast:.3g} ms, {slow / fast if fast else 1:.2f} times the speed",
        f"memory: about {large} -> {small}",
    ]


def _change(before: Tensor | Sparse, after: Tensor | Sparse) -> str:
    dense = [dense_parts(each)[-1] for each in (before, after)]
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

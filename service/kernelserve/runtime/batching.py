"""Runs waiting calls that share resident weights as one call, and splits its results.

The calls are laid end to end along x's first axis. No kernel mixes rows or sequences, so one
caller's NaN cannot reach another.
"""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from kernelserve import _native
from kernelserve.formats.steps import BoundStep
from kernelserve.lowering.plan import Plan
from kernelserve.lowering.slots import Slot
from kernelserve.messages import Result
from kernelserve.ops import OPERATORS
from kernelserve.wire import NUMPY_DTYPES, Tensor

from . import runs
from .binding import Binding, Bound
from .buffers import joined
from .cache import PlanCache
from .key import RAGGED, CallKey

# A call larger than this keeps the weights busy by itself.
_MOST_ROWS = 512
_MOST_BYTES = 1 << 20


class Share(NamedTuple):
    """One call's part in a batch."""

    key: Hashable
    step: BoundStep
    plan: Plan
    binding: Binding
    cache: str
    # For each input that is laid end to end: its feed, its shape in the batch, and its data.
    parts: dict[str, tuple[int | None, tuple[int, ...], memoryview]]


def share_of(plan: Plan, bound: Bound, cache: str) -> Share | None:
    """None if the call cannot be merged with others."""
    if not isinstance(bound.key, CallKey) or not OPERATORS[bound.key.step.op].batching:
        return None
    step, binding = bound.key.step, bound.binding
    operator = OPERATORS[step.op]

    feeds = {name: source for name, (source,) in step.inputs if isinstance(source, int)}
    numbers = [binding.buffers[feeds.pop(name)] for name in operator.attr_named if name in feeds]
    weights, parts = [], {}
    for name, feed in feeds.items():
        buffer = binding.buffers[feed]
        is_weight = operator.input_named[name].weight
        if is_weight and isinstance(buffer, _native.Resident):
            weights.append(binding.variables.get(feed) or buffer)
        elif not is_weight and isinstance(buffer, memoryview) and 0 < len(buffer) <= _MOST_BYTES:
            parts[name] = (feed, binding.shape(feed), buffer)
        else:
            return None

    share = Share(None, step, plan, binding, cache, dict(parts))
    fits = _fit_sequences(share) if operator.batching == "sequences" else _fit_rows(share, feeds)
    if not fits or share.parts["x"][1][0] > _MOST_ROWS:
        return None
    forms = [
        (name, binding.feeds[feed][0], shape[1:])
        for name, (feed, shape, _) in share.parts.items()
        if feed is not None and name != "lengths"
    ]
    return share._replace(key=(step, *weights, *forms, *numbers))


def _fit_rows(share: Share, feeds: dict[str, int]) -> bool:
    """Whether x's first axis is the result's, and nothing else depends on its size."""
    step, ranks = share.step, {n: len(share.binding.shape(f)) for n, f in feeds.items()}
    return (
        share.parts.keys() == {"x"}
        and ranks["x"] >= 2
        and (ranks["y"] <= 2 or step.op == "mul")
        and ranks.get("bias", 0) <= 1
        and ("transpose_x", True) not in step.attrs
    )


def _fit_sequences(share: Share) -> bool:
    """Makes the call a packed one with int64 lengths. A padded batch of one is packed already."""
    feed, shape, data = share.parts["x"]
    if len(shape) == 3:
        batch_first = ("batch_first", True) in share.step.attrs
        sequences, steps = shape[:2] if batch_first else shape[1::-1]
        if sequences != 1:
            return False
        shape = (steps, shape[2])
    share.parts["x"] = (feed, shape, data)

    feed, lengths = None, [shape[0]]
    if given := share.parts.get("lengths"):
        feed, _, data = given
        assert feed is not None
        lengths = np.frombuffer(data, NUMPY_DTYPES[share.binding.feeds[feed][0]]).tolist()
    share.parts["lengths"] = (feed, (len(lengths),), memoryview(array("q", lengths)).cast("B"))
    # Wrong lengths would shift the sequences of everyone behind.
    return min(lengths) >= 0 and sum(lengths) == shape[0]


def run(shares: Sequence[Share], cache: PlanCache, stop: _native.Cancellation) -> list[Result]:
    bound = _merged(shares)
    plan = cache.find(bound.key) or cache.build(bound, cache.limits)
    runs.admit(plan, bound.binding, cache.limits)
    whole = runs.run(plan, bound.binding, "hit", stop)

    rest = {name: out.data for name, out in whole.outputs.items() if isinstance(out, Tensor)}
    results = []
    for share in shares:
        pieces = []
        for name, output in share.plan.outputs.items():
            assert isinstance(output, Slot)
            size = runs.bytes_in(share.binding, output)
            pieces.append(rest[name][:size])
            rest[name] = rest[name][size:]
        reports = whole.kernels._replace(cache=share.cache)
        outputs = runs.outputs(share.plan, pieces, share.binding)
        times = whole.prepare_us, whole.compute_us
        results.append(Result(outputs, reports, {}, *times, batch_size=len(shares)))
    return results


def _merged(shares: Sequence[Share]) -> Bound:
    first = shares[0]
    binding, step = first.binding.copy(), first.step
    for name, (feed, shape, _) in first.parts.items():
        if feed is None:
            feed = binding.add("int64", shape, None)
            step = step._replace(inputs=(*step.inputs, (name, (feed,))))
        rows = sum(share.parts[name][1][0] for share in shares)
        if name == "x" and "lengths" in first.parts:
            binding.rows[feed], rows = rows, RAGGED
        dtype = "int64" if name == "lengths" else binding.feeds[feed][0]
        binding.feeds[feed] = (dtype, (rows, *shape[1:]))
        binding.buffers[feed] = joined([share.parts[name][2] for share in shares])
    return binding.lone(step)

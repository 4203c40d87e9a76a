"""Makes the plans of one graph. It is lowered once for a whole range of sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import thread_time
from typing import NamedTuple

from kernelserve import _native
from kernelserve.errors import ServiceError, within

from .cost import Limits
from .lowering import Compiled, Lowered, lower, row_sizes
from .plan import Plan, Sizing, Steps
from .slots import Slots
from .tracing import Trace

_MOST_TEMPLATES = 16
_NODE_BYTES = 1024
_QUICK_SECONDS = 0.002


class _Template(NamedTuple):
    """A lowering whose sizes are expressions in the graph's dimensions."""

    names: Sequence[str]  # that its expressions have for the dimensions
    sized: Callable[..., tuple[Sizing, dict[str, Slots]] | None]  # None if a guard fails
    steps: Steps


class Planner:
    """`weights` are the tensors of `compiled.weights`. Any thread may call it."""

    def __init__(self, compiled: Compiled, weights: Sequence[_native.Resident]) -> None:
        self.compiled = compiled
        self._weights = weights
        self._templates: Sequence[_Template] = ()  # the newest first
        self._can_trace = True
        # Whether the last plan's kernels were quick to make. A convolution may generate code.
        self.is_quick = False
        nodes = {*compiled.source.nodes, *compiled.graph.nodes}
        self.nbytes = _NODE_BYTES * len(nodes) + compiled.source.held_bytes

    def plan(self, dims: Mapping[str, int], rows: Mapping[int, int], limits: Limits) -> Plan:
        """`dims` names the same dimensions in each call. `rows` are those of the ragged feeds."""
        if plan := self.from_template(dims, limits):
            return plan
        if rows or not self._can_trace or max(dims.values(), default=0) < 2:
            return self._plan(lower(self.compiled, dims, rows, limits), {}, rows, limits)

        trace = Trace(values := _in_order(dims))
        traced = dict(zip(sorted(dims), trace.dimensions, strict=True))
        sizing, outputs, steps = lower(self.compiled, traced, {}, limits, trace)
        template = _Template(list(trace.values), trace.function((sizing, outputs)), steps)
        if trace.is_pinned:  # so tracing would only make each new shape slower
            self._can_trace = False
        else:
            self._templates = (template, *self._templates[: _MOST_TEMPLATES - 1])
        sized = template.sized(*values)
        assert sized, "a template fails the guards of the sizes that it was traced at"
        return self._plan(Lowered(*sized, steps), trace.values, {}, limits)

    def from_template(self, dims: Mapping[str, int], limits: Limits) -> Plan | None:
        """The plan, if it takes no lowering. Only a lowering can say which node is too large."""
        values = _in_order(dims)
        for names, sized_for, steps in self._templates:
            if sized := sized_for(*values):
                named = dict(zip(names, values, strict=True))
                with suppress(ServiceError):
                    return self._plan(Lowered(*sized, steps), named, {}, limits)
        return None

    def _plan(
        self, lowered: Lowered, dims: Mapping[str, int], rows: Mapping[int, int], limits: Limits
    ) -> Plan:
        started = thread_time()
        with within(self.compiled.name):
            executable, numbers, cost = lowered.sizing.build(limits, row_sizes(rows))
        self.is_quick = thread_time() - started < _QUICK_SECONDS
        own_inputs: list[bytes | _native.Resident] = [*self._weights, *numbers]
        return Plan(executable, own_inputs, lowered.outputs, lowered.steps, dims, cost, self)


def _in_order(dims: Mapping[str, int]) -> list[int]:
    return [dims[name] for name in sorted(dims)]

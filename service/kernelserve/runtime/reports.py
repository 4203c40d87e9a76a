"""The two forms of a result's `kernels` that `profile` asks for."""

from __future__ import annotations

import functools

from kernelserve.lowering.plan import Plan
from kernelserve.messages import Reports

from .binding import Binding


def profiled(reports: Reports, plan: Plan, binding: Binding) -> Reports:
    shapes = [[binding.shape_of(each) for each in results] for results in plan.results]
    return reports._replace(names=plan.names, shapes=shapes)


def by_kind(reports: Reports) -> Reports:
    ops, impls, groups = _kinds(reports.ops, reports.impls)
    times = [sum(map(reports.compute_us.__getitem__, steps)) for steps in groups]
    return Reports(ops, impls, reports.cache, times)


@functools.lru_cache(maxsize=256)
def _kinds(ops: tuple[str, ...], impls: str) -> tuple[tuple[str, ...], str, list[list[int]]]:
    """Each operator, a line of all the kernels that it ran on, and its steps."""
    lines, steps = impls.split("\n"), dict[str, list[int]]()
    for step, op in enumerate(ops):
        steps.setdefault(op, []).append(step)
    merged = (
        "+".join(dict.fromkeys(name for step in own for name in lines[step].split("+")))
        for own in steps.values()
    )
    return tuple(steps), "\n".join(merged), list(steps.values())

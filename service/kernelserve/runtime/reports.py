"""The three forms of a result's `kernels`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import repeat
from typing import TypeAlias

from kernelserve.lowering.plan import Plan
from kernelserve.messages import KernelReport, StepReport

from .binding import Binding

# It takes a line for each step that names its kernels, their times, and the plan's warmth.
Report: TypeAlias = Callable[[Plan, Binding, str, list[float], str], list[KernelReport]]


def chosen(profile: bool | None, imported: bool) -> Report:
    if profile:
        return _profiled
    return _by_kind if imported or profile is not None else by_step


def by_step(
    plan: Plan, binding: Binding, impls: str, times: list[float], cache: str
) -> list[KernelReport]:
    return list(map(KernelReport, plan.ops, impls.split("\n"), repeat(cache), times))


def _profiled(
    plan: Plan, binding: Binding, impls: str, times: list[float], cache: str
) -> list[KernelReport]:
    shapes = ([binding.shape_of(each) for each in results] for results in plan.results)
    fields = plan.ops, impls.split("\n"), repeat(cache), times, plan.names, shapes
    return list(map(StepReport, *fields))


def _by_kind(
    plan: Plan, binding: Binding, impls: str, times: list[float], cache: str
) -> list[KernelReport]:
    return [
        KernelReport(op, impl, cache, sum(map(times.__getitem__, steps)))
        for op, impl, steps in _kinds(plan.ops, impls)
    ]


@functools.lru_cache(maxsize=256)
def _kinds(ops: tuple[str, ...], impls: str) -> list[tuple[str, str, list[int]]]:
    """Each operator, all the kernels that it ran on, and its steps."""
    lines, steps = impls.split("\n"), dict[str, list[int]]()
    for step, op in enumerate(ops):
        steps.setdefault(op, []).append(step)
    kinds = []
    for op, own in steps.items():
        names = dict.fromkeys(name for step in own for name in lines[step].split("+"))
        kinds.append((op, "+".join(filter(None, names)), own))
    return kinds

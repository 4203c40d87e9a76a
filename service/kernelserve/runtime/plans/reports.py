"""A result's `kernels`: the two forms that `profile` asks for, and those of a batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import chain

from kernelserve.ir import sizes
from kernelserve.lowering.plan import Plan
from kernelserve.messages import Reports
from kernelserve.runtime.binding.binding import Binding


def profiled(reports: Reports, plan: Plan, binding: Binding) -> Reports:
    dims = {**plan.dims, **binding.row_sizes()}
    shapes = [
        [tuple(sizes.evaluate(size, dims) for size in shape) for shape in results]
        for results in plan.steps.shapes
    ]
    return reports._replace(names=plan.steps.names, shapes=shapes)


@functools.lru_cache(maxsize=256)
def with_fused(impls: str, fused: frozenset[int]) -> str:
    """Renames the `impl` of the fused steps, which a run sees only as having no work."""
    lines = enumerate(impls.split("\n"))
    return "\n".join("kernelserve:fused" if step in fused else line for step, line in lines)


def end_to_end(parts: Sequence[Reports]) -> Reports:
    return Reports(
        tuple(chain.from_iterable(each.ops for each in parts)),
        "\n".join(each.impls.removesuffix("\n") for each in parts),
        "miss" if any(each.cache == "miss" for each in parts) else "hit",
        *(
            [*chain.from_iterable(column)]
            for column in zip(*(each[3:] for each in parts), strict=True)
        ),
    )


def stretched(reports: Reports, microseconds: float) -> Reports:
    """With times that add up to these."""
    factor = microseconds / (sum(reports.compute_us) or 1)
    return reports._replace(compute_us=[each * factor for each in reports.compute_us])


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

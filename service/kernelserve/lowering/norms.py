"""Normalisation as float64 formulas and sums, for float64 and for rows too long to pause in."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from kernelserve.ir.formula import Formula, apply, of
from kernelserve.ir.shapes import Concrete

from .blocks import sum_axes
from .builder import PlanBuilder
from .formula import Expression, evaluate
from .slots import Slot


class Normalized(NamedTuple):
    out: Formula
    mean: Expression
    variance: Slot
    deviation: Formula  # with epsilon


def mean_of(
    builder: PlanBuilder, value: Expression, shape: Concrete, axes: Collection[int]
) -> Slot:
    """In float64, leaving `axes` as 1."""
    total = sum_axes(builder, evaluate(builder, value, shape, "float64"), axes, exact=True)
    count = math.prod(shape[axis] for axis in axes)
    return evaluate(builder, of(total) / count, total.shape, "float64")


def normalize(
    builder: PlanBuilder, x: Slot, axes: Collection[int], epsilon: float, *, centered: bool = True
) -> Normalized:
    mean = mean_of(builder, x, x.shape, axes) if centered else 0
    distance = of(x) - mean
    variance = mean_of(builder, distance * distance, x.shape, axes)
    deviation = apply("sqrt", of(variance) + epsilon)
    return Normalized(distance / deviation, mean, variance, deviation)


def affine(value: Formula, scale: Slot | None, bias: Slot | None, shape: Concrete) -> Formula:
    """`value * scale + bias`, with both seen as `shape`."""
    value = value * scale.view(shape) if scale else value
    return value + bias.view(shape) if bias else value

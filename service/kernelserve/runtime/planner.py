"""Builds a plan from a plan_key. Every step is checked here, before any of them runs."""

from __future__ import annotations

from typing import Any

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.ir import sizes
from kernelserve.lowering.builder import Limits, PlanBuilder, Slot, SparseSlots
from kernelserve.lowering.context import LoweringContext, Slots
from kernelserve.ops import OPERATORS
from kernelserve.wire import brief

from .binding import Binding
from .key import BARE, KeyStep, PlanKey, Source, SparseFeeds, place_of, rows_name
from .plan import Plan, parts_of


def build_plan(plan_key: PlanKey, binding: Binding, limits: Limits) -> Plan:
    """`binding` only lends the sizes of ragged feeds, for messages and to refuse it early."""
    return _Planner(plan_key, binding, limits).build()


class _Planner:
    def __init__(self, plan_key: PlanKey, binding: Binding, limits: Limits) -> None:
        self._plan_key = plan_key
        self._is_program = plan_key.outputs is not None
        self._builder = PlanBuilder(limits, binding.sizes())
        self._feeds = [
            self._builder.feed(
                "float32" if dtype == BARE else dtype,
                binding.shape(feed),
                rows=sizes.named(rows_name(feed)) if feed in binding.rows else None,
                bare=dtype == BARE,
            )
            for feed, (dtype, _) in enumerate(plan_key.feeds)
        ]
        self._dims = dict(plan_key.dims)
        self._named: dict[str, Slots] = {}
        for name, source in plan_key.inputs:
            self._named[name] = self._operand(source)

    def build(self) -> Plan:
        builder, plan_key = self._builder, self._plan_key
        for index, step in enumerate(plan_key.steps):
            builder.group = index
            try:
                self._lower(step)
            except ServiceError as error:
                raise error.within(place_of(step.op, index if self._is_program else None)) from None

        try:
            names = self._named if plan_key.outputs is None else plan_key.outputs
            outputs = {name: self._owned(self._operand(name)) for name in names}
            returned = [var for output in outputs.values() for var in parts_of(output)]
            cost = builder.cost(returned)
            builder.limits.check(*(sizes.evaluate(each, builder.rows) for each in cost))
            native = builder.finish(returned, len(plan_key.steps))
        except ServiceError as error:
            raise error.within("outputs" if self._is_program else plan_key.steps[0].op) from None
        return Plan(
            native,
            plan_key,
            [*builder.constants],
            outputs,
            builder.updated,
            builder.copied,
            cost,
            builder.held_bytes,
        )

    def _lower(self, step: KeyStep) -> None:
        operator = OPERATORS[step.op]
        inputs = {name: list(map(self._operand, sources)) for name, sources in step.inputs}
        attrs: dict[str, Any] = dict(step.attrs)
        for name, source in step.runtime_attrs:
            attrs[name] = self._runtime_attr(name, source)
        renamed = None if step.outputs is None else dict(step.outputs)
        ctx = LoweringContext(operator, self._builder, inputs, attrs, renamed, self._dims)
        operator.lower(ctx)

        if renamed is None:
            renamed = {name: name for name in ctx.results if ctx.wants(name)}
        for output, name in renamed.items():
            if name in self._named:
                message = f"the name {brief(name)} is already taken; each is assigned once"
                raise ServiceError("invalid_program", message)
            self._named[name] = ctx.results[output]

    def _runtime_attr(self, name: str, source: Source) -> Slot:
        if isinstance(source, str) and not self._is_program:
            raise ServiceError(
                "invalid_attribute", f"{name} must be a number, but is {brief(source)}"
            )
        operand = self._operand(source)
        if isinstance(operand, SparseSlots):
            raise ServiceError("invalid_attribute", f"{name} must be a number, but is {operand}")
        return operand

    def _operand(self, source: Source) -> Slots:
        if isinstance(source, int):
            return self._feeds[source]
        if isinstance(source, SparseFeeds):
            return SparseSlots(self._feeds[source.rows], self._feeds[source.values], source.height)
        if source in self._named:
            return self._named[source]
        if not self._is_program:
            message = f'{brief(source)} is not a tensor; a resident one is named as {{"ref": ...}}'
            raise ServiceError("invalid_tensor", message)
        raise unknown_name("invalid_program", "input or earlier result", source, self._named)

    def _owned(self, operand: Slots) -> Slots:
        own = self._builder.owned
        if isinstance(operand, SparseSlots):
            return SparseSlots(own(operand.rows), own(operand.values), operand.height)
        return own(operand)

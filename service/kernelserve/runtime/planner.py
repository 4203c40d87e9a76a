"""Builds a plan from a recipe. Every step is checked here, before any of them runs."""

from __future__ import annotations

from typing import Any

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.ir import sizes
from kernelserve.lowering.builder import Graph, Limits, SparseVar, Var
from kernelserve.lowering.context import Node, Operand
from kernelserve.ops import OPERATORS
from kernelserve_client._wire import brief

from .binding import Binding
from .key import BARE, Recipe, RecipeStep, Source, SparseFeeds, place_of, rows_name
from .plan import Plan, parts_of


def build_plan(recipe: Recipe, binding: Binding, limits: Limits) -> Plan:
    """`binding` only lends the sizes of ragged feeds, for messages and to refuse it early."""
    return _Planner(recipe, binding, limits).build()


class _Planner:
    def __init__(self, recipe: Recipe, binding: Binding, limits: Limits) -> None:
        self._recipe = recipe
        self._is_program = recipe.outputs is not None
        self._graph = Graph(limits, binding.sizes())
        self._feeds = [
            self._graph.feed(
                "float32" if dtype == BARE else dtype,
                binding.shape(feed),
                rows=sizes.named(rows_name(feed)) if feed in binding.rows else None,
                bare=dtype == BARE,
            )
            for feed, (dtype, _) in enumerate(recipe.feeds)
        ]
        self._dims = dict(recipe.dims)
        self._named: dict[str, Operand] = {}
        for name, source in recipe.inputs:
            self._named[name] = self._operand(source)

    def build(self) -> Plan:
        graph, recipe = self._graph, self._recipe
        for index, step in enumerate(recipe.steps):
            graph.group = index
            try:
                self._lower(step)
            except ServiceError as error:
                raise error.within(place_of(step.op, index if self._is_program else None)) from None

        try:
            names = self._named if recipe.outputs is None else recipe.outputs
            outputs = {name: self._owned(self._operand(name)) for name in names}
            returned = [var for output in outputs.values() for var in parts_of(output)]
            cost = graph.cost(returned)
            graph.limits.check(*(sizes.evaluate(each, graph.rows) for each in cost))
            native = graph.finish(returned, len(recipe.steps))
        except ServiceError as error:
            raise error.within("outputs" if self._is_program else recipe.steps[0].op) from None
        return Plan(
            native,
            recipe,
            [*graph.constants],
            outputs,
            graph.updated,
            graph.copied,
            cost,
            graph.held_bytes,
        )

    def _lower(self, step: RecipeStep) -> None:
        operator = OPERATORS[step.op]
        inputs = {name: list(map(self._operand, sources)) for name, sources in step.inputs}
        attrs: dict[str, Any] = dict(step.attrs)
        for name, source in step.runtime_attrs:
            attrs[name] = self._runtime_attr(name, source)
        renamed = None if step.outputs is None else dict(step.outputs)
        node = Node(operator, self._graph, inputs, attrs, renamed, self._dims)
        operator.lower(node)

        if renamed is None:
            renamed = {name: name for name in node.results if node.wants(name)}
        for output, name in renamed.items():
            if name in self._named:
                message = f"the name {brief(name)} is already taken; each is assigned once"
                raise ServiceError("invalid_program", message)
            self._named[name] = node.results[output]

    def _runtime_attr(self, name: str, source: Source) -> Var:
        if isinstance(source, str) and not self._is_program:
            raise ServiceError(
                "invalid_attribute", f"{name} must be a number, but is {brief(source)}"
            )
        operand = self._operand(source)
        if isinstance(operand, SparseVar):
            raise ServiceError("invalid_attribute", f"{name} must be a number, but is {operand}")
        return operand

    def _operand(self, source: Source) -> Operand:
        if isinstance(source, int):
            return self._feeds[source]
        if isinstance(source, SparseFeeds):
            return SparseVar(self._feeds[source.rows], self._feeds[source.values], source.height)
        if source in self._named:
            return self._named[source]
        if not self._is_program:
            message = f'{brief(source)} is not a tensor; a resident one is named as {{"ref": ...}}'
            raise ServiceError("invalid_tensor", message)
        raise unknown_name("invalid_program", "input or earlier result", source, self._named)

    def _owned(self, operand: Operand) -> Operand:
        own = self._graph.owned
        if isinstance(operand, SparseVar):
            return SparseVar(own(operand.rows), own(operand.values), operand.height)
        return own(operand)

"""Graphs built by hand, and run with and without the passes."""

from collections import Counter

import numpy as np

from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.ops import ALL_OPERATORS
from kernelserve.passes import optimize, planner_of
from kernelserve.passes.constants import Evaluator, constant
from kernelserve.wire import Tensor, from_array, to_array

LIMITS = Limits(1 << 30, 1e12, 8)
B, L, S = map(sizes.named, "BLS")
LOWEST = float(np.finfo(np.float32).min)


class Builder:
    """Each operator is a method, whose inputs may be values, numbers or arrays."""

    def __init__(self, seed=0):
        self.graph = Graph()
        self.evaluator = Evaluator(LIMITS)
        self.rng = np.random.default_rng(seed)

    def input(self, *shape, dtype="float32"):
        value = Value(f"input{len(self.graph.inputs)}", TensorType(dtype, shape))
        self.graph.inputs[value] = (len(self.graph.inputs),)
        return value

    def weight(self, *shape, dtype="float32"):
        return constant("weight", self.random(shape, dtype))

    def random(self, shape, dtype):
        if dtype == "float32":
            return np.asarray(self.rng.standard_normal(shape), np.float32)
        return np.asarray(self.rng.integers(0, 2 if dtype == "bool" else 100, shape), dtype)

    def node(self, name, *operands, **attrs):
        operator = ALL_OPERATORS[name]
        given = dict(zip(operator.input_named, operands, strict=False))
        for role in list(attrs):
            if role in operator.input_named or operator.attr_named[role].runtime:
                given[role] = attrs.pop(role)
        inputs = {
            role: tuple(map(_value, each if isinstance(each, list) else [each]))
            for role, each in given.items()
        }
        return self.graph.add(operator, inputs, attrs, None, name)

    def __getattr__(self, name):
        return lambda *operands, **attrs: self.node(name, *operands, **attrs).out

    def function(self, name, *xs, **attrs):
        return self.formula(list(xs), code=((name, *range(len(xs))),), **attrs)

    def returning(self, *outputs):
        named = {f"out{index}": value for index, value in enumerate(outputs)}
        return Graph(self.graph.inputs, self.graph.nodes, named)

    def feeds(self, dims):
        return [
            self.random([sizes.evaluate(size, dims) for size in value.shape], value.dtype)
            for value in self.graph.inputs
        ]

    def check(self, *outputs, spoil=None, tolerance=2e-5, least=0, dims=None):
        """Compares the results before and after the passes, and counts the operators left.

        The tolerance is relative to the largest result, or to `least`.
        """
        before = self.returning(*outputs)
        self.optimized = optimize(before, self.evaluator)
        for each in dims or ({"B": 2, "L": 5, "S": 7}, {"B": 1, "L": 1, "S": 1}):
            feeds = self.feeds(each)
            if spoil:
                spoil(*feeds)
            wanted, got = run(before, feeds, each), run(self.optimized, feeds, each)
            for expected, actual in zip(wanted, got, strict=True):
                assert_same(
                    actual, expected, tolerance, least, f"{before}\nbecame\n{self.optimized}"
                )
        return operators(self.optimized)


def _value(given):
    if isinstance(given, Value):
        return given
    is_typed = isinstance(given, np.ndarray | np.generic)
    return constant("number", np.asarray(given, None if is_typed else np.float32))


def operators(graph):
    names = (node.operator.name for node in graph.nodes)
    return dict(Counter(name for name in names if name != "reshape"))


def run(graph, feeds, dims):
    plan = planner_of(graph).plan(dims, {}, LIMITS)
    buffers = [*(from_array(each).data for each in feeds), *plan.own_inputs]
    results = zip(plan.outputs.values(), plan.executable.run(buffers, None)[0], strict=True)
    return [to_array(Tensor(slot.dtype, slot.shape, data)) for slot, data in results]


def assert_same(actual, expected, tolerance, least, message):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), message
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=least)
    np.testing.assert_allclose(actual, expected, 0, tolerance * largest, err_msg=message)

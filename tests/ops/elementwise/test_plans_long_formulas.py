"""Formulas as long and as tangled as fusion makes them."""

from functools import reduce

import numpy as np
import pytest

from kernelserve.ir.formula import apply, of
from kernelserve.lowering.formula import evaluate
from ops.checks import assert_identical
from ops.plans import run

SHAPE = (5, 37, 70)
# Each kind of broadcast: whole, one value, a run that repeats, and two that are spread.
SHAPES = [SHAPE, (), (70,), (37, 1), (5, 1, 70)]


def small_integers(dtype):
    rng = np.random.default_rng(0)
    return [rng.integers(-9, 10, shape).astype(dtype) for shape in SHAPES]


def computed(formula, arrays):
    dtype = arrays[0].dtype.name

    def lower(graph, *xs):
        return evaluate(graph, formula(*map(of, xs)), SHAPE, dtype, exact=dtype == "int64")

    return run(lower, *arrays)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_chain_may_be_thousands_deep_on_either_side(dtype):
    def on_the_left(*xs):
        return reduce(lambda total, n: total - xs[n % 5] * n, range(2000), xs[0])

    def on_the_right(*xs):
        return reduce(lambda total, n: xs[n % 5] * n - total, range(2000), xs[0])

    arrays = small_integers(dtype)
    for chain in on_the_left, on_the_right:
        assert_identical(computed(chain, arrays), chain(*arrays))


def test_a_value_that_is_used_twice_is_computed_once():
    """Written out as a tree, this has 2^100 terms."""
    arrays = small_integers("float32")
    got = computed(lambda x, *_: reduce(lambda x, _: x + x, range(100), x), arrays)
    assert_identical(got, arrays[0] * np.float32(2**100))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("seed", range(20))
def test_any_graph_of_shared_values_matches_numpy(seed, dtype):
    def tangle(call, *xs):
        rng, values = np.random.default_rng(seed), list(xs)
        for _ in range(3 * seed + 1):
            a, b = rng.integers(len(values), size=2)
            function = str(rng.choice(["add", "subtract", "maximum", "minimum"]))
            values.append(call(function, values[a], values[b]))
        return reduce(lambda total, value: call("subtract", value, total), values[5:])

    arrays = small_integers(dtype)
    want = tangle(lambda function, a, b: getattr(np, function)(a, b), *arrays)
    assert_identical(computed(lambda *xs: tangle(apply, *xs), arrays), np.broadcast_to(want, SHAPE))

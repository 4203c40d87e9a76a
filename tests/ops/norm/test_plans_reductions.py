"""Extremes, products, their places and running sums, against NumPy."""

import itertools

import numpy as np
import pytest

from kernelserve.lowering.blocks import arg_extreme, cumsum, reduce_axes
from kernelserve.lowering.formula import evaluate
from ops.checks import assert_close, assert_identical
from ops.plans import HIGHEST, INTEGERS, LOWEST, run, whole_range
from ops.values import REDUCTIONS, Normal

# Rows around the sizes at which the loops change their method.
SMALL = [((5, rows, inner), [1]) for rows in (1, 2, 16, 17, 127, 129) for inner in (1, 3, 65, 130)]
PROBLEMS = [*REDUCTIONS, *SMALL, ((3, 5000), [0]), ((0, 3), [1])]


def reduced(function, x, axes):
    exact = x.dtype.name in INTEGERS

    def lower(graph, x):
        total = reduce_axes(graph, function, x, axes, exact=exact)
        return evaluate(graph, total, total.shape, x.dtype, exact=exact)

    return run(lower, x)


def samples(shape):
    """Floats with many ties, the same with a few NaNs, and integers."""
    rng = np.random.default_rng(0)
    x = Normal(shape).sample(rng).round(1)
    spoiled = x.copy()
    if x.size:
        spoiled.flat[rng.integers(x.size, size=4)] = np.nan
    close = 2**62 + whole_range(shape, "int8").astype("int64")
    return [
        x,
        spoiled,
        x.astype("float16"),
        close,
        *(whole_range(shape, each) for each in INTEGERS),
    ]


@pytest.mark.parametrize(("shape", "axes"), PROBLEMS, ids=str)
def test_extremes_are_numpys(shape, axes):
    for x, function in itertools.product(samples(shape), ["maximum", "minimum"]):
        want = getattr(np, function).reduce(x, tuple(axes), keepdims=True)
        assert_identical(reduced(function, x, axes), want, f"{function} of {x.dtype}")


@pytest.mark.parametrize(("shape", "axes"), PROBLEMS, ids=str)
def test_products_are_numpys(shape, axes):
    options = {"axis": tuple(axes), "keepdims": True}
    x = Normal(shape, spread=0.01, mean=1).sample(np.random.default_rng(0))
    assert_close(reduced("multiply", x, axes), x.prod(dtype="float64", **options), noise=1e-4)
    odd = whole_range(shape, "int64") | 1
    assert_identical(reduced("wrapping_multiply", odd, axes), odd.prod(**options))
    assert_identical(reduced("wrapping_add", odd, axes), odd.sum(**options))
    flags = whole_range(shape, "uint8") > 0
    assert_identical(reduced("multiply", flags, axes), flags.all(**options))


def test_an_integer_product_is_exact_or_saturates():
    x = np.array([[3] * 39 + [1], [3] * 40, [3] * 39 + [-3], [3] * 39 + [0]])
    assert reduced("multiply", x, [1]).ravel().tolist() == [3**39, HIGHEST, LOWEST, 0]


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("float32", -np.inf, np.inf),
        ("int64", LOWEST, HIGHEST),
        ("uint8", 0, 255),
        ("bool", False, True),
    ],
)
def test_nothing_reduces_to_the_identity(dtype, low, high):
    for function, identity in ("maximum", low), ("minimum", high), ("multiply", 1):
        got = reduced(function, np.empty((2, 0), dtype), [1])
        assert_identical(got, np.full((2, 1), identity, dtype))


def test_a_function_that_cannot_reduce_is_refused():
    with pytest.raises(ValueError, match="subtract"):
        reduced("subtract", np.ones(3, "float32"), [0])


@pytest.mark.parametrize(("shape", "axes"), PROBLEMS, ids=str)
@pytest.mark.parametrize(("function", "find"), [("maximum", np.argmax), ("minimum", np.argmin)])
def test_an_extreme_is_found_first_or_last(shape, axes, function, find):
    axis = axes[-1]

    def found(x, last):
        return run(lambda graph, x: arg_extreme(graph, function, x, axis, last=last), x)

    for x in samples(shape):
        assert_identical(found(x, False), find(x, axis, keepdims=True), x.dtype)
        from_the_end = find(np.flip(x, axis), axis, keepdims=True)
        assert_identical(found(x, True), shape[axis] - 1 - from_the_end, x.dtype)


@pytest.mark.parametrize(("shape", "axes"), PROBLEMS, ids=str)
def test_running_sums_are_numpys(shape, axes):
    axis = axes[-1]

    def check(x, wide, compare, exclusive, reverse):
        got = run(lambda graph, x: cumsum(graph, x, axis, exclusive=exclusive, reverse=reverse), x)
        turned = (axis,) if reverse else ()
        want = np.flip(np.flip(x, turned).cumsum(axis, wide), turned)
        compare(got, want - x if exclusive else want)

    for options in itertools.product([False, True], repeat=2):
        check(
            Normal(shape, mean=0.1).sample(np.random.default_rng(0)),
            "float64",
            assert_close,
            *options,
        )
        for dtype in "bool", "int64":
            check(whole_range(shape, dtype), "int64", assert_identical, *options)

"""Formulas, sums and products of integers, against Python's own."""

import itertools
import operator
from fractions import Fraction

import numpy as np
import pytest

from kernelserve.ir.formula import apply, of
from kernelserve.lowering.blocks import sum_axes
from kernelserve.lowering.formula import evaluate
from kernelserve.lowering.gemm import DEEPEST, Matrices, multiply_exact
from ops.checks import assert_identical
from ops.plans import (
    HIGHEST,
    INTEGERS,
    LOWEST,
    integer_edges,
    run,
    run_with_report,
    saturated,
    unbounded,
    whole_range,
)
from ops.values import BROADCASTS, REDUCTIONS

FUNCTIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda x, y: round(Fraction(x, y)) if y else x * 2**64,
    "maximum": max,
    "minimum": min,
    "greater": operator.gt,
    "keep": lambda x, y: x if y else 0,
}


def exactly(formula, dtype, *arrays):
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return run(lambda graph, *xs: evaluate(graph, formula(*xs), shape, dtype, exact=True), *arrays)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_is_exact_or_saturates(function):
    x, y = integer_edges()
    want = np.frompyfunc(FUNCTIONS[function], 2, 1)(unbounded(x), unbounded(y))
    for dtype in INTEGERS:
        got = exactly(lambda x, y: apply(function, x, y), dtype, x, y)
        assert_identical(got, saturated(want, dtype), dtype)


@pytest.mark.parametrize(("x", "y"), BROADCASTS, ids=str)
def test_any_integers_broadcast(x, y):
    for dtype in INTEGERS:
        a, b = whole_range(x, "int64") >> 2, whole_range(y, dtype, seed=1)
        b = b >> 2 if dtype == "int64" else b
        assert_identical(exactly(lambda a, b: of(a) - b, "int64", a, b), a - b, dtype)
        got = exactly(lambda a, b: apply("relu", of(b) - a), "int64", a, b)
        assert_identical(got, np.maximum(b - a, 0), dtype)


def test_any_byte_but_zero_is_true():
    flags = np.arange(256, dtype="uint8").view("bool")
    assert exactly(lambda x: of(x) + 0, "int32", flags).tolist() == [0] + [1] * 255


def test_literals_stay_exact():
    x = np.array([1_700_000_000_123] * 33)
    assert exactly(lambda x: of(x) - 1_700_000_000_000, "int64", x).tolist() == [123] * 33
    assert exactly(lambda x: HIGHEST - 1, "int64", x).tolist() == [HIGHEST - 1] * 33
    assert exactly(lambda x: of(x) + 2**50, "float64", x)[0] == 1_700_000_000_123 + 2**50


@pytest.mark.parametrize(
    ("formula", "dtype", "reason"),
    [
        (lambda x: apply("exp", x), "int32", "no exp of 1 integers"),
        (lambda x: apply("add", x), "int32", "no add of 1 integers"),
        (lambda x: of(x) + 0.5, "int32", "fit int64"),
        (lambda x: of(x) + 2**63, "int32", "fit int64"),
    ],
)
def test_what_cannot_be_exact_is_refused(formula, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        exactly(formula, "int64", np.ones(3, dtype))


def summed(x, axes):
    return run(lambda graph, x: sum_axes(graph, x, axes, exact=True), x)


@pytest.mark.parametrize(("shape", "axes"), [*REDUCTIONS, ((3, 0), [1]), ((9, 2), [1])], ids=str)
def test_sums_are_exact(shape, axes):
    for dtype in INTEGERS:
        x = whole_range(shape, dtype)
        x = x >> 20 if dtype == "int64" else x
        assert_identical(summed(x, axes), x.sum(tuple(axes), "int64", keepdims=True), dtype)


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [0, 1, 2]], ids=str)
def test_a_sum_saturates_only_if_its_total_does_not_fit(axes):
    half = whole_range((2, 70, 3), "int64") | 1
    x = np.concatenate([half, 1 - half], axis=2)
    want = unbounded(x).sum(tuple(axes), keepdims=True)
    assert_identical(summed(x, axes), saturated(want, "int64"))


def multiplied(x, y, dtype, transposed=False):
    def lower(graph, x, y):
        return multiply_exact(graph, Matrices(x, transposed), Matrices(y, transposed), dtype)

    factors = (each.swapaxes(-1, -2) if transposed else each for each in (x, y))
    return run_with_report(lower, *factors)


@pytest.mark.parametrize(("x_dtype", "y_dtype"), list(itertools.product(INTEGERS, repeat=2)))
def test_products_of_any_integers_are_exact(x_dtype, y_dtype):
    x, y = whole_range((2, 1, 3, 67), x_dtype), whole_range((3, 67, 70), y_dtype, seed=1)
    x, y = (each >> 34 if each.dtype == "int64" else each for each in (x, y))
    want = unbounded(x) @ unbounded(y)
    for dtype, transposed in zip(INTEGERS, itertools.cycle([False, True])):
        got, kernels = multiplied(x, y, dtype, transposed=transposed)
        assert_identical(got, saturated(want, dtype), dtype)
        assert ("integer_product" in kernels) == (max(x.itemsize, y.itemsize) > 1)


@pytest.mark.parametrize("y_dtype", ["uint8", "int8", "int32"])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (3, 0, 2), (130, 33, 131), (2, DEEPEST, 17), (2, DEEPEST + 1, 3)]
)
def test_products_of_bytes_are_exact_at_any_depth(m, k, n, y_dtype):
    x, y = whole_range((m, k), "uint8"), whole_range((k, n), y_dtype, seed=1)
    x[0], y[:, 0] = 255, 0  # the largest sum, once an unsigned y is shifted
    want = x.astype("int64") @ y.astype("int64")
    for transposed in (False, True):
        assert_identical(multiplied(x, y, "int64", transposed=transposed)[0], want)


def test_a_product_saturates_only_if_its_total_does_not_fit():
    x = np.array([[LOWEST] * 8 + [5]])
    y = np.array(
        [[LOWEST] * 4 + [HIGHEST] * 4 + [1], [LOWEST] * 9, [HIGHEST] * 9, [1, -1] * 4 + [7]]
    ).T
    want = unbounded(x) @ unbounded(y)
    assert_identical(multiplied(x, y, "int64")[0], saturated(want, "int64"))

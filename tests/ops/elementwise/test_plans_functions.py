"""The functions that formulas are made of, against NumPy."""

import itertools
import math

import numpy as np
import pytest

from kernelserve.ir.formula import apply
from kernelserve.lowering.blocks import where
from kernelserve.lowering.formula import evaluate, wrapped
from ops.checks import assert_close, assert_identical
from ops.plans import HIGHEST, LOWEST, integer_edges, run, saturated, unbounded, whole_range
from ops.values import DTYPES, FLOATS, Normal, edge_values

UNARY = {
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "is_nan": np.isnan,
    "is_inf": np.isinf,
}
BINARY = {name: getattr(np, name) for name in ("fmod", "mod", "equal", "less", "less_equal")}
WRAPPING = {f"wrapping_{name}": getattr(np, name) for name in ("add", "subtract", "multiply")}


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def applied(function, dtype, *arrays, wrap=False):
    def lower(graph, *xs):
        value = wrapped(apply(function, *xs), dtype) if wrap else apply(function, *xs)
        return evaluate(graph, value, shape, dtype, exact=arrays[0].dtype.kind in "iu")

    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return run(lower, *arrays)


def floats():
    sizes = np.concatenate([np.geomspace(1e-20, 3e38, 40), np.arange(0, 9, 0.5), [2**23 - 0.5]])
    return np.concatenate([edge_values(), sizes, -sizes]).astype("float32")


@pytest.mark.parametrize("function", UNARY)
def test_a_function_of_one_operand_is_numpys(function):
    want = UNARY[function](floats())
    assert_identical(applied(function, want.dtype.name, floats()), want)
    x = integer_edges()[0][0, 1:]
    want = x if function in ("floor", "ceil") else UNARY[function](x)
    assert_identical(applied(function, want.dtype.name, x), want)


def test_the_size_of_the_lowest_integer_saturates():
    assert applied("abs", "int64", np.array([LOWEST])).tolist() == [HIGHEST]


@pytest.mark.parametrize("function", BINARY)
def test_a_function_of_two_operands_is_numpys(function):
    for x, y in np.meshgrid(floats(), floats()), integer_edges():
        want = BINARY[function](x, y)
        assert_identical(applied(function, want.dtype.name, x, y), want)


@pytest.mark.parametrize(
    ("function", "reference"), [("erf", np.vectorize(math.erf)), ("sin", np.sin), ("cos", np.cos)]
)
def test_a_transcendental_function_is_accurate_over_its_range(function, reference):
    sizes = np.concatenate([np.linspace(0, 50, 20001), np.geomspace(1e-30, 3e38, 5001)])
    x = np.concatenate([edge_values(), sizes, -sizes]).astype("float32")
    want = reference(x.astype("float64"))
    assert_close(applied(function, "float32", x), want, noise=1e-6, term_size=0)


def test_a_power_of_floats_is_numpys_for_any_broadcast():
    x, y = floats()[:, None], floats()
    for base, exponent in (x, y), (y, x), np.meshgrid(x, y), (y, np.array(3, "float32")):
        want = base.astype("float64") ** exponent
        assert_close(applied("pow", "float32", base, exponent), want, noise=1e-6, term_size=0)


def test_a_power_of_integers_is_exact_or_saturates():
    x, y = integer_edges()[0][:1].T, np.arange(70)
    assert_identical(
        applied("pow", "int64", x, y), saturated(unbounded(x) ** unbounded(y), "int64")
    )
    x, y = np.array([-2, -1, 0, 1, 2]), np.array([[-3], [LOWEST], [HIGHEST]])
    want = [[0, -1, HIGHEST, 1, 0], [0, 1, HIGHEST, 1, 0], [LOWEST, -1, 0, 1, HIGHEST]]
    assert applied("pow", "int64", x, y).tolist() == want


def test_a_truncating_division_goes_toward_zero():
    x, y = integer_edges()
    assert_identical(applied("truncating_divide", "int64", x, y), (x - np.fmod(x, y)) // y)
    x, y = np.meshgrid(floats(), floats())
    assert_identical(applied("truncating_divide", "float32", x, y), np.trunc(x / y))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
@pytest.mark.parametrize("function", WRAPPING)
def test_wrapping_arithmetic_is_numpys(function, dtype):
    x, y = whole_range((33, 1), dtype), whole_range((67,), dtype, seed=1)
    assert_identical(applied(function, dtype, x, y, wrap=True), WRAPPING[function](x, y))


@pytest.mark.parametrize("dtype", DTYPES)
def test_where_loses_nothing_whichever_operands_broadcast(dtype):
    rng, shape = np.random.default_rng(0), (3, 37, 70)

    def values(shape):
        if dtype not in FLOATS:
            return whole_range(shape, dtype, seed=rng)
        x = Normal(shape, dtype).sample(rng)
        x.flat[1:10] = edge_values(dtype)
        return x

    for shapes in itertools.product([shape, (), (70,), (37, 1)], repeat=3):
        condition, x, y = whole_range(shapes[0], "bool", seed=rng), *map(values, shapes[1:])
        got = run(lambda graph, *xs: where(graph, *xs, shape, dtype), condition, x, y)
        assert_identical(got, np.broadcast_to(np.where(condition, x, y), shape), str(shapes))

"""Symbols read like arrays, so NumPy is the reference."""

import gc
import operator
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices
from numpy import s_
from numpy.testing import assert_allclose, assert_array_equal

import kernelserve_client as sdk

X = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
ARITHMETIC = [getattr(operator, name) for name in ["add", "sub", "mul", "truediv", "matmul", "pow"]]


def computed(ks, function, x=X):
    program = sdk.Program()
    program.output(y=function(program.input("x", x.dtype, ["batch", "seq", *x.shape[2:]])))
    return ks.run(program, {"x": x}).y


@pytest.mark.parametrize("apply", ARITHMETIC)
def test_arithmetic_takes_any_operand_on_either_side(ks, random, name, apply):
    x, other = np.abs(random(3, 3)) + 0.5, np.abs(random(3, 3)) + 0.5
    operands = [(each, other) for each in (other, other.tolist(), ks.put(other))]
    operands.append((ks.variable(name, other), other))
    if apply is not operator.matmul:
        operands += [(number, number) for number in (2, 1.5, np.float32(3), np.float64(0.5))]
    for operand, value in operands:
        assert_allclose(computed(ks, lambda s: apply(s, operand), x), apply(x, value), rtol=1e-5)  # noqa: B023
        assert_allclose(computed(ks, lambda s: apply(operand, s), x), apply(value, x), rtol=1e-5)  # noqa: B023
    assert_allclose(computed(ks, lambda s: apply(s, s + 1), x), apply(x, x + 1), rtol=1e-5)


def test_an_expression_reads_as_it_does_for_arrays(ks, random):
    hidden, w, b = random(2, 3, 4), random(4, 5), random(5)

    def head(hidden):
        return -(hidden[:, 0] @ w + b) / 2 + sum([hidden[:, -1, :1], hidden[0, 1, 2]])

    assert_allclose(computed(ks, head, hidden), head(hidden), rtol=1e-5)


def test_negation_keeps_the_dtype_and_flips_zero(ks):
    x = np.array([[0.0, -0.0, np.inf, 2]], np.float16)
    assert computed(ks, operator.neg, x).tobytes() == (-x).tobytes()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(basic_indices(X.shape, allow_newaxis=True))
def test_any_basic_index_gives_what_numpy_gives(ks, key):
    assert_array_equal(computed(ks, lambda x: x[key]), X[key], strict=True)


IDS = np.array([[1, 0], [-1, 1]])


@pytest.mark.parametrize(
    "key",
    [
        IDS,
        [1, 0, 1],
        s_[:, IDS],
        s_[..., IDS],
        s_[None, 1:, 0, IDS, ::-1],
        s_[0:1, ..., IDS, 2],
        s_[np.int64(1), np.int8(-2) :],
        s_[-(10**30) : 10**30],
        s_[IDS, :],
        s_[:, []],
    ],
    ids=str,
)
def test_an_array_of_indices_or_numpys_integers_may_be_among_them(ks, key):
    assert_array_equal(computed(ks, lambda x: x[key]), X[key], strict=True)


def test_indices_may_be_symbols_and_bounds_may_name_dimensions(ks):
    program = sdk.Program()
    x, ids = program.input("x", "int64", ["n", "m"]), program.input("ids", "int32", ["k"])
    program.output(picked=x[:, ids], square=x[:, :"n"], last=x["n-1":, -1])
    table = np.arange(6).reshape(2, 3) + 2**60
    result = ks.run(program, {"x": table, "ids": np.array([2, 0], np.int32)})
    assert_array_equal(result.picked, table[:, [2, 0]], strict=True)
    assert_array_equal(result.square, table[:, :2], strict=True)
    assert_array_equal(result.last, table[1:, -1], strict=True)


def test_the_gradient_of_an_index_goes_back_to_its_place(ks):
    attrs = {"starts": [1], "ends": [2], "axes": [1], "squeeze": [1], "unsqueeze": [0]}
    expected = np.zeros_like(X)
    expected[None, :, 1] = X[None, :, 2]
    assert_array_equal(ks.slice_grad(X, X[None, :, 2], **attrs).grad_x, expected)


@pytest.mark.parametrize(
    ("key", "error", "reason"),
    [
        (s_[:, 3], sdk.InvalidRequest, r"index 3 is out of range for axis 1 of x \[2, 3, 4, 5\]"),
        (s_[-3], sdk.InvalidRequest, "index -3 is out of range"),
        (s_[..., 5], sdk.InvalidRequest, "index 5 is out of range for axis 3"),
        (s_[0, :, :, :, :], sdk.InvalidRequest, "out of range"),
        (s_[IDS, :, :, :, :], sdk.InvalidRequest, "out of range"),
        (s_[0, 0, 0, ..., 0, 0], sdk.InvalidRequest, "repeats an axis"),
        (s_[..., 0, ...], IndexError, "one ellipsis"),
        (s_[IDS, IDS], IndexError, "one array"),
        (s_[0, :, IDS], IndexError, "Index twice"),
        (X > 0, TypeError, "where"),
        ([True, False], TypeError, "where"),
        (True, TypeError, "where"),
        (0.5, TypeError, "not 0.5"),
        (s_[:1.5], TypeError, "not 1.5"),
        (s_[::0], ValueError, "zero"),
    ],
)
def test_a_wrong_index_is_refused(ks, key, error, reason):
    with pytest.raises(error, match=reason):
        computed(ks, lambda x: x[key])


def test_a_symbol_cannot_be_iterated_or_mixed_with_another_programs():
    x, other = sdk.Program().input("x"), sdk.Program().input("x")
    with pytest.raises(TypeError, match="not iterable"):
        list(x)
    with pytest.raises(ValueError, match="another program"):
        x + other


def test_a_program_and_its_weights_go_without_waiting_for_the_collector():
    program = sdk.Program()
    program.output(y=program.input("x")[0] @ X)
    gone = weakref.ref(program)
    gc.disable()
    try:
        del program
        assert gone() is None
    finally:
        gc.enable()

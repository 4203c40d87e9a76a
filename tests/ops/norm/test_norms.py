"""rms_norm and group_norm."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.checks import assert_close
from ops.refusals import refusal
from ops.strategies import examples, float_dtypes, out_dtypes, shapes, some_of
from ops.values import ROWS, Normal, ones


def rms_norm(x, scale=1, axis=-1, epsilon=2**-23):
    rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    squares = (rows**2).sum(1, keepdims=True) / rows.shape[1]
    return (rows / np.sqrt(squares + epsilon) * np.ravel(scale)).reshape(x.shape)


def group_norm(x, groups, scale=1, bias=0, epsilon=1e-5):
    if x.size == 0:
        return x
    rows = x.reshape(len(x) * groups, -1)
    normal = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + epsilon)
    return (normal.reshape(x.shape).swapaxes(1, -1) * scale + bias).swapaxes(1, -1)


@examples(60)
def test_rms_norm_matches_its_formula(ops, data):
    shape = data.draw(shapes(min_rank=1))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    scale = data.draw(st.sampled_from([None, shape[axis:], (math.prod(shape[axis:]),)]))
    inputs = {"x": Normal(shape, data.draw(float_dtypes))}
    inputs["scale"] = scale and Normal(scale, data.draw(float_dtypes))
    epsilon = data.draw(st.sampled_from([None, 0.5]))
    attrs = {"axis": axis, "epsilon": epsilon, "out_dtype": data.draw(out_dtypes)}
    ops.check("rms_norm", inputs, attrs, reference=rms_norm)


@examples(60)
def test_group_norm_matches_its_formula(ops, data):
    samples, channels, *positions = data.draw(shapes(min_rank=2))
    groups, dtype = data.draw(st.integers(1, 3)), data.draw(float_dtypes)
    inputs = {name: Normal((groups * channels,)) for name in data.draw(some_of(["scale", "bias"]))}
    inputs["x"] = Normal((samples, groups * channels, *positions), dtype)
    epsilon = data.draw(st.sampled_from([None, 0.5]))
    attrs = {"groups": groups, "epsilon": epsilon, "out_dtype": data.draw(out_dtypes)}
    ops.check("group_norm", inputs, attrs, reference=group_norm)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", ROWS)
def test_rms_norm_is_right_across_pieces_and_threads(everywhere, shape, dtype):
    inputs = {"x": Normal(shape, dtype), "scale": Normal(shape[1:])}
    everywhere.check("rms_norm", inputs, reference=rms_norm, calls=1)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", [(301, 6, 7), (2, 6, 111, 113), (1, 2, 70_001), (2, 70_002)])
def test_group_norm_is_right_across_pieces_and_threads(everywhere, shape, dtype):
    inputs = {"x": Normal(shape, dtype), "scale": Normal(shape[1:2]), "bias": Normal(shape[1:2])}
    everywhere.check("group_norm", inputs, {"groups": 2}, reference=group_norm, calls=1)


@pytest.mark.parametrize("positions", [1, 33, 40_001])
def test_a_constant_group_gives_exactly_the_bias(everywhere, positions):
    levels = np.float32([0, 0.1, -1234.567, 1e20, 3e38])
    x, bias = levels[None, :, None].repeat(positions, 2), np.float32([1, 2, 3, 4, 5])
    want = np.broadcast_to(bias[:, None], x.shape)
    everywhere.gives("group_norm", {"x": x, "bias": bias}, {"groups": 5}, out=want)


@pytest.mark.parametrize(("mean", "spread"), [(1e5, 1), (0, 1e30), (0, 1e-30)])
def test_neither_a_large_mean_nor_an_extreme_spread_costs_digits(everywhere, mean, spread):
    inputs = {"x": Normal((2, 2, 1000), mean=mean, spread=spread)}
    everywhere.check("group_norm", inputs, {"groups": 2, "epsilon": 0}, reference=group_norm)
    everywhere.check("rms_norm", inputs, {"epsilon": 0}, reference=rms_norm)


def test_zeros_stay_zeros_and_nan_stays_in_its_row(everywhere):
    x = np.float32([[0, 0], [1, np.nan], [np.inf, 1], [3, 3]])
    for got in everywhere.call("rms_norm", {"x": x}).values():
        assert_close(got["out"], [[0, 0], [np.nan, np.nan], [np.nan, 0], [1, 1]])
    for got in everywhere.call("group_norm", {"x": x}, {"groups": 1}).values():
        assert_close(got["out"], [[0, 0], [np.nan, np.nan], [np.nan, np.nan], [0, 0]])


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "words"),
    [
        ("rms_norm", {"scale": ones(6)}, {}, ["scale", "[3]", "[6]"]),
        ("rms_norm", {}, {"axis": 3}, ["axis", "[2, 6, 3]"]),
        ("rms_norm", {}, {"epsilon": -1}, ["epsilon"]),
        ("group_norm", {"x": ones(6)}, {"groups": 1}, ["x", "[6]"]),
        ("group_norm", {}, {"groups": 4}, ["groups", "6 channels", "4"]),
        ("group_norm", {}, {"groups": 0}, ["groups", "0"]),
        ("group_norm", {"bias": ones(2)}, {"groups": 2}, ["bias", "[6]", "[2]"]),
    ],
)
def test_a_mistake_is_named(server, op, inputs, attrs, words):
    refusal(server, op, words, inputs={"x": ones(2, 6, 3)} | inputs, attrs=attrs)

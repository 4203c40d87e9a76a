"""Winograd convolution, which takes float32 3x3 layers whose weight is resident."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cpus import capped
from ops import window_reference as reference
from ops.graphs import Graphs, graphs_elsewhere

# The side of an image that gets each size of tile. Neither is a whole number of tiles.
SIDES = {2: 11, 4: 23}
each_tile = pytest.mark.parametrize("tile", SIDES)


@pytest.fixture(scope="module", params=["default", "avx2", "baseline"])
def graphs(request):
    if request.param == "default":
        yield Graphs()
        return
    with graphs_elsewhere(capped(request.param), 3) as elsewhere:
        yield elsewhere


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def layer(tile, inputs=40, outputs=72):
    return normal(2, inputs, SIDES[tile], SIDES[tile]), normal(outputs, inputs, 3, 3, seed=1)


def convolve(graphs, x, weight, attrs=None, **more):
    """The result, and the side of its tiles: 0 if it was computed directly."""
    inputs = {"x": x, "weight": {"tensor": weight}, **more}
    body = graphs.call("conv", inputs, {"padding": 1, **(attrs or {})})
    _, found, rest = body["kernels"][0]["impl"].partition("winograd_f")
    return body["outputs"]["out"], int(rest[0]) if found else 0


def check(graphs, tile, x, weight, attrs=None, **more):
    """Within 1e-5 of the largest finite value, with NaN and infinity in the same places."""
    got, used = convolve(graphs, x, weight, attrs, **more)
    assert used == tile
    with np.errstate(invalid="ignore"):
        want = reference.conv(
            x.astype("float64"), weight.astype("float64"), **{"padding": 1, **(attrs or {})}, **more
        )
    assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want[np.isfinite(want)]).max())
    return got


@pytest.mark.parametrize(
    ("tile", "images", "inputs", "outputs", "size", "padding"),
    [
        (4, 1, 64, 64, (20, 20), 1),
        (4, 3, 17, 65, (21, 43), 0),
        (4, 1, 33, 33, (19, 17), [0, 5, 7, 2]),
        (4, 1, 16, 200, (4, 131), 1),
        (2, 1, 128, 130, (7, 7), 1),
        (2, 5, 31, 47, (13, 12), 0),
        (2, 2, 64, 16, (2, 67), 1),
        (2, 1, 40, 40, (1, 2), 5),
    ],
)
def test_any_size_and_padding_is_right(graphs, tile, images, inputs, outputs, size, padding):
    x, weight = normal(images, inputs, *size), normal(outputs, inputs, 3, 3, seed=1)
    check(graphs, tile, x, weight, {"padding": padding})


@pytest.mark.parametrize(("tile", "inputs", "side"), [(4, 512, 20), (2, 2048, 10)])
@pytest.mark.parametrize("means", [(0, 0), (3, 0), (3, 1)])
def test_the_longest_sums_stay_within_the_bound(graphs, tile, inputs, side, means):
    x, weight = normal(1, inputs, side, side), normal(32, inputs, 3, 3, seed=1)
    check(graphs, tile, x + means[0], weight + means[1])


@each_tile
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_epilogue_follows(graphs, tile, activation):
    x, weight = layer(tile)
    more = {"bias": normal(72, seed=2), "residual": normal(2, 72, *x.shape[2:], seed=3)}
    check(graphs, tile, x, weight, {"activation": activation}, **more)


@each_tile
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_an_input_that_is_not_finite_reaches_only_its_neighbours(graphs, tile, value):
    x, weight = layer(tile)
    clean, _ = convolve(graphs, x, weight)
    x[1, 0, 0, 0] = x[1, 39, 4, 7] = x[1, 20, -1, -1] = value
    got = check(graphs, tile, x, weight)
    assert np.count_nonzero(~np.isfinite(got)) == (4 + 9 + 4) * 72
    assert_array_equal(got[0], clean[0])


@each_tile
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_reaches_only_its_channel(graphs, tile, value):
    x, weight = layer(tile)
    weight[3, 5, 1, 1] = weight[70, 0, 0, 2] = value
    got = check(graphs, tile, x, weight)
    assert np.isfinite(np.delete(got, [3, 70], axis=1)).all()


@each_tile
@pytest.mark.parametrize("scales", [(3e38, 1e-3), (1e-3, 3e38)])
def test_large_values_do_not_overflow_in_the_transforms(graphs, tile, scales):
    x, weight = (
        np.sign(each) * np.float32(by) for each, by in zip(layer(tile), scales, strict=True)
    )
    assert np.isfinite(check(graphs, tile, x, weight)).all()


@pytest.mark.parametrize(
    ("x", "weight", "attrs"),
    [
        ((1, 64, 4, 4), (64, 64, 3, 3), {}),
        ((1, 64, 1, 200), (64, 64, 3, 3), {}),
        ((1, 8, 24, 24), (128, 8, 3, 3), {}),
        ((1, 64, 24, 24), (64, 64, 3, 3), {"stride": 2}),
        ((1, 64, 24, 24), (64, 64, 3, 3), {"dilation": 2}),
        ((1, 64, 24, 24), (64, 32, 3, 3), {"groups": 2}),
        ((1, 32, 1, 24, 24), (32, 32, 1, 3, 3), {}),
    ],
)
def test_other_layers_are_direct(x, weight, attrs):
    check(Graphs(), 0, normal(*x), normal(*weight, seed=1), attrs)


def test_a_weight_that_is_not_resident_is_not_transformed():
    x, weight = layer(4)
    assert "winograd" not in Graphs().call("conv", {"x": x, "weight": weight})["kernels"][0]["impl"]

"""What mobile networks put between their convolutions, and the near misses."""

import numpy as np
import pytest

from kernelserve.ir.formula import apply, encode, of
from rewriting import B, Builder, L

FUSED = "squeeze_excite_conv"


@pytest.fixture
def g():
    return Builder()


def conv(g, x, outputs, size=1, groups=1, **attrs):
    inputs = x.shape[1] // groups
    weight = g.weight(outputs, inputs, size, size)
    return g.conv(x, weight, g.weight(outputs), padding=(size // 2,), groups=groups, **attrs)


def hard_sigmoid(g, x, slope=1 / 6):
    xs, code = encode(apply("minimum", apply("maximum", of(x) * slope + 0.5, 0), 1))
    return g.formula(xs, code=code)


def relu6(g, x, shift=3, top=6):
    return g.clip(g.add(x, shift), 0, top)


def steps(g, *outputs, **options):
    counts = g.check(*outputs, **options)
    counts.pop("transpose", None)
    return counts


def with_nan_and_infinity(x, *_):
    x[0, 0, 0, 0], x[-1, 1, -1, -1] = np.nan, np.inf


HARD_SWISHES = {
    "Paddle's": lambda g, x: g.divide(g.multiply(x, relu6(g, x)), 6),
    "Keras's": lambda g, x: g.multiply(x, g.multiply(relu6(g, x), 1 / 6)),
    "divided first": lambda g, x: g.multiply(relu6(g, x), g.divide(x, 6)),
    "by HardSigmoid": lambda g, x: g.multiply(hard_sigmoid(g, x), x),
    "by relu": lambda g, x: g.divide(g.multiply(x, g.minimum(g.relu(g.add(3, x)), 6)), 6),
    "clipped first": lambda g, x: g.multiply(x, g.add(g.divide(g.clip(x, -3, 3), 6), 0.5)),
}
NEAR_MISSES = {
    "another shift": lambda g, x: g.divide(g.multiply(x, relu6(g, x, shift=2)), 6),
    "another top": lambda g, x: g.divide(g.multiply(x, relu6(g, x, top=5)), 6),
    "another divisor": lambda g, x: g.divide(g.multiply(x, relu6(g, x)), 5),
    "another slope": lambda g, x: g.multiply(x, hard_sigmoid(g, x, 0.2)),
    "of another tensor": lambda g, x: g.divide(g.multiply(x, relu6(g, g.abs(x))), 6),
    "subtracted from 3": lambda g, x: g.divide(g.multiply(x, g.clip(g.subtract(3, x), 0, 6)), 6),
}


@pytest.mark.parametrize("name", HARD_SWISHES)
def test_every_spelling_of_hard_swish_joins_the_convolution(g, name):
    y = HARD_SWISHES[name](g, conv(g, g.input(B, 3, 4, L), 5, 3))
    assert steps(g, y, spoil=with_nan_and_infinity) == {"conv": 1}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_hard_swish_is_computed_as_written(g, name):
    y = NEAR_MISSES[name](g, conv(g, g.input(B, 3, 4, L), 5, 3))
    assert steps(g, y) == {"conv": 1, "formula": 1}


@pytest.mark.parametrize("activation", ["hard_swish", "relu", "gelu", "swish"])
@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 1), (3, 20)])
def test_a_scale_and_a_shift_after_the_activation_join_it(g, activation, size, groups):
    x = g.input(B, 20, 4, L)
    y = conv(g, x, 20, size, groups)
    y = HARD_SWISHES["Paddle's"](g, y) if activation == "hard_swish" else g.node(activation, y).out
    y = g.subtract(g.divide(g.add(g.multiply(g.weight(20, 1, 1), y), 2), -3), g.weight(20, 1, 1))
    padded = conv(g, g.add(y, conv(g, x, 20)), 4, 3)  # whose border must not see the shift
    assert steps(g, padded) == {"conv": 3}
    assert steps(g, y, spoil=with_nan_and_infinity) == {"conv": 1}


@pytest.mark.parametrize(
    "after",
    [
        lambda g, y: g.subtract(2, y),
        lambda g, y: g.divide(2, y),
        lambda g, y: g.multiply(y, g.weight(4, 1)),
        lambda g, y: g.multiply(y, 1e30),
        lambda g, y: g.multiply(y, g.input(5, 1, 1)),
    ],
)
def test_other_arithmetic_after_the_activation_is_kept(g, after):
    g.check(after(g, g.sigmoid(conv(g, g.input(B, 3, 4, L), 5))))
    assert not any("gain" in node.inputs for node in g.optimized.nodes)


def test_a_scale_after_a_residual_scales_the_residual_too(g):
    x = g.input(B, 3, 4, L)
    y = g.add(conv(g, x, 5), g.relu(conv(g, x, 5, 3)))
    assert steps(g, g.multiply(y, 3)) == {"conv": 2, "multiply": 1}


def squeeze_excite(g, x, squeeze=lambda g, x: g.avg_pool(x)):
    gate = hard_sigmoid(g, conv(g, g.relu(conv(g, squeeze(g, x), 3)), x.shape[1]), 0.02)
    return g.multiply(x, gate)


SQUEEZES = [lambda g, x: g.avg_pool(x), lambda g, x: g.reduce_mean(x, axis=(2, 3), keepdims=True)]


@pytest.mark.parametrize("outputs", [8, 70])
@pytest.mark.parametrize("squeeze", SQUEEZES)
@pytest.mark.parametrize(("channels", "stride"), [(16, 1), (40, 2), (300, 1)])
def test_a_squeeze_and_excite_makes_no_pass_of_its_own(g, squeeze, channels, stride, outputs):
    y = conv(g, g.input(B, channels, 5, L), channels, 3, channels, stride=(stride,))
    y = conv(g, squeeze_excite(g, g.multiply(g.relu(y), 0.1), squeeze), outputs)
    dims = {"B": 3, "L": 37}, {"B": 1, "L": 1}, {"B": 0, "L": 4}
    assert steps(g, y, dims=dims) == {FUSED: 2, "conv": 2}


def test_the_mean_is_taken_after_the_whole_epilogue(g):
    x = conv(g, g.input(B, 3, 5, L), 20)
    y = g.add(g.gelu(conv(g, x, 20, 3, 20)), x)
    assert steps(g, g.avg_pool(y), conv(g, y, 4)) == {FUSED: 1, "conv": 2}


def test_nan_stays_in_its_own_image_through_a_squeeze_and_excite(g):
    def spoil(x):
        x[0, 3, 1, 0] = np.nan

    y = conv(g, squeeze_excite(g, conv(g, g.input(B, 16, 3, L), 16, 3, 16)), 8)
    assert steps(g, y, spoil=spoil) == {FUSED: 2, "conv": 2}


@pytest.mark.parametrize(
    ("channels", "attrs"), [(8, {}), (16, {"stride": (3,)}), (16, {"dilation": (2,)})]
)
def test_other_layers_leave_the_mean_to_a_pool(g, channels, attrs):
    y = conv(g, g.input(B, channels, 5, L + 4), channels, 3, channels, **attrs)
    assert steps(g, g.avg_pool(y)) == {"conv": 1, "avg_pool": 1}


def test_a_mean_along_one_axis_is_kept(g):
    y = conv(g, g.input(B, 16, 5, L), 16, 3, 16)
    assert steps(g, g.reduce_mean(y, axis=(2,), keepdims=True)) == {"conv": 1, "reduce_mean": 1}


@pytest.mark.parametrize("gate", [(6, 1, 1), (B, 1, 1, 1), (B, 6, 1, 1)])
def test_a_gate_may_be_shared_by_images_or_channels(g, gate):
    y = g.multiply(g.input(*gate), conv(g, g.input(B, 3, 4, L), 6))
    assert steps(g, conv(g, y, 5)) == {"conv": 1, FUSED: 1}


@pytest.mark.parametrize(
    "layer",
    [
        lambda g, y: [conv(g, y, 4, 3)],
        lambda g, y: [conv(g, y, 4, groups=2)],
        lambda g, y: [conv(g, y, 4, stride=(2,))],
        lambda g, y: [g.conv(y, g.weight(4, 6, 1, 1), padding=(1,))],
        lambda g, y: [conv(g, y, 4), conv(g, y, 3)],
        lambda g, y: [conv(g, y, 4), y],
    ],
)
def test_a_gate_is_kept_unless_one_pointwise_layer_alone_reads_it(g, layer):
    y = g.multiply(conv(g, g.input(B, 3, 4, L), 6), g.input(B, 6, 1, 1))
    assert steps(g, *layer(g, y))["multiply"] == 1

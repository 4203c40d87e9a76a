"""Each rule on a small graph, and the near misses that it must leave alone."""

import math

import numpy as np
import pytest

from kernelserve.wire import to_array
from rewriting import B, Builder, L, run


@pytest.fixture
def g():
    return Builder()


def test_what_does_nothing_is_dropped(g):
    x = g.input(B, L, 4)
    y = g.transpose(g.transpose(g.cast(x, dtype="float32"), axes=(1, 2, 0)), axes=(2, 0, 1))
    y = g.reshape(g.reshape(g.multiply(y, 1), shape=(-1,)), shape=(B, L, 4))
    y = g.slice(g.concat([y]), starts=(0,), ends=(4,), axes=(2,))
    assert g.check(g.exp(y)) == {"exp": 1}
    assert len(g.optimized.nodes) == 1


def test_what_only_seems_to_do_nothing_is_kept(g):
    x = g.input(4, 4)
    rounded = g.cast(g.cast(x, dtype="bfloat16"), dtype="float32")
    backwards = g.slice(x, starts=(-1,), ends=(-9,), steps=(-1,))
    higher = g.multiply(x, np.ones((1, 1, 1), np.float32))
    counts = g.check(rounded, backwards, g.transpose(x), higher, tolerance=0)
    assert counts == {"cast": 2, "slice": 1, "transpose": 1, "multiply": 1}


def test_equal_nodes_are_merged_and_both_outputs_stay(g):
    x = g.input(B, 4)
    assert g.check(g.add(x, 2), g.add(x, 2), g.add(x, 3), x) == {"add": 2}


def test_constants_are_evaluated_but_not_expanded(g):
    x, row = g.input(300, 400), g.sqrt(g.exp(g.weight(400)))
    expanded = g.broadcast_to(row, shape=(300, 400))
    assert g.check(g.concat([x, expanded]), row) == {"broadcast_to": 1, "concat": 1}
    assert g.evaluator.footprint.nbytes == 400 * 4


def test_a_long_chain_needs_no_recursion(g):
    x, w = g.input(2, 3), g.weight(2, 3)
    for _ in range(1100):
        x, w = g.tanh(g.transpose(x)), g.transpose(w)
    assert g.check(g.add(x, w), dims=[{}])["formula"] < 40


def test_a_chain_becomes_one_formula(g):
    x, y = g.input(B, L, 4), g.input(L, 4)
    shared = g.add(x, y)
    result = g.where(g.less(x, 0), g.multiply(g.exp(shared), g.tanh(shared)), g.clip(x, 0.1, 0.5))
    assert g.check(result) == {"formula": 1}


def test_a_chain_stops_at_outputs_broadcasts_and_roundings(g):
    x, y = g.input(B, L, 4), g.input(4)
    inner = g.exp(x)
    rounded = g.multiply(g.cast(g.add(x, 1), dtype="float16"), x)
    counts = g.check(g.multiply(inner, g.tanh(y)), inner, rounded)
    assert counts == {"exp": 1, "tanh": 1, "multiply": 1, "add": 1, "cast": 1, "formula": 1}


def _gelu(g, x, root=2**0.5):
    return g.multiply(g.multiply(x, g.add(g.erf(g.divide(x, root)), 1)), 0.5)


def _gelu_tanh(g, x, cubic=0.044715):
    inner = g.multiply(g.add(x, g.multiply(g.pow(x, 3), cubic)), math.sqrt(2 / math.pi))
    return g.multiply(g.multiply(0.5, x), g.add(1, g.tanh(inner)))


def _swish(g, x):
    return g.multiply(g.sigmoid(x), x)


@pytest.mark.parametrize("spell", [_gelu, _gelu_tanh, _swish])
def test_activations_are_recognised(g, spell):
    def spoil(x):
        x.flat[:3] = np.nan, np.inf, -np.inf

    assert g.check(spell(g, g.input(B, 9)), spoil=spoil) == {spell.__name__[1:]: 1}


def test_other_constants_make_no_gelu(g):
    x = g.input(B, 9)
    assert g.check(_gelu(g, x, 1.41), _gelu_tanh(g, x, 0.045)) == {"formula": 2}


def _rms_norm(g, x, axis=(-1,), keepdims=True):
    mean = g.reduce_mean(g.pow(x, 2), axis=axis, keepdims=keepdims)
    return g.multiply(x, g.divide(1, g.sqrt(g.add(mean, 1e-3))))


def _centred(g, x, axis=(-1,)):
    return g.subtract(x, g.reduce_mean(x, axis=axis, keepdims=True))


@pytest.mark.parametrize("row", [(6,), (3, 6)])
def test_layer_norm_is_recognised(g, row):
    axis = tuple(range(-len(row), 0))
    normal = _rms_norm(g, _centred(g, g.input(B, 3, 6), axis), axis)
    result = g.add(g.multiply(g.weight(*row), normal), g.weight(1, *row))
    assert g.check(result) == {"layer_norm": 1}


def test_rms_norm_is_recognised(g):
    assert g.check(g.multiply(_rms_norm(g, g.input(B, L, 6)), g.weight(6))) == {"rms_norm": 1}


def test_near_misses_of_the_norms(g):
    x = g.input(6, 6)
    assert "rms_norm" not in g.check(_rms_norm(g, x, keepdims=False))
    assert "layer_norm" not in g.check(_rms_norm(g, _centred(g, x, (0,))))
    assert "multiply" in g.check(g.multiply(g.layer_norm(x), g.weight(6, 1)))
    assert "multiply" in g.check(g.multiply(g.add(g.layer_norm(x), g.weight(6)), g.weight(6)))


def test_a_product_takes_in_all_that_follows(g):
    x = g.input(B, L, 8)
    flat = g.matmul(g.reshape(x, shape=(-1, 8)), g.transpose(g.weight(8, 8)))
    y = g.multiply(g.add(g.reshape(flat, shape=(B, L, 8)), g.weight(8)), g.weight(8))
    assert g.check(g.add(x, _gelu(g, g.subtract(y, 1)))) == {"matmul": 1}
    (node,) = g.optimized.nodes
    assert node.attr("transpose_y")


def test_a_product_that_is_an_output_is_left_as_it_is(g):
    product = g.matmul(g.input(B, 8), g.weight(8, 8))
    assert g.check(g.relu(product), product) == {"matmul": 1, "relu": 1}


def test_near_misses_of_a_product(g):
    x, w = g.input(8, 8), g.weight(8, 8)
    assert "relu" in g.check(g.relu(g.add(g.matmul(x, w), x)))
    assert "multiply" in g.check(g.multiply(g.relu(g.matmul(x, w)), -2))
    assert "multiply" in g.check(g.multiply(g.matmul(x, w), g.weight(8, 1)))
    assert "multiply" in g.check(g.multiply(g.matmul(x, w), np.inf))
    assert "subtract" in g.check(g.subtract(g.weight(8), g.matmul(x, w)))
    assert "add" in g.check(g.add(g.matmul(x, g.weight(8)), g.weight(8)))


def _batch_norm(g, x):
    channels = (x.shape[1], *[1] * (x.rank - 2))
    return g.add(g.multiply(x, g.weight(*channels)), g.weight(*channels))


def test_a_residual_block_is_two_convolutions(g):
    x = g.max_pool(g.input(B, 4, L + 2, 6), kernel_size=(2,))
    y = g.clip(_batch_norm(g, g.conv(x, g.weight(6, 2, 3, 3), padding=(1,), groups=2)), 0, 6)
    y = g.relu(g.add(_batch_norm(g, g.conv_transpose(y, g.weight(6, 4, 1, 1))), x))
    counts = g.check(g.reduce_mean(y, axis=(2, 3)))
    assert counts == {
        "transpose": 1,
        "max_pool": 1,
        "conv": 1,
        "conv_transpose": 1,
        "reduce_mean": 1,
    }


def test_images_stay_channels_last_between_convolutions(g):
    y = g.conv(g.input(B, 3, 5, L + 1), g.weight(4, 3, 1, 1))
    y = g.multiply(y, g.sigmoid(g.reduce_mean(y, axis=(2, 3), keepdims=True)))
    y = g.concat([y, g.slice(y, starts=(1,), ends=(3,), axes=(1,))], axis=1)
    y = g.resize(g.pad(y, pad=(1, 0, 0, 2), mode="replicate"), scales=(2.0, 1.0))
    assert g.check(g.conv(y, g.weight(2, 6, 2, 2)))["transpose"] == 2


def test_a_convolution_keeps_nan_through_its_relu(g):
    def spoil(x):
        x.flat[0] = np.nan

    y = g.conv(g.input(B, 16, 9, 9), g.weight(32, 16, 3, 3), g.weight(32))
    assert "relu" not in g.check(g.relu(y), spoil=spoil)


@pytest.mark.parametrize(("value", "pad"), [(0, (0, 1, 2, 0)), (1, (0, 1)), (0, (-1, 1))])
def test_only_padding_with_zeros_joins_the_convolution(g, value, pad):
    y = g.conv(g.pad(g.input(B, 3, 5, 5), value, pad=pad), g.weight(4, 3, 3, 3), padding=(1, 0))
    assert ("pad" not in g.check(y)) == (len(pad) == 4)


@pytest.mark.parametrize("padding", [0, 1])
def test_a_large_convolution_reads_its_patches_in_place(g, padding):
    x, weight = g.input(2, 256, 600), g.weight(256, 256, 3)
    (ours,) = run(
        g.returning(g.conv(x, weight, stride=(2,), padding=(padding,))), feeds := g.feeds({}), {}
    )
    padded = np.pad(feeds[0], [(0, 0), (0, 0), (padding, padding)]).astype(np.float64)
    windows = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=2)[:, :, ::2]
    wanted = np.einsum("nctk,ock->not", windows, to_array(weight.constant), optimize=True)
    np.testing.assert_allclose(ours, wanted, atol=1e-5 * np.abs(wanted).max())


def test_patches_become_tokens_without_a_transpose(g):
    y = g.reshape(g.conv(g.input(B, 3, 4, 6), g.weight(5, 3, 2, 2)), shape=(B, 5, 15))
    assert g.check(g.transpose(y, axes=(0, 2, 1))) == {"transpose": 1, "conv": 1}


def test_instance_norm_stays_channels_last(g):
    y = g.conv(g.input(B, 1, L + 9), g.weight(4, 1, 3))
    y = g.conv(g.group_norm(y, g.weight(4), g.weight(4), groups=4), g.weight(1, 4, 3))
    assert "transpose" not in g.check(y)


def _rounded(g, x, scale=0.05):
    zero = np.uint8(120)
    q = g.quantize(x, out_scale=scale, out_zero_point=zero)
    return g.dequantize(q, x_scale=scale, x_zero_point=zero)


def _has_integer_factors(graph):
    products = [node for node in graph.nodes if node.operator.name in ("matmul", "conv")]
    return all("int8" in node["x"].dtype for node in products)


def test_qdq_around_a_product_runs_on_integers(g):
    steps = np.linspace(0.001, 0.002, 5, dtype=np.float32)
    x = g.transpose(_rounded(g, g.input(8, L)))
    y = g.matmul(x, g.dequantize(g.weight(8, 5, dtype="int8"), x_scale=steps))
    counts = g.check(_rounded(g, _rounded(g, g.relu(g.add(y, g.weight(5))))), tolerance=0.02)
    assert counts == {"quantize": 1, "transpose": 1, "matmul": 1, "dequantize": 1}
    assert _has_integer_factors(g.optimized)


def test_qdq_around_a_convolution_runs_on_integers(g):
    weight = g.dequantize(g.weight(4, 3, 2, dtype="int8"), x_scale=0.002)
    y = g.conv(_rounded(g, g.input(B, 3, L + 1)), weight, g.weight(4), padding=(1,))
    assert g.check(_rounded(g, y), tolerance=0.02)["quantize"] == 1
    assert _has_integer_factors(g.optimized)


def test_scales_along_the_inner_dimension_stay_in_floats(g):
    steps = np.linspace(0.001, 0.002, 8, dtype=np.float32)
    weight = g.dequantize(g.weight(8, 8, dtype="int8"), x_scale=steps)
    g.check(g.matmul(_rounded(g, g.input(L, 8)), weight, transpose_y=True))
    assert not _has_integer_factors(g.optimized)


def _every_byte(x, *others):
    x.view(np.uint8).flat = np.arange(x.size) // x.shape[-1]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("columns", [(), (7,), (1, 1, 7)])
def test_a_chain_of_quantised_functions_is_one_exact_lookup(g, dtype, columns):
    x = g.dequantize(g.input(B, L, 7, dtype=dtype), x_scale=0.02, x_zero_point=3)
    x = _rounded(g, g.add(x, g.weight(*columns)))
    y = g.multiply(x, _rounded(g, g.add(_rounded(g, g.erf(x), 0.01), 1), 0.02))
    y = g.quantize(y, out_scale=0.04, out_zero_point=-100, out_dtype="int8")
    dims = {"B": 1, "L": 256}, {"B": 3, "L": 5001}, {"B": 1, "L": 1}
    assert g.check(y, spoil=_every_byte, tolerance=0, dims=dims) == {"byte_lookup": 1}


def test_no_table_stands_for_two_inputs_or_for_constants_along_another_axis(g):
    x, y = (g.dequantize(g.input(3, 7, dtype="uint8"), x_scale=0.02) for _ in range(2))
    sums = g.add(x, y), g.exp(_rounded(g, g.add(x, g.weight(3, 1)))), g.add(x, g.weight(7))
    counts = g.check(*(g.quantize(each, out_scale=0.05) for each in sums), tolerance=0)
    assert counts == {"formula": 3, "byte_lookup": 1}  # which is the `exp`


def test_dynamic_quantisation_is_two_steps(g):
    outputs = g.node("dynamic_quantize", g.input(B, L, 8)).outputs
    x, scale, zero = outputs["out"], outputs["scale"], outputs["zero_point"]
    sums = g.matmul(x, g.weight(8, 5, dtype="int8"), x_zero_point=zero, out_dtype="int32")
    real = g.multiply(g.cast(sums, dtype="float32"), g.multiply(scale, g.weight(5)))
    assert g.check(g.add(g.weight(5), real)) == {"dynamic_quantize": 1, "matmul": 1}

"""The six binary operators and the unary ones."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.strategies import (
    activations,
    examples,
    float_dtypes,
    mostly,
    number_dtypes,
    operand_shapes,
    out_dtypes,
    shapes,
    some_of,
)
from ops.values import ACTIVATIONS, BINARY, BROADCASTS, DTYPES, FLOATS, UNARY, Normal, positive


@pytest.mark.parametrize("op", BINARY)
@examples(40)
def test_binary_operator_matches_numpy(ops, op, data):
    x_shape, y_shape, axis = data.draw(operand_shapes())
    dtype = data.draw(number_dtypes)
    y = (positive if op == "divide" else Normal)(y_shape, data.draw(mostly(dtype, number_dtypes)))
    attrs = {
        "axis": axis,
        "activation": data.draw(activations),
        "out_scale": data.draw(mostly(None, st.sampled_from([0.5, 3]))),
        "out_dtype": data.draw(out_dtypes),
    }
    inputs = {"x": Normal(x_shape, dtype), "y": y}
    ops.check(op, inputs, attrs, resident=data.draw(some_of(["x", "y"])))


@pytest.mark.parametrize("op", UNARY)
@examples(12)
def test_unary_operator_matches_numpy(ops, op, data):
    x = Normal(data.draw(shapes()), data.draw(number_dtypes), spread=3)
    ops.check(op, {"x": x}, {"out_dtype": data.draw(out_dtypes)})


@examples(60)
def test_either_operand_may_be_a_bare_number_or_list(ops, data):
    bare = st.sampled_from([0.1, 3, -2.7, [0.1, 2, 3], [[1], [7]], [[0.3, 1, 2], [4, 5, 6]]])
    tensor = st.builds(positive, st.sampled_from([(2, 3), (), (3,)]), st.sampled_from(DTYPES))
    x, y = data.draw(st.permutations([data.draw(bare), data.draw(mostly(None, bare))]))
    inputs = {"x": x or data.draw(tensor), "y": y or data.draw(tensor)}
    ops.check(data.draw(st.sampled_from(BINARY)), inputs)


def test_every_pair_of_dtypes_gives_the_contracts_dtype(ops):
    for x, y in itertools.product(DTYPES, repeat=2):
        ops.check("subtract", {"x": Normal((2, 33), x), "y": Normal((33,), y)}, calls=1)


@examples(30)
def test_out_dtype_may_be_an_integer(ops, data):
    x = Normal(data.draw(shapes()), data.draw(float_dtypes), spread=100)
    out_dtype = data.draw(st.sampled_from(["uint8", "int8", "int32", "int64"]))
    ops.check("multiply", {"x": x, "y": 1.5}, {"out_dtype": out_dtype})


@pytest.mark.parametrize(("x", "y"), BROADCASTS, ids=str)
def test_broadcast_is_right_across_blocks_and_threads(everywhere, x, y):
    everywhere.check("subtract", {"x": Normal(x), "y": Normal(y)}, calls=1)
    swapped = {"x": Normal(y, "bfloat16"), "y": positive(x, "bfloat16")}
    everywhere.check("divide", swapped, calls=1)


@pytest.mark.parametrize("inner", range(1, 10))
def test_broadcast_is_right_with_a_short_last_dimension(everywhere, inner):
    full = (3, 1201, inner)
    for x, y in (full, (inner,)), ((3, 1201, 1), full), ((3, 1, inner), (1201, 1)):
        everywhere.check("subtract", {"x": Normal(x), "y": Normal(y)}, calls=1)
    everywhere.check("maximum", {"x": Normal((1201, 1, inner)), "y": Normal((2, inner))}, calls=1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_last_block_is_written_whatever_its_length(everywhere, dtype):
    for size in 2047, 2048, 2049, 4097, 70001:
        inputs = {"x": Normal((size,), dtype), "y": Normal((size,), dtype)}
        everywhere.check("multiply", inputs, calls=1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_activation_is_right_on_every_path(everywhere, activation):
    inputs = {"x": Normal((67, 131), spread=4), "y": Normal((131,))}
    everywhere.check("add", inputs, {"activation": activation, "out_scale": 0.7}, calls=1)


@pytest.mark.parametrize("op", UNARY)
def test_unary_operator_is_accurate_over_its_range(everywhere, op):
    magnitudes = np.geomspace(1e-30, 1e30, 4001)
    x = np.concatenate([np.linspace(-110, 110, 40001), magnitudes, -magnitudes])
    everywhere.check(op, {"x": x.astype("float32")}, calls=1)


@pytest.mark.parametrize(
    ("op", "function", "x"),
    [
        ("exp", np.exp, np.linspace(-86.9, 88.7, 5001)),  # lower, it flushes to zero
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), np.linspace(-80, 0, 5001)),
        ("tanh", np.tanh, np.geomspace(1e-30, 1, 5001)),
        ("log", np.log, np.linspace(0.99, 1.01, 5001)),
        ("sqrt", np.sqrt, np.geomspace(1e-37, 1, 5001)),
    ],
)
def test_small_results_keep_their_relative_accuracy(everywhere, op, function, x):
    x = x.astype("float32")
    for where, got in everywhere.call(op, {"x": x}).items():
        np.testing.assert_allclose(got["out"], function(x.astype("float64")), 1e-5, err_msg=where)


@pytest.mark.parametrize(("lowest", "error"), [(-1, 6e-7), (-4, 4e-4), (-8, 0.01), (-12.9, 0.03)])
def test_gelu_keeps_its_negative_tail(everywhere, lowest, error):
    """By 1 + erf(x), as oneDNN has it, no digit is left below -5.5."""
    x = np.linspace(lowest, 8, 5001).astype("float32")
    want = [each / 2 * math.erfc(-each / math.sqrt(2)) for each in x.tolist()]
    for where, got in everywhere.call("gelu", {"x": x}).items():
        np.testing.assert_allclose(got["out"], want, error, err_msg=where)


@examples(25)
def test_any_broadcast_of_several_blocks_picks_the_right_elements(ops, data):
    shape = data.draw(st.lists(st.integers(2, 11), min_size=1, max_size=4))
    shape.insert(data.draw(st.integers(0, len(shape))), 7000 // math.prod(shape) + 2)
    pairs = [data.draw(st.sampled_from([(n, 1), (1, n), (n, n)])) for n in shape]
    x, y = zip(*pairs, strict=True)
    ops.check("subtract", {"x": Normal(x), "y": Normal(y)}, calls=1)

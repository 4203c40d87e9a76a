"""Operators that reduce along axes: layer_norm, softmax, the losses, reduce_sum and reduce_mean."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.strategies import (
    axes_of,
    examples,
    float_dtypes,
    mostly,
    number_dtypes,
    out_dtypes,
    outputs_among,
    reduction_axes,
    shapes,
    some_of,
)
from ops.values import REDUCTIONS, ROWS, WIDE_INTEGERS, Normal, Uniform

STATISTICS = ["out", "mean", "variance"]


@examples(80)
def test_layer_norm_matches_numpy(ops, data):
    shape, dtype = data.draw(shapes(min_rank=1)), data.draw(number_dtypes)
    axis = data.draw(axes_of(shape))
    inputs = {"x": Normal(shape, dtype)}
    affine_shapes = st.sampled_from([shape[axis:], (math.prod(shape[axis:]),)])
    for name in data.draw(some_of(["scale", "bias"])):
        inputs[name] = Normal(data.draw(affine_shapes), data.draw(mostly(dtype, float_dtypes)))
    attrs = {
        "axis": axis,
        "epsilon": data.draw(st.sampled_from([None, 1e-3, 1])),
        "out_dtype": data.draw(out_dtypes),
    }
    outputs = data.draw(outputs_among(STATISTICS))
    ops.check("layer_norm", inputs, attrs, outputs, resident=data.draw(some_of(list(inputs))))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_rows_are_right_across_blocks_and_threads(everywhere, shape, dtype):
    x, row = Normal(shape, dtype, spread=3), Normal(shape[1:])
    labels = Uniform(shape[:1], "int64", 0, shape[1])
    everywhere.check("layer_norm", {"x": x, "scale": row, "bias": row}, {}, STATISTICS, calls=1)
    everywhere.check("softmax", {"x": x}, calls=1)
    everywhere.check("softmax_cross_entropy", {"logits": x, "labels": labels}, calls=1)


@pytest.mark.parametrize("width", [4, 33, 768, 5000])
def test_layer_norm_survives_a_mean_far_above_the_spread(everywhere, width):
    """Rounding the mean to float32 is excusable; E[x²] - E[x]² would lose everything."""
    x, rounded_mean = Normal((5, width), mean=1000), 1000 * np.finfo("float32").eps
    everywhere.check("layer_norm", {"x": x}, {}, STATISTICS, noise=4 * rounded_mean, calls=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("width", [3, 100, 768, 16384, 20001])
def test_layer_norm_of_a_constant_row_is_its_bias(everywhere, width, dtype):
    """Dividing by √epsilon would magnify a rounded mean, and the largest rows' sums overflow."""
    largest = 6e4 if dtype == "float16" else 3e38
    values = np.array([0, 1, *np.geomspace(1e-30, largest, 20), -0.1, -1234.567]).astype(dtype)
    x, bias = values[:, None].repeat(width, axis=1), np.linspace(-1, 1, width).astype(dtype)
    wide, attrs = values.astype("float32"), {"epsilon": 1e-12}
    wanted = {"out": np.broadcast_to(bias, x.shape), "mean": wide, "variance": 0 * wide}
    everywhere.gives("layer_norm", {"x": x, "bias": bias}, attrs, **wanted)
    everywhere.gives("layer_norm", {"x": x}, attrs, out=np.zeros_like(x))
    ones = np.ones_like(x)
    inputs = {"x": x, "scale": ones[0], "grad_out": ones}
    zeros = np.zeros_like(x)
    everywhere.gives("layer_norm_grad", inputs, attrs, grad_x=zeros, grad_scale=zeros[0])


@examples(50)
def test_softmax_matches_numpy(ops, data):
    shape = data.draw(shapes(min_rank=1))
    x = Normal(shape, data.draw(number_dtypes), spread=data.draw(st.sampled_from([1, 200])))
    attrs = {"axis": data.draw(st.none() | axes_of(shape)), "out_dtype": data.draw(out_dtypes)}
    ops.check("softmax", {"x": x}, attrs)


@pytest.mark.parametrize(
    "shape", [(3, 5, 4099), (2, 3001, 3), (700, 9, 11), (1, 300, 130)], ids=str
)
def test_softmax_over_a_middle_axis_is_right_across_blocks(everywhere, shape):
    everywhere.check("softmax", {"x": Normal(shape, spread=5)}, {"axis": 1}, calls=1)


@examples(50)
def test_softmax_cross_entropy_matches_numpy(ops, data):
    shape = data.draw(shapes(min_rank=1).filter(lambda shape: shape[-1]))
    logits = Normal(shape, data.draw(float_dtypes), spread=data.draw(st.sampled_from([1, 200])))
    ids = Uniform(shape[:-1], data.draw(st.sampled_from([*WIDE_INTEGERS, "uint8"])), 0, shape[-1])
    labels = data.draw(st.sampled_from([ids, Uniform(shape, data.draw(float_dtypes), 0, 1)]))
    attrs = {"out_dtype": data.draw(out_dtypes)}
    ops.check("softmax_cross_entropy", {"logits": logits, "labels": labels}, attrs)


def test_bare_labels_are_class_ids_or_probabilities_by_their_shape(ops):
    for labels in [2, 0], [[0.25, 0.75, 0], [0, 0, 1]]:
        ops.check("softmax_cross_entropy", {"logits": Normal((2, 3)), "labels": labels})
    ops.check("softmax_cross_entropy", {"logits": Normal((3,)), "labels": 1})


@examples(30)
def test_sigmoid_cross_entropy_matches_numpy(ops, data):
    shape, label_dtype = data.draw(shapes()), data.draw(number_dtypes)
    logits = Normal(shape, data.draw(float_dtypes), spread=data.draw(st.sampled_from([1, 30])))
    labels = Uniform(shape, label_dtype, 0, 1 if "float" in label_dtype else 2)
    attrs = {"out_dtype": data.draw(out_dtypes)}
    ops.check("sigmoid_cross_entropy", {"logits": logits, "labels": labels}, attrs)


@pytest.mark.parametrize("op", ["reduce_sum", "reduce_mean"])
@examples(50)
def test_reduction_matches_numpy(ops, op, data):
    shape = data.draw(shapes(max_rank=5))
    attrs = {
        "axis": data.draw(reduction_axes(shape)),
        "keepdims": data.draw(st.booleans()),
        "out_dtype": data.draw(out_dtypes),
    }
    ops.check(op, {"x": Normal(shape, data.draw(number_dtypes))}, attrs)


@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS, ids=str)
def test_reduction_is_right_across_blocks_and_threads(everywhere, shape, axes):
    terms = math.prod(shape[axis] for axis in axes)
    everywhere.check("reduce_sum", {"x": Normal(shape)}, {"axis": axes}, terms=terms, calls=1)
    x = Normal(shape, "bfloat16", mean=1)
    everywhere.check("reduce_mean", {"x": x}, {"axis": axes, "out_dtype": "float32"}, calls=1)


@pytest.mark.parametrize("shape", [(1_000_000,), (500_000, 2), (60_000, 20)], ids=str)
def test_a_long_sum_of_like_terms_does_not_drift(everywhere, shape):
    everywhere.check("reduce_sum", {"x": np.full(shape, 0.1, "float32")}, {"axis": 0}, calls=1)


def test_layer_norm_over_a_whole_image_stays_accurate(everywhere):
    x = Normal((1, 3, 601, 601), mean=3)
    everywhere.check("layer_norm", {"x": x}, {"axis": 1}, STATISTICS, calls=1)

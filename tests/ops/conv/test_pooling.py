"""max_pool and avg_pool."""

import numpy as np
import pytest
from hypothesis import strategies as st

from ops import window_reference as reference
from ops.strategies import examples, mostly, number_dtypes
from ops.values import BYTES, Normal, full_range
from ops.window_strategies import channel_counts, laid_out, windows


def check(ops, op, x, attrs):
    ops.check(op, {"x": x}, attrs, reference=getattr(reference, op))


@st.composite
def poolings(draw):
    sizes, kernel, attrs = draw(windows())
    shape = (draw(st.sampled_from([1, 2, 1, 0])), draw(channel_counts), *sizes)
    attrs |= {"kernel_size": kernel, "ceil_mode": draw(st.booleans())}
    return laid_out(shape, attrs["channels_last"]), attrs


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
@examples(50)
def test_pooling_matches_numpy(everywhere, op, data):
    shape, attrs = data.draw(poolings())
    if op == "avg_pool":
        attrs["count_include_pad"] = data.draw(st.booleans())
    check(everywhere, op, Normal(shape, data.draw(mostly("float32", number_dtypes))), attrs)


@examples(30)
def test_indices_find_the_first_maximum(ops, data):
    shape, attrs = data.draw(poolings())
    attrs["index_order"] = data.draw(st.sampled_from(["spatial", "row_major", "column_major"]))
    x = np.random.default_rng(0).choice([0, 1, 2, 3, np.nan], shape).astype("float32")
    ops.gives("max_pool", {"x": x}, attrs, indices=reference.max_pool_indices(x, **attrs))


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
@examples(25)
def test_wide_integers_are_exact_when_integers_are_asked_for(ops, op, data):
    shape, attrs = data.draw(poolings())
    if op == "avg_pool":
        attrs["count_include_pad"] = data.draw(st.booleans())
    x = full_range(shape, "int32").sample(np.random.default_rng(0))
    with np.errstate(invalid="ignore"):
        want = np.nan_to_num(getattr(reference, op)(x.astype("float64"), **attrs))
    want = np.rint(want).clip(-(2**31), 2**31 - 1).astype("int32")
    ops.gives(op, {"x": x}, attrs | {"out_dtype": "int32"}, out=want)


@pytest.mark.parametrize("dtype", BYTES)
def test_maximum_of_bytes_keeps_their_dtype(everywhere, dtype):
    x = full_range((2, 33, 9, 10), dtype).sample(np.random.default_rng(0))
    attrs = {"kernel_size": 3, "stride": 2, "padding": 1}
    want = reference.max_pool(x.astype("float64"), **attrs).astype(dtype)
    everywhere.gives("max_pool", {"x": x}, attrs, out=want)


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 70, 7, 7), (1, 3, 5000), (1, 2, 3, 4, 5)])
def test_window_is_the_whole_image_unless_given(everywhere, op, shape, channels_last):
    check(everywhere, op, Normal(laid_out(shape, channels_last)), {"channels_last": channels_last})


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
def test_nan_and_infinity_spread_as_in_numpy(everywhere, op):
    values, odds = [np.nan, np.inf, -np.inf, 1], [0.1, 0.1, 0.7, 0.1]
    x = np.random.default_rng(0).choice(values, (1, 19, 8, 8), p=odds).astype("float32")
    check(everywhere, op, x, {"kernel_size": 2})


def test_ceil_mode_starts_no_window_in_the_padding(ops):
    x = np.array([[[1, 2, 3, 4, 5]]], "float32")
    attrs = {"kernel_size": 2, "ceil_mode": True}
    ops.gives("avg_pool", {"x": x}, attrs, out=np.array([[[1.5, 3.5, 5]]], "float32"))
    want = np.array([[[0.5, 2.5, 4.5]]], "float32")
    ops.gives("avg_pool", {"x": x}, attrs | {"padding": 1}, out=want)

"""resize."""

import numpy as np
import pytest
from hypothesis import strategies as st

from kernelserve.ops import ALL_OPERATORS
from ops import window_reference as reference
from ops.strategies import examples, float_dtypes, mostly
from ops.values import Normal
from ops.window_strategies import channel_counts, laid_out


@examples(120)
def test_resize_matches_numpy(everywhere, data):
    rank = data.draw(st.sampled_from([2, 1, 3]))

    def each(*choices):
        return data.draw(st.lists(st.sampled_from(choices), min_size=rank, max_size=rank))

    attrs = {
        name: data.draw(st.sampled_from(ALL_OPERATORS["resize"].attr_named[name].choices))
        for name in ("mode", "coordinate_transformation_mode", "nearest_mode")
    }
    attrs |= {name: data.draw(st.booleans()) for name in ("exclude_outside", "channels_last")}
    attrs["cubic_coeff_a"] = data.draw(st.sampled_from([-0.75, -0.5]))
    if data.draw(st.booleans()):
        attrs["scales"] = each(2, 0.5, 1, 0.7, 1.5, 2.3)
    else:
        attrs["sizes"] = each(8, 1, 3, 10, 21)
    shape = (2, data.draw(channel_counts) if rank < 3 else 2, *each(10, 1, 2, 5, 19))
    x = Normal(laid_out(shape, attrs["channels_last"]), data.draw(mostly("float32", float_dtypes)))
    everywhere.check("resize", {"x": x}, attrs, reference=reference.resize, calls=1)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "bool"])
def test_nearest_moves_any_dtype_unchanged(everywhere, dtype):
    x = np.random.default_rng(0).integers(-(2**62), 2**62, (3, 20)).astype(dtype)
    attrs = {"scales": 2.0, "axes": [0, -1]}
    everywhere.gives("resize", {"x": x}, attrs, out=x.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_rows_that_are_resized_in_several_spans(everywhere, mode):
    attrs = {"mode": mode, "sizes": [13, 75], "channels_last": True}
    x = Normal((2, 5, 31, 130))
    everywhere.check("resize", {"x": x}, attrs, reference=reference.resize, calls=1)


def test_large_upsampling_is_shared_among_threads(everywhere):
    attrs = {"scales": 2.0, "mode": "linear"}
    everywhere.check("resize", {"x": Normal((1, 7, 50, 61))}, attrs, reference=reference.resize)


@pytest.mark.parametrize(("policy", "scale"), [("not_larger", 1.5), ("not_smaller", 3)])
def test_sizes_may_only_bound_the_result(ops, policy, scale):
    attrs = {"sizes": [6, 6], "keep_aspect_ratio_policy": policy}
    inputs = {"x": Normal((1, 1, 2, 4))}
    ops.check("resize", inputs, attrs, reference=lambda x, **_: reference.resize(x, scales=scale))

"""conv and conv_transpose."""

import math

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

from harness import serve
from ops import window_reference as reference
from ops.checks import Operators
from ops.strategies import examples, mostly, number_dtypes, out_dtypes, some_of
from ops.values import ACTIVATIONS, BYTES, Normal, constant, full_range
from ops.window_strategies import groupings, laid_out, windows
from runtime.support import cache

FUSED = [*ACTIVATIONS, "clip", "hard_swish"]

# x and weight in PyTorch's layouts, and the attributes.
LAYERS = {
    "stem": ((1, 3, 61, 64), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    # With 3x3 windows these two would go to Winograd, which has tests of its own.
    "slices and bands": ((1, 96, 23, 28), (128, 96, 3, 4), {"padding": 1}),
    "a short last slice": ((2, 130, 7, 7), (150, 130, 4, 3), {"padding": 1}),
    "pointwise": ((3, 300, 14, 14), (260, 300, 1, 1), {}),
    "strided pointwise": ((1, 64, 28, 28), (96, 64, 1, 1), {"stride": 2}),
    "depthwise": ((1, 72, 30, 30), (72, 1, 7, 7), {"padding": 3, "groups": 72}),
    "strided depthwise": (
        (2, 40, 33, 47),
        (40, 1, 5, 5),
        {"stride": 2, "padding": 2, "groups": 40},
    ),
    "long depthwise": ((1, 160, 50), (160, 1, 31), {"padding": 15, "groups": 160}),
    "dilated depthwise": ((1, 32, 300), (32, 1, 3), {"dilation": 4, "padding": 4, "groups": 32}),
    "one voxel": ((1, 1, 1, 3, 1), (32, 1, 3, 2, 2), {"padding": [2, 1, 0, 1, 1, 1]}),
    "dilated past the image": ((1, 8, 9, 9), (8, 8, 3, 3), {"dilation": 12, "padding": 12}),
    "patches": ((1, 3, 64, 64), (192, 3, 16, 16), {"stride": 16}),
    "many bands": ((1, 1, 170_001), (16, 1, 10), {"stride": 5, "padding": 4}),
    "slices of groups": ((1, 96, 150), (96, 24, 64), {"padding": "same", "groups": 4}),
    "causal": ((1, 16, 2500), (16, 16, 3), {"dilation": 700, "padding": [1400, 0]}),
    "more taps than oneDNN unrolls": ((1, 2, 1300), (3, 2, 1100), {}),
    "wider than a piece": ((1, 4, 5), (2100, 4, 1), {}),
}


def check(ops, op, inputs, attrs, **options):
    ops.check(op, inputs, attrs, reference=getattr(reference, op), **options)


def layer(name, dtype="float32"):
    x_shape, weight_shape, attrs = LAYERS[name]
    weight = Normal(weight_shape, dtype, spread=math.prod(weight_shape[1:]) ** -0.5)
    return {"x": Normal(x_shape, dtype), "weight": weight, "bias": Normal(weight_shape[:1])}, attrs


def out_shape(op, inputs, attrs):
    x, weight = (np.zeros(inputs[name].shape) for name in ("x", "weight"))
    return getattr(reference, op)(x, weight, **attrs).shape


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@examples(60)
def test_convolution_matches_numpy(everywhere, op, data):
    (sizes, kernel, attrs), (groups, ins, outs) = data.draw(windows()), data.draw(groupings())
    attrs["groups"] = groups
    channels = (groups * outs, ins)
    if op == "conv_transpose":
        channels, sizes = (groups * ins, outs), [size // 2 + 8 for size in sizes]
        attrs["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in attrs["stride"]]
        assume(math.prod(sizes) * math.prod(attrs["stride"]) * groups * outs < 200_000)
    dtype = data.draw(mostly("float32", number_dtypes))
    dtypes = mostly(dtype, number_dtypes)
    x_shape = (data.draw(st.sampled_from([1, 2])), groups * ins, *sizes)
    inputs = {
        "x": Normal(laid_out(x_shape, attrs["channels_last"]), dtype),
        "weight": Normal((*channels, *kernel), data.draw(dtypes), spread=0.1),
    }
    shapes = {"bias": (groups * outs,), "residual": out_shape(op, inputs, attrs)}
    for name in data.draw(some_of(list(shapes))):
        inputs[name] = Normal(shapes[name], data.draw(dtypes))
    attrs |= {
        "activation": data.draw(st.none() | st.sampled_from(FUSED)),
        "residual_first": data.draw(st.booleans()),
        "out_dtype": data.draw(out_dtypes),
    }
    # The passes fuse the private activations into float32 convolutions only.
    assume(attrs["out_dtype"] != "float64" or attrs["activation"] in (None, *ACTIVATIONS))
    resident = data.draw(some_of(["weight"]))
    check(everywhere, op, inputs, attrs, resident=resident, terms=ins * math.prod(kernel), calls=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_that_are_cut_into_tiles(everywhere, name, dtype):
    inputs, attrs = layer(name, dtype)
    inputs["residual"] = Normal(out_shape("conv", inputs, attrs), dtype)
    activation = "relu" if dtype == "float32" else "gelu"
    attrs = attrs | {"activation": activation, "residual_first": True}
    check(everywhere, "conv", inputs, attrs, resident=["weight"], calls=1)


@pytest.mark.parametrize("outputs", [1, 8, 17, 33, 50, 64, 65, 200])
@pytest.mark.parametrize("pixels", [1, 2, 5, 7, 9, 203])
def test_pointwise_blocks_of_every_size(everywhere, pixels, outputs):
    inputs = {"x": Normal((1, 11, pixels)), "weight": Normal((outputs, 11, 1))}
    inputs |= {"bias": Normal((outputs,)), "residual": Normal((1, outputs, pixels))}
    check(everywhere, "conv", inputs, {"activation": "relu"}, calls=1)


@pytest.mark.parametrize("residual_first", [False, True])
@pytest.mark.parametrize("activation", FUSED)
def test_residual_comes_before_or_after_the_activation(everywhere, activation, residual_first):
    inputs = {"x": Normal((1, 5, 9)), "weight": Normal((19, 5, 1)), "residual": Normal((1, 19, 9))}
    attrs = {"activation": activation, "residual_first": residual_first}
    bounds = {"clip_min": -0.5, "clip_max": 2} if activation == "clip" else {}
    check(everywhere, "conv", inputs, attrs | bounds)


@pytest.mark.parametrize("activation", [None, "clip", "hard_swish", "tanh", "swish"])
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize("groups", [2, 16])
def test_nan_and_infinity_reach_only_their_own_windows(everywhere, op, activation, groups):
    x = np.ones((1, groups, 9, 9), "float32")
    x[0, 0, 1, 1], x[0, 1, 7, 7], x[0, 1, 1, 7] = np.nan, np.inf, -np.inf
    inputs = {"x": x, "weight": np.ones((groups, 1, 3, 3), "float32")}
    attrs = {"groups": groups, "stride": 2, "padding": 1, "activation": activation}
    check(everywhere, op, inputs, attrs | ({"clip_max": 6} if activation == "clip" else {}))


@pytest.mark.parametrize(
    ("op", "x", "weight"),
    [
        ("conv", (0, 2, 5), (3, 2, 3)),
        ("conv", (2, 0, 5), (3, 0, 3)),
        ("conv", (2, 2, 5), (0, 2, 3)),
        ("conv", (2, 2, 0), (3, 2, 2)),
        ("conv", (2, 2, 0), (3, 2, 3)),
        ("conv_transpose", (0, 2, 5), (2, 3, 3)),
        ("conv_transpose", (2, 0, 5), (0, 3, 3)),
        ("conv_transpose", (2, 2, 0), (2, 3, 5)),
    ],
)
def test_empty_sums_leave_the_bias(ops, op, x, weight):
    bias = Normal((weight[op == "conv_transpose"],))
    inputs = {"x": Normal(x), "weight": Normal(weight), "bias": bias}
    check(ops, op, inputs, {"padding": 1, "activation": "sigmoid"})


@pytest.mark.parametrize("padding", [0, [1, 2], "same", "same_lower"])
@pytest.mark.parametrize("output_size", [[10, 8], [6, 4]])
def test_transposed_result_is_fitted_to_output_size(ops, output_size, padding):
    inputs = {"x": Normal((1, 2, 3, 3)), "weight": Normal((2, 3, 3, 3))}
    attrs = {"stride": [3, 2], "output_size": output_size, "padding": padding}
    check(ops, "conv_transpose", inputs, attrs)


@pytest.mark.parametrize("sizes", [(2, 3), (29, 37)])
@pytest.mark.parametrize(
    ("kernel", "attrs"),
    [
        ((4, 4), {"stride": 2, "padding": 1}),
        ((2, 2), {"stride": 2}),
        ((3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((3, 3), {"stride": 2, "output_padding": 1}),  # the last row has no tap
        ((5, 3), {"stride": [3, 1], "padding": [4, 0, 1, 2]}),
        ((7, 4), {"stride": [1, 4], "padding": [2, 3, 3, 0]}),
    ],
)
def test_transposed_layers_that_are_cut_into_bands(everywhere, sizes, kernel, attrs):
    inputs = {"x": Normal((2, 20, *sizes)), "weight": Normal((20, 70, *kernel), spread=0.1)}
    inputs["bias"] = Normal((70,))
    inputs["residual"] = Normal(out_shape("conv_transpose", inputs, attrs))
    attrs = attrs | {"activation": "relu", "out_dtype": "float16" if kernel == (2, 2) else None}
    check(everywhere, "conv_transpose", inputs, attrs, resident=["weight"], calls=1)


def test_long_inputs_share_one_pack(server):
    weight = constant(np.random.default_rng(0).standard_normal((128, 200, 3)).astype("float32"))

    def packings_after(length):
        server.call("conv", {"x": np.ones((1, 200, length), "float32"), "weight": weight})
        return cache(server)["packings"]

    before = cache(server)["packings"]
    assert {packings_after(length) for length in (3000, 3001, 4567)} == {before + 1}


def test_weight_that_is_too_large_to_keep_is_packed_for_each_call():
    with serve("--pack-bytes", "1000") as server:
        for name in ("a short last slice", "more taps than oneDNN unrolls"):
            check(Operators({"no packs": server}), "conv", *layer(name), resident=["weight"])


@examples(60)
def test_integer_sums_are_exact(everywhere, data):
    (sizes, kernel, attrs), (groups, ins, outs) = data.draw(windows()), data.draw(groupings())
    rng = np.random.default_rng(0)
    x_dtype, weight_dtype = (data.draw(st.sampled_from(BYTES)) for _ in range(2))
    x_shape = laid_out((2, groups * ins, *sizes), attrs["channels_last"])
    x = full_range(x_shape, x_dtype).sample(rng)
    weight = full_range((groups * outs, ins, *kernel), weight_dtype).sample(rng)
    zero_points = {
        "x_zero_point": full_range((), x_dtype),
        "weight_zero_point": full_range(
            data.draw(st.sampled_from([(), (groups * outs,)])), weight_dtype
        ),
    }
    attrs["groups"] = groups
    for name in data.draw(some_of(list(zero_points))):
        attrs[name] = zero_points[name].sample(rng).tolist()
    want = reference.conv(x.astype("float64"), weight.astype("float64"), **attrs).astype("int32")
    inputs = {"x": x, "weight": constant(weight) if data.draw(st.booleans()) else weight}
    everywhere.gives("conv", inputs, attrs | {"out_dtype": "int32"}, out=want)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("depth", [255, 261, 32767])
def test_largest_integer_sums_neither_saturate_nor_lose_digits(everywhere, depth, dtype):
    x, weight = np.full((1, depth, 3), 255, "uint8"), np.full((17, depth, 1), 127, "int8")
    attrs = {"weight_zero_point": -128, "out_dtype": dtype}
    want = np.full((1, 17, 3), 255 * 255 * depth, dtype)
    everywhere.gives("conv", {"x": x, "weight": weight}, attrs, out=want)


@pytest.mark.parametrize("x_dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    "out", [{}, {"out_scale": 2}, {"out_scale": 0.05, "out_zero_point": 9, "out_dtype": "uint8"}]
)
@pytest.mark.parametrize("groups", [1, 40])
def test_scales_and_zero_points_may_change_between_calls(everywhere, groups, out, x_dtype):
    rng = np.random.default_rng(0)
    inputs = {
        "x": full_range((1, 40, 12, 13), "uint8").sample(rng).astype(x_dtype),
        "weight": full_range((40, 40 // groups, 3, 3), "int8").sample(rng),
        "bias": Normal((40,)),
    }
    for zero_point in (120, 131):
        attrs = {
            "x_scale": 1 / zero_point,
            "x_zero_point": zero_point,
            "weight_scale": rng.uniform(0.001, 0.004, 40).tolist(),
            "weight_zero_point": rng.integers(-9, 9, 40).tolist(),
            "groups": groups,
            "padding": 1,
            "activation": "relu",
            **out,
        }
        check(everywhere, "conv", inputs, attrs, resident=["weight"], terms=360, calls=1)


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@examples(25)
def test_wide_integers_are_exact_when_integers_are_asked_for(ops, op, data):
    (sizes, kernel, attrs), groups = data.draw(windows()), data.draw(st.integers(1, 2))
    rng, channels = np.random.default_rng(0), (groups * 3, 2)
    if op == "conv_transpose":
        channels, sizes = (groups * 2, 3), [size // 4 + 8 for size in sizes]
    x = rng.integers(-(2**30), 2**30, laid_out((2, groups * 2, *sizes), attrs["channels_last"]))
    inputs = {"x": x, "weight": rng.integers(-99, 99, (*channels, *kernel), "int8")}
    attrs |= {"groups": groups, "activation": data.draw(st.sampled_from([None, "relu"]))}
    inputs["residual"] = rng.integers(-(2**30), 2**30, out_shape(op, inputs, attrs), "int32")
    inputs["bias"] = rng.integers(-(2**40), 2**40, groups * 3)
    attrs["residual_first"] = data.draw(st.booleans())
    want = getattr(reference, op)(**{k: v.astype("float64") for k, v in inputs.items()}, **attrs)
    ops.gives(op, inputs, attrs | {"out_dtype": "int64"}, out=want.astype("int64"))


def test_requantising_rounds_before_it_adds_the_zero_point(everywhere):
    inputs = {"x": np.array([[[1, 3, 5, -128, 127]]], "int8"), "weight": np.ones((1, 1, 1), "int8")}
    attrs = {"out_scale": 2, "out_zero_point": 101, "out_dtype": "int8"}
    everywhere.gives("conv", inputs, attrs, out=np.array([[[101, 103, 103, 37, 127]]], "int8"))


@pytest.mark.parametrize("activation", FUSED)
def test_activation_is_right_over_the_whole_range(everywhere, activation):
    sizes = np.geomspace(1e-3, 3e38, 640)
    x = np.concatenate([sizes, -sizes]).astype("float32").reshape(1, 16, 80)
    inputs = {"x": x, "weight": np.ones((16, 1, 1), "float32")}
    check(everywhere, "conv", inputs, {"groups": 16, "activation": activation}, calls=1)

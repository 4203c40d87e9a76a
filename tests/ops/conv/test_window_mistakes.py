"""What convolution, pooling and resizing refuse."""

import random

import pytest

from kernelserve.errors import ServiceError
from ops import graphs
from ops.refusals import refusal
from ops.values import ones

X = {"x": ones(1, 4, 5, 5)}
CONV = {**X, "weight": ones(6, 4, 3, 3)}
TRANSPOSED = {**X, "weight": ones(4, 6, 3, 3)}
BYTES = {name: x.astype("uint8") for name, x in CONV.items()}

# The operator, its inputs and attributes, and what the message must mention.
MISTAKES = [
    ("conv", {**CONV, "x": ones(4, 5)}, {}, ["x", "[4, 5]", "spatial"]),
    ("conv", TRANSPOSED, {}, ["weight", "[out, in / groups, kH, kW]", "[4, 6, 3, 3]"]),
    ("conv", CONV, {"groups": 3}, ["groups", "4 channels"]),
    ("conv", CONV, {"groups": 0}, ["groups"]),
    ("conv", {**X, "weight": ones(3, 2, 1, 1)}, {"groups": 2}, ["3 outputs", "2 groups"]),
    ("conv", {**X, "weight": ones(3, 4, 0, 1)}, {}, ["weight", "[3, 4, 0, 1]"]),
    ("conv", {**CONV, "bias": ones(4)}, {}, ["bias", "[6]", "[4]"]),
    ("conv", {**CONV, "residual": ones(1, 6, 5, 5)}, {}, ["residual", "[1, 6, 3, 3]"]),
    ("conv", CONV, {"dilation": 3}, ["[7, 7]", "[5, 5]"]),
    ("conv", CONV, {"stride": 0}, ["stride", "from 1"]),
    ("conv", CONV, {"padding": [1, 1, 1]}, ["padding", "[1, 1, 1]"]),
    ("conv", CONV, {"padding": -1}, ["padding", "from 0"]),
    ("conv", CONV, {"padding": "full"}, ["padding", "full"]),
    ("conv", CONV, {"clip_max": 6}, ["clip_max", "activation"]),
    ("conv", BYTES, {"x_zero_point": -1}, ["x_zero_point", "0 to 255"]),
    ("conv", BYTES, {"weight_zero_point": [0] * 5 + [256]}, ["weight_zero_point", "0 to 255"]),
    ("conv", BYTES, {"weight_scale": [1, 2]}, ["weight_scale", "6"]),
    ("conv_transpose", CONV, {}, ["weight", "[in, out / groups, kH, kW]", "[6, 4, 3, 3]"]),
    ("conv_transpose", TRANSPOSED, {"output_padding": 1}, ["output_padding", "stride"]),
    ("conv_transpose", TRANSPOSED, {"padding": 4}, ["padding", "only 7"]),
    ("max_pool", X, {"kernel_size": 6}, ["[6, 6]", "[5, 5]"]),
    ("avg_pool", X, {"stride": 2}, ["stride", "kernel_size"]),
    ("resize", X, {}, ["sizes", "scales"]),
    ("resize", X, {"sizes": [1, 4, 9, 9]}, ["sizes", "2 positive"]),
    ("resize", X, {"scales": [2, 0]}, ["scales", "positive"]),
    ("resize", {"x": ones(1, 1, 0)}, {"sizes": 3}, ["empty"]),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "words"), MISTAKES)
def test_mistake_is_named(server, op, inputs, attrs, words):
    refusal(server, op, words, inputs=inputs, attrs=attrs)


@pytest.mark.parametrize("op", ["conv", "conv_transpose", "max_pool", "avg_pool", "resize"])
def test_extreme_window_is_served_or_refused(op):
    rng, outcomes = random.Random(op), set()
    for _ in range(80):
        rank = rng.randint(1, 3)

        def some(usual, count=rank):
            extremes = [2, 3, 40, (1 << 31) - 1, 1 << 62]
            return [rng.choice(extremes) if rng.random() < 0.3 else usual for _ in range(count)]

        dtype = rng.choice(["float32", "int8"])
        inputs = {"x": ones(1, 2, *[rng.choice([1, 3])] * rank, dtype=dtype)}
        attrs = {"stride": some(1), "dilation": some(1), "padding": some(1, 2 * rank)}
        if op == "resize":
            attrs = {"scales": [rng.choice([1e-30, 0.5, 3, 1e30]) for _ in range(rank)]}
        elif "pool" in op:
            attrs["kernel_size"] = some(2)
        else:
            inputs["weight"] = ones(2, 2, *[rng.choice([1, 2])] * rank, dtype=dtype)
        attrs["out_dtype"] = rng.choice([None, None, "int32"])
        try:
            graphs.run(op, inputs, attrs)
            outcomes.add("served")
        except ServiceError as error:
            outcomes.add(error.code)
    assert {"served", "too_large"} <= outcomes

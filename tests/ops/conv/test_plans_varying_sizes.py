"""Layers whose sizes are names, as a model's are. They run in pieces that all sizes share."""

import math

import numpy as np
import pytest

from kernelserve import _native
from kernelserve.ir import sizes
from kernelserve.ir.types import TensorType
from kernelserve.passes import planner_of
from kernelserve.runtime.machine import usable_cpus
from ops import window_reference as reference
from ops.checks import assert_close
from ops.graphs import LIMITS, graph_of

WIDTH = sizes.named("width")
# x without its width, the weight, and the attributes.
LAYERS = {
    "pointwise": ((2, 16, 3), (32, 16, 1, 1), {"activation": "relu"}),
    "pointwise in panels": ((1, 300, 2), (260, 300, 1, 1), {}),
    "pointwise in slices": ((1, 600, 2), (260, 300, 1, 1), {"groups": 2}),
    "sequence": ((2, 24), (40, 24, 3), {"padding": 1}),
    "strided sequence": ((1, 8), (16, 8, 5), {"padding": 4, "stride": 3, "dilation": 2}),
    "groups": ((1, 96), (96, 24, 31), {"padding": 15, "groups": 4}),
    "dilated depthwise": ((1, 32), (32, 1, 3), {"padding": 4, "dilation": 4, "groups": 32}),
    "stem": ((1, 3, 47), (16, 3, 3, 3), {"padding": 1, "stride": 2}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_width_is_right(name):
    _native.configure(usable_cpus(), 1 << 26)
    (x_shape, weight_shape, attrs), rng = LAYERS[name], np.random.default_rng(0)
    shapes = {"x": (*x_shape, WIDTH), "weight": weight_shape, "bias": weight_shape[:1]}
    types = {input: TensorType("float32", shape) for input, shape in shapes.items()}
    planner = planner_of(graph_of("conv", types, attrs), name=name)
    weight = rng.standard_normal(weight_shape, "float32") / math.prod(weight_shape[1:]) ** 0.5
    bias = rng.standard_normal(weight_shape[0], "float32")
    residents = [_native.Resident(each.tobytes(), False) for each in (weight, bias)]

    for width in (2, 7, 8, 9, 31, 32, 33, 120, 257, 1100):
        x = rng.standard_normal((*x_shape, width), "float32")
        plan = planner.plan({"width": width}, {}, LIMITS)
        (data,), *_ = plan.executable.run([x.tobytes(), *residents, *plan.own_inputs], None)
        got = np.frombuffer(data, "float32").reshape(plan.outputs["out"].shape)
        want = reference.conv(x.astype("float64"), weight, bias=bias, **attrs)
        assert_close(got, want, where=f"width {width}", term_size=1)

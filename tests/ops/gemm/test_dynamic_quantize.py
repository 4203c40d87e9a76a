"""dynamic_quantize, which must round exactly as ONNX's definition does in float32."""

import numpy as np
import pytest

from ops.values import Normal


def dynamic_quantize(x):
    x = x.astype("float32")
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / np.float32(255) if high > low else np.float32(1)
    zero_point = np.rint(np.clip(-low / scale, 0, 255))
    out = np.clip(np.rint(x / scale) + zero_point, 0, 255)
    return {"out": out.astype("uint8"), "scale": scale, "zero_point": zero_point.astype("uint8")}


@pytest.mark.parametrize("shape", [(), (0, 3), (31,), (32,), (33,), (301, 384)])
@pytest.mark.parametrize(
    ("mean", "spread"), [(0, 1), (9, 1), (-9, 1), (0, 0), (0, 1e30), (0, 1e-38), (0, 1e-41)]
)
def test_every_bit_is_as_defined(everywhere, shape, mean, spread):
    x = Normal(shape, "float32", spread, mean).sample(np.random.default_rng(0))
    everywhere.gives("dynamic_quantize", {"x": x}, **dynamic_quantize(x))


@pytest.mark.parametrize("step", [1, 0.1, 0.37])
def test_values_halfway_between_steps_round_as_defined(everywhere, step):
    halves = (np.arange(-202, 309) / 2 * step).astype("float32")  # an odd zero point
    x = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves[1:-1], 999)])
    everywhere.gives("dynamic_quantize", {"x": x}, **dynamic_quantize(x))


@pytest.mark.parametrize("output", ["out", "scale", "zero_point"])
def test_a_half_is_widened_and_any_output_comes_alone(ops, output):
    x = Normal((50,), "float16").sample(np.random.default_rng(0))
    ops.gives("dynamic_quantize", {"x": x}, **{output: dynamic_quantize(x)[output]})


@pytest.mark.parametrize("spoiler", [np.nan, -np.nan, np.inf, -np.inf])
def test_what_is_not_finite_shows_in_the_scale(everywhere, spoiler):
    x = np.ones(100_000, "float32")
    x[77_777] = spoiler
    for got in everywhere.call("dynamic_quantize", {"x": x}).values():
        np.testing.assert_equal(got["scale"], abs(spoiler))

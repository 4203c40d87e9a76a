"""Quantised operators: real = (q - zero_point) * scale."""

import itertools

import numpy as np
import pytest
from hypothesis import strategies as st

from ops import reference
from ops.checks import FLOAT32_NOISE, assert_close, expected_outputs, given
from ops.strategies import (
    activations,
    examples,
    float_dtypes,
    lstm_problems,
    matmul_shapes,
    mul_shapes,
    operand_shapes,
    shapes,
    some_of,
)
from ops.values import (
    BINARY,
    BROADCASTS,
    BYTES,
    LSTM_OUTPUTS,
    Normal,
    Shuffled,
    Uniform,
    constant,
    full_range,
    lstm_inputs,
    sample,
)

byte_dtypes = st.sampled_from(BYTES)
scales = st.sampled_from([0.02, 0.0078125, 0.031])


def zero_points(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return st.none() | st.sampled_from([low, high, (low + high) // 2, 3])


def column_scales(count, around=0.01):
    return [around * (0.5 + column % 7 / 7) for column in range(count)]


def quantization(data, **dtypes):
    attrs = {f"{name}_scale": data.draw(scales) for name in dtypes}
    return attrs | {f"{name}_zero_point": data.draw(zero_points(dtypes[name])) for name in dtypes}


@pytest.mark.parametrize("op", BINARY)
@examples(20)
def test_elementwise_matches_real_arithmetic(ops, op, data):
    x_shape, y_shape, axis = data.draw(operand_shapes())
    x_dtype, y_dtype = data.draw(byte_dtypes), data.draw(byte_dtypes)
    out_dtype = data.draw(st.sampled_from([None, None, *BYTES]))
    attrs = quantization(data, x=x_dtype, y=y_dtype, out=out_dtype or x_dtype)
    attrs |= {"axis": axis, "activation": data.draw(activations), "out_dtype": out_dtype}
    y = Uniform(y_shape, y_dtype, 4, 127) if op == "divide" else full_range(y_shape, y_dtype)
    # A result near 0 is a difference of terms that are up to 255 steps large.
    ops.check(op, {"x": full_range(x_shape, x_dtype), "y": y}, attrs, terms=255)


@pytest.mark.parametrize(("x", "y"), BROADCASTS, ids=str)
def test_elementwise_broadcasts_across_blocks_and_threads(everywhere, x, y):
    inputs = {"x": full_range(y, "uint8"), "y": full_range(x, "int8")}
    attrs = {"x_scale": 0.03, "x_zero_point": 120, "y_scale": 0.05, "y_zero_point": -7}
    attrs |= {"out_scale": 0.06, "out_zero_point": 110}
    everywhere.check("subtract", inputs, attrs, terms=255, calls=1)


@pytest.mark.parametrize("dtype", BYTES)
def test_integer_results_round_to_nearest_even_and_saturate(everywhere, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, y = np.meshgrid(*[np.arange(low, high + 1, dtype=dtype)] * 2)
    for scale in 1, 2:
        want = np.rint((x.astype(int) + y) / scale).clip(low, high).astype(dtype)
        everywhere.gives("add", {"x": x, "y": y}, {"out_scale": scale}, out=want)
    halves = np.arange(-300, 300, 0.5, "float32")
    want = np.rint(halves).clip(low, high).astype(dtype)
    everywhere.gives("quantize", {"x": halves}, {"out_dtype": dtype}, out=want)


def test_quantize_divides_as_in_onnx(everywhere):
    """Multiplying by the scale's inverse, as oneDNN does, rounds some of these the other way."""
    scale = np.float32(0.013)
    x = np.arange(0.5, 255, dtype="float32") * scale
    want = np.rint(x / scale)
    assert (want != np.rint(x * (1 / scale))).any()
    everywhere.gives("quantize", {"x": x}, {"out_scale": float(scale)}, out=want.astype("uint8"))


def test_quantize_rounds_before_it_adds_the_zero_point_as_in_onnx(everywhere):
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, np.inf, -np.inf, 1e20] * 5, "float32")
    want = np.array([3, 5, 5, 3, 1, 255, 0, 255] * 5, "uint8")
    everywhere.gives("quantize", {"x": x}, {"out_zero_point": 3}, out=want)


@pytest.mark.parametrize("zero_point", [1, 2, 127])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_every_integer_result_rounds_before_the_zero_point_is_added(everywhere, dtype, zero_point):
    x, one = np.arange(-99, 99, dtype="int8")[:, None], np.ones((1, 1), "int8")
    attrs = {"out_scale": 2, "out_zero_point": zero_point, "out_dtype": dtype}
    want = (np.rint(x / 2) + zero_point).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    for op in "matmul", "mul", "multiply", "divide":
        everywhere.gives(op, {"x": x, "y": one}, attrs, out=want.astype(dtype))
    unrounded = (x / 2 + zero_point).astype("float32")
    everywhere.gives("mul", {"x": x, "y": one}, attrs | {"out_dtype": "float32"}, out=unrounded)


def test_division_by_zero_saturates(everywhere):
    inputs = {"x": np.array([5, -5] * 20, "int8"), "y": np.zeros(40, "int8")}
    everywhere.gives("divide", inputs, out=np.array([127, -128] * 20, "int8"))


@examples(40)
def test_quantize_and_dequantize_match_numpy(ops, data):
    shape, dtype = data.draw(shapes()), data.draw(byte_dtypes)
    per_column = shape and shape[-1] and data.draw(st.booleans())
    scale = column_scales(shape[-1]) if per_column else data.draw(scales)
    zero_point = data.draw(zero_points(dtype))
    attrs = {"out_scale": scale, "out_zero_point": zero_point}
    attrs["out_dtype"] = "int8" if dtype == "int8" else None
    ops.check("quantize", {"x": Normal(shape, data.draw(float_dtypes))}, attrs, terms=255)
    attrs = {"x_scale": scale, "x_zero_point": zero_point}
    attrs["out_dtype"] = data.draw(st.none() | float_dtypes)
    ops.check("dequantize", {"x": full_range(shape, dtype)}, attrs)


@pytest.mark.parametrize("shape", [(20_001, 3), (17, 4099)], ids=str)
def test_scales_stay_with_their_columns_across_blocks(everywhere, shape):
    scale = column_scales(shape[-1])
    attrs = {"out_scale": scale, "out_zero_point": 128}
    everywhere.check("quantize", {"x": Normal(shape)}, attrs, terms=255, calls=1)
    everywhere.check("dequantize", {"x": full_range(shape, "int8")}, {"x_scale": scale}, calls=1)


@examples(80)
def test_matmul_matches_real_arithmetic(ops, data):
    x_shape, y_shape, shape, attrs = data.draw(matmul_shapes())
    x_dtype, out_dtype = data.draw(byte_dtypes), data.draw(st.none() | byte_dtypes | float_dtypes)
    inputs = {"x": full_range(x_shape, x_dtype), "y": full_range(y_shape, "int8")}
    for name in data.draw(some_of(["bias", "residual"])):
        inputs[name] = Normal(shape[-1:] if name == "bias" else shape)
    attrs |= quantization(data, x=x_dtype, y="int8")
    attrs |= {"activation": data.draw(activations), "out_dtype": out_dtype}
    if len(y_shape) > 1 and shape[-1] and data.draw(st.booleans()):
        attrs["y_scale"] = column_scales(shape[-1])
    if out_dtype in BYTES:
        attrs |= quantization(data, out=out_dtype)
    terms = 255 if out_dtype in BYTES else 1
    ops.check("matmul", inputs, attrs, resident=data.draw(some_of(["y"])), terms=terms)


@examples(25)
def test_mul_matches_real_arithmetic(ops, data):
    x_shape, y_shape, attrs = data.draw(mul_shapes())
    x_dtype = data.draw(byte_dtypes)
    inputs = {"x": full_range(x_shape, x_dtype), "y": full_range(y_shape, "int8")}
    attrs |= quantization(data, x=x_dtype, y="int8")
    ops.check("mul", inputs, attrs, resident=data.draw(some_of(["y"])))


@pytest.mark.parametrize("x_dtype", BYTES)
@pytest.mark.parametrize("inner", [2, 3, 67, 1025, 65536])
def test_products_are_exact_at_the_extremes(everywhere, inner, x_dtype):
    """Without VNNI, pairs of products overflow 16 bits; with zero points, long sums overflow 32."""
    low, high = np.iinfo(x_dtype).min, np.iinfo(x_dtype).max
    x = np.array([[high], [low], [1]], x_dtype).repeat(inner, axis=1)
    y = np.array([[127, -128, -1, 126]], "int8").repeat(inner, axis=0)
    for x_zero, y_zero in (0, 0), (low, -128), (high, 127):
        want = (x.astype(int) - x_zero) @ (y.astype(int) - y_zero)
        attrs = {"x_zero_point": x_zero, "y_zero_point": y_zero}
        for weight in y, constant(y):
            everywhere.gives("matmul", {"x": x, "y": weight}, attrs, out=want.astype("float32"))


@pytest.mark.parametrize("rows", [1, 13])
def test_panels_are_exact_on_both_sides_of_the_limit_of_16_bits(everywhere, rows):
    """255 times two weights fits an int16 if they add up to 128 at most. Without VNNI, one pair
    that does not decides how its whole panel of 64 columns is multiplied."""
    pairs = [(64, 64), (-64, -64), (127, -128), (-128, 0), (64, 65), (-65, -64), (-128, -128)]
    y = np.random.default_rng(0).integers(-64, 65, (35, 64 * len(pairs)), "int8")
    for panel, pair in enumerate(pairs):
        y[4 * panel + 2 : 4 * panel + 4, 64 * panel + 9 * panel] = pair
    x = np.full((rows, 35), 255, "uint8")
    x[1:] = np.random.default_rng(1).integers(0, 256, (rows - 1, 35))
    want = (x.astype(int) @ y.astype(int)).astype("int32")
    everywhere.gives("matmul", {"x": x, "y": constant(y)}, {"out_dtype": "int32"}, out=want)


@pytest.mark.parametrize("inner", [33025, 33026])
def test_centred_sums_are_exact_on_both_sides_of_the_limit_of_32_bits(everywhere, inner):
    x, y = np.full((1, inner), 255, "uint8"), np.full((inner, 16), -128, "int8")
    want = np.full((1, 16), -255 * 255 * inner, "float32")
    everywhere.gives("matmul", {"x": x, "y": y}, {"y_zero_point": 127}, out=want)


def test_an_int32_product_keeps_the_bits_that_float32_would_lose(everywhere):
    x, y = np.full((2, 1001), 255, "uint8"), np.full((1001, 3), 127, "int8")
    want = np.full((2, 3), 255 * 127 * 1001, "int32")
    everywhere.gives("matmul", {"x": x, "y": y}, {"out_dtype": "int32"}, out=want)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 300, 1000), (17, 65, 65), (127, 31, 97), (129, 129, 193), (7, 5001, 70)]
)
def test_product_is_right_across_tiles(everywhere, m, k, n):
    attrs = {"x_scale": 0.02, "x_zero_point": 100, "y_scale": column_scales(n), "y_zero_point": -3}
    for x_dtype, transpose_y in itertools.product(BYTES, [False, True]):
        y = full_range((n, k) if transpose_y else (k, n), "int8")
        inputs = {"x": full_range((m, k), x_dtype), "y": y, "bias": Normal((n,))}
        resident = ["y"] * (x_dtype == "uint8")
        turned = attrs | {"transpose_y": transpose_y}
        everywhere.check("matmul", inputs, turned, resident=resident, calls=1)


def check_lstm(ops, inputs, attrs, x_scale, noise, resident=False):
    """Turns a float problem into an int8 one, and compares its results as real numbers."""
    inputs, (width, columns) = given(inputs), inputs["weight_h"].shape
    inputs["x"] = Uniform(
        inputs["x"].shape, "uint8", 120 - int(1 / x_scale), 120 + int(1 / x_scale)
    )
    for name in "weight_x", "weight_h":
        inputs[name] = full_range(inputs[name].shape, "int8")
    weight_scale = column_scales(columns, around=0.012 / max(width, 1) ** 0.5)
    attrs = given(attrs) | {"x_scale": x_scale, "x_zero_point": 120, "weight_scale": weight_scale}
    arrays = sample(inputs, np.random.default_rng(width))
    want = expected_outputs(reference.int8_lstm, arrays, attrs)
    if resident:
        arrays |= {name: constant(arrays[name]) for name in ("weight_x", "weight_h")}
    for where, got in ops.call("lstm", arrays, attrs, LSTM_OUTPUTS).items():
        dtypes = [got[name].dtype.name for name in LSTM_OUTPUTS]
        assert dtypes == [attrs.get("out_dtype", "uint8")] * 2 + ["float32"] * 2, where
        for name, result in got.items():
            if result.dtype == "uint8":
                result = reference.dequantize(result.astype("float64"), x_scale, 120)
            # A step of the grid is as large beside a small h as beside a large one.
            assert_close(result, want[name], noise, f"{name} of {where}", term_size=1)


# Where h is within noise of a tie it may be stored one step off, and later steps inherit that.
STEP = 1 / 100
ONE_STEP_OFF = STEP + FLOAT32_NOISE


@examples(50)
def test_lstm_matches_the_quantised_recurrence(ops, data):
    inputs, attrs = data.draw(lstm_problems())
    attrs["out_dtype"] = data.draw(st.sampled_from([None, "float32"]))
    check_lstm(ops, inputs, attrs, STEP, ONE_STEP_OFF, data.draw(st.booleans()))


@pytest.mark.parametrize("out_dtype", [None, "float32"])
def test_lstm_quantises_h_at_every_step_and_never_c(everywhere, out_dtype):
    """So few and such coarse steps meet no tie, so the results must agree closely."""
    inputs = lstm_inputs((9, 6), batch=3, width=7) | {"lengths": Shuffled((5, 0, 4))}
    check_lstm(everywhere, inputs, {"out_dtype": out_dtype}, 1 / 8, FLOAT32_NOISE)


@pytest.mark.parametrize(("batch", "width"), [(1, 256), (17, 100), (150, 17)])
def test_lstm_is_right_across_tiles_and_threads(everywhere, batch, width):
    lengths = Shuffled(tuple((3 * n + 4) % 5 for n in range(batch)))
    inputs = lstm_inputs((4, batch, 37), batch, width) | {"lengths": lengths}
    check_lstm(everywhere, inputs, {"gate_order": "cifo"}, STEP, ONE_STEP_OFF, resident=True)


@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize(("x_dtype", "y_dtype"), [("float32", "int8"), ("uint8", "uint8")])
def test_scales_also_apply_to_products_that_are_not_integer_ones(
    ops, x_dtype, y_dtype, transpose_y
):
    inputs = {"x": Uniform((5, 9), x_dtype, 0, 9), "y": full_range((9, 9), y_dtype)}
    attrs = {"x_scale": 0.1, "y_scale": column_scales(9), "y_zero_point": 3}
    ops.check("matmul", inputs, attrs | {"transpose_y": transpose_y})

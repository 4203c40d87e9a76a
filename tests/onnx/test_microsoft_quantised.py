"""The operators that ONNX Runtime's quantisers write, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kernelserve.errors import ServiceError
from microsoft_nodes import check, model_of, normal
from onnx_models import load, reference, run

both_signs = pytest.mark.parametrize("dtype", ["uint8", "int8"])
by_column_or_not = pytest.mark.parametrize("columns", [(), (6,)])


def codes(dtype, *shape, spread=128):
    """Weights take a spread of 60, since ONNX Runtime's sums saturate on a CPU without VNNI."""
    drawn = np.random.default_rng(shape).integers(-spread, spread, shape)
    return np.asarray(drawn + 128 * (dtype == "uint8" and spread > 8)).astype(dtype)


def scales(*shape):
    return np.asarray(np.abs(normal(*shape)) / 300 + 0.002, np.float32)


def terms(dtype):
    """Scales and zero points for x, w and the result."""
    middle = 128 * (dtype == "uint8")
    zeros = {f"{x}z": np.array(middle + n, dtype) for x, n in (("x", 3), ("w", -7), ("y", -20))}
    return zeros | {"xs": np.float32(0.0213), "ws": np.float32(0.0171), "ys": np.float32(0.0397)}


@both_signs
@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(x, xs, xz, w, ws, wz, ys, yz)",
        "QLinearMul(x, xs, xz, w, ws, wz, ys, yz)",
        "QLinearWhere(flags, x, xs, xz, w, ws, wz, ys, yz)",
        "QLinearConcat<axis=-2>(ys, yz, x, xs, xz, x, ws, wz, x, ys, yz)",
        "QLinearSigmoid(x, xs, xz, fine, yz)",
        'QLinearSigmoid(x, xs, "", fine, "")',
        "QLinearLeakyRelu<alpha=0.3>(x, xs, xz, ys, yz)",
        "QLinearSoftmax<opset=13>(x, xs, xz, fine, yz)",
        "QLinearSoftmax<opset=13, axis=1>(x, xs, xz, fine, yz)",
        "QLinearSoftmax<opset=11, axis=2>(x, xs, xz, fine, yz)",
        "QLinearGlobalAveragePool(x, xs, xz, fine, yz)",
        "QLinearGlobalAveragePool<channels_last=1>(x, xs, xz, fine, yz)",
        *(
            f"QLinearAveragePool<kernel_shape=[3, 2], {attrs}>(x, xs, xz, ys, yz)"
            for attrs in (
                "pads=[1, 1, 1, 0]",
                "pads=[1, 1, 1, 0], count_include_pad=1, channels_last=1",
                "strides=[2, 2], ceil_mode=1",
                'strides=[2, 2], auto_pad="SAME_LOWER"',
            )
        ),
        "DequantizeLinear(x, xs, xz)",
        "DequantizeLinear<axis=3>(x, each, w)",
        "QuantizeLinear(real, ys, yz)",
        "QuantizeLinear<axis=-1>(real, each, w)",
    ],
)
def test_elementwise_and_pooling(node, dtype):
    shape = 2, 4, 6, 7
    inputs = {"x": codes(dtype, *shape), "real": normal(*shape), "flags": normal(6, 1) > 0}
    weights = {"w": codes(dtype, 7), "each": scales(7) * 9, "fine": np.float32(1 / 256)}
    check(f"y = com.microsoft.{node}", inputs, **weights, **terms(dtype))


def test_a_pool_whose_divisor_is_in_doubt_is_refused():
    attrs = "kernel_shape=[3], strides=[2], ceil_mode=1, count_include_pad=1"
    node = f"y = com.microsoft.QLinearAveragePool<{attrs}>(x, xs, xz, ys, yz)"
    with pytest.raises(ServiceError, match="ceil_mode with count_include_pad"):
        load(model_of(node, {"x": codes("int8", 1, 2, 6)}, **terms("int8")))


@both_signs
def test_reduce_mean(dtype):
    """ONNX Runtime defines it, but has no kernel for it."""
    inputs, weights = {"x": codes(dtype, 2, 4, 6, 7)}, terms(dtype)
    node = "y = com.microsoft.QLinearReduceMean<axes=[2, -1], keepdims=1>(x, xs, xz, ws, yz)"
    pool = "y = com.microsoft.QLinearGlobalAveragePool(x, xs, xz, ws, yz)"
    got = run(load(model_of(node, inputs, **weights)), inputs)
    assert_array_equal(got["y"], reference(model_of(pool, inputs, **weights), inputs)["y"])


def weight(dtype, columns, *shape):
    zero = codes(dtype, *columns, spread=9) if dtype == "uint8" else np.zeros(columns, dtype)
    return {"w": codes(dtype, *shape, spread=60), "ws": scales(*columns), "wz": zero}


@by_column_or_not
@pytest.mark.parametrize("dtypes", [("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8")])
@pytest.mark.parametrize("more", ["", ", b", ", b, ys, yz"])
@pytest.mark.parametrize("attrs", ["", "<alpha=0.5, transA=1, transB=1>"])
def test_gemm(attrs, more, dtypes, columns):
    order = -1 if attrs else 1
    weights = terms(dtypes[0]) | weight(dtypes[1], columns, *(33, 6)[::order])
    node = f"y = com.microsoft.QGemm{attrs}(x, xs, xz, w, ws, wz{more})"
    inputs = {"x": codes(dtypes[0], *(9, 33)[::order])}
    check(node, inputs, **weights, b=codes("int32", 6, spread=9000))


@both_signs
@by_column_or_not
@pytest.mark.parametrize(
    "node",
    [
        "DynamicQuantizeMatMul(real, w, ws, wz, b)",
        "DynamicQuantizeMatMul(real, w, ws)",
        "MatMulIntegerToFloat(x, w, xs, ws, xz, wz, b)",
        "MatMulIntegerToFloat(x, w, xs, ws)",
    ],
)
def test_dynamically_quantised_products(node, columns, dtype):
    inputs = {"x": codes("uint8", 2, 5, 33), "real": normal(2, 5, 33)}
    weights = terms("uint8") | weight(dtype, columns, 33, 6)
    check(f"y = com.microsoft.{node}", inputs, **weights, b=normal(6))


@both_signs
@pytest.mark.parametrize("columns", [(), (48,)])
@pytest.mark.parametrize("mask", [[8, 6], [[1] * 8, [0, 1] * 4]])
@pytest.mark.parametrize("attrs", ["", ", unidirectional=1, scale=0.2, mask_filter_value=-2.0"])
def test_attention(attrs, mask, columns, dtype):
    inputs = {"x": codes("uint8", 2, 5, 16), "mask": np.int32(mask), "past": normal(2, 2, 2, 3, 8)}
    operands = "x, w, b, xs, ws, mask, xz, wz, past"
    node = f"y, present = com.microsoft.QAttention<num_heads=2{attrs}>({operands})"
    check(node, inputs, **terms("uint8") | weight(dtype, columns, 16, 48), b=normal(48))


@both_signs
@pytest.mark.parametrize("columns", [(2,), (2, 16)])
def test_lstm_is_that_of_its_dequantised_weights(columns, dtype):
    inputs = {"x": normal(5, 3, 6), "n": np.int32([5, 2, 4]), "h": normal(2, 3, 4) / 2}
    weights = weight(dtype, columns, 2, 6, 16) | {"r": codes(dtype, 2, 4, 16, spread=60)}
    weights |= {"wz": np.full(columns, 125 * (dtype == "uint8"), dtype)}
    weights |= {"b": normal(2, 32), "p": normal(2, 12)}
    call = 'LSTM<hidden_size=4, direction="bidirectional">(x, w, r, b, n, h, h, p'
    node = f"y, y_h, y_c = com.microsoft.DynamicQuantize{call}, ws, wz, ws, wz)"
    check(node, inputs, 0.02, **weights)  # ONNX Runtime quantises the activations too

    got = run(load(model_of(node, inputs, **weights)), inputs)
    scale, zero = (np.float32(weights[name]).reshape(2, 1, -1) for name in ("ws", "wz"))
    weights |= {name: ((weights[name] - zero) * scale).transpose(0, 2, 1) for name in "wr"}
    plain = model_of(f"y, y_h, y_c = {call})", inputs, **weights)
    for name, want in reference(plain, inputs).items():
        assert_allclose(got[name], want, 0, 1e-5)


@both_signs
@pytest.mark.parametrize("has_segments", [False, True])
def test_embed_layer_normalization(has_segments, dtype):
    ids = np.int32([[3, 0, 9, 9], [1, 2, 0, 5]])
    inputs = {"ids": ids, "kinds": ids % 2, "mask": np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])}
    kinds, table, scale, zero = ("kinds", "two", "ys", "yz") if has_segments else ['""'] * 4
    node = (
        "y, lengths = com.microsoft.QEmbedLayerNormalization<epsilon=0.1>"
        f"(ids, {kinds}, words, places, {table}, row, row, mask, "
        f"xs, ws, {scale}, xs, ws, xz, wz, {zero}, xz, wz)"
    )
    tables = {name: codes(dtype, n, 33) for name, n in (("words", 10), ("places", 6), ("two", 2))}
    check(node, inputs, **tables, row=codes(dtype, 33), **terms(dtype))


def nibbles(dtype, *shape):
    drawn = np.random.default_rng(shape).integers(-8, 8, shape) + 8 * (dtype == "uint4")
    return drawn.astype(getattr(ml_dtypes, dtype))


def in_blocks(dtype, shape, axis, size):
    blocks = [-(-n // size) if at == axis else n for at, n in enumerate(shape)]
    return {"w": nibbles(dtype, *shape), "s": scales(*blocks) * 20, "z": nibbles(dtype, *blocks)}


four_bits = pytest.mark.parametrize("dtype", ["uint4", "int4"])
with_zero_points_or_not = pytest.mark.parametrize("zero", ["", ", z"])


@four_bits
@with_zero_points_or_not
@pytest.mark.parametrize(
    ("shape", "gathered", "blocked"),
    [((9, 64), 0, 1), ((9, 75), 0, 1), ((40, 9), 0, 0), ((40, 9), 1, 0), ((3, 9, 35), 1, 2)],
)
def test_gather_of_four_bits(shape, gathered, blocked, zero, dtype):
    attrs = f"block_size=32, gather_axis={gathered}, quantize_axis={blocked}"
    node = f"y = com.microsoft.GatherBlockQuantized<{attrs}>(w, ids, s{zero})"
    check(node, {"ids": np.int64([[8, 0, 3], [1, 1, -2]])}, **in_blocks(dtype, shape, blocked, 32))


@four_bits
@with_zero_points_or_not
@pytest.mark.parametrize(
    ("depth", "axis", "size"), [(64, 0, 32), (75, 0, 16), (75, 0, 5), (7, 1, 16)]
)
def test_product_with_dequantised_blocks(depth, axis, size, zero, dtype):
    dequantized = f"real = DequantizeLinear<axis={axis}, block_size={size}>(w, s{zero})"
    weights = in_blocks(dtype, (depth, 19), axis, size)
    check(f"y = MatMul(x, real)  {dequantized}", {"x": normal(2, 3, depth)}, **weights)


@four_bits
@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_four_bits_with_a_scale_for_each_channel(domain, dtype):
    weights = {"w": nibbles(dtype, 3, 5), "s": scales(3), "z": nibbles(dtype, 3)}
    check(f"y = {domain}DequantizeLinear<axis=0>(w, s, z)", {}, **weights)


@pytest.mark.parametrize(
    "node", ["y = QuantizeLinear(x, s, z)", "y = Cast<to=1>(z)", "y = Identity(z)"]
)
def test_four_bits_are_only_for_weights(node):
    with pytest.raises(ServiceError, match="the dtype int4 is not supported"):
        load(model_of(node, {"x": normal(2, 3)}, s=scales(3), z=nibbles("int4", 3)))


def test_a_branch_may_read_four_bits_from_around_it(ks):
    node = """y = If(flag) <
        then_branch = a () => (float[] u) { u = DequantizeLinear<block_size=16>(w, s) },
        else_branch = b () => (float[] v) { v = DequantizeLinear<block_size=16>(w, s, z) }>"""
    model = model_of(node, {"flag": np.array(True)}, **in_blocks("int4", (3, 32), 1, 16))
    loaded = ks.load(model.SerializeToString())
    for flag in True, False:
        inputs = {"flag": np.array(flag)}
        assert_allclose(ks.run_model(loaded, inputs).y, reference(model, inputs)["y"], 0, 1e-6)


def test_four_bits_may_be_listed_as_integers():
    weights = {"w": nibbles("int4", 3, 5), "s": scales()}
    model = model_of("y = DequantizeLinear(w, s)", {}, **weights)
    packed = model.graph.initializer[0]
    packed.int32_data.extend(packed.raw_data)
    packed.ClearField("raw_data")
    assert_array_equal(run(load(model), {})["y"], weights["w"].astype("f4") * weights["s"])

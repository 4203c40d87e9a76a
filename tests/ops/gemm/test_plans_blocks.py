"""Weights that are quantised in blocks, against the same weights as floats."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kernelserve.errors import ServiceError
from onnx_models import load, parse, reference, run


def packed(codes, bits):
    if bits == 8:
        return codes.astype(np.uint8)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)


def quantised(k, n, bits, size, zero_points):
    """The parts of a weight as MatMulNBits takes them, and the [n, k] floats that they mean."""
    rng, blocks = np.random.default_rng(k + n), -(-k // size)
    codes = rng.integers(0, 1 << bits, (n, blocks, size))
    scales = rng.normal(0, 0.1, (n, blocks)).astype(np.float32)
    parts = {"codes": packed(codes, bits), "scales": scales}
    zeros = np.full((n, blocks), 1 << bits - 1)
    if zero_points == "codes":
        zeros = rng.integers(0, 1 << bits, (n, blocks))
        parts["zeros"] = packed(zeros, bits)
    elif zero_points == "floats":
        parts["zeros"] = zeros = rng.uniform(0, 1 << bits, (n, blocks)).astype(np.float32)
    return parts, ((codes - zeros[..., None]) * scales[..., None]).reshape(n, -1)[:, :k]


def product(parts, k, n, bits, size, level=0):
    attrs = f"K={k}, N={n}, bits={bits}, block_size={size}, accuracy_level={level}"
    node = f"y = com.microsoft.MatMulNBits<{attrs}>(x, {', '.join(parts)})"
    return parse(f"(float[m, {k}] x) => (float[m, {n}] y) {{ {node} }}", **parts)


def rows(m, k):
    return np.random.default_rng(m).standard_normal((m, k), np.float32)


@pytest.mark.parametrize("zero_points", [None, "codes", "floats"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("k", "n", "size"), [(16, 1, 16), (97, 33, 32), (300, 131, 128)])
def test_a_product_is_that_of_the_floats(k, n, size, bits, zero_points):
    parts, weight = quantised(k, n, bits, size, zero_points)
    exact, rounded = (load(product(parts, k, n, bits, size, level)) for level in (0, 4))
    for m in 1, 2, 7, 70:
        x = rows(m, k)
        want, terms = x @ weight.T, np.abs(x) @ np.abs(weight.T)
        assert (np.abs(run(exact, {"x": x})["y"] - want) <= 2e-6 * terms.max()).all()
        # Rounding to int8 moves an element by at most 1/254 of the largest in its row.
        bound = np.abs(x).max(1, keepdims=True) / 253 * np.abs(weight).sum(1)
        assert (np.abs(run(rounded, {"x": x})["y"] - want) <= bound).all()


@pytest.mark.parametrize("zero_points", [None, "codes"])
def test_the_layout_is_onnx_runtimes(zero_points):
    parts, _ = quantised(96, 40, 4, 32, zero_points)
    model, inputs = product(parts, 96, 40, 4, 32), {"x": rows(3, 96)}
    assert_allclose(run(load(model), inputs)["y"], reference(model, inputs)["y"], 0, 1e-5)


@pytest.mark.parametrize("level", [0, 4])
def test_a_row_is_not_spoiled_by_the_others(level):
    parts, _ = quantised(128, 70, 4, 32, None)
    model, x = load(product(parts, 128, 70, 4, 32, level)), rows(9, 128)
    x[1, 5], x[2, 5], x[3], x[4] = np.nan, np.inf, 0, x[4] * 1e6
    together = run(model, {"x": x})["y"]
    assert np.isnan(together[1]).all() and not np.isfinite(together[2]).any()
    assert_array_equal(together[3], 0)
    for row in 0, 5, 8:
        assert_allclose(together[row], run(model, {"x": x[row, None]})["y"][0], 0, 1e-5)


def test_an_outlier_costs_only_its_own_block():
    parts, weight = quantised(256, 64, 8, 32, None)
    parts["scales"][:, 0] = weight[:, :32] = 0
    x = rows(1, 256)
    x[0, 0] = 1e4
    got = run(load(product(parts, 256, 64, 8, 32, 4)), {"x": x})["y"]
    assert_allclose(got, x @ weight.T, 0, 0.02 * np.abs(x @ weight.T).max())


def lookup(parts, bits, size=32):
    parts = parts | {"codes": parts["codes"].reshape(len(parts["codes"]), -1)}
    inputs = ", ".join(["codes", "ids", *list(parts)[1:]])
    node = f"y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size={size}>({inputs})"
    return parse(f"(int64[b, n] ids) => (float[] y) {{ {node} }}", **parts)


@pytest.mark.parametrize("zero_points", [None, "codes"])
@pytest.mark.parametrize("bits", [4, 8])
def test_rows_are_gathered_as_in_onnx_runtime(bits, zero_points):
    parts, weight = quantised(96, 70, bits, 32, zero_points)
    model, inputs = lookup(parts, bits), {"ids": np.array([[0, 69, -1], [64, 3, 3]])}
    got = run(load(model), inputs)["y"]
    assert_allclose(got, weight[inputs["ids"]], 1e-6)
    assert_allclose(got, reference(model, inputs)["y"], 1e-6)


@pytest.mark.parametrize("index", [70, -71])
def test_a_row_that_is_not_there_is_an_error(index):
    with pytest.raises(ServiceError, match=str(index)):
        run(load(lookup(quantised(32, 70, 4, 32, None)[0], 4)), {"ids": [[index]]})


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"bits": 2}, "bits"),
        ({"size": 24}, "block_size must be a power of 2"),
        ({"n": 9}, "take 288 elements of codes"),
        ({"level": 7}, "accuracy_level"),
    ],
)
def test_a_layout_that_cannot_be_read_is_refused_by_name(changed, words):
    layout = {"k": 64, "n": 8, "bits": 4, "size": 32} | changed
    with pytest.raises(ServiceError, match=words):
        load(product(quantised(64, 8, 4, 32, None)[0], **layout))

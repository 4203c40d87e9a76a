"""With out_dtype float64, an operator computes in float64 or is refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kernelserve.ops import OPERATORS
from kernelserve_client import KernelserveError, Program, SparseRows
from ops import window_reference
from ops.checks import expected_outputs
from ops.reference import REFERENCES

FLOAT64 = {"out_dtype": "float64"}
REFUSED = {"attention", "lstm", "lstm_grad", "gru", "dropout", "adam"}
RANDOM = np.random.default_rng(0)
LATE, EARLY = 1_767_225_645.0, 1_767_225_600.0


def assert_close(got, want):
    assert got.dtype == np.float64
    assert_allclose(got, want, rtol=1e-12, atol=1e-13)


def beyond_float32(name, value):
    """An example's input, with digits that float32 would lose."""
    if name == "xs":
        return [beyond_float32("x", each) for each in value]
    if isinstance(value, dict):
        return (
            value if "dtype" in value else value | {"values": beyond_float32("x", value["values"])}
        )
    if name == "ids" or (name == "labels" and max(value) > 1):
        return np.array(value)
    return np.asarray(value + RANDOM.uniform(0, 0.1, np.shape(value)))


@pytest.mark.parametrize(
    "op", sorted(REFERENCES.keys() - REFUSED - {"identity", "quantize", "dequantize"})
)
def test_each_example_matches_the_reference(server, op):
    example = OPERATORS[op].example
    inputs = {name: beyond_float32(name, value) for name, value in example["inputs"].items()}
    attrs = example.get("attrs", {})
    wanted = expected_outputs(REFERENCES[op], inputs, attrs)
    for name, got in server.call(op, inputs, attrs | FLOAT64)["outputs"].items():
        want = wanted[name]
        assert_close(*(each["values"] if isinstance(each, dict) else each for each in (got, want)))


@pytest.mark.parametrize("op", sorted(REFUSED))
def test_what_has_no_kernel_is_refused_by_name(ks, op):
    example = OPERATORS[op].example
    inputs = example["inputs"]
    if op == "adam":
        inputs = inputs | {"param": ks.variable("float64.adam", np.zeros((2, 2)))}
    with pytest.raises(KernelserveError, match=f"no float64 kernel for {op}"):
        ks.call(op, inputs, example.get("attrs", {}) | FLOAT64)


@pytest.mark.parametrize("size", [0, 31, 33, 5000])
def test_reductions_and_products(ks, size):
    x, y = RANDOM.uniform(1, 2, (3, size)), RANDOM.uniform(1, 2, (size, 70))
    assert_close(ks.reduce_sum(x, axis=1, **FLOAT64).out, x.sum(1))
    assert_close(ks.reduce_max(y, axis=0, **FLOAT64).out, y.max(0, initial=-np.inf))
    assert_close(ks.matmul(x, y.T, transpose_y=True, **FLOAT64).out, x @ y)
    assert_close(ks.reduce_mean(np.array([2**40 + 1, 0]), **FLOAT64).out, 2**39 + 0.5)


@pytest.mark.parametrize("op", ["layer_norm", "softmax", "softmax_cross_entropy", "matmul"])
def test_a_grad_operator_is_the_slope_of_its_forward_one(ks, op):
    """A difference over so short a step is mere noise in float32."""
    inputs = {name: beyond_float32(name, x) for name, x in OPERATORS[op].example["inputs"].items()}
    grad_out = RANDOM.normal(size=ks.call(op, inputs, FLOAT64).out.shape)
    grads = ks.call(f"{op}_grad", inputs | {"grad_out": grad_out}, FLOAT64)
    for name in (name for name, x in inputs.items() if x.dtype == np.float64):
        step = RANDOM.normal(size=inputs[name].shape) * 1e-5
        low, high = (
            ks.call(op, inputs | {name: inputs[name] + s}, FLOAT64).out for s in (-step, step)
        )
        want = ((high - low) * grad_out).sum() / 2
        assert_allclose((grads[f"grad_{name}"] * step).sum(), want, rtol=0, atol=1e-13)


def test_ignored_and_wrong_labels(ks):
    attrs, logits = FLOAT64 | {"ignore_index": -100}, np.zeros((2, 3))
    assert_close(ks.softmax_cross_entropy(logits, [-100, 1], **attrs).out, [0, np.log(3)])
    with pytest.raises(KernelserveError, match=r"labels must lie in \[0, 3\), but element 1 is 3"):
        ks.softmax_cross_entropy(logits, [0, 3], **attrs)


def test_windows_and_norms(ks):
    x, weight = RANDOM.normal(size=(2, 4, 7, 5)), RANDOM.normal(size=(4, 2, 3, 2))
    attrs = {"padding": 1, "stride": 2}
    for op in "conv", "conv_transpose":
        want = getattr(window_reference, op)(x, weight, groups=2, **attrs)
        assert_close(
            ks.call(op, {"x": x, "weight": weight}, attrs | {"groups": 2} | FLOAT64).out, want
        )
    windows = x[:, :, :6, :4].reshape(2, 4, 3, 2, 2, 2)
    assert_close(ks.max_pool(x, kernel_size=2, **FLOAT64).out, windows.max((3, 5)))
    assert_close(ks.avg_pool(x, kernel_size=2, **FLOAT64).out, windows.mean((3, 5)))
    groups, scale = x.reshape(2, 2, -1), RANDOM.normal(size=4)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    want = normal.reshape(x.shape) * scale[:, None, None]
    assert_close(ks.group_norm(x, scale, groups=2, **FLOAT64).out, want)
    want = x / np.sqrt((x * x).mean(3, keepdims=True) + 0.1)
    assert_close(ks.rms_norm(x, epsilon=0.1, **FLOAT64).out, want)


def test_comparisons_and_argmax_see_every_digit(ks):
    x = np.array([EARLY, LATE])
    assert ks.greater(x, EARLY + 0.5).out.tolist() == [False, True]
    assert ks.equal(np.array([0.1, 0.1 + 1e-12]), 0.1).out.tolist() == [True, False]
    assert ks.equal(np.array([0.1, 0.3]), [0.1, 0.2]).out.tolist() == [True, False]
    assert ks.equal(np.float32([0.1]), 0.1).out.tolist() == [True]
    assert ks.less(x.astype("int64"), EARLY + 0.5).out.tolist() == [True, False]
    assert ks.argmax(x).out == 1
    p = Program()
    p.output(out=p.less_equal(p.input("x", "float64", [2]), p.input("limit")))
    assert ks.run(p, {"x": x, "limit": LATE - 0.5}).out.tolist() == [True, False]


def test_numbers_and_lists_are_not_rounded_first(ks):
    p = Program()
    p.output(out=p.add(p.multiply(p.input("x"), 0.1, **FLOAT64), [0.7], **FLOAT64))
    assert ks.run(p, {"x": [0.3]}).out.tolist() == [0.3 * 0.1 + 0.7]


def test_a_float64_variable_is_updated_in_float64(ks):
    total = ks.variable("float64.total", np.full((2, 1), EARLY))
    ks.axpy(np.ones((2, 1)), total, alpha=0.1, in_place=True)
    ks.sgd(total, SparseRows([1, 1], np.array([[1e-3], [1.0]]), 2), learning_rate=1, in_place=True)
    assert_allclose(total.read() - EARLY, [[0.1], [-0.901]], atol=1e-6)
    ks.assign(total, 0.1)
    assert total.read().tolist() == [[0.1], [0.1]]


@pytest.mark.parametrize(("attrs", "tolerance"), [(FLOAT64, 1e-13), ({}, 1e-5)])
def test_a_gradient_is_as_precise_as_its_steps(ks, attrs, tolerance):
    x, w, p = RANDOM.normal(size=(3, 4)), RANDOM.normal(size=(4, 5)), Program()
    given = p.input("x", "float64", [3, 4])
    hidden = p.matmul(given, w, activation="tanh", **attrs)
    loss = p.add(p.reduce_mean(hidden, **attrs), p.reduce_max(given, **attrs), **attrs)
    p.output(out=p.gradients(loss, [given])[0])
    want = (1 - np.tanh(x @ w) ** 2) @ w.T / 15 + (x == x.max())
    assert_allclose(ks.run(p, {"x": x}).out, want, atol=tolerance, rtol=0, strict=True)

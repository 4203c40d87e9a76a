"""A model's numbers: float64 keeps its digits, and a resized length is ONNX Runtime's."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kernelserve.errors import ServiceError
from onnx_models import load, parse, reference, run

X, W = np.random.default_rng(0).normal(size=(2, 4, 4))
ALPHA, EPSILON = float(np.float32(0.01)), float(np.float32(1e-5))  # attributes are float32
NORMAL = (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + EPSILON)
erf = np.vectorize(math.erf)

FLOAT64 = {
    "y = Erf(x)": erf(X),
    "s = Sin(x) c = Cos(w) y = Mul(s, c)": np.sin(X) * np.cos(W),
    "y = Gelu(x)": X * (1 + erf(X / math.sqrt(2))) / 2,
    "y = Mish(x)": X * np.tanh(np.log1p(np.exp(X))),
    "y = HardSwish(x)": X * np.clip(X / 6 + 0.5, 0, 1),
    "y = LeakyRelu(x)": np.where(X > 0, X, X * ALPHA),
    "y = Mean(x, w, w)": (X + W + W) / 3,
    "a = Abs(x) y = Pow(a, w)": abs(X) ** W,
    "y = Mod<fmod=1>(x, w)": np.fmod(X, W),
    "z = Add(x, tiny) c = Greater(z, x) y = Where(c, x, w)": X,
    "z = Div(x, tiny) h = Pow(z, four) c = IsInf(h) y = Where(c, w, x)": X,
    "z = Add(x, tiny) f = Cast<to=1>(z) g = Cast<to=1>(x) c = Equal(f, g) y = Where(c, x, w)": X,
    "f = Cast<to=1>(x) d = Cast<to=11>(f) y = Sub(x, d)": X - X.astype("float32"),
    "y = Gemm<alpha=0.5, transB=1>(x, w, x)": X @ W.T / 2 + X,
    'y = Einsum<equation="ij,kj->k">(x, w)': np.einsum("ij,kj->k", X, W),
    "y = ReduceL2<keepdims=0>(x)": np.linalg.norm(X),
    "y = ReduceProd<keepdims=0>(x)": X.prod(),
    "y = ReduceLogSumExp<keepdims=0>(x)": np.log(np.exp(X).sum()),
    "y = CumSum(x, one)": X.cumsum(1),
    "y = LogSoftmax<axis=0>(x)": X - np.log(np.exp(X).sum(0)),
    "y = LpNormalization(x)": X / np.linalg.norm(X, axis=1, keepdims=True),
    "y = LayerNormalization(x, w)": NORMAL * W,
    "y = BatchNormalization(x, v, v, v, v)": (X - 0.3) / np.sqrt(0.3 + EPSILON) * 0.3 + 0.3,
}


@pytest.mark.parametrize("body", FLOAT64)
def test_float64_is_computed_in_float64(body):
    constants = {"w": W, "v": np.full(4, 0.3), "tiny": 1e-13, "four": 4.0, "one": 1}
    model = parse(f"(double[4, 4] x) => (double[] y) {{ {body} }}", 22, **constants)
    got = run(load(model), {"x": X})["y"]
    assert_allclose(got, FLOAT64[body], rtol=1e-13, atol=1e-15, strict=True)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("GRU", "y = GRU<hidden_size=1>(x, w, w)"),
        ("Attention", "y = Attention<q_num_heads=1, kv_num_heads=1>(x, x, x)"),
        ("Resize", 'y = Resize<mode="linear">(x, , scales)'),
        ("MaxPool", "y, places = MaxPool<kernel_shape=[1]>(x)"),
    ],
)
def test_what_has_no_float64_kernel_is_refused_by_name(name, body):
    constants = {"w": np.ones((1, 3, 1)), "scales": np.float32([1, 1, 2])}
    with pytest.raises(ServiceError, match=f"(?s)(?=.*{name}).*no float64 kernel"):
        load(parse(f"(double[1, 1, 1] x) => (double[] y) {{ {body} }}", 23, **constants))


@pytest.mark.parametrize("scale", [0.7, 1 / 3, 1.1, 1.5, 9600 / 4801, 48_000 / 44_101])
def test_a_scale_gives_the_length_that_onnx_runtime_does(scale):
    text = '(float[1, 1, n] x) => (float[1, 1, m] y) { y = Resize<mode="linear">(x, , scales) }'
    model = parse(text, scales=np.float32([1, 1, scale]))
    ours = load(model)
    for length in 3, 10, 90, 170, 4801, 44_101:
        inputs = {"x": np.ones((1, 1, length), "float32")}
        assert run(ours, inputs)["y"].shape == reference(model, inputs)["y"].shape

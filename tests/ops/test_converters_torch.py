"""ONNX operators that are written out as formulas keep PyTorch's gradients, fused or not."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

from kernelserve_client import InvalidRequest, Program
from onnx_models import parse

# A row of zeros, the kinks, and numbers whose exponentials overflow.
X = np.array([[0, 0, 0, 0], [-3, 3, 6, 1], [-1e4, 1e4, 90, -90], [710, 710, -0.5, 0.25]])

CASES = {
    "Clip(x, zero, six)": lambda x: x.clamp(0, 6),
    "Clip(x, zero)": lambda x: x.clamp(0),
    "Relu(x)": functional.relu,
    "LeakyRelu(x)": functional.leaky_relu,
    "PRelu(x, six)": lambda x: functional.prelu(x, x.new_tensor([6])),
    "Elu<alpha=0.5>(x)": lambda x: functional.elu(x, 0.5),
    "Selu(x)": functional.selu,
    "Celu<alpha=0.5>(x)": lambda x: functional.celu(x, 0.5),
    "ThresholdedRelu(x)": lambda x: functional.threshold(x, 1, 0),
    "HardSigmoid<alpha=0.16666667>(x)": functional.hardsigmoid,
    "HardSwish(x)": functional.hardswish,
    "Shrink<lambd=1.0, bias=1.0>(x)": lambda x: functional.softshrink(x, 1),
    "Softplus(x)": functional.softplus,
    "Softsign(x)": functional.softsign,
    "Mish(x)": functional.mish,
    "Gelu(x)": functional.gelu,
    'Gelu<approximate="tanh">(x)': lambda x: functional.gelu(x, approximate="tanh"),
    "Abs(x)": torch.abs,
    "ReduceL1(x, rows)": lambda x: x.norm(1, 1),
    "ReduceL2(x, rows)": lambda x: x.norm(2, 1),
    "ReduceMax(x, rows)": lambda x: x.amax(1),
    "ReduceProd(x, rows)": lambda x: x.prod(1),
    "ReduceLogSumExp(x, rows)": lambda x: x.logsumexp(1),
    "LpNormalization(x)": lambda x: functional.normalize(x) * x.any(1, keepdim=True),
    "LpNormalization<p=1>(x)": lambda x: functional.normalize(x, 1) * x.any(1, keepdim=True),
}


# They are tried where all of them are finite.
SMOOTH = {
    **{name: getattr(torch, name.lower()) for name in ("Tan", "Sinh", "Cosh", "Expm1", "Log1p")},
    **{f"A{name}": getattr(torch, f"a{name}") for name in ("sin", "cos", "tan")},
    **{f"A{name}": getattr(torch, f"a{name}") for name in ("sinh", "cosh", "tanh")},
}


def gradient(ks, model, x):
    p = Program()
    given = p.input("x", x.dtype, x.shape)
    out = p.run_model(ks.load(model.SerializeToString()), {"x": given}).y
    p.output(grad=p.gradients(p.reduce_sum(out), [given])[0])
    return ks.run(p, {"x": x}).grad


@pytest.mark.parametrize("node", CASES)
@pytest.mark.parametrize("before", ["Identity(x)", "Add(x, zero)"])
def test_gradient_at_kinks_and_for_large_inputs(ks, node, before):
    constants = {"zero": np.float32(0), "six": np.float32(6), "rows": [1]}
    body = f"z = {before} y = {node.replace('(x', '(z')}"
    model = parse(f"(float[4, 4] x) => (float[] y) {{ {body} }}", 22, **constants)
    x = torch.tensor(X, requires_grad=True)
    CASES[node](x).sum().backward()
    assert_allclose(gradient(ks, model, X.astype("float32")), x.grad, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("node", ["Elu<alpha=0.5>(x)", "Mish(x)", "ReduceL2(x, rows)"])
def test_a_float64_model_has_float64_gradients(ks, node):
    model = parse(f"(double[4, 4] x) => (double[] y) {{ y = {node} }}", 22, rows=[1])
    x = torch.tensor(X, requires_grad=True)
    CASES[node](x).sum().backward()
    assert_allclose(gradient(ks, model, X), x.grad, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize(("kind", "rtol"), [("float", 1e-6), ("double", 1e-12)])
def test_gradient_of_a_function_of_the_c_library(ks, name, kind, rtol):
    model = parse(f"({kind}[n] x) => ({kind}[] y) {{ y = {name}(x) }}", 29)
    given = np.array([-0.999, -0.3, 0, 1e-4, 0.999], kind[0]) + 2 * (name == "Acosh")
    x = torch.tensor(given, dtype=torch.float64, requires_grad=True)
    SMOOTH[name](x).sum().backward()
    assert_allclose(gradient(ks, model, given), x.grad, rtol=rtol)


@pytest.mark.parametrize(("node", "name"), [("DFT(x)", "fft"), ("GridSample(x, x)", "grid_sample")])
def test_an_operator_without_a_gradient_is_refused_by_name(ks, node, name):
    model = parse(f"(float[1, 2, 2, 2] x) => (float[] y) {{ y = {node} }}", 22)
    with pytest.raises(InvalidRequest, match=f"{name} has no gradient"):
        gradient(ks, model, np.ones((1, 2, 2, 2), "float32"))


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")  # about a size of 1
@pytest.mark.parametrize("corners", [0, 1])
def test_gradient_of_an_affine_grid_with_one_row(ks, corners):
    body = f"grid = AffineGrid<align_corners={corners}>(x, size) y = Mul(grid, grid)"
    model = parse(f"(float[2, 2, 3] x) => (float[] y) {{ {body} }}", 22, size=[2, 1, 1, 4])
    x = torch.arange(1.0, 13.0).reshape(2, 2, 3).requires_grad_()
    functional.affine_grid(x, [2, 1, 1, 4], bool(corners)).square().sum().backward()
    assert_allclose(gradient(ks, model, x.detach().numpy()), x.grad, rtol=1e-5)

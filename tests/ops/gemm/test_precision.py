"""Models that are loaded as int8 or bfloat16, on each CPU's code path."""

from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cpus import CAPS
from harness import MSGPACK, serve
from onnx_models import parse, reference
from ops.checks import REFERENCE_KERNEL, assert_close

ROUNDED = ["bfloat16", "int8"]
# Of normal factors, as a share of the result. Without VNNI, int8 weights have a bit less.
NOISE = {"float32": 1e-5, "bfloat16": 0.004, "int8": 0.02}


@pytest.fixture(scope="module")
def servers(everywhere):
    """Our AVX-512 loops multiply, unless the CPU has AMX or they are turned off."""
    others = {
        "skylake": ("oneDNN", {"KERNELSERVE_ISA": "avx2"}),
        "cooper lake": ("no AMX", CAPS["cooper lake"].env),
    }
    with ExitStack() as stack:
        yield everywhere.servers | {
            path: stack.enter_context(serve(env=env))
            for needed, (path, env) in others.items()
            if CAPS[needed].is_available
        }


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def loaded(servers, model, precision):
    """For each CPU, a function that runs the model, and the precision of its one layer."""
    for path, server in servers.items():
        headers = {"Content-Type": "application/octet-stream", "Accept": MSGPACK}
        held = server.request(
            "POST", f"/v1/models?precision={precision}", model.SerializeToString(), headers
        ).body
        (chosen,) = held["layers"]
        info = server.request("GET", "/v1/info").body
        can = info["native_bfloat16"] if precision == "bfloat16" else path != "baseline"
        assert chosen == (precision if can else "float32"), path

        def run(server=server, name=held["name"], **inputs):
            reply = server.request("POST", f"/v1/models/{name}", {"inputs": inputs}).body
            assert not any(REFERENCE_KERNEL.search(each["impl"]) for each in reply["kernels"])
            return reply["outputs"]["y"]

        yield run, chosen


def assert_rounded(got, want, precision):
    """The error must be there too, which shows that the layer did round."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = got.astype("float64"), want.astype("float64")
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    assert error < NOISE[precision]
    assert precision == "float32" or error > NOISE[precision] / 20


def product(w):
    return parse(f"(float[n, {len(w)}] x) => (float[n, m] y) {{ y = MatMul(x, w) }}", w=w)


@pytest.mark.parametrize("precision", ROUNDED)
@pytest.mark.parametrize(("depth", "columns"), [(128, 64), (131, 79), (70, 129), (385, 200)])
def test_a_product_is_close_for_any_number_of_rows(servers, precision, depth, columns):
    w = normal(depth, columns)
    for run, chosen in loaded(servers, product(w), precision):
        for rows in 1, 7, 33, 163:
            x = normal(rows, depth)
            assert_rounded(run(x=x), x @ w, chosen)
        assert run(x=normal(0, depth)).shape == (0, columns)


def test_bfloat16_rounds_the_factors_and_nothing_else(servers):
    x, w = normal(35, 131), normal(131, 70)
    for run, chosen in loaded(servers, product(w), "bfloat16"):
        dtype = ml_dtypes.bfloat16 if chosen == "bfloat16" else "float32"
        assert_close(
            run(x=x), x.astype(dtype).astype("float64") @ w.astype(dtype).astype("float64")
        )


def test_each_row_and_each_column_has_its_own_scale(servers):
    rows, columns = np.logspace(-15, 15, 160)[:, None], np.logspace(-15, 15, 160)
    x, w = normal(160, 96), normal(96, 160)
    for run, chosen in loaded(servers, product((w * columns).astype("float32")), "int8"):
        y = (run(x=(x * rows).astype("float32")) / rows / columns).astype("float32")
        error = np.abs(y - x @ w)
        assert error.max() < 7 * NOISE[chosen] * (x @ w).std()


@pytest.mark.parametrize("precision", ROUNDED)
def test_no_row_affects_another(servers, precision):
    x, w = normal(21, 131), normal(131, 80)
    spoilt = x.copy()
    spoilt[1, 0], spoilt[3, -1], spoilt[5, 9], spoilt[7] = np.nan, -np.inf, 1e30, 0
    for run, chosen in loaded(servers, product(w), precision):
        y = run(x=spoilt)
        assert_array_equal(y[::2], run(x=x)[::2])
        assert np.isnan(y[1]).all() and not np.isfinite(y[3]).any() and not y[7].any()
        if chosen == "int8":
            assert_array_equal(y[4:5], run(x=x[4:5]))


def test_a_weight_that_is_not_finite_spoils_only_its_column(servers):
    x, w = normal(5, 64), normal(64, 128)
    w[3, 0], w[63, 1], w[:, 2] = np.nan, np.inf, 0
    for run, chosen in loaded(servers, product(w), "int8"):
        y = run(x=x)
        assert not np.isfinite(y[:, :2]).any() and not y[:, 2].any()
        assert_rounded(y[:, 3:], x @ w[:, 3:], chosen)


def test_the_largest_factors_do_not_saturate(servers):
    signs = np.where(normal(4096, 64) > 0, 1, -1).astype("float32")
    signs[:, 0], signs[:, 1], signs[:, 2] = 1, -1, np.arange(4096) % 8 == 0
    x = np.array([[1], [-1], [3e34]], "float32").repeat(4096, 1)
    for run, _ in loaded(servers, product(signs), "int8"):
        y = run(x=x) / x[:, :1]
        assert_close(y, signs.sum(0)[None].repeat(3, 0), noise=1e-4, term_size=100)


LAYERS = {
    "lstm": (
        "y = LSTM<hidden_size = 67>(x, w, v)",
        (9, 3, 70),
        {"w": (1, 268, 70), "v": (1, 268, 67)},
    ),
    **{
        f"gru {late}": (
            f"y = GRU<hidden_size = 67, linear_before_reset = {late}>(x, w, v)",
            (9, 7, 70),
            {"w": (1, 201, 70), "v": (1, 201, 67)},
        )
        for late in (0, 1)
    },
    "fused": (
        "p = Gemm<transB = 1>(x, w, b) a = Relu(p) y = Add(a, x)",
        (37, 96),
        {"w": (96, 96), "b": (96,)},
    ),
    "transposed x": ("y = Gemm<transA = 1>(x, w)", (72, 19), {"w": (72, 128)}),
    "a batch of weights": ("y = MatMul(x, w)", (3, 5, 64), {"w": (3, 64, 144)}),
    "pointwise": ("y = Conv(x, w, b)", (2, 70, 9, 11), {"w": (130, 70, 1, 1), "b": (130,)}),
    "padded": (
        "y = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, w)",
        (1, 33, 23, 14),
        {"w": (64, 33, 3, 3)},
    ),
    "grouped": ("y = Conv<group = 2, dilations = [2]>(x, w)", (2, 64, 50), {"w": (192, 32, 3)}),
    "transposed": (
        "y = ConvTranspose<strides = [2, 2]>(x, w)",
        (1, 64, 5, 6),
        {"w": (64, 32, 2, 2)},
    ),
}


@pytest.mark.parametrize("precision", ROUNDED)
@pytest.mark.parametrize("layer", LAYERS)
def test_each_kind_of_layer_is_close(servers, layer, precision):
    nodes, shape, shapes = LAYERS[layer]
    weights = {name: normal(*each, seed=ord(name)) / 10 for name, each in shapes.items()}
    model = parse(f"(float{list(shape)} x) => (float[] y) {{ {nodes} }}", **weights)
    x = normal(*shape)
    want = reference(model, {"x": x})["y"]
    for run, chosen in loaded(servers, model, precision):
        assert_rounded(run(x=x), want, chosen)


def test_a_float16_model_keeps_its_dtypes(servers):
    x, w = normal(9, 64).astype("float16"), normal(64, 128).astype("float16")
    model = parse("(float16[n, 64] x) => (float16[n, 128] y) { y = MatMul(x, w) }", w=w)
    want = (x.astype("float32") @ w.astype("float32")).astype("float16")
    for run, chosen in loaded(servers, model, "int8"):
        if chosen == "int8":
            assert_rounded(run(x=x), want, chosen)

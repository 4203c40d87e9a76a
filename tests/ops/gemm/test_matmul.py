"""mul and matmul in floating point."""

import numpy as np
import pytest
from hypothesis import strategies as st

from harness import serve
from kernelserve import _native
from ops.checks import Operators
from ops.strategies import (
    activations,
    broadcastable_to,
    examples,
    matmul_shapes,
    mostly,
    mul_shapes,
    number_dtypes,
    out_dtypes,
    some_of,
)
from ops.values import ACTIVATIONS, Normal
from runtime.support import constant

DTYPES = ["float32", "bfloat16"]

# M, K, N around tiles of 16 and 128 rows and of 64 and 96 columns, and with long inner sizes.
TILED = [
    (1, 300, 1000),
    (15, 33, 63),
    (16, 64, 64),
    (17, 65, 65),
    (31, 1, 95),
    (33, 2, 96),
    (127, 31, 97),
    (128, 32, 193),
    (129, 129, 191),
    (300, 257, 200),
    (1100, 40, 1),
    (7, 5001, 70),
    (1, 70001, 1),
    (2100, 3, 5),
]


@examples(150)
def test_matmul_matches_numpy(ops, data):
    x_shape, y_shape, shape, attrs = data.draw(matmul_shapes())
    dtype = data.draw(number_dtypes)
    dtypes = mostly(dtype, number_dtypes)
    inputs = {"x": Normal(x_shape, dtype), "y": Normal(y_shape, data.draw(dtypes), spread=0.2)}
    for name in data.draw(some_of(["bias", "residual"])):
        usual = shape[-1:] if name == "bias" else shape
        inputs[name] = Normal(
            data.draw(st.just(usual) | broadcastable_to(shape)), data.draw(dtypes)
        )
    attrs |= {"activation": data.draw(activations), "out_dtype": data.draw(out_dtypes)}
    ops.check("matmul", inputs, attrs, resident=data.draw(some_of(list(inputs))))


@examples(60)
def test_mul_matches_numpy(ops, data):
    x_shape, y_shape, attrs = data.draw(mul_shapes())
    dtype = data.draw(number_dtypes)
    y = Normal(y_shape, data.draw(mostly(dtype, number_dtypes)), spread=0.1)
    attrs["out_dtype"] = data.draw(out_dtypes)
    resident = data.draw(some_of(["x", "y"]))
    ops.check("mul", {"x": Normal(x_shape, dtype), "y": y}, attrs, resident=resident)


def test_operands_may_be_bare_lists_and_numbers(ops):
    ops.check("matmul", {"x": [[1, 2], [3, 4]], "y": [0.5, -1], "bias": 2, "residual": [1, 0]})
    halves = {"x": Normal((3, 2), "bfloat16"), "y": Normal((2, 2), "bfloat16")}
    ops.check("matmul", {**halves, "bias": [0.1, 0.2], "residual": 0.5})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("m", "k", "n"), TILED)
def test_product_is_right_across_tiles(everywhere, m, k, n, dtype):
    plain = {"x": Normal((m, k), dtype), "y": Normal((k, n), dtype, spread=k**-0.5)}
    fused = {**plain, "bias": Normal((n,)), "residual": Normal((m, n), dtype)}
    turned = {"x": Normal((k, m), dtype), "y": Normal((n, k), dtype, spread=k**-0.5)}
    both = {"transpose_x": True, "transpose_y": True}
    everywhere.check("mul", plain, calls=1)
    everywhere.check("matmul", fused, {"activation": "swish"}, resident=["y"], calls=1)
    everywhere.check("matmul", turned, both, resident=["y"] * (m % 2), calls=1)


@pytest.mark.parametrize("n", [16, 31, 48, 64, 88, 200])
def test_few_rows_are_right_in_every_block_of_registers(everywhere, n):
    for m in (*range(1, 19), 35, 144):
        inputs = {"x": Normal((m, 37)), "y": Normal((37, n), spread=0.2)}
        everywhere.check("matmul", inputs, resident=["y"], calls=1)


def test_the_report_names_each_kernel_that_took_rows_once(server):
    y = constant(server, np.ones((64, 64), np.float32))

    def impl(rows):
        inputs = {"x": np.ones((rows, 64), np.float32), "y": y}
        return server.call("matmul", inputs)["kernels"][0]["impl"]

    assert impl(1) == impl(16) == "kernelserve:float32_gemm"
    if _native.info()["loops"] == "avx512":
        assert impl(32) == impl(33) == "kernelserve:float32_gemm"
    else:
        assert "kernelserve" not in impl(32)
        assert impl(33) == f"{impl(32)}+kernelserve:float32_gemm"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("x", "y", "addend"),
    [
        ((2, 6, 37, 32), (2, 6, 32, 37), (2, 1, 1, 37)),
        ((3, 1, 130, 9), (2, 9, 100), (130, 1)),
        ((5, 27, 40), (40, 100), (27, 100)),
        ((20, 17), (7, 17, 70), (7, 20, 70)),
        ((500, 2, 3), (500, 3, 2), ()),
    ],
    ids=str,
)
def test_batches_broadcast_with_any_bias_and_residual(everywhere, x, y, addend, dtype):
    inputs = {"x": Normal(x, dtype), "y": Normal(y, dtype, spread=0.2)}
    inputs |= {"bias": Normal(addend), "residual": Normal(addend, dtype)}
    everywhere.check("matmul", inputs, {"activation": "tanh"}, calls=1)
    everywhere.check("matmul", inputs, resident=["y"], calls=1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_comes_after_the_bias_and_before_the_residual(everywhere, activation):
    inputs = {"x": Normal((19, 20)), "y": Normal((20, 101))}
    inputs |= {"bias": Normal((101,)), "residual": Normal((19, 101))}
    everywhere.check("matmul", inputs, {"activation": activation}, calls=1)


@examples(25)
def test_any_product_of_several_tiles_matches_numpy(ops, data):
    m, k, n = (data.draw(st.integers(1, 330)) for _ in range(3))
    dtype = data.draw(st.sampled_from([*DTYPES, "float16", "int8"]))
    attrs = {name: data.draw(st.booleans()) for name in ("transpose_x", "transpose_y")}
    x = Normal((k, m) if attrs["transpose_x"] else (m, k), dtype)
    y = Normal((n, k) if attrs["transpose_y"] else (k, n), dtype, spread=k**-0.5)
    ops.check("matmul", {"x": x, "y": y}, attrs, resident=data.draw(some_of(["y"])), calls=1)


@pytest.mark.parametrize("dtype", [*DTYPES, "int8"])
def test_many_tiny_and_very_tall_matrices_are_right_when_transposed(everywhere, dtype):
    for batch, m in (700, 4), (1, 3001):
        inputs = {"x": Normal((batch, 3, m), dtype), "y": Normal((batch, 5, 3), dtype)}
        inputs["residual"] = Normal((batch, m, 5), dtype)
        everywhere.check("matmul", inputs, {"transpose_x": True, "transpose_y": True}, calls=1)


@pytest.mark.parametrize("depth", [65537, 9 * 8192])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_very_long_inner_dimension_is_summed_in_parts(everywhere, depth, transposed):
    x = Normal((2, depth, 3) if transposed else (2, 3, depth))
    y = Normal((5, depth) if transposed else (depth, 5), spread=depth**-0.5)
    inputs = {"x": x, "y": y, "bias": Normal((5,)), "residual": Normal((2, 3, 5))}
    attrs = {"transpose_x": transposed, "transpose_y": transposed, "activation": "tanh"}
    everywhere.check("matmul", inputs, attrs, calls=1)


def test_the_environment_cannot_lower_float32():
    """It would show on a CPU with AMX or bfloat16, whose 8 bits cannot hold these numbers."""
    x, weight = np.full((2, 64, 16, 16), 1025, "float32"), np.eye(64, dtype="float32")
    with serve(env={"ONEDNN_DEFAULT_FPMATH_MODE": "BF16"}) as server:
        ops, rows = Operators({"default": server}), x.reshape(-1, 64)
        ops.gives("matmul", {"x": rows, "y": weight}, out=rows)
        ops.gives("conv", {"x": x, "weight": weight[:, :, None, None]}, out=x)


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_share_the_rows_of_panels_that_are_left_over(threads):
    with serve("--threads", threads) as server:
        ops = Operators({"default": server})
        for rows, panels in [(128, 1), (128, 5), (53, 7), (159, 2), (305, 3)]:
            columns = 64 * panels - 3
            inputs = {
                "x": Normal((rows, 300), "float32"),
                "y": Normal((300, columns), "float32", spread=0.2),
                "bias": Normal((columns,), "float32"),
                "residual": Normal((rows, columns), "float32"),
            }
            ops.check("matmul", inputs, {"activation": "relu"}, resident=["y"])

"""Zero points that are tensors, as a quantised model has them."""

import numpy as np
import pytest

from ops import graphs
from ops.checks import assert_close, assert_identical
from ops.plans import whole_range
from ops.values import BYTES


@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("y_dtype", BYTES)
@pytest.mark.parametrize("x_dtype", BYTES)
def test_any_two_bytes_multiply_exactly(x_dtype, y_dtype, transpose_y):
    x, y = whole_range((2, 5, 3001), x_dtype), whole_range((3001, 33), y_dtype, 1)
    x_zero, y_zero = whole_range((), x_dtype, 2), whole_range((33,), y_dtype, 3)
    want = (x.astype("int32") - x_zero) @ (y.astype("int32") - y_zero)
    inputs = {"x": x, "y": y.T.copy() if transpose_y else y}
    attrs = {"x_zero_point": x_zero, "y_zero_point": y_zero, "transpose_y": transpose_y}
    got, _ = graphs.run("matmul", inputs, attrs | {"out_dtype": "int32"})
    assert_identical(got["out"], want)

    y_scale = np.linspace(1, 2, 33, dtype="float32")
    for factor in x, x.astype("float32"):
        got, _ = graphs.run("matmul", inputs | {"x": factor}, attrs | {"y_scale": y_scale})
        assert_close(got["out"], want * y_scale.astype("float64"))


def test_an_unsigned_y_may_be_deeper_than_the_integer_kernels_go(ops):
    x = np.ones(70_000, "uint8")
    ops.gives("matmul", {"x": x, "y": x}, out=np.float32(70_000))


def test_each_column_may_have_its_own_zero_point():
    scale, zero_point = np.float32([0.5, 2, 4]), np.int8([-3, 0, 7])
    x, q = np.float32([[1, 4, -8], [0, 0, 999]]), np.int8([[-1, 2, 5], [-3, 0, 127]])
    attrs = {"out_scale": scale, "out_zero_point": zero_point, "out_dtype": "int8"}
    assert_identical(graphs.run("quantize", {"x": x}, attrs)[0]["out"], q)
    got, _ = graphs.run("dequantize", {"x": q}, {"x_scale": scale, "x_zero_point": zero_point})
    assert_identical(got["out"], np.float32([[1, 4, -8], [0, 0, 480]]))


def test_a_zero_point_that_is_an_integer_tensor_counts_in_a_sum():
    attrs = {"x_zero_point": np.uint8(3), "out_dtype": "int32"}
    got, _ = graphs.run("add", {"x": np.uint8([5]), "y": np.uint8([1])}, attrs)
    assert_identical(got["out"], np.int32([3]))

"""Maxima, minima and their places, and the products and running sums that only models use."""

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

from ops.refusals import refusal
from ops.strategies import axis_of, examples, shapes, some_of
from ops.values import ones, tensor

dtypes = st.sampled_from(["float32", "float16", "int8", "int32", "int64", "bool"])


@pytest.mark.parametrize("kind", ["max", "min"])
@examples(30)
def test_extremes_are_numpys(ops, kind, data):
    x, keepdims = tensor(data.draw(shapes(min_rank=1)), data.draw(dtypes)), data.draw(st.booleans())
    assume(x.size)
    axis = data.draw(st.none() | some_of(list(range(x.ndim))).map(list))
    want = getattr(np, kind)(x, axis if axis is None else tuple(axis), keepdims=keepdims)
    attrs = {"axis": axis, "keepdims": keepdims, "out_dtype": x.dtype.name}
    ops.gives(f"reduce_{kind}", {"x": x}, attrs, out=want)

    axis = data.draw(st.none() | axis_of(x.shape))
    want = getattr(np, f"arg{kind}")(x, axis, keepdims=keepdims)
    ops.gives(f"arg{kind}", {"x": x}, {"axis": axis, "keepdims": keepdims}, out=want)


def test_nan_is_the_extreme_and_ties_go_to_the_first(ops):
    x = np.float32([[1, np.nan, 3, np.nan], [2, 0, 2, 0]])
    ops.gives("reduce_max", {"x": x}, {"axis": 1}, out=np.float32([np.nan, 2]))
    ops.gives("argmax", {"x": x}, {"axis": 1}, out=[1, 0])
    ops.gives("argmin", {"x": x}, {"axis": 1, "last": True}, out=[3, 3])


def test_no_elements_have_an_infinite_extreme_and_no_place(server, ops):
    ops.gives("reduce_min", {"x": ones(0, dtype="int8")}, out=np.float32(np.inf))
    ops.gives("reduce_min", {"x": ones(0, dtype="int32")}, out=np.int32(2**31 - 1))
    ops.gives("argmax", {"x": ones(0, 2)}, {"axis": 1}, out=np.int64([]))
    refusal(server, "argmax", ["[0, 2]", "no elements"], inputs={"x": ones(0, 2)})


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_products_and_running_sums_of_integers_wrap(ops, dtype):
    x, attrs = tensor((3, 9), dtype) | 1, {"axis": 1, "out_dtype": dtype}
    ops.gives("reduce_product", {"x": x}, attrs, out=x.prod(1, dtype))
    ops.gives("cumsum", {"x": x}, attrs, out=x.cumsum(1, dtype))


def test_products_and_running_sums_of_floats(ops):
    inputs = {"x": np.float32([1.5, 2, -4])}
    ops.gives("reduce_product", inputs, out=np.float32(-12))
    ops.gives("cumsum", inputs, {"exclusive": True, "reverse": True}, out=np.float32([-2, -4, 0]))

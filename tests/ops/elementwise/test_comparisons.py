"""The comparisons, where and clip, and the functions that have no gradient."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.checks import assert_close
from ops.plans import integer_edges
from ops.refusals import refusal
from ops.strategies import broadcastable_to, examples, float_dtypes, shapes, some_of
from ops.values import DTYPES, Normal, Uniform, edge_values, ones, tensor

COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]


@pytest.mark.parametrize("op", COMPARISONS)
def test_comparisons_are_numpys(everywhere, op):
    floats = edge_values()[:, None], edge_values("bfloat16")
    for x, y in floats, integer_edges(), (np.int8([-1, 1]), np.uint8([[255], [1]])):
        want = getattr(np, op)(x, y.astype("float32") if y.dtype == "bfloat16" else y)
        everywhere.gives(op, {"x": x, "y": y}, out=want)


def test_a_bare_number_is_compared_as_it_is_written(ops):
    ops.gives("equal", {"x": 2**40 + np.arange(3), "y": 2**40 + 1}, out=[False, True, False])
    ops.gives("less", {"x": np.arange(3), "y": 1.5}, out=[True, True, False])


@examples(40)
def test_where_moves_elements_unchanged(ops, data):
    shape, dtype = data.draw(shapes()), data.draw(st.sampled_from(DTYPES))
    x, y = (tensor(data.draw(broadcastable_to(shape)), dtype, seed) for seed in (1, 2))
    condition = np.asarray(tensor(data.draw(broadcastable_to(shape))) > 0)
    attrs = {"out_dtype": dtype if dtype == "float64" else None}
    ops.gives(
        "where", {"condition": condition, "x": x, "y": y}, attrs, out=np.where(condition, x, y)
    )


def test_where_lets_nothing_through_from_the_other_side(ops):
    inputs = {"condition": [0.5, 0], "x": np.float16([1, np.nan]), "y": -np.inf}
    ops.gives("where", inputs, out=np.float16([1, -np.inf]))


@examples(30)
def test_clip_is_numpys(ops, data):
    shape = data.draw(shapes())
    inputs = {"x": Normal(shape, data.draw(st.just("float32") | st.just("int32")))}
    for name in data.draw(some_of(["min", "max"])):
        inputs[name] = Normal(data.draw(broadcastable_to(shape)))
    ops.check("clip", inputs, reference=lambda x, min=-np.inf, max=np.inf: np.clip(x, min, max))


def test_clip_keeps_nan(everywhere):
    x = edge_values()
    everywhere.gives("clip", {"x": x, "min": -1, "max": 2}, out=x.clip(-1, 2))


def log_softmax(x, axis):
    x = x - x.max(axis, keepdims=True)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


@examples(10)
def test_functions_match_their_definitions(everywhere, data):
    dtype, axis = data.draw(float_dtypes), data.draw(st.integers(-2, 1))
    x = Normal((3, data.draw(st.sampled_from([31, 32, 33]))), dtype, spread=2)
    everywhere.check("abs", {"x": x}, reference=lambda x: abs(x))
    everywhere.check("erf", {"x": x}, reference=lambda x: np.vectorize(math.erf)(x))
    everywhere.check(
        "pow", {"x": Uniform((3, 1), dtype, 0.5, 2), "y": x}, reference=lambda x, y: x**y
    )
    everywhere.check("log_softmax", {"x": x}, {"axis": axis}, reference=log_softmax)


def test_log_softmax_stays_finite_where_the_softmax_is_zero(server):
    out = server.call("log_softmax", {"x": [0, -1000, -np.inf]})["outputs"]["out"]
    assert_close(out, [0, -1000, -np.inf])


def test_integers_that_are_asked_for_are_exact(ops):
    big, attrs = 2**60 + 1, {"out_dtype": "int64"}
    ops.gives("abs", {"x": [-big, big]}, attrs, out=[big, big])
    ops.gives("pow", {"x": [3, -3, 2], "y": [39, 39, 64]}, attrs, out=[3**39, -(3**39), 2**63 - 1])
    ops.gives("clip", {"x": [0, big + 1], "min": big}, attrs, out=[big, big + 1])
    ops.gives("where", {"condition": [1, 0], "x": big, "y": -big}, attrs, out=[big, -big])
    ops.gives("pad", {"x": [1], "value": big}, attrs | {"pad": [1, 0]}, out=[big, 1])


@pytest.mark.parametrize(
    ("op", "others"),
    [("less", ["y"]), ("pow", ["y"]), ("clip", ["max"]), ("where", ["condition", "y"])],
)
def test_shapes_that_clash_are_named(server, op, others):
    inputs = {"x": ones(2, 3), **dict.fromkeys(others, ones(4))}
    refusal(server, op, ["x [2, 3]", f"{others[0]} [4]", "broadcast"], inputs=inputs)

"""Only the rows that are read are computed. Each graph is compared with itself unrewritten."""

import numpy as np
import pytest

from harness import serve
from rewriting import B, Builder, L
from runtime.support import constant, integers, ok, run, step

WIDTH = 16
DIMS = [{"B": 2, "L": 5}, {"B": 1, "L": 3}]
CUTS = {
    "first": lambda g, x: g.gather(x, np.int64(0), axis=1),
    "last": lambda g, x: g.slice(x, starts=(-1,), ends=(1 << 62,), axes=(1,)),
    "some": lambda g, x: g.gather(x, np.int64([2, 0]), axis=1),
    "with columns": lambda g, x: g.slice(x, starts=(1, 4), ends=(3, 9), axes=(1, 2)),
}


@pytest.fixture
def g():
    return Builder()


def dense(g, x):
    return g.matmul(x, g.weight(WIDTH, WIDTH))


def layer(g, x, **how):
    seen = g.attention(dense(g, x), dense(g, x), dense(g, x), heads=2, scale=0.01, **how)
    x = g.layer_norm(g.add(dense(g, seen), x), g.weight(WIDTH))
    return g.add(dense(g, g.gelu(dense(g, x))), x)


def whole_products(g):
    """How many matmuls still have a row for each position."""
    return sum(n.operator.name == "matmul" and L in n.out.shape for n in g.optimized.nodes)


@pytest.mark.parametrize("cut", CUTS)
def test_the_last_layer_computes_only_keys_and_values_whole(g, cut):
    mask = g.input(B, 1, L, L)
    g.check(CUTS[cut](g, layer(g, g.input(B, L, WIDTH), mask=mask)), dims=DIMS)
    assert whole_products(g) <= 2


@pytest.mark.parametrize(("cut", "most"), [("last", 2), ("first", 3), ("some", 3)])
def test_a_causal_query_is_cut_only_if_it_sees_every_key(g, cut, most):
    g.check(CUTS[cut](g, layer(g, g.input(B, L, WIDTH), is_causal=True)), dims=DIMS)
    assert whole_products(g) <= most


def test_a_value_that_is_read_whole_too_is_not_computed_twice(g):
    y = dense(g, g.input(B, L, WIDTH))
    assert g.check(y, CUTS["first"](g, y), dims=DIMS)["matmul"] == 1


@pytest.mark.parametrize(
    "across",
    [
        lambda g, x: g.softmax(x, axis=1),
        lambda g, x: g.subtract(x, g.reduce_mean(x, axis=(1,), keepdims=True)),
        lambda g, x: g.reshape(g.transpose(x, axes=(0, 2, 1)), shape=(B, L, WIDTH)),
        lambda g, x: g.matmul(g.matmul(x, x, transpose_y=True), x),
    ],
)
def test_a_step_across_the_rows_sees_them_all(g, across):
    y = dense(g, across(g, dense(g, g.input(B, L, WIDTH))))
    g.check(CUTS["first"](g, y), dims=DIMS)
    assert whole_products(g) >= 1


def test_a_program_pays_only_for_the_row_that_it_takes():
    x, w = integers(2, 3000, 64), integers(64, 4096, seed=1)
    steps = [
        step("matmul", "h", x="x", y="w"),
        step("relu", "a", x="h"),
        step("slice", "y", {"starts": [0], "ends": [1], "axes": [1]}, x="a"),
    ]
    with serve("--max-request-work", str(10 * w.size * 20)) as strict:
        inputs = {"x": x, "w": constant(strict, w)}
        y = ok(run(strict, inputs, steps, ["y"]))["outputs"]["y"]
        assert run(strict, inputs, steps, ["a"]).body["error"]["code"] == "too_large"
    np.testing.assert_array_equal(y, np.maximum(x[:, :1] @ w, 0))

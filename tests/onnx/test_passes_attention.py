"""Attention in the ways that exporters spell it."""

import itertools

import numpy as np
import pytest

from kernelserve_client import Program
from onnx_models import parse
from rewriting import LOWEST, B, Builder, L, S

HEADS, SIZE = 4, 8
LONG = [{"B": 2, "L": 3, "S": 200}, {"B": 1, "L": 1, "S": 1}]


@pytest.fixture
def g():
    return Builder()


def split(g, x, axes=(0, 2, 1, 3)):
    return g.transpose(g.reshape(x, shape=(*x.shape[:2], x.shape[2] // SIZE, SIZE)), axes=axes)


def merge(g, x):
    return g.reshape(g.transpose(x, axes=(0, 2, 1, 3)), shape=(x.shape[0], x.shape[2], -1))


def operands(g, keys=S, kv_heads=HEADS):
    query = g.input(B, L, HEADS * SIZE)
    return query, g.input(B, keys, kv_heads * SIZE), g.input(B, keys, kv_heads * SIZE)


def scores_of(g, query, key):
    return g.divide(g.matmul(split(g, query), split(g, key, (0, 2, 3, 1))), 3)


def attend(g, scores, value, guarded=False):
    weights = g.softmax(scores)
    if guarded:
        weights = g.where(g.function("is_nan", weights, out_dtype="bool"), 0, weights)
    return merge(g, g.matmul(weights, split(g, value)))


MASKS = {
    "added": lambda g, scores, shown, fill: g.add(scores, g.where(shown, 0, fill)),
    "shown": lambda g, scores, shown, fill: g.where(shown, scores, fill),
    "hidden": lambda g, scores, shown, fill: g.where(g.equal(shown, 0), fill, scores),
}


@pytest.mark.parametrize("masking", MASKS)
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -2])
@pytest.mark.parametrize("guarded", [False, True])
def test_masked_rows_and_nan_give_what_they_did(g, masking, fill, guarded):
    query, key, value = operands(g)
    shown = g.broadcast_to(g.input(B, 1, 1, S, dtype="bool"), shape=(B, HEADS, L, S))
    result = attend(g, MASKS[masking](g, scores_of(g, query, key), shown, fill), value, guarded)
    for operand, row, bad in itertools.product(range(3), (0, -1), (1, np.nan, np.inf)):

        def spoil(*feeds, operand=operand, row=row, bad=bad):
            feeds[3][0, ..., 50:], feeds[3][1:] = False, False
            feeds[operand][:, row, 0] = bad

        counts = g.check(result, spoil=spoil, dims=LONG)
    assert counts["attention"] == 1
    assert not {"transpose", "broadcast_to", "softmax"} & set(counts)


@pytest.mark.parametrize("masking", ["added", "shown"])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
@pytest.mark.parametrize("first", [0, 1])
def test_a_causal_mask_is_not_built(g, masking, fill, first):
    def positions(start, *shape):
        return g.reshape(g.range(np.int64(start), np.int64(1), count=(L,)), shape=shape)

    query, key, value = operands(g, keys=L)
    earlier = g.less_equal(positions(0, 1, L), positions(first, L, 1))
    padding = g.input(B, 1, 1, L, dtype="bool")
    shown = g.function("minimum", earlier, padding, exact=True, out_dtype="bool")
    result = attend(g, MASKS[masking](g, scores_of(g, query, key), shown, fill), value, True)
    for operand in range(4):

        def spoil(*feeds, operand=operand):
            feeds[operand][0, -1, 0] = np.nan

        counts = g.check(result, spoil=spoil, dims=[{"B": 2, "L": 130}])
    assert ("range" not in counts) == (fill == -np.inf and first == 0)


def test_a_scale_that_is_split_over_query_and_key(g):
    query, key, value = operands(g)
    key = g.transpose(g.reshape(split(g, key), shape=(-1, S, SIZE)), axes=(0, 2, 1))
    key = g.reshape(key, shape=(B, HEADS, SIZE, S))
    scores = g.matmul(split(g, g.multiply(query, 0.6)), g.multiply(key, 0.6))
    assert g.check(attend(g, scores, value)) == {"attention": 1}


@pytest.mark.parametrize("masked", [False, True])
def test_heads_that_are_part_of_the_batch(g, masked):
    query, key, value = (
        g.reshape(split(g, each), shape=(B * HEADS, -1, SIZE)) for each in operands(g)
    )
    scores = g.matmul(query, g.transpose(key, axes=(0, 2, 1)))
    if masked:
        scores = g.add(g.reshape(scores, shape=(B, HEADS, L, S)), g.input(B, 1, L, S))
        scores = g.reshape(scores, shape=(B * HEADS, L, S))
    result = g.reshape(g.matmul(g.softmax(scores), value), shape=(B, HEADS, L, SIZE))
    assert g.check(merge(g, result)) == {"attention": 1}


@pytest.mark.parametrize("interleaved", [False, True])
def test_grouped_heads_are_not_repeated(g, interleaved):
    def repeated(x):
        shape = (B, 1, 2, S, SIZE) if interleaved else (B, 2, 1, S, SIZE)
        copies = g.broadcast_to(g.reshape(split(g, x), shape=shape), shape=(B, 2, 2, S, SIZE))
        return g.reshape(copies, shape=(B, HEADS, S, SIZE))

    query, key, value = operands(g, kv_heads=2)
    scores = g.matmul(split(g, query), g.transpose(repeated(key), axes=(0, 1, 3, 2)))
    counts = g.check(merge(g, g.matmul(g.softmax(scores), repeated(value))))
    assert (counts == {"attention": 1}) != interleaved


def test_one_product_for_query_key_and_value(g):
    width = HEADS * SIZE
    joined = g.matmul(g.input(B, L, 6), g.weight(6, 3 * width), g.weight(3 * width))
    query, key, value = (
        g.slice(joined, starts=(at * width,), ends=((at + 1) * width,), axes=(2,))
        for at in range(3)
    )
    assert g.check(attend(g, scores_of(g, query, key), value)) == {"matmul": 3, "attention": 1}


def test_a_mask_may_have_a_larger_batch_than_the_query(g):
    query, key, value = operands(g, keys=L)
    result = attend(g, g.add(scores_of(g, query, key), g.input(S, 1, 1, L)), value)
    dims = [{"B": 1, "L": 4, "S": 3}, {"B": 3, "L": 4, "S": 1}]
    assert "transpose" not in g.check(result, dims=dims)


def test_near_misses(g):
    query, key, value = operands(g, keys=L)
    shown = g.input(B, 1, 1, L, dtype="bool")
    scores = scores_of(g, query, key)
    by_columns = g.matmul(g.softmax(scores, axis=2), split(g, value))
    assert "attention" not in g.check(by_columns)
    assert "attention" not in g.check(attend(g, g.where(shown, scores, g.input(B, 1, L, L)), value))
    assert "attention" not in g.check(attend(g, scores, value), scores)


@pytest.mark.parametrize("fill", [0, -0.5, 3])
def test_scores_may_be_filled_with_any_number(g, fill):
    query, key, value = operands(g, keys=L)
    filled = g.where(g.input(B, 1, 1, L, dtype="bool"), scores_of(g, query, key), fill)
    assert "attention" in g.check(attend(g, filled, value))


@pytest.mark.parametrize("fill", [-2, 0, 1.5])
def test_a_filled_score_has_no_gradient(ks, fill):
    """Asking for the scores keeps the steps apart, which gives the gradient to match."""
    text = """(float[2, 3, 4] x, bool[2, 1, 3] shown) => (float[2, 3, 4] y) {
        keys = Transpose<perm=[0, 2, 1]>(x)  scores = MatMul(x, keys)
        filled = Where(shown, scores, fill)  weights = Softmax(filled)  y = MatMul(weights, x) }"""
    model = ks.load(parse(text, fill=np.float32(fill)).SerializeToString())
    shown = np.array([[[True, False, True]], [[False] * 3]])

    def gradient(*inner):
        program = Program()
        x = program.input("x")
        step = program.run_model(model, {"x": x, "shown": shown})
        (grad,) = program.gradients(program.reduce_sum(program.tanh(step["y"])), [x])
        program.output(grad=grad, **{name: step[name] for name in inner})
        return ks.run(program, {"x": Builder().random((2, 3, 4), "float32")}).grad

    np.testing.assert_allclose(gradient(), gradient("scores"), atol=1e-5)


@pytest.mark.parametrize(("rows", "is_fused"), [((-1, S), True), ((B, -1), False)])
def test_a_softmax_may_have_its_rows_flattened(g, rows, is_fused):
    query, key, value = operands(g)
    scores = scores_of(g, query, key)
    weights = g.reshape(g.softmax(g.reshape(scores, shape=rows)), shape=scores.shape)
    assert ("attention" in g.check(merge(g, g.matmul(weights, split(g, value))))) == is_fused


def rotated(g, x, cos, sin, halves=((SIZE // 2, SIZE), (0, SIZE // 2)), sign=-1):
    second, first = (g.slice(x, starts=(a,), ends=(b,), axes=(-1,)) for a, b in halves)
    turned = g.concat([g.multiply(second, sign), first], axis=-1)
    return g.add(g.multiply(x, cos), g.multiply(turned, sin))


@pytest.mark.parametrize("table", [(B, 1, L, SIZE), (L, SIZE), (SIZE,)])
def test_a_rotary_embedding_is_one_kernel(g, table):
    y = rotated(g, g.input(B, HEADS, L, SIZE), g.input(*table), g.input(*table))
    assert g.check(y) == {"rotary": 1}


@pytest.mark.parametrize(
    "how", [{"sign": -2}, {"halves": ((0, 4), (4, 8))}, {"halves": ((3, 8), (0, 3))}]
)
def test_what_only_looks_like_a_rotary_embedding_is_left(g, how):
    y = rotated(g, g.input(B, L, SIZE), g.input(L, SIZE), g.input(L, SIZE), **how)
    assert "rotary" not in g.check(y)

"""attention, against the softmax spelled out in float64."""

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.checks import assert_close
from ops.refusals import refusal
from ops.strategies import broadcastable_to, examples, float_dtypes, narrow_out_dtypes, sizes
from ops.values import FLOATS, Normal, ones, sample

LOWEST = np.finfo("float32").min


def split_heads(x, heads):
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def attention(query, key, value, mask=None, heads=None, kv_heads=None, **attrs):
    if heads:
        key, value = (split_heads(x, kv_heads or heads) for x in (key, value))
        out = attention(split_heads(query, heads), key, value, mask, **attrs).swapaxes(-2, -3)
        return out.reshape(*out.shape[:-2], heads * out.shape[-1])
    query, key, value = (x.astype("float64") for x in (query, key, value))
    if min(query.ndim, key.ndim) > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.swapaxes(-1, -2) * attrs.get("scale", max(key.shape[-1], 1) ** -0.5)
    if cap := attrs.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    if mask is not None:
        terms = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype("float64")
        scores = np.where(terms == -np.inf, terms, scores + terms)
    if attrs.get("is_causal"):
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - top)
    weights /= weights.sum(-1, keepdims=True)
    if attrs.get("zero_masked_rows", True):
        weights = np.where(top == -np.inf, 0, weights)
    return weights @ value


def check(ops, inputs, **attrs):
    inputs = sample(inputs, np.random.default_rng(0))
    attrs = {name: value for name, value in attrs.items() if value is not None}
    with np.errstate(invalid="ignore"):
        want = attention(**inputs, **attrs)
    dtypes = {inputs[name].dtype.name for name in ("query", "key", "value")}
    natural = dtypes.pop() if dtypes in ({"bfloat16"}, {"float16"}) else "float32"
    for where, got in ops.call("attention", inputs, attrs).items():
        assert got["out"].dtype == attrs.get("out_dtype", natural)
        assert_close(got["out"], want, where=where)
    return want


def operands(queries, keys, size=8, leading=(2,), dtype="float32"):
    shapes = {"query": (queries, size), "key": (keys, size), "value": (keys, size)}
    return {name: Normal((*leading, *shape), dtype) for name, shape in shapes.items()}


@examples(150)
def test_attention_matches_the_softmax(everywhere, data):
    draw = data.draw
    batch = draw(st.sampled_from([(), (1,), (2,), (2, 3), (0,)]))
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    queries, keys = (draw(sizes | st.sampled_from([97, 200])) for _ in range(2))
    size, value_size, dtype, joined = draw(st.tuples(sizes, sizes, float_dtypes, st.booleans()))

    def operand(leading, heads, rows, columns):
        shape = (rows, heads * columns) if joined else (heads, rows, columns)
        return Normal((*leading, *shape), dtype)

    inputs = {
        "query": operand(batch, kv_heads * group, queries, size),
        "key": operand(draw(broadcastable_to(batch)), kv_heads, keys, size),
        "value": operand(draw(broadcastable_to(batch)), kv_heads, keys, value_size),
    }
    if mask := draw(st.sampled_from([None, "bool", "bool", *FLOATS])):
        scores = (*batch, kv_heads * group, queries, keys)
        inputs["mask"] = Normal(draw(broadcastable_to(scores)), mask)
    check(
        everywhere,
        inputs,
        **({"heads": kv_heads * group, "kv_heads": kv_heads} if joined else {}),
        scale=draw(st.sampled_from([None, 0.25, -0.1, 0])),
        softcap=draw(st.sampled_from([None, None, 1.5])),
        is_causal=draw(st.booleans()),
        zero_masked_rows=draw(st.booleans()),
        out_dtype=draw(narrow_out_dtypes),
    )


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (95, 96), (193, 97), (401, 401)])
def test_attention_is_right_across_tiles_and_tasks(everywhere, queries, keys, dtype, is_causal):
    check(everywhere, operands(queries, keys, 3 * 64, (), dtype), heads=3, is_causal=is_causal)
    inputs = operands(queries, keys, 32, (), dtype) | {"mask": Normal((queries, keys))}
    check(everywhere, inputs, is_causal=is_causal)


@pytest.mark.parametrize(("mask", "want"), [([True, False], 2), ([0, 0], 3), ([0, -1e9], 2)])
def test_a_bare_mask_is_bool_only_if_it_is_written_so(ops, mask, want):
    inputs = {"query": [[0]], "key": [[0], [0]], "value": [[2], [4]], "mask": mask}
    ops.gives("attention", inputs, out=np.float32([[want]]))


def test_one_query_head_serves_many_key_heads(ops):
    check(ops, operands(5, 7, leading=(2, 3)) | {"query": Normal((5, 8), "float16")})


@pytest.mark.parametrize("hidden", [False, -np.inf, LOWEST, -10_000])
@pytest.mark.parametrize("pattern", ["causal", "left padding", "right padding", "window"])
def test_masks_that_hide_whole_tiles_give_what_the_softmax_does(everywhere, pattern, hidden):
    query, key = np.ogrid[:300, :300]
    seen = {
        "causal": key <= query,
        "left padding": key >= 200,
        "right padding": key < 50,
        "window": abs(key - query) < 20,
    }[pattern]
    mask = seen if hidden is False else np.where(seen, 0, hidden).astype("float32")
    check(everywhere, operands(300, 300) | {"mask": mask})


@pytest.mark.parametrize("rows", [slice(None), slice(70, 71), slice(0, 130)])
def test_a_row_of_the_lowest_float_weighs_every_key_evenly(everywhere, rows):
    inputs = sample(operands(200, 250, leading=()), np.random.default_rng(0))
    inputs["mask"] = np.triu(np.full((200, 250), LOWEST), 1)
    inputs["mask"][rows] = LOWEST
    assert np.allclose(check(everywhere, inputs)[rows], inputs["value"].mean(0, "float64"))


@pytest.mark.parametrize(("zeros", "result"), [(None, 0), (False, np.nan)])
@pytest.mark.parametrize("rows", [slice(None), slice(3, 4)])
def test_a_query_that_sees_no_key_gives_zeros_or_nan(everywhere, rows, zeros, result):
    seen = np.ones((20, 130), bool)
    seen[rows] = False
    for mask in seen, np.where(seen, 0, -np.inf).astype("float32"):
        out = check(everywhere, operands(20, 130) | {"mask": mask}, zero_masked_rows=zeros)
        np.testing.assert_equal(out[:, rows], result)


@pytest.mark.parametrize("spoiled", ["query", "key", "mask"])
def test_nan_reaches_only_the_queries_that_see_it(everywhere, spoiled):
    inputs = sample(operands(130, 130, leading=()), np.random.default_rng(0))
    inputs["mask"] = np.triu(np.full((130, 130), -np.inf, "float32"), 1)
    inputs[spoiled][100, 3] = np.nan
    spoiled_rows = np.isnan(check(everywhere, inputs)).any(-1).sum()
    assert spoiled_rows == (30 if spoiled == "key" else 1)
    check(everywhere, inputs | {"mask": inputs["mask"][-1]}, is_causal=True)


@pytest.mark.parametrize("keys", [1, 15, 16, 17, 300])
@pytest.mark.parametrize(("queries", "group", "size"), [(1, 1, 64), (1, 3, 16), (2, 9, 80)])
def test_few_queries_share_the_keys_of_their_group(everywhere, queries, group, size, keys):
    inputs = operands(queries, keys, size, (2, 2)) | {
        "query": Normal((2, 2 * group, queries, size))
    }
    check(everywhere, inputs, softcap=2 if keys == 17 else None)
    check(everywhere, inputs | {"mask": Normal((2, 1, queries, keys), "bool")})


@pytest.mark.parametrize("spoiled", ["query", "key", "value"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_query_meets_nan_and_infinity_as_many_do(everywhere, spoiled, bad):
    inputs = sample(operands(1, 40, 16), np.random.default_rng(0))
    inputs[spoiled][0, -1, 3] = bad
    check(everywhere, inputs)
    if spoiled == "key":
        assert np.isfinite(check(everywhere, inputs | {"mask": np.arange(40) < 39})).all()


def test_scores_far_apart_neither_overflow_nor_lose_the_small_weights(everywhere):
    key = np.linspace(920, 1000, 321, dtype="float32")[:, None]
    inputs = {"query": np.float32([[1], [-1]]), "key": key, "value": np.eye(321, dtype="float32")}
    for got in everywhere.call("attention", inputs).values():
        np.testing.assert_allclose(got["out"], attention(**inputs), rtol=3e-6)


@pytest.mark.parametrize("size", [2, 16])
def test_a_long_row_of_keys_does_not_drift(everywhere, size):
    check(everywhere, operands(2, 200_000, size, ()) | {"value": Normal((200_000, size), mean=5)})


def test_scores_too_large_for_memory_are_never_held(server):
    spec = {"dtype": "float32", "shape": [40_000, 1]}  # 6.4 GB of scores
    plan = {"op": "attention", "inputs": dict.fromkeys(["query", "key", "value"], spec)}
    reply = server.request("POST", "/v1/warmup", {"plans": [plan]})
    assert reply.status == 200, reply.body


@pytest.mark.parametrize(
    ("inputs", "attrs", "words"),
    [
        ({"query": ones(8)}, {}, ["query", "[8]"]),
        ({"key": ones(4, 5, 6)}, {}, ["[4, 3, 8]", "[4, 5, 6]", "8 and 6"]),
        ({"value": ones(4, 6, 8)}, {}, ["[4, 5, 8]", "[4, 6, 8]", "length"]),
        ({"key": ones(3, 5, 8), "value": ones(3, 5, 8)}, {}, ["[3, 5, 8]", "multiple"]),
        ({"value": ones(2, 5, 8)}, {}, ["[2, 5, 8]", "broadcast"]),
        ({"mask": ones(5, 3)}, {}, ["mask", "[4, 3, 5]", "[5, 3]"]),
        ({"mask": ones(2, 4, 3, 5)}, {}, ["mask", "[4, 3, 5]"]),
        ({"mask": ones(5, dtype="int64")}, {}, ["mask", "int64", "bool"]),
        ({}, {"heads": 3}, ["query", "3 heads"]),
        ({}, {"heads": 0}, ["heads", "0"]),
        ({}, {"kv_heads": 2}, ["kv_heads needs heads"]),
        ({}, {"heads": 4, "kv_heads": 8}, ["multiple", "4 and 8"]),
        ({}, {"softcap": -1}, ["softcap", "-1"]),
    ],
)
def test_a_mistake_is_named(server, inputs, attrs, words):
    right = {"query": ones(4, 3, 8), "key": ones(4, 5, 8), "value": ones(4, 5, 8)}
    refusal(server, "attention", words, inputs=right | inputs, attrs=attrs)

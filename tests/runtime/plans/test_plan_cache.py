import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness import serve, wait_until
from runtime.support import (
    cache,
    constant,
    integers,
    ok,
    out,
    post,
    refused,
    run,
    sparse,
    spec,
    step,
    warmth,
)


def add(server, size):
    x = integers(size, seed=size)
    body = server.call("add", {"x": x, "y": x})
    assert_array_equal(body["outputs"]["out"], 2 * x)
    return warmth(body)


def warm(server, *plans):
    return server.request("POST", "/v1/warmup", {"plans": plans})


def test_the_second_call_is_a_hit_and_the_counters_agree(cold):
    before = cache(cold)
    assert (before["entries"], before["bytes"], before["max_entries"]) == (0, 0, 2048)
    assert [add(cold, size) for size in (5, 5, 6, 5)] == ["miss", "hit", "miss", "hit"]
    after = cache(cold)
    assert (after["hits"] - before["hits"], after["misses"] - before["misses"]) == (2, 2)
    assert after["entries"] == 2
    assert after["bytes"] > 0


def test_a_plan_remembers_no_data(cold):
    for seed, rows in enumerate([3, 2, 4, 3, 2, 4]):
        x, y, bias = integers(rows, 9, seed=seed), integers(9, 5, seed=seed), integers(5, seed=seed)
        body = cold.call("matmul", {"x": x, "y": y, "bias": bias})
        assert_array_equal(body["outputs"]["out"], x @ y + bias)
        assert warmth(body) == ("miss" if seed < 3 else "hit")


def test_dtypes_and_structural_attributes_each_get_their_own_plan(cold):
    x, y = integers(4, 4), integers(4, 4, seed=1)
    variants = [
        (x, {}, x @ y),
        (x, {"transpose_x": True}, x.T @ y),
        (x, {"transpose_y": True}, x @ y.T),
        (x, {"activation": "relu"}, np.maximum(x @ y, 0)),
        (x, {"out_dtype": "float16"}, (x @ y).astype(np.float16)),
        (x.astype(np.int32), {}, x @ y),
    ]
    for expected_warmth in ("miss", "hit"):
        for first, attrs, expected in variants:
            body = cold.call("matmul", {"x": first, "y": y}, attrs)
            assert_array_equal(body["outputs"]["out"], expected, strict=True)
            assert warmth(body) == expected_warmth


def test_other_outputs_are_not_served_from_the_same_plan(cold):
    for outputs in (["out"], ["mean"], ["out", "variance"], ["out"]):
        body = cold.call("layer_norm", {"x": integers(2, 8)}, outputs=outputs)
        assert list(body["outputs"]) == outputs


@pytest.mark.parametrize(
    ("op", "good", "bad"),
    [
        ("softmax", {"axis": 1}, {"axis": True}),
        ("softmax", {"axis": 1}, {"axis": 1.5}),
        ("layer_norm", {"epsilon": 0.1}, {"epsilon": "0.1"}),
        ("layer_norm", {"epsilon": 0.1}, {"epsilon": [0.1]}),
        ("transpose", {"axes": [1, 0]}, {"axes": [True, False]}),
    ],
)
def test_a_warm_plan_does_not_excuse_a_bad_attribute(cold, op, good, bad):
    inputs = {"x": integers(2, 3)}
    refused(post(cold, op, inputs, bad), 422)
    ok(post(cold, op, inputs, good))
    refused(post(cold, op, inputs, bad), 422)


X, Y = integers(6, 4), integers(6, 4, seed=1)
Q = integers(6, 4, dtype=np.int8)
RUN_TIME_VALUES = {
    "alpha": lambda n: ("axpy", {"x": X, "y": Y}, {"alpha": n}, n * X + Y),
    "learning_rate": lambda n: ("sgd", {"param": X, "grad": Y}, {"learning_rate": n}, X - n * Y),
    "bare number": lambda n: ("multiply", {"x": X, "y": n + 0.5}, {}, X * (n + 0.5)),
    "scale": lambda n: ("dequantize", {"x": Q}, {"x_scale": n + 0.5}, Q * (n + 0.5)),
    "zero point": lambda n: ("dequantize", {"x": Q}, {"x_zero_point": n}, Q - n),
    "row count": lambda n: (
        "axpy",
        {"x": sparse([2] * n, np.ones((n, 4), np.float32), 6), "y": Y},
        {},
        Y + n * (np.arange(6) == 2)[:, None],
    ),
}


@pytest.mark.parametrize("case", RUN_TIME_VALUES.values(), ids=RUN_TIME_VALUES)
def test_a_run_time_value_needs_no_new_plan(cold, case):
    for n in (2, 1, 0, 7, 40):
        op, inputs, attrs, expected = case(n)
        assert_array_equal(out(cold, op, inputs, attrs), expected)
    assert cache(cold)["entries"] == 1


def test_ragged_lengths_need_no_new_plan(cold):
    weights = {"weight_x": integers(3, 8) / 4, "weight_h": integers(2, 8) / 4}
    x = integers(12, 3)
    cases = [[4, 4, 4], [1, 2, 9], [0, 12, 0], [2, 3, 1], [5, 1, 5]]
    bodies = [
        cold.call("lstm", {"x": x[: sum(lengths)], "lengths": lengths, **weights})
        for lengths in cases
    ]
    assert [warmth(body) for body in bodies[1:3]] == ["hit", "hit"]
    for lengths, body in zip(cases, bodies, strict=True):
        last = x[sum(lengths[:-1]) : sum(lengths)]
        alone = cold.call("lstm", {"x": last, **weights})["outputs"]
        assert_allclose(body["outputs"]["h_n"][-1:], alone["h_n"], atol=1e-6)


def test_values_are_checked_on_a_warm_plan_too(cold):
    assert_array_equal(out(cold, "embedding", {"table": X, "ids": [5]}), X[[5]])
    for bad in (6, -1):
        refused(post(cold, "embedding", {"table": X, "ids": [bad]}), 422, "invalid_value")


def test_the_least_recently_used_plan_goes_first():
    with serve("--cache-entries", 3) as server:
        assert [add(server, size) for size in (1, 2, 3, 1, 4)] == [*["miss"] * 3, "hit", "miss"]
        assert (cache(server)["entries"], cache(server)["evictions"]) == (3, 1)
        assert [add(server, size) for size in (1, 3, 4, 2)] == [*["hit"] * 3, "miss"]


def test_the_cache_stays_within_its_bytes(cold):
    add(cold, 7)
    limit = 5 * cache(cold)["bytes"]
    with serve("--cache-bytes", limit) as server:
        for size in range(1, 21):
            add(server, size)
            assert 0 < cache(server)["bytes"] <= limit
        assert cache(server)["evictions"] >= 10
        steps = [step("relu", f"h{n + 1}", x=f"h{n}") for n in range(300)]
        body = ok(run(server, {"h0": X}, steps, ["h300"]))
        assert_array_equal(body["outputs"]["h300"], np.maximum(X, 0))
        assert cache(server)["bytes"] <= limit


def test_warm_up_builds_plans_from_shapes_alone(cold):
    weight = integers(8, 5)
    ref = constant(cold, weight)
    steps = [step("relu", "h", x="x"), step("add", "y", x="h", y="x")]
    plans = [
        {"op": "matmul", "inputs": {"x": spec(3, 8), "y": ref}, "attrs": {"activation": "relu"}},
        {
            "op": "sgd",
            "inputs": {"param": spec(6, 4), "grad": spec(6, 4)},
            "attrs": {"learning_rate": 1},
        },
        {"inputs": {"x": spec(6, 4)}, "steps": steps, "outputs": ["y"]},
    ]
    assert ok(warm(cold, *plans)) == {"built": 3, "cached": 0}
    assert ok(warm(cold, *plans)) == {"built": 0, "cached": 3}

    x = integers(3, 8)
    product = cold.call("matmul", {"x": x, "y": ref}, {"activation": "relu"})
    assert_array_equal(product["outputs"]["out"], np.maximum(x @ weight, 0))
    update = cold.call("sgd", {"param": X, "grad": Y}, {"learning_rate": 0.5})
    program = ok(run(cold, {"x": X}, steps, ["y"]))
    assert [warmth(body) for body in (product, update, program)] == ["hit"] * 3


def test_a_shape_warmed_without_its_weight_is_warm_with_a_resident_one(cold):
    ok(warm(cold, {"op": "matmul", "inputs": {"x": spec(3, 8), "y": spec(8, 5)}}))
    x, weight = integers(3, 8), integers(8, 5)
    for y in (weight, constant(cold, weight)):
        body = cold.call("matmul", {"x": x, "y": y})
        assert_array_equal(body["outputs"]["out"], x @ weight)
        assert warmth(body) == "hit"


def test_warming_an_update_does_not_apply_it(cold, new_variable):
    ref = new_variable(Y)
    ok(warm(cold, {"op": "axpy", "inputs": {"x": X, "y": ref}, "attrs": {"in_place": True}}))
    assert_array_equal(out(cold, "add", {"x": ref, "y": 0}), Y)


def test_a_bad_warm_up_is_refused_like_the_call(cold):
    reply = warm(cold, {"op": "matmul", "inputs": {"x": spec(3, 8), "y": spec(7, 5)}})
    assert "[7, 5]" in refused(reply, 422, "shape_mismatch")["message"]


def test_a_call_needs_data_even_when_its_plan_is_warm(cold):
    inputs = {"x": spec(3, 8)}
    ok(warm(cold, {"op": "relu", "inputs": inputs}))
    refused(post(cold, "relu", inputs), 422)


def test_readiness_waits_for_the_warm_up_file(tmp_path):
    plans = [{"op": "add", "inputs": {"x": spec(n), "y": spec(n)}} for n in range(1, 301)]
    (tmp_path / "plans.json").write_text(json.dumps({"plans": plans}))
    with serve("--warmup", tmp_path / "plans.json", wait=False) as server:
        wait_until(lambda: server.request("GET", "/readyz").status == 200, "readiness")
        assert cache(server)["entries"] == 300
        assert add(server, 300) == "hit"

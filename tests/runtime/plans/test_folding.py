"""What comes from constants alone is computed once, and what nothing uses not at all."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import serve
from runtime.support import add_in_place, cache, constant, integers, ok, refused, run, spec, step

X = integers(4, 64)
FOLDED, NO_WORK = "kernelserve:folded", "kernelserve:no_work"


def impls(body):
    return [kernel["impl"] for kernel in body["kernels"]]


def prepared(scale=0.5, axes=(1, 0)):
    return [
        step("dequantize", "real", {"x_scale": scale}, x="w"),
        step("transpose", "turned", {"axes": axes}, x="real"),
        step("matmul", "y", x="x", y="turned"),
    ]


def product(server, w, x=X, **options):
    return ok(run(server, {"x": x, "w": w}, prepared(**options), ["y"]))


def test_a_weight_is_computed_and_packed_once_for_all_shapes(server):
    weight = integers(64, 64, seed=51, dtype=np.int8)
    ref, before = constant(server, weight), cache(server)
    assert FOLDED not in impls(product(server, ref))
    for rows in 4, 1, 33:
        body = product(server, ref, integers(rows, 64))
        assert_array_equal(body["outputs"]["y"], integers(rows, 64) @ weight.T / 2)
        assert impls(body)[:2] == [FOLDED, FOLDED]
    assert cache(server)["packings"] == before["packings"] + 1
    # The folded value is float32, and its pack has 16 bits.
    assert cache(server)["packed_bytes"] >= before["packed_bytes"] + weight.size * (4 + 2)

    ok(server.request("DELETE", f"/v1/tensors/{ref['ref']}"))
    assert cache(server)["packed_bytes"] == before["packed_bytes"]


def test_folding_is_not_reported_as_compute(server):
    body = product(server, constant(server, integers(64, 64, seed=151, dtype=np.int8)))
    assert FOLDED not in impls(body)
    assert [kernel["compute_us"] > 0 for kernel in body["kernels"]] == [False, False, True]


def test_one_plan_keeps_apart_other_weights_scales_and_steps(cold):
    weights = [integers(64, 64, seed=seed, dtype=np.int8) for seed in (52, 53)]
    for _ in range(2):
        for weight in weights:
            for scale in 0.5, 2:
                for axes in (1, 0), (0, 1):
                    y = product(cold, constant(cold, weight), scale=scale, axes=axes)["outputs"][
                        "y"
                    ]
                    assert_array_equal(y, X @ weight.transpose(axes) * scale)
    assert cache(cold)["entries"] == 2


def test_neither_a_variable_nor_a_tensor_in_the_call_folds(server, new_variable):
    weight = integers(64, 64, seed=54)
    product(server, constant(server, weight))
    ref = new_variable(weight)
    for times in 1, 2, 3:
        for w in ref, times * weight:
            body = product(server, w)
            assert_array_equal(body["outputs"]["y"], X @ weight.T * times / 2)
            assert FOLDED not in impls(body)
        ok(add_in_place(server, ref, weight))


def test_a_folded_value_can_be_returned_used_twice_and_added_to_a_variable(server, new_variable):
    weight = integers(8, 8, seed=55)
    total = new_variable(0 * weight)
    steps = [
        step("layer_norm", {"mean": "mean", "out": "unused"}, x="w"),
        step("transpose", "t", x="w"),
        step("reshape", "flat", {"shape": [64]}, x="t"),
        step("add", "a", x="x", y="flat"),
        step("add", "b", x="total", y="mean"),
        step("axpy", None, {"in_place": True}, x="t", y="total"),
    ]
    inputs = {"w": constant(server, weight), "x": X, "total": total}
    for times in range(3):
        outputs = ok(run(server, inputs, steps, ["t", "a", "b"]))["outputs"]
        assert_array_equal(outputs["t"], weight.T)
        assert_array_equal(outputs["a"], X + weight.T.ravel())
        np.testing.assert_allclose(outputs["b"], times * weight.T + weight.mean(1), atol=1e-6)


def test_a_warm_up_folds_and_packs(server):
    ref = constant(server, integers(64, 64, seed=56, dtype=np.int8))
    plan = {"inputs": {"x": spec(4, 64), "w": ref}, "steps": prepared(), "outputs": ["y"]}
    ok(server.request("POST", "/v1/warmup", plan))
    packings = cache(server)["packings"]
    assert impls(product(server, ref))[:2] == [FOLDED, FOLDED]
    assert cache(server)["packings"] == packings


def test_a_value_with_no_room_is_computed_each_time():
    weight = integers(64, 64, dtype=np.int8)
    with serve("--pack-bytes", 10_000) as server:
        for _ in range(2):
            body = product(server, constant(server, weight))
            assert_array_equal(body["outputs"]["y"], X @ weight.T / 2)
            assert FOLDED not in impls(body)
        assert cache(server)["packed_bytes"] == 0


def test_a_program_warmed_without_its_weights_is_warm_if_nothing_folds(cold):
    steps = [step("matmul", "y", x="x", y="w")]
    plan = {"inputs": {"x": spec(4, 64), "w": spec(64, 3)}, "steps": steps, "outputs": ["y"]}
    ok(cold.request("POST", "/v1/warmup", plan))
    body = ok(run(cold, {"x": X, "w": constant(cold, integers(64, 3))}, steps, ["y"]))
    assert body["kernels"][0]["cache"] == "hit"


@pytest.mark.parametrize("rows", [64, 4])
def test_a_dead_step_is_reported_and_checked_but_not_run(server, rows):
    steps = [
        step("matmul", "square", x="x", y="x"),
        step("embedding", "fails_if_run", table="square", ids=[99]),
        step("relu", "y", x="x"),
    ]
    reply = run(server, {"x": integers(rows, 64)}, steps, ["y"], {"x": spec("n", 64)})
    if rows == 64:
        assert impls(ok(reply)) == [NO_WORK, NO_WORK, "kernelserve:elementwise"]
    else:
        assert "step 0 (matmul): cannot multiply x [4, 64]" in refused(reply, 422)["message"]

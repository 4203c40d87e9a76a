"""A program meets the rewrite rules, and still reports and checks each of its steps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from runtime.support import constant, integers, ok, refused, run, spec, step

FUSED, FOLDED, NO_WORK = "kernelserve:fused", "kernelserve:folded", "kernelserve:no_work"
ATTENTION = "kernelserve:attention"
SWAPPED = {"axes": [0, 2, 1, 3]}
rng = np.random.default_rng(0)
Q, K, V = rng.standard_normal((3, 2, 5, 8), np.float32)
SHOWN = np.tri(5, dtype=bool)


def impls(body):
    return [kernel["impl"] for kernel in body["kernels"]]


def attention(scale, fill, scaling="multiply"):
    split = [
        each
        for name in "qkv"
        for each in (
            step("reshape", f"{name}4", {"shape": [2, -1, 2, 4]}, x=name),
            step("transpose", f"{name}_heads", SWAPPED, x=f"{name}4"),
        )
    ]
    return [
        *split,
        step("matmul", "scores", {"transpose_y": True}, x="q_heads", y="k_heads"),
        step(scaling, "scaled", x="scores", y=scale),
        step("where", "masked", condition="shown", x="scaled", y=fill),
        step("softmax", "weights", x="masked"),
        step("matmul", "mixed", x="weights", y="v_heads"),
        step("transpose", "joined", SWAPPED, x="mixed"),
        step("reshape", "y", {"shape": [2, -1, 8]}, x="joined"),
    ]


def attended(scale, fill):
    q, k, v = (x.reshape(2, 5, 2, 4).swapaxes(1, 2).astype(float) for x in (Q, K, V))
    weights = np.exp(np.where(SHOWN, q @ k.swapaxes(2, 3) * scale, fill))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(2, 5, 8)


@pytest.mark.parametrize("scaling", ["multiply", "divide"])
@pytest.mark.parametrize("given_as", ["written", "input", "constant"])
def test_attention_is_fused_and_one_plan_serves_any_scale_and_fill(server, given_as, scaling):
    for call, (scale, fill) in enumerate([(0.5, -1e9), (-1.5, 0.0), (0.25, 2.0), (1.5, -1.0)]):
        inputs, numbers = {"q": Q, "k": K, "v": V, "shown": SHOWN}, {"scale": scale, "fill": fill}
        if given_as == "constant":
            numbers = {name: constant(server, np.array(n, "f")) for name, n in numbers.items()}
        if given_as == "written":
            steps = attention(scale, fill, scaling)
        else:
            steps, inputs = attention("scale", "fill", scaling), inputs | numbers
        body = ok(run(server, inputs, steps, ["y"]))
        factor = scale if scaling == "multiply" else 1 / scale
        assert_allclose(body["outputs"]["y"], attended(factor, fill), atol=1e-5)
        assert call == 0 or body["kernels"][0]["cache"] == "hit"
        assert impls(body)[:10] == [NO_WORK, FUSED] * 3 + [FUSED] * 4
        assert ATTENTION in impls(body)[10] and impls(body)[11:] == [FUSED, NO_WORK]


@pytest.mark.parametrize("signature", [{}, {"q": spec(2, "n", 8)}])
def test_a_fused_step_keeps_its_name_and_its_shape(server, signature):
    inputs, steps = {"q": Q, "k": K, "v": V, "shown": SHOWN}, attention(0.5, -1e9)
    program = {"signature": signature, "inputs": inputs, "steps": steps, "profile": True}
    fused, apart = (
        ok(server.request("POST", "/v1/run", {**program, "outputs": outputs}))
        for outputs in (["y"], [each["outputs"]["out"] for each in steps])
    )
    assert FUSED in impls(fused) and FUSED not in impls(apart)
    for key in "op", "name", "shapes":
        assert [k[key] for k in fused["kernels"]] == [k[key] for k in apart["kernels"]]


LAYER = [
    step("matmul", "product", x="x", y="w"),
    step("add", "biased", x="product", y="b"),
    step("relu", "active", x="biased"),
    step("add", "y", x="active", y="x"),
]


def test_a_layer_is_one_kernel_for_any_weights(server, new_variable):
    x = integers(4, 16)
    for seed, kind in enumerate([np.copy, lambda w: constant(server, w), new_variable]):
        w, b = integers(16, 16, seed=seed), integers(16, seed=seed)
        body = ok(run(server, {"x": x, "w": kind(w), "b": kind(b)}, LAYER, ["y"]))
        assert_array_equal(body["outputs"]["y"], np.maximum(x @ w + b, 0) + x)
        assert impls(body)[1:] == [FUSED] * 3


def test_a_mistake_in_a_fused_step_names_that_step_at_every_size(server):
    signature = {"x": spec("n", 16), "b": spec("m")}
    for size in 16, 3, 16, 5:
        inputs = {"x": integers(4, 16), "w": integers(16, 16), "b": integers(size)}
        reply = run(server, inputs, [*LAYER[:3], step("exp", "y", x="active")], ["y"], signature)
        if size == 16:
            assert FUSED in impls(ok(reply))
        else:
            assert refused(reply, 422)["message"].startswith("step 1 (add): x [4, 16] and y")


@pytest.mark.parametrize(("dtype", "large"), [("bfloat16", 256), ("float32", 1 << 20)])
def test_only_float32_steps_are_chained(server, dtype, large):
    steps = [step("add", "sum", x="x", y=1), step("subtract", "y", x="sum", y="x")]
    body = ok(run(server, {"x": np.full(3, large, dtype)}, steps, ["y"]))
    assert body["outputs"]["y"].tolist() == [float(dtype == "float32")] * 3
    assert (impls(body)[0] == FUSED) == (dtype == "float32")


def test_work_on_constants_is_folded_and_not_chained(server):
    steps = [step("exp", "kept", x="w"), step("add", "y", x="x", y="kept")]
    inputs = {"x": Q, "w": constant(server, K)}
    ok(run(server, inputs, steps, ["y"]))
    assert impls(ok(run(server, inputs, steps, ["y"])))[0] == FOLDED


def test_simplifying_does_not_turn_a_result_into_its_variable(server, new_variable):
    steps = [
        step("transpose", "once", x="v"),
        step("transpose", "twice", x="once"),
        step("assign", None, variable="twice", value=1),
    ]
    reply = run(server, {"v": new_variable(integers(2, 3))}, steps, [])
    assert "must be a variable" in reply.body["error"]["message"]

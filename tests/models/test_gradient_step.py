"""The `gradients` step, over plain HTTP. tests/ops/test_rules_torch.py has each rule."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kernelserve.ops import ALL_OPERATORS
from runtime.support import integers, ok, read, refused, run, spec, step, warmth

X, W = integers(5, 3), integers(3, 2, seed=1)
FORWARD = [step("matmul", "y", x="x", y="w"), step("reduce_sum", "loss", x="y")]


def gradients(*values, loss="loss", named="abcdefg"):
    outputs = {f"grad_{index}": name for index, name in enumerate(named[: len(values)])}
    return step("gradients", outputs, loss=loss, values=list(values))


def test_a_step_gives_the_gradients_of_inputs_and_results_at_any_size(server):
    steps, signature = [*FORWARD, gradients("x", "w", "y")], {"x": spec("rows", 3)}
    for x in X, X[:1], X[:0]:
        outputs = ok(run(server, {"x": x, "w": W}, steps, list("abc"), signature))["outputs"]
        ones = np.ones((len(x), 2), np.float32)
        for name, wanted in zip("abc", (ones @ W.T, x.T @ ones, ones), strict=True):
            assert_array_equal(outputs[name], wanted, strict=True)


def test_a_variable_is_one_value_under_all_its_names(server, new_variable):
    w = new_variable(W)
    steps = [
        step("multiply", "y", x="w", y=w),
        step("reduce_sum", "loss", x="y"),
        gradients(w),
        step("sgd", None, {"learning_rate": 1, "in_place": True}, param=w, grad="a"),
    ]
    assert [warmth(ok(run(server, {"w": w}, steps))) for _ in range(3)][1:] == ["hit", "hit"]
    assert_array_equal(read(server, w), -W)


def test_a_value_that_the_loss_does_not_depend_on_gets_zeros(server):
    unused = X.astype("bfloat16")
    reply = run(server, {"x": X, "w": W, "u": unused}, [*FORWARD, gradients("u")], ["a"])
    assert_array_equal(ok(reply)["outputs"]["a"], 0 * unused, strict=True)


def test_only_what_is_asked_for_is_computed(server):
    def products(*values):
        body = {"inputs": {"x": X, "w": W}, "steps": [*FORWARD, gradients(*values)]}
        body |= {"outputs": ["loss", *"ab"[: len(values)]], "profile": True}
        kernels = ok(server.request("POST", "/v1/run", body))["kernels"]
        return sum(each["op"] == "matmul" for each in kernels)

    assert (products("y"), products("w"), products("x", "w")) == (1, 2, 3)


def test_a_table_gets_sparse_rows_unless_something_else_reads_it(server):
    lookups = [
        step("embedding", "first", table="t", ids=[4, 0, 4]),
        step("embedding", "second", table="t", ids=[1, 4, 1]),
        step("subtract", "y", x="first", y="second"),
    ]
    counts = np.repeat([[1], [-2], [0], [0], [1]], 3, axis=1)
    steps = [*lookups, FORWARD[1], gradients("t")]
    rows = ok(run(server, {"t": X}, steps, ["a"]))["outputs"]["a"]
    assert (rows["rows"].tolist(), rows["height"]) == ([0, 1, 4], 5)
    assert_array_equal(rows["values"], counts[[0, 1, 4]])

    tied = step("concat", "both", xs=["y", "t"]), step("reduce_sum", "loss", x="both")
    dense = ok(run(server, {"t": X}, [*lookups, *tied, gradients("t")], ["a"]))["outputs"]["a"]
    assert_array_equal(dense, counts + 1)


def test_a_step_without_a_rule_is_named_only_if_a_gradient_must_pass_it(server):
    inputs = {"image": integers(1, 2, 6), "filter": integers(3, 2, 4), "w": W}
    steps = [step("conv", "x", x="image", weight="filter"), *FORWARD]
    ok(run(server, inputs, [*steps, gradients("w", "x")], ["a", "b"]))
    error = refused(run(server, inputs, [*steps, gradients("filter")], ["a"]), 422)
    assert error["message"] == (
        "step 3 (gradients): cannot differentiate step 0 (conv): conv has no gradient"
    )


def test_a_head_learns_from_a_mobile_block(server):
    """The head's hard swish is differentiated as it is written, whatever the passes make of it."""
    image, w = integers(2, 16, 6) / 4, integers(6, 2, seed=1) / 8
    filters = {"deep": integers(16, 1, 1, seed=2), "across": integers(3, 16, 1, seed=3) / 64}
    steps = [
        step("conv", "c", {"groups": 16}, x="image", weight="deep"),
        step("avg_pool", "mean", x="c"),
        step("multiply", "gated", x="c", y="mean"),
        step("conv", "x", x="gated", weight="across"),
        FORWARD[0],
        step("add", "shifted", x="y", y=3),
        step("clip", "ramp", x="shifted", min=0, max=6),
        step("multiply", "product", x="y", y="ramp"),
        step("divide", "swished", x="product", y=6),
        step("reduce_sum", "loss", x="swished"),
        gradients("w"),
    ]
    got = ok(run(server, {"image": image, "w": w, **filters}, steps, ["a"]))["outputs"]["a"]
    c = image * filters["deep"][:, 0].astype(np.float64)
    x = filters["across"][..., 0] @ (c * c.mean(-1, keepdims=True))
    y = x @ w
    slopes = np.where(np.abs(y) < 3, y / 3 + 0.5, y > 0)
    np.testing.assert_allclose(got, np.einsum("nck,ncj->kj", x, slopes), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (gradients("w", loss="y"), "loss must be one number, but is [5, 2]. Take its reduce_mean"),
        (gradients("ids"), "values[0] must be floats, but is int64 [2]"),
        (gradients("ww"), "'ww'"),
        (gradients(W), "must be a list of names and variables"),
        (step("gradients", {"grad_0": "a"}, values=["w"]), "loss must be the name"),
        (step("gradients", {"grad_1": "a"}, loss="loss", values=["w"]), "'grad_1'"),
        (step("gradients", {"grad_0": "a"}, {"axis": 0}, loss="loss", values=["w"]), "'axis'"),
        (step("gradients", {"grad_0": "a"}, loss="loss", value=["w"]), "'value'"),
    ],
)
def test_a_mistake_is_refused(server, last, message):
    reply = run(server, {"x": X, "w": W, "ids": np.arange(2)}, [*FORWARD, last], ["a"])
    assert reply.status in (400, 422)
    assert reply.body["error"]["message"].startswith("step 2 (gradients)")
    assert message in reply.body["error"]["message"]


def test_a_gradient_can_be_differentiated_again_but_not_without_end(server):
    def orders(count):
        steps = [step("pow", "a0", x="x", y="x")]
        steps += [gradients("x", loss=f"a{n}", named=[f"a{n + 1}"]) for n in range(count)]
        return run(server, {"x": np.float32(1).reshape(1)}, steps, [f"a{count}"])

    # The derivatives of x ** x at 1 are 1, 2, 3, 8, ...
    assert ok(orders(4))["outputs"]["a4"] == pytest.approx(8)
    assert "operations" in refused(orders(16), 413, "too_large")["message"]
    assert "16 gradients steps" in refused(orders(17), 413, "too_large")["message"]


def test_a_fully_masked_row_that_is_replaced_spoils_no_gradient(server):
    inputs = {"x": X[:2], "mask": np.float32([[0], [-np.inf]]), "seen": [[1], [0]], "w": W}
    steps = [
        step("add", "scores", x="x", y="mask"),
        step("softmax", "shares", x="scores"),
        step("where", "kept", condition="seen", x="shares", y=0),
        step("matmul", "y", x="kept", y="w"),
        FORWARD[1],
    ]
    seen, masked = ok(run(server, inputs, [*steps, gradients("x")], ["a"]))["outputs"]["a"]
    assert np.isfinite(seen).all() and seen.any()
    assert_array_equal(masked, 0)


def test_a_gradient_through_8_bits_is_refused(server):
    steps = [step("quantize", "q", x="w"), step("dequantize", "y", x="q"), FORWARD[1]]
    error = refused(run(server, {"w": W}, [*steps, gradients("w")], ["a"]), 422)
    assert "step 1 (dequantize): a value that is quantised to 8 bits" in error["message"]


def test_these_alone_have_no_rule():
    without = {
        name
        for name, operator in ALL_OPERATORS.items()
        if not (operator.vjp or operator.integers == "compares" or name.endswith("_grad"))
    }
    assert without == {
        *("conv", "conv_transpose", "max_pool", "avg_pool", "resize", "gru"),
        *("quantize", "dynamic_quantize", "sizes", "adam", "assign", "sample"),  # no floats
        # These come from ONNX models alone.
        *("block_matmul", "weight_columns", "append", "cached_attention", "squeeze_excite_conv"),
        *("byte_lookup", "fft", "grid_sample", "roi_align", "bitwise", "uniform"),
        *("bounded", "count_true", "nonzero", "suppress"),
    }

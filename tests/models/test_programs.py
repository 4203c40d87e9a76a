import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import serve
from runtime.support import (
    cache,
    constant,
    integers,
    ok,
    peak_memory,
    refused,
    run,
    spec,
    step,
    warmth,
)

X, W = integers(3, 4), integers(4, 4, seed=1)
LAYER = [
    step("matmul", "h", x="x", y="w"),
    step("relu", "a", x="h"),
    step("add", "y", x="a", y="x"),
]


def test_steps_run_in_order_and_only_the_named_results_return(server):
    outputs = ok(run(server, {"x": X, "w": W}, LAYER, ["y", "h"]))["outputs"]
    assert list(outputs) == ["y", "h"]
    assert_array_equal(outputs["h"], X @ W)
    assert_array_equal(outputs["y"], np.maximum(X @ W, 0) + X)


def test_a_program_is_one_plan_with_a_timing_for_each_step(cold):
    bodies = [ok(run(cold, {"x": X, "w": W}, LAYER, ["y"])) for _ in range(2)]
    assert [warmth(body) for body in bodies] == ["miss", "hit"]
    assert cache(cold)["entries"] == 1
    for body in bodies:
        assert [kernel["op"] for kernel in body["kernels"]] == ["matmul", "relu", "add"]
        times = [kernel["compute_us"] for kernel in body["kernels"]]
        assert [time > 0 for time in times] == [True, False, False]  # the matmul does it all
        assert sum(times) <= body["timing"]["compute_us"] + 1


def test_steps_with_nothing_to_compute_are_reported_too(server):
    steps = [step("reshape", "r", {"shape": [4, 0]}, x="x"), step("relu", "y", x="r")]
    body = ok(run(server, {"x": integers(0, 4)}, steps, ["y"]))
    assert [kernel["op"] for kernel in body["kernels"]] == ["reshape", "relu"]
    assert body["outputs"]["y"].shape == (4, 0)


def test_programs_that_differ_only_in_wiring_do_not_share_a_plan(server):
    for first, second, expected in (("x", "w", X[0] - W), ("w", "x", W - X[0])):
        body = ok(
            run(server, {"x": X[0], "w": W}, [step("subtract", "y", x=first, y=second)], ["y"])
        )
        assert_array_equal(body["outputs"]["y"], expected)


def test_values_written_in_a_step_are_read_on_every_run(server):
    for seed in range(3):
        weight, bias = integers(4, 4, seed=seed), integers(4, seed=seed)
        steps = [
            step("matmul", "h", x="x", y=constant(server, weight), bias=bias),
            step("multiply", "m", x="h", y=seed + 0.5),
            step("axpy", "a", {"alpha": seed}, x="x", y="m"),
            step("sum", "y", xs=["a", bias + X, "x"]),
        ]
        expected = (X @ weight + bias) * (seed + 0.5) + seed * X + bias + 2 * X
        assert_array_equal(ok(run(server, {"x": X}, steps, ["y"]))["outputs"]["y"], expected)


def test_an_attribute_may_name_an_input_or_a_result(cold):
    steps = [
        step("axpy", "a", {"alpha": "rate"}, x="x", y="x"),
        step("multiply", "half", x="rate", y=0.5),
        step("sgd", "y", {"learning_rate": "half"}, param="a", grad="x"),
    ]
    for rate in (2.0, 0.5, -4.0):
        body = ok(run(cold, {"x": X, "rate": rate}, steps, ["y"]))
        assert_array_equal(body["outputs"]["y"], (1 + rate / 2) * X)
    assert cache(cold)["entries"] == 1
    refused(run(cold, {"x": X, "rate": X}, steps, ["y"]), 422)


def test_a_reshaped_value_outlives_its_source(server):
    steps = [
        step("add", "a", x="x", y=1),
        step("reshape", "flat", {"shape": [-1]}, x="a"),
        step("multiply", "b", x="a", y=3),
        step("multiply", "c", x="b", y=3),
        step("reshape", "same", {"shape": [-1]}, x="c"),
        step("add", "y", x="flat", y="same"),
        step("reshape", "echo", {"shape": [4, 3]}, x="x"),
    ]
    outputs = ok(run(server, {"x": X}, steps, ["y", "flat", "echo"]))["outputs"]
    assert_array_equal(outputs["flat"], (X + 1).ravel())
    assert_array_equal(outputs["y"], 10 * (X + 1).ravel())
    assert_array_equal(outputs["echo"], X.reshape(4, 3))


def random_program(rng, length):
    """Steps that read any earlier values, so that lifetimes overlap in every way."""
    values, steps = {"v0": integers(8, 8, seed=1), "v1": integers(8, 8, seed=2)}, []
    inputs = dict(values)
    for index in range(2, length):
        x, y = (str(name) for name in rng.choice(list(values), 2))
        name, a, b = f"v{index}", values[x], values[y]
        choices = [
            (step("subtract", name, x=x, y=y), a - b),
            (step("minimum", name, x=x, y=y), np.minimum(a, b)),
            (step("sum", name, xs=[x, y, x]), a + b + a),
            (step("transpose", name, x=x), a.T),
            (step("reshape", name, {"shape": [8, 8]}, x=x), a),
            (step("cast", name, {"dtype": "float32"}, x=x), a),
            (step("slice", name, {"starts": [0], "ends": [8]}, x=x), a),
            (step("matmul", name, x=x, y=np.eye(8, dtype=np.float32), residual=y), a + b),
        ]
        chosen, values[name] = choices[rng.integers(len(choices))]
        steps.append(chosen)
    return inputs, steps, values


@pytest.mark.parametrize("seed", range(20))
def test_no_value_is_overwritten_while_it_is_needed(server, seed):
    rng = np.random.default_rng(seed)
    inputs, steps, values = random_program(rng, 30)
    wanted = [f"v{index}" for index in rng.choice(range(2, 30), 5, replace=False)]
    outputs = ok(run(server, inputs, steps, wanted))["outputs"]
    for name in wanted:
        assert_array_equal(outputs[name], values[name])


def test_intermediates_are_freed_after_their_last_use():
    size = 2048 * 2048 * 4
    steps = [step("add", "h0", x="column", y="row")]
    steps += [step("add", f"h{n + 1}", x=f"h{n}", y=1) for n in range(40)]
    steps += [step("reduce_mean", "y", x="h40")]
    inputs = {"column": np.zeros((2048, 1), np.float32), "row": np.zeros(2048, np.float32)}
    with serve("--max-request-bytes", 4 * size) as server:
        before = peak_memory(server)
        assert ok(run(server, inputs, steps, ["y"]))["outputs"]["y"] == 40
        assert peak_memory(server) - before < 10 * size


SIGNATURE = {"x": spec("batch", "seq", 4), "mask": spec("batch", "seq")}
POOLING = [
    step("reshape", "m", {"shape": ["batch", "seq", 1]}, x="mask"),
    step("slice", "p", {"starts": [0], "ends": ["seq"]}, x=integers(16, 4)),
    step("add", "h", x="x", y="p"),
    step("multiply", "kept", x="h", y="m"),
    step("reshape", "y", {"shape": ["batch", -1]}, x="kept"),
]


@pytest.mark.parametrize(("batch", "seq"), [(3, 5), (2, 5), (5, 3), (1, 16), (2, 0)])
def test_named_dimensions_take_any_size(server, batch, seq):
    x, mask = integers(batch, seq, 4), integers(batch, seq, seed=1)
    y = ok(run(server, {"x": x, "mask": mask}, POOLING, ["y"], SIGNATURE))["outputs"]["y"]
    assert_array_equal(y, ((x + integers(16, 4)[:seq]) * mask[..., None]).reshape(batch, seq * 4))


@pytest.mark.parametrize(
    ("mask", "mentions"),
    [
        (integers(2, 6), ["mask", "seq"]),
        (integers(2, 5, 1), ["mask", "[2, 5, 1]"]),
        (None, ["mask"]),
    ],
)
def test_inputs_must_fit_the_signature(server, mask, mentions):
    reply = run(server, {"x": integers(2, 5, 4), "mask": mask}, POOLING, ["y"], SIGNATURE)
    message = refused(reply, 422)["message"]
    assert all(word in message for word in mentions), message


MISTAKES = {
    "shapes": (step("matmul", "z", x="y", y="x"), ["matmul", "[3, 4]"]),
    "operator": (step("rellu", "z", x="y"), ["rellu", "relu"]),
    "input name": (step("matmul", "z", x="y", y="w", biass="x"), ["biass", "'bias'"]),
    "missing input": (step("matmul", "z", x="y"), ["matmul", "y"]),
    "attribute": (step("softmax", "z", {"axsi": 0}, x="y"), ["axsi", "'axis'"]),
    "output": (step("relu", {"outt": "z"}, x="y"), ["outt", "'out'"]),
    "value name": (step("relu", "z", x="nowhere"), ["nowhere"]),
    "own result": (step("relu", "z", x="z"), ["'z'"]),
    "assigned twice": (step("relu", "h", x="y"), ["'h'"]),
    "assigns an input": (step("relu", "x", x="y"), ["'x'"]),
    "dimension": (step("reshape", "z", {"shape": ["rows", -1]}, x="y"), ["rows"]),
    "attribute's name": (step("axpy", "z", {"alpha": "rate"}, x="y", y="y"), ["rate"]),
    "not a variable": (step("axpy", None, {"in_place": True}, x="x", y="y"), ["variable"]),
}


@pytest.mark.parametrize(("mistake", "mentions"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_names_its_step_even_when_its_result_is_unused(server, mistake, mentions):
    reply = run(server, {"x": X, "w": W}, [*LAYER, mistake], ["y"])
    assert reply.status in (404, 422), reply.body
    message = reply.body["error"]["message"]
    assert all(word in message for word in ["step 3", *mentions]), message


def test_the_whole_program_is_checked_before_any_step_runs(server):
    fails_when_run = step("embedding", "e", table="w", ids=[99])
    fails_when_checked = step("matmul", "y", x="e", y="x")
    inputs = {"x": X, "w": W}
    error = refused(run(server, inputs, [fails_when_run], ["e"]), 422, "invalid_value")
    assert "step 0" in error["message"]
    refused(run(server, inputs, [fails_when_run, fails_when_checked], ["y"]), 422, "shape_mismatch")


def test_an_unknown_result_is_refused(server):
    assert "yy" in refused(run(server, {"x": X, "w": W}, LAYER, ["yy"]), 422)["message"]

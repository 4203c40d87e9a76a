"""Memory and work are refused from shapes alone, before anything is allocated."""

import numpy as np
import pytest

from harness import serve
from runtime.support import (
    integers,
    ok,
    out,
    peak_memory,
    post,
    read,
    refused,
    run,
    sparse,
    spec,
    step,
    variable,
)

MIB = 1 << 20
COLUMN, ROW = np.ones((1 << 19, 1), np.float32), np.ones(1 << 19, np.float32)


@pytest.fixture(scope="module")
def strict():
    limits = {
        "request-bytes": 4 * MIB,
        "request-work": 1e8,
        "rank": 4,
        "steps": 8,
        "list-inputs": 4,
    }
    with serve(*(f"--max-{name}={value}" for name, value in limits.items())) as server:
        yield server


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("add", {"x": COLUMN, "y": ROW}),
        ("matmul", {"x": COLUMN, "y": ROW[None]}),
        ("matmul", {"x": integers(1 << 20, 0), "y": integers(0, 1 << 20)}),
        ("matmul", {"x": integers(1 << 40, 0), "y": integers(0, 1 << 40)}),
        ("embedding", {"table": ROW[None], "ids": np.zeros(1 << 19, np.int32)}),
        ("reduce_sum", {"x": integers(1 << 40, 0)}),
        (
            "lstm",
            {"x": integers(0, 1 << 40, 1), "weight_x": integers(1, 4), "weight_h": integers(1, 4)},
        ),
    ],
)
def test_small_inputs_with_a_huge_result_are_refused(server, op, inputs):
    before = peak_memory(server)
    attrs = {"axis": 1} if op == "reduce_sum" else None
    assert op in refused(post(server, op, inputs, attrs), 413, "too_large")["message"]
    assert peak_memory(server) - before < 64 * MIB


def test_a_huge_intermediate_or_warm_up_is_refused(server):
    steps = [step("add", "huge", x="column", y="row"), step("reduce_sum", "y", x="huge")]
    refused(run(server, {"column": COLUMN, "row": ROW}, steps, ["y"]), 413, "too_large")
    plan = {"op": "matmul", "inputs": {"x": spec(1 << 20, 1 << 20), "y": spec(1 << 20, 1 << 20)}}
    refused(server.request("POST", "/v1/warmup", plan), 413, "too_large")


def test_a_huge_height_costs_nothing(server):
    rows = sparse([1 << 50, 3], integers(2, 4), 1 << 51)
    assert list(out(server, "sum", {"xs": [rows, rows]})["rows"]) == [3, 1 << 50]


def test_memory_counts_the_results_that_are_alive_together(strict):
    inputs = {"column": COLUMN[:512], "row": ROW[:512]}  # each result takes 1 MiB
    operators = "add", "subtract", "multiply", "maximum", "minimum"  # equal steps would share one
    steps = [step(op, f"h{n}", x="column", y="row") for n, op in enumerate(operators)]
    ok(run(strict, inputs, steps[:3], ["h0", "h1", "h2"]))
    error = refused(run(strict, inputs, steps, [f"h{n}" for n in range(5)]), 413, "too_large")
    assert "max-request-bytes" in error["message"].replace("_", "-")


def test_work_adds_up_over_a_program(strict):
    steps = [step("matmul", f"h{n + 1}", x=f"h{n}", y="h0") for n in range(8)]
    inputs = {"h0": integers(256, 256)}
    ok(run(strict, inputs, steps[:1], ["h1"]))
    error = refused(run(strict, inputs, steps, ["h8"]), 413, "too_large")
    assert "max-request-work" in error["message"].replace("_", "-")


@pytest.mark.parametrize("first", [0, 2])
def test_run_time_sizes_are_limited_on_a_warm_plan_too(strict, first):
    def add_rows(count):
        rows = sparse(range(count), np.ones((count, 1024), np.float32), 10_000)
        return post(strict, "sum", {"xs": [rows]})

    def lstm(steps):
        weights = {"weight_x": integers(1, 256), "weight_h": integers(64, 256)}
        return post(strict, "lstm", {"x": integers(steps, 1), "lengths": [steps], **weights})

    for call in (add_rows, lstm):
        strict.request("DELETE", "/v1/cache")
        ok(call(first))
        refused(call(5000), 413, "too_large")


def test_a_plan_that_a_large_call_built_judges_a_small_one_by_its_own_size(cold):
    large = {"rows": spec(5_000_000, dtype="int64"), "values": spec(5_000_000, 20), "height": 3}
    ok(cold.request("POST", "/v1/warmup", {"op": "sum", "inputs": {"xs": [large]}}))
    tiny = {"xs": [sparse([0], integers(1, 20), 3)]}
    reply = post(cold, "sum", tiny, headers={"Accept": "application/json"})
    assert ok(reply)["kernels"][0]["cache"] == "hit"


@pytest.mark.parametrize("first", [0, 1, 2000])
def test_each_sparse_input_is_charged_for_its_own_rows(strict, first):
    def call(narrow, wide):
        inputs = {
            "narrow": sparse(range(narrow), integers(narrow, 1), 10_000),
            "wide": sparse(range(wide), integers(wide, 4096), 10_000),
        }
        steps = [step("sum", "a", xs=["narrow"]), step("sum", "b", xs=["wide"])]
        return run(strict, inputs, steps, ["a", "b"])

    strict.request("DELETE", "/v1/cache")
    ok(call(first, 1))
    ok(call(2000, 200))
    refused(call(0, 300), 413, "too_large")


def test_the_copy_that_an_update_makes_of_a_variable_is_counted(strict):
    ones = np.ones(3 * MIB // 4, np.float32)
    a, b = (variable(strict, name, ones) for name in "ab")

    def add_twice(x):
        return run(strict, {"x": x}, [step("axpy", None, {"in_place": True}, x="x", y=a)] * 2)

    ok(add_twice(ones))
    assert "max_request_bytes" in refused(add_twice(b), 413, "too_large")["message"]
    assert (read(strict, a) == 3).all()


def test_a_sparse_update_costs_by_its_rows_and_not_by_the_table(strict):
    table = variable(strict, "table", np.ones((1 << 17, 128), np.float32))
    steps = [
        step("embedding", "e", table="table", ids="ids"),
        step("embedding_grad", {"grad_table": "g"}, table="table", ids="ids", grad_out="e"),
        step("sgd", None, {"learning_rate": -1, "in_place": True}, param="table", grad="g"),
    ]
    refused(post(strict, "relu", {"x": table}), 413, "too_large")
    for _ in range(3):
        body = ok(run(strict, {"table": table, "ids": np.array([70_000])}, steps, ["e"]))
    assert (body["outputs"]["e"] == 4).all()


def test_rank_steps_and_lists_stop_just_past_their_limits(strict):
    def rank(n):
        return post(strict, "relu", {"x": integers(*[1] * n)})

    def result_rank(n):
        return post(strict, "reshape", {"x": [1]}, {"shape": [1] * n})

    def entries(n):
        return post(strict, "sum", {"xs": [integers(2)] * n})

    def steps(n):
        return run(
            strict, {"h0": [1]}, [step("relu", f"h{i + 1}", x=f"h{i}") for i in range(n)], ["h1"]
        )

    for request, limit in ((rank, 4), (result_rank, 4), (entries, 4), (steps, 8)):
        ok(request(limit))
        reply = request(limit + 1)
        assert reply.status in (413, 422), reply.body
        assert str(limit) in reply.body["error"]["message"]


def test_a_reply_too_large_for_json_is_refused_before_any_update(strict):
    table = variable(strict, "untouched", np.zeros(3, np.float32))
    steps = [
        step("axpy", attrs={"in_place": True}, x=[1, 1, 1], y=table),
        step("relu", "large", x=ROW),
    ]
    reply = run(strict, {}, steps, ["large"], headers={"Accept": "application/json"})
    assert "as JSON" in refused(reply, 413, "too_large")["message"]
    assert read(strict, table).tolist() == [0, 0, 0]


def test_so_is_one_whose_sparse_rows_outgrew_those_of_the_first_call(strict):
    count = variable(strict, "count", np.zeros(1, np.float32))
    steps = [step("sum", "y", xs=["g"]), step("axpy", attrs={"in_place": True}, x=[1], y=count)]
    for rows, status in (1, 200), (3000, 413):
        inputs = {"g": sparse(range(rows), integers(rows, 64), 10_000)}
        reply = run(strict, inputs, steps, ["y"], headers={"Accept": "application/json"})
        assert reply.status == status
    assert read(strict, count) == 1

"""What happens while every lane is busy."""

import numpy as np
import pytest

from api.support import (
    ADD,
    added,
    ask,
    long_program,
    metric,
    raw_request,
    receive,
    refusal,
    send,
    start_program,
    wait_for_metric,
)
from harness import serve
from runtime.support import ok, read, step, variable
from runtime.waiting import answers, endless_steps, queued, running


def increment(name):
    return {"inputs": {"x": [1], "y": {"ref": name}}, "attrs": {"in_place": True}}


def test_a_full_queue_refuses_while_health_checks_answer(small):
    with running(small, endless_steps(size=2048), priority=1):
        waiting = [queued(small, raw_request("/v1/run", long_program(1))) for _ in range(2)]

        refused = small.request("POST", "/v1/run", long_program(1))
        assert refusal(refused) == (429, "queue_full") and refused.headers["Retry-After"] == "1"
        assert small.request("GET", "/healthz").status == 200
        assert small.request("GET", "/readyz").status == 200
        assert added(small.request("POST", "/v1/ops/add", ADD)), "a tiny call needs no place"
    assert [reply.status for reply in answers(waiting)] == [200, 200]


def test_work_is_dropped_if_its_deadline_has_passed_or_its_caller_has_gone(small):
    small.request("PUT", "/v1/tensors/dropped", np.float32([0]))
    update = ("/v1/ops/axpy", increment("dropped"))
    gone = metric(small, "errors_total", code="caller_gone")
    reader = [step("add", "seed", x="x", y={"ref": "dropped"}), *endless_steps("seed", 2048)]
    with running(small, reader):
        with send(small, raw_request(*update)):
            wait_for_metric(small, "queue_depth", 1)
        late = small.request("POST", *update, {"Kernelserve-Timeout-Ms": "20"})
        assert refusal(late) == (504, "deadline_exceeded")
    wait_for_metric(small, "errors_total", gone + 2, code="caller_gone")

    assert small.request("POST", *update, {"Kernelserve-Timeout-Ms": "60000"}).status == 200
    assert small.request("GET", "/v1/tensors/dropped").body.tolist() == [1]


def endless(kind):
    """Hours of work, and then an update."""
    program = long_program(4000 if kind == "steps" else 0, 4096)
    if kind == "one product":
        program["steps"][1:] = [
            step("add", "tall", x=np.zeros((8, 1, 1), "f4"), y="h0"),
            step("reshape", "x", {"shape": [8, 1, 4096, 4096]}, x="tall"),
            step("matmul", "huge", x="x", y="tall"),
            step("reduce_mean", "mean", x="huge"),
        ]
    elif kind == "one sequence":
        weights = {"weight_x": np.zeros((1, 4096), "f4"), "weight_h": "w"}
        program["steps"][1:] = [
            step("slice", "w", {"starts": [0], "ends": [1024]}, x="h0"),
            step("reshape", "x", {"shape": [-1, 1]}, x="h0"),
            step("lstm", {"h_n": "mean"}, x="x", **weights),
        ]
    program["steps"].append(step("axpy", None, {"in_place": True}, x=[1], y={"ref": "v"}))
    return program


UNLIMITED = "--max-request-work", "1e16", "--max-request-bytes", "8GiB"


@pytest.fixture(scope="module", params=[1, 2], ids=["1 thread", "2 threads"])
def unlimited(request):
    with serve(*UNLIMITED, "--threads", request.param) as server:
        variable(server, "v", np.zeros(1, "f4"))
        yield server


@pytest.mark.parametrize("kind", ["steps", "one product", "one sequence"])
def test_running_work_stops_and_changes_nothing_when_its_caller_leaves(unlimited, kind):
    gone = metric(unlimited, "errors_total", code="caller_gone")
    start_program(unlimited, endless(kind)).close()
    wait_for_metric(unlimited, "errors_total", gone + 1, code="caller_gone")
    assert read(unlimited, {"ref": "v"}) == 0


def test_a_deadline_is_answered_while_the_work_ahead_still_runs(unlimited):
    with start_program(unlimited, endless("steps")):
        for milliseconds in range(1, 40):
            headers = {"Kernelserve-Timeout-Ms": f"{milliseconds * 0.7}"}
            late = unlimited.request("POST", "/v1/ops/axpy", increment("v"), headers)
            assert refusal(late) == (504, "deadline_exceeded")


def test_a_deadline_does_not_stop_work_that_has_started(small):
    """It stays preempted until a later call's deadline has passed, and so its own has too."""
    deadline = "Kernelserve-Timeout-Ms: 1000"
    with start_program(small, long_program(60), deadline) as first:
        with running(small, endless_steps(size=2048), priority=1):
            late = ask(small, raw_request("/v1/run", long_program(1), deadline))
            assert refusal(late) == (504, "deadline_exceeded")
        assert ok(receive(first))["outputs"]["mean"] == pytest.approx(1 / 1024)


def test_the_end_of_the_drain_stops_running_work_and_saves_what_was_acknowledged(tmp_path):
    with serve(*UNLIMITED, "--data-dir", tmp_path, "--drain-timeout", 0.1) as server:
        variable(server, "v", np.float32([7]))
        with start_program(server, endless("steps")):
            server.process.terminate()
            assert server.process.wait(60) == 0
    with serve("--data-dir", tmp_path) as server:
        assert read(server, {"ref": "v"}) == 7

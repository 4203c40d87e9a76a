"""Which call preempts which. Nothing is timed: the work that is preempted never ends."""

import select
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from api.support import ADD, added, long_program, raw_request, send
from harness import serve
from runtime.support import (
    add_in_place,
    constant,
    integers,
    ok,
    out,
    read,
    step,
    variable,
)
from runtime.waiting import answers, endless_steps, queued, running, upload, v2_request

X, W = integers(64, 256), integers(256, 256, seed=1)
ZERO = np.zeros(1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--threads 2 --max-request-work 1e16 --max-request-bytes 8GiB --checkpoint-interval 0"
    with serve(*flags.split(), "--data-dir", tmp_path_factory.mktemp("data")) as started:
        yield started


def has_answered(connection):
    return bool(select.select([connection], [], [], 0)[0])


def counting(name, products=1):
    """Steps of some length that add one to a variable, and return what it was."""
    update = step("axpy", None, {"in_place": True}, x="one", y={"ref": name})
    return [
        *endless_steps()[: 2 + products],
        step("reduce_sum", "zero", x=f"h{products}"),
        step("add", "y", x="zero", y={"ref": name}),
        step("add", "one", x="zero", y=np.ones(1, "f4")),
        update,
    ]


ONE_LONG_PRODUCT = [
    step("add", "tall", x="x", y=np.zeros((16384, 1), "f4")),
    step("add", "a", x="tall", y=np.zeros(16384, "f4")),
    step("matmul", "huge", x="a", y="a"),
    step("reduce_sum", "y", x="huge"),
]


@pytest.mark.parametrize("steps", [None, ONE_LONG_PRODUCT], ids=["steps", "product"])
def test_short_calls_preempt_long_work(server, steps):
    with running(server, steps) as long:
        for _ in range(5):
            assert added(server.request("POST", "/v1/ops/add", ADD))
            assert_array_equal(out(server, "matmul", {"x": X, "y": W}), X @ W)
        assert not has_answered(long)


def test_a_preempting_call_is_preempted_in_turn(server):
    variable(server, "nested", np.zeros(1, "f4"))
    with running(server), running(server, ONE_LONG_PRODUCT, priority=1):
        short = v2_request(upload(server, counting("nested")), 1, x=ZERO)
        assert answers([send(server, short)])[0].status == 200


def test_paused_work_ends_with_the_right_answer_however_many_preempt_it(server):
    ended, weight = threading.Event(), constant(server, W)

    def pester():
        while not ended.is_set():
            assert_array_equal(out(server, "matmul", {"x": X, "y": weight}), X @ W)

    with ThreadPoolExecutor(4) as pool:
        pests = [pool.submit(pester) for _ in range(4)]
        try:
            body = ok(server.request("POST", "/v1/run", long_program(12)))
        finally:
            ended.set()
    assert body["outputs"]["mean"] == pytest.approx(1 / 1024)
    assert [pest.result() for pest in pests] == [None] * 4


def test_work_as_long_waits_unless_it_is_more_urgent(server):
    with running(server, priority=3) as first:
        request = v2_request(upload(server, endless_steps()), 3, x=ZERO)
        with queued(server, request), running(server, priority=1, waiting=1):
            assert not has_answered(first)


def test_a_less_urgent_call_does_not_preempt(server):
    variable(server, "patient", np.zeros(1, "f4"))
    with running(server, priority=1):
        waiting = queued(server, v2_request(upload(server, counting("patient")), 0, x=ZERO))
    assert answers([waiting])[0].status == 200


def test_waiting_calls_run_by_priority_and_then_by_arrival(server):
    variable(server, "order", np.zeros(1, "f4"))
    model = upload(server, counting("order"))
    priorities = [1 << 60, 1 << 40, 0, 1 << 40]
    with running(server, priority=1):
        waiting = [queued(server, v2_request(model, each, x=ZERO)) for each in priorities]
    assert [reply.body["outputs"][0]["data"] for reply in answers(waiting)] == [[3], [1], [0], [2]]


def test_a_variable_stays_as_it_was_for_the_program_that_reads_it(server):
    held, free = (variable(server, name, np.zeros(1, "f4")) for name in ("held", "free"))
    update = {"inputs": {"x": [1], "y": held}, "attrs": {"in_place": True}}
    with running(server, [step("add", "seed", x="x", y=held), *endless_steps("seed")]):
        assert read(server, held) == 0
        ok(server.request("POST", "/v1/checkpoint"))
        waiting = queued(server, raw_request("/v1/ops/axpy", update))
        ok(add_in_place(server, free, [1]))
        assert not has_answered(waiting)
    assert answers([waiting])[0].status == 200
    assert read(server, held) == 1


def test_a_writer_holds_its_variables_until_it_ends(server):
    ref = variable(server, "written", np.zeros(1, "f4"))
    requests = [
        raw_request("/v1/ops/add", {"inputs": {"x": [1], "y": ref}}),
        raw_request("/v1/checkpoint", {}),
        raw_request("/v1/tensors/written", np.float32([5])).replace(b"POST", b"PUT", 1),
    ]
    with running(server, counting("written", 4000)):
        waiting = [queued(server, request) for request in requests]
        assert_array_equal(out(server, "matmul", {"x": X, "y": W}), X @ W)
    total, saved, assigned = map(ok, answers(waiting))
    assert total["outputs"]["out"] == 1
    assert (saved["variables"]["written"]["version"], assigned["version"]) == (1, 2)

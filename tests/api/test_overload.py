"""What happens while the compute thread is busy."""

import select

import numpy as np

from api.support import (
    ADD,
    added,
    metric,
    occupy,
    raw_request,
    receive,
    refusal,
    send,
    wait_for_metric,
)


def increment(name):
    return {"inputs": {"x": [1], "y": {"ref": name}}, "attrs": {"in_place": True}}


def test_a_full_queue_refuses_while_health_checks_answer(small):
    with occupy(small) as busy:
        waiting = [send(small, raw_request("/v1/ops/add", ADD)) for _ in range(2)]
        wait_for_metric(small, "queue_depth", 2)

        refused = small.request("POST", "/v1/ops/add", ADD)
        assert refusal(refused) == (429, "queue_full") and refused.headers["Retry-After"] == "1"
        assert small.request("GET", "/healthz").status == 200
        assert small.request("GET", "/readyz").status == 200
        assert not select.select([busy], [], [], 0)[0], "the long program has ended already"

        assert receive(busy).status == 200
        for connection in waiting:
            with connection:
                assert added(receive(connection))


def test_work_is_dropped_if_its_deadline_has_passed_or_its_caller_has_gone(small):
    small.request("PUT", "/v1/tensors/dropped", np.float32([0]))
    update = ("/v1/ops/axpy", increment("dropped"))
    gone = metric(small, "errors_total", code="caller_gone")
    with occupy(small) as busy:
        with send(small, raw_request(*update)):
            wait_for_metric(small, "queue_depth", 1)
        late = small.request("POST", *update, {"Kernelserve-Timeout-Ms": "20"})
        assert refusal(late) == (504, "deadline_exceeded")
        assert receive(busy).status == 200
    wait_for_metric(small, "errors_total", gone + 1, code="caller_gone")

    assert small.request("POST", *update, {"Kernelserve-Timeout-Ms": "60000"}).status == 200
    assert small.request("GET", "/v1/tensors/dropped").body.tolist() == [1]

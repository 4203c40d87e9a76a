"""Makes calls wait together, behind work that only its caller's leaving ends."""

import contextlib
import json

import numpy as np
from numpy.testing import assert_allclose

from api.support import metric, raw_request, receive, send, started
from harness import wait_until
from runtime.support import ok, step


def endless_steps(seed="x", size=1024):
    """Nearly as much work as a request may have. It starts from a float32 [1] and ends in `y`."""
    products = 4000 * 1024**3 // size**3
    steps = [step("add", "row", x=seed, y=np.zeros(size, np.float32))]
    steps += [step("add", "h0", x=np.zeros((size, 1), np.float32), y="row")]
    steps += [step("matmul", f"h{n + 1}", x=f"h{n}", y="h0") for n in range(products)]
    return [*steps, step("reduce_sum", "y", x=f"h{products}")]


def v2_request(model, priority, **inputs):
    tensors = [
        {"name": name, "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
        for name, x in inputs.items()
    ]
    body = json.dumps({"inputs": tensors, "parameters": {"priority": priority}}).encode()
    lines = f"POST /v2/models/{model}/infer HTTP/1.1", "Host: localhost"
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body


def upload(server, steps, outputs=("y",), **inputs):
    signature = {"x": {"dtype": "float32", "shape": [1]}}
    program = {"inputs": inputs, "signature": signature, "steps": steps, "outputs": outputs}
    return ok(server.request("POST", "/v1/models", program))["name"]


def running(server, steps=None, priority=0, waiting=0):
    """The socket of an endless call that has a lane, while so many others wait."""
    model = upload(server, steps or endless_steps())
    return started(server, v2_request(model, priority, x=np.zeros(1)), {"model": model}, waiting)


def queued(server, request):
    """Sends a request, and returns its socket once it waits or has been refused."""

    def arrived():
        return metric(server, "queue_depth") + metric(server, "errors_total")

    before, connection = arrived(), send(server, request)
    wait_until(lambda: arrived() > before, "a call to queue")
    return connection


def answers(connections):
    with contextlib.ExitStack() as stack:
        return [receive(stack.enter_context(each)) for each in connections]


def behind_a_long_call(server, calls):
    """The replies to `calls`, which queue up in order before the server is let go on.

    A call is (op, inputs, attrs), or (path, body).
    """
    with running(server, priority=1):
        connections = [queued(server, raw_request(*_addressed(call))) for call in calls]
    return answers(connections)


def batch_mates(server):
    """Over all calls so far, how many others each one ran with. A batch of n adds n * (n - 1)."""
    return metric(server, "batch_size_sum") - metric(server, "batch_size_count")


def batched(server, calls, batches):
    """The replies to `calls`, which must run in batches of these sizes, and otherwise alone."""
    before, failed = batch_mates(server), metric(server, "failed_merges_total")
    replies = behind_a_long_call(server, calls)
    assert batch_mates(server) - before == sum(n * (n - 1) for n in batches)
    assert metric(server, "failed_merges_total") == failed
    return replies


def assert_as_if_alone(server, calls, batches, tolerance=1e-5, share=0):
    """A value may differ by `tolerance`, plus a `share` of its output's largest."""
    replies = batched(server, calls, batches)
    for call, reply in zip(calls, replies, strict=True):
        alone = server.request("POST", *_addressed(call))
        if alone.status != 200:
            assert (reply.status, reply.body) == (alone.status, alone.body)
            continue
        assert ok(reply)["outputs"].keys() == alone.body["outputs"].keys()
        for name, expected in alone.body["outputs"].items():
            actual = reply.body["outputs"][name]
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            actual, expected = actual.astype(float), expected.astype(float)
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            assert_allclose(actual, expected, atol=tolerance + share * largest)
    return replies


def _addressed(call):
    if len(call) == 2:
        return call
    op, inputs, attrs = call
    return f"/v1/ops/{op}", {"inputs": inputs, "attrs": attrs}

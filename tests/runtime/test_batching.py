"""Calls that wait behind a long one are merged, and nobody can tell from their results."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from prometheus_client.parser import text_string_to_metric_families

from harness import MSGPACK, encode, read_reply, serve, wait_until
from runtime.support import constant, integers, ok, post, refused, step

WIDTH = 32


def total(server, metric):
    text = server.request("GET", "/metrics", headers={"Accept": None}).body.decode()
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return sum(each.value for each in samples if each.name == f"kernelserve_{metric}")


def companions(server):
    """Over all calls so far, how many others each one ran with. A batch of n adds n * (n - 1)."""
    return total(server, "batch_size_sum") - total(server, "batch_size_count")


def behind_a_long_call(server, calls):
    """The replies to `calls`, which queue up in order before the server is let go on."""
    steps = [step("add", "h0", x=np.zeros((1024, 1), np.float32), y=np.zeros(1024, np.float32))]
    steps += [step("matmul", f"h{n + 1}", x=f"h{n}", y="h0") for n in range(4000)]
    steps += [step("reduce_sum", "y", x="h4000")]

    def arrived():
        plans = total(server, "cache_hits_total") + total(server, "cache_misses_total")
        return plans, total(server, "queue_depth") + total(server, "errors_total")

    def send(path, body):
        connection = stack.enter_context(contextlib.closing(server.connect()))
        connection.request("POST", path, encode(body), {"Content-Type": MSGPACK})
        return connection

    with contextlib.ExitStack() as stack:
        plans, settled = arrived()
        long = send("/v1/run", {"inputs": {}, "steps": steps, "outputs": ["y"]})
        wait_until(lambda: arrived()[0] > plans and arrived()[1] == settled, "the long call")
        connections = []
        for op, inputs, attrs in calls:
            connections.append(send(f"/v1/ops/{op}", {"inputs": inputs, "attrs": attrs}))
            wait_until(lambda: arrived()[1] == settled + len(connections), "a call to queue")
        long.close()
        return [read_reply(connection.getresponse()) for connection in connections]


def merged(server, calls, batches):
    """The replies to `calls`, which must run in batches of these sizes, and otherwise alone."""
    before, failed = companions(server), total(server, "failed_merges_total")
    replies = behind_a_long_call(server, calls)
    assert companions(server) - before == sum(n * (n - 1) for n in batches)
    assert total(server, "failed_merges_total") == failed
    return replies


def assert_as_if_alone(server, calls, batches, tolerance=1e-5):
    replies = merged(server, calls, batches)
    for call, reply in zip(calls, replies, strict=True):
        alone = post(server, *call)
        if alone.status != 200:
            assert (reply.status, reply.body) == (alone.status, alone.body)
            continue
        assert ok(reply)["outputs"].keys() == alone.body["outputs"].keys()
        for name, expected in alone.body["outputs"].items():
            actual = reply.body["outputs"][name]
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert_allclose(actual.astype(float), expected.astype(float), atol=tolerance)
    return replies


@pytest.fixture(scope="module")
def weights(server):
    shapes = {"weight_x": (WIDTH, 4 * WIDTH), "weight_h": (WIDTH, 4 * WIDTH), "bias": (4 * WIDTH,)}
    return {name: constant(server, integers(*shape) / 16) for name, shape in shapes.items()}


def sequence(steps, *more, dtype=np.float32):
    return integers(steps, *more, WIDTH, seed=steps, dtype=dtype)


@pytest.mark.parametrize("attrs", [{}, {"reverse": True}])
def test_merged_sequences_equal_lone_ones(server, weights, attrs):
    calls = [("lstm", {"x": sequence(n), **weights}, attrs) for n in (5, 1, 12, 0, 7, 7)]
    for reply in assert_as_if_alone(server, calls, [5]):
        *phases, whole = reply.body["timing"].values()
        assert min(phases) >= 0
        assert sum(phases) == pytest.approx(whole, abs=1)


def test_merged_sequences_keep_their_own_lengths_states_and_layouts(server, weights):
    def state(batch, seed):
        return {"h0": integers(batch, WIDTH, seed=seed) / 4, "c0": integers(batch, WIDTH) / 4}

    inputs = [
        {"x": sequence(5)},
        {"x": sequence(6), **state(1, 1)},
        {"x": sequence(4), **state(1, 2)},
        {"x": sequence(9), "lengths": [4, 0, 5]},
        {"x": sequence(7), "lengths": [1, 6], **state(2, 3)},
        {"x": sequence(8), "lengths": [5, 3], **state(2, 4)},
        {"x": sequence(3, 2)},
        {"x": sequence(4, 2), "lengths": [2, 4]},
    ]
    assert_as_if_alone(server, [("lstm", each | weights, {}) for each in inputs * 2], [2, 4, 2, 4])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_merged_products_equal_lone_ones(server, weights, dtype):
    shared = {"y": weights["weight_x"], "bias": weights["bias"]}
    xs = [sequence(n, dtype=dtype) for n in (1, 3, 0, 8, 1)]
    xs += [sequence(2, 3, dtype=dtype), sequence(1, dtype=dtype)[0]]
    assert_as_if_alone(server, [("matmul", {"x": x, **shared}, {}) for x in xs], [4], tolerance=0)


def test_calls_that_differ_in_more_than_their_rows_keep_the_difference(server, weights):
    y, x = weights["weight_x"], sequence(WIDTH)
    quantised = {"x": x.astype(np.int8), "y": constant(server, integers(WIDTH, 8, dtype=np.int8))}
    calls = [
        ("matmul", {"x": x, "y": y}, {}),
        ("matmul", {"x": x, "y": constant(server, integers(WIDTH, 4 * WIDTH, seed=1))}, {}),
        ("matmul", {"x": x, "y": y}, {"activation": "relu"}),
        ("matmul", {"x": x, "y": y}, {"transpose_x": True}),
        ("matmul", {"x": x.astype(np.float16), "y": y}, {}),
        *(("matmul", {"x": x, "y": y, "bias": integers(128, seed=n)}, {}) for n in (1, 2)),
        *(("matmul", {"x": x, "y": y, "bias": n}, {}) for n in (1.0, 2.0)),
        ("matmul", {"x": x, "y": y, "residual": constant(server, integers(WIDTH, 128))}, {}),
        ("matmul", {"x": x, "y": constant(server, integers(2, WIDTH, 4))}, {}),
        *(("matmul", quantised, {"x_scale": scale}) for scale in (0.5, 2.0)),
        ("mul", {"x": x.reshape(-1, 4, 8), "y": y}, {}),
    ]
    assert_as_if_alone(server, calls * 2, [2] * 7, tolerance=0)


def test_one_callers_nan_reaches_nobody_else(server, weights):
    poisoned = sequence(6)
    poisoned[2, :2] = np.nan, np.inf
    xs = [sequence(4), poisoned, sequence(9), sequence(6)]
    for op, shared in (("lstm", weights), ("matmul", {"y": weights["weight_x"]})):
        replies = assert_as_if_alone(server, [(op, {"x": x, **shared}, {}) for x in xs], [4])
        has_nan = [any(np.isnan(x).any() for x in r.body["outputs"].values()) for r in replies]
        assert has_nan == [False, True, False, False]


def test_one_callers_mistake_fails_nobody_else(server, weights):
    # The two wrong totals would cancel out in a merged batch.
    lengths = [[2, 4], [2, 5], [3, 3], [2, 3], [7, -1], [6, 0]]
    calls = [("lstm", {"x": sequence(6), "lengths": each, **weights}, {}) for each in lengths]
    calls += [("lstm", {"x": sequence(n), **weights}, {}) for n in (2, 3)]
    calls += [("lstm", {"x": integers(6, WIDTH + 1), **weights}, {})]
    replies = assert_as_if_alone(server, calls, [3, 2])
    assert [reply.status for reply in replies] == [200, 422, 200, 422, 422, 200, 200, 200, 422]


def test_waiting_calls_see_the_version_of_a_variable_that_they_report(server, new_variable):
    ones = np.ones((WIDTH, WIDTH), np.float32)
    ref = new_variable(0 * ones)
    product = ("matmul", {"x": ones[:1], "y": ref}, {})
    first = ok(post(server, *product))["variables"][ref["ref"]]
    update = ("axpy", {"x": ones, "y": ref}, {"in_place": True})
    stale = ("matmul", {"x": ones[:1], "y": ref | {"epoch": first["epoch"] + 1}}, {})
    *replies, last = behind_a_long_call(server, [product, product, update] * 3 + [product, stale])
    refused(last, 409, "epoch_mismatch")
    for body in map(ok, replies):
        updates = body["variables"][ref["ref"]]["version"] - first["version"]
        assert_array_equal(body["outputs"].get("out", updates * WIDTH), updates * WIDTH)


def test_a_lone_call_is_a_batch_of_one(server, weights):
    before = companions(server)
    for n in range(1, 5):
        server.call("lstm", {"x": sequence(n), **weights})
    assert companions(server) == before


def test_calls_within_the_limits_are_not_refused_for_being_merged():
    with serve("--max-request-bytes", "16MiB") as server:
        weight = integers(1, 4096)
        call = ("matmul", {"x": integers(400, 1), "y": constant(server, weight)}, {})
        for reply in behind_a_long_call(server, [call] * 4):
            assert_array_equal(ok(reply)["outputs"]["out"], integers(400, 1) @ weight)
        assert total(server, "failed_merges_total") == 1
        server.wait_for_log("a batch failed.*max_request_bytes")


def test_batching_can_be_turned_off():
    with serve("--no-batching") as server:
        call = ("matmul", {"x": sequence(1), "y": constant(server, integers(WIDTH, 8))}, {})
        assert [reply.status for reply in behind_a_long_call(server, [call] * 6)] == [200] * 6
        assert companions(server) == 0

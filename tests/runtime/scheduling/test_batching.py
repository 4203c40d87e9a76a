"""Dynamic batching: calls that wait behind a long one run together, with the same results."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from api.support import metric, wait_for_metric
from harness import QUEUEING, serve
from onnx_models import parse
from runtime.support import constant, integers, ok, post, refused, step, upload_file, variable
from runtime.waiting import (
    answers,
    assert_as_if_alone,
    batch_mates,
    batched,
    behind_a_long_call,
    endless_steps,
    queued,
    running,
    upload,
    v2_request,
)
from served_models import encoded, encoder

WIDTH = 32


@pytest.fixture(scope="module")
def server(queueing):
    return queueing


@pytest.fixture(scope="module")
def y(server):
    return constant(server, integers(WIDTH, 128))


def rows(count, *more, dtype=np.float32):
    return integers(count, *more, WIDTH, seed=count, dtype=dtype)


def calls_to(server, model, inputs):
    path = f"/v1/models/{ok(upload_file(server, model))['name']}"
    calls = [(path, {"inputs": each}) for each in inputs]
    for call in calls:
        server.request("POST", *call)  # so that it has its plan
    return calls


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_batched_matmuls_equal_lone_ones(server, y, dtype):
    xs = [rows(n, dtype=dtype) for n in (1, 3, 8, 1, 70)] + [rows(2, 3, dtype=dtype)]
    calls = [("matmul", {"x": x, "y": y, "bias": integers(128)}, {}) for x in xs]
    for reply in assert_as_if_alone(server, calls, [6], tolerance=0):
        *phases, whole = reply.body["timing"].values()
        assert min(phases) >= 0
        assert sum(phases) == pytest.approx(whole, abs=1)


def test_calls_that_differ_in_more_than_their_rows_keep_the_difference(server, y):
    x = rows(WIDTH)
    quantised = {"x": x.astype(np.int8), "y": constant(server, integers(WIDTH, 8, dtype=np.int8))}
    calls = [
        ("matmul", {"x": x, "y": y}, {}),
        ("matmul", {"x": x[:0], "y": y}, {}),
        ("matmul", {"x": x[0], "y": y}, {}),
        ("matmul", {"x": x, "y": constant(server, integers(WIDTH, 128, seed=1))}, {}),
        ("matmul", {"x": x, "y": y}, {"activation": "relu"}),
        ("matmul", {"x": x, "y": y}, {"transpose_x": True}),
        ("matmul", {"x": x.astype(np.float16), "y": y}, {}),
        *(("matmul", {"x": x, "y": y, "bias": integers(128, seed=n)}, {}) for n in (1, 2)),
        *(("matmul", {"x": x, "y": y, "bias": n}, {}) for n in (1.0, 2.0)),
        *(("matmul", {"x": x, "y": y, "residual": integers(32, 128, seed=n)}, {}) for n in (1, 2)),
        ("matmul", {"x": x, "y": constant(server, integers(2, WIDTH, 4))}, {}),
        *(("matmul", quantised, {"x_scale": scale}) for scale in (0.5, 2.0)),
        *(("matmul", quantised, {"x_zero_point": zero}) for zero in (-1, 2)),
        ("mul", {"x": x.reshape(-1, 4, 8), "y": y}, {}),
    ]
    before = batch_mates(server)
    for call, reply in zip(calls * 2, behind_a_long_call(server, calls * 2), strict=True):
        alone = ok(post(server, *call))["outputs"]["out"]
        assert_array_equal(ok(reply)["outputs"]["out"], alone, strict=True)
    assert batch_mates(server) - before > len(calls)


def test_one_callers_nan_reaches_nobody_else(server, y):
    poisoned = rows(6)
    poisoned[2, :2] = np.nan, np.inf
    calls = [("matmul", {"x": x, "y": y}, {}) for x in (rows(4), poisoned, rows(9))]
    replies = assert_as_if_alone(server, calls, [3], tolerance=0)
    assert [np.isnan(each.body["outputs"]["out"]).any() for each in replies] == [0, 1, 0]


def test_calls_to_a_model_are_batched_whatever_their_lengths(server):
    ids = [integers(*shape, dtype=np.int64) + 3 for shape in ((1, 5), (2, 1), (1, 16), (3, 7))]
    calls = calls_to(server, encoder(width=WIDTH), [{"ids": each} for each in ids])
    for each, reply in zip(ids, batched(server, calls, [4]), strict=True):
        assert_array_equal(ok(reply)["outputs"]["hidden"], encoded(each, width=WIDTH))


def test_one_callers_mistake_fails_nobody_else(server):
    ids = [np.array([each]) for each in ([1, 2], [1, 99, 2], [3, 4, 5])]
    calls = calls_to(server, encoder(width=WIDTH), [{"ids": each} for each in ids])
    replies = assert_as_if_alone(server, calls, [2], tolerance=0)
    assert [reply.status for reply in replies] == [200, 422, 200]


def test_different_programs_share_a_weight(server, y):
    first = [step("relu", "h", x=rows(3)), step("matmul", "out", x="h", y=y)]
    second = [step("matmul", "h", x=rows(5), y=y), step("softmax", "out", x="h")]
    calls = [("/v1/run", {"steps": steps, "outputs": ["out"]}) for steps in (first, second)]
    assert_as_if_alone(server, calls, [2], tolerance=0)


def test_a_dynamically_quantised_model_scales_each_caller_alone(server):
    text = f"""(float[n, {WIDTH}] x) => (float[n, 48] y) {{
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)
        reals = Cast<to = 1>(sums)
        y = Mul(reals, scale)
    }}"""
    model = parse(text, w=integers(WIDTH, 48, dtype=np.int8))
    xs = [rows(3) / 1000, rows(5) * 1000, rows(2) + 7]
    assert_as_if_alone(server, calls_to(server, model, [{"x": x} for x in xs]), [3], tolerance=0)


@pytest.mark.parametrize(("kernel", "channels"), [(1, 32), (3, 32), (3, 256)])
def test_convolutions_are_batched_at_equal_sizes(server, kernel, channels):
    weight = constant(server, integers(channels, channels, kernel, kernel))
    xs = [integers(n, channels, 7, 7, seed=n) for n in (1, 2, 1)] + [integers(1, channels, 9, 5)]
    calls = [("conv", {"x": x, "weight": weight}, {"padding": kernel // 2}) for x in xs]
    before = batch_mates(server)
    for call, reply in zip(calls, behind_a_long_call(server, calls), strict=True):
        assert_array_equal(ok(reply)["outputs"]["out"], ok(post(server, *call))["outputs"]["out"])
    assert batch_mates(server) - before >= 3 * 2


def test_a_caller_who_leaves_a_batch_stops_nobody_else(server):
    """The last call is a little more urgent than the batch, so it preempts it as it starts."""
    base, weight = integers(4, 2048), constant(server, np.eye(2048, dtype=np.float32))
    steps = [step("add", "h0", x="x", y=base)]
    steps += [step("matmul", f"h{n + 1}", x=f"h{n}", y=weight) for n in range(100)]
    model, endless = upload(server, steps, ["h100"]), upload(server, endless_steps())
    ok(server.request("POST", "/v1/warmup", [{"model": model}, {"model": endless}]))
    gone, mates = metric(server, "errors_total", code="caller_gone"), batch_mates(server)
    with running(server, priority=1):
        calls = [v2_request(model, 1 << 40, x=np.float32([n])) for n in range(3)]
        leaving, *staying = (queued(server, each) for each in calls)
        preempting = queued(server, v2_request(endless, (1 << 40) - 1, x=np.zeros(1)))
    wait_for_metric(server, "queue_depth", 0)
    leaving.close()
    preempting.close()
    for n, reply in enumerate(answers(staying), 1):
        assert_array_equal(ok(reply)["outputs"][0]["data"], base.ravel() + n)
    assert batch_mates(server) > mates
    wait_for_metric(server, "errors_total", gone + 3, code="caller_gone")


def test_waiting_calls_keep_their_places_among_updates(server):
    ones = np.ones((WIDTH, WIDTH), np.float32)
    ref = variable(server, "batched", 0 * ones)
    product = ("matmul", {"x": ones[:1], "y": ref}, {})
    first = ok(post(server, *product))["variables"]["batched"]
    update = ("axpy", {"x": ones, "y": ref}, {"in_place": True})
    stale = ("matmul", {"x": ones[:1], "y": ref | {"epoch": first["epoch"] + 1}}, {})
    calls = [product, product, update] * 3 + [product, stale]
    *replies, last = batched(server, calls, [2, 2, 2])
    refused(last, 409, "epoch_mismatch")
    for body, updates in zip(map(ok, replies), [0, 0, 1, 1, 1, 2, 2, 2, 3, 3], strict=True):
        assert body["variables"]["batched"]["version"] == first["version"] + updates
        assert_array_equal(body["outputs"].get("out", updates * WIDTH), updates * WIDTH)


def test_a_lone_call_is_a_batch_of_one(server, y):
    before = batch_mates(server)
    for n in range(1, 5):
        server.call("matmul", {"x": rows(n), "y": y})
    assert batch_mates(server) == before


def test_a_batch_stays_within_the_memory_of_one_request():
    with serve("--max-request-bytes", "32MiB", "--threads", 2) as server:
        x, weight = integers(800, 1), integers(1, 4096)  # 12.5 MiB of results
        call = ("matmul", {"x": x, "y": constant(server, weight)}, {})
        for reply in batched(server, [call] * 4, [2, 2]):
            assert_array_equal(ok(reply)["outputs"]["out"], x @ weight)


def test_the_statistics_count_a_batched_run_once(server, y):
    def statistics():
        (entry,) = ok(server.request("GET", "/v2/models/matmul/stats"))["model_stats"]
        runs = {each["batch_size"]: each["compute_infer"]["count"] for each in entry["batch_stats"]}
        return np.array([entry["inference_count"], entry["execution_count"], runs.get(3, 0)])

    calls = [("matmul", {"x": rows(2), "y": y}, {})] * 3
    server.call(*calls[0])
    before = statistics()
    batched(server, calls, [3])
    assert (statistics() - before).tolist() == [3, 1, 1]


def test_batching_can_be_turned_off():
    with serve("--no-batching", "--threads", 2, program=QUEUEING) as server:
        call = ("matmul", {"x": rows(1), "y": constant(server, integers(WIDTH, 8))}, {})
        assert [reply.status for reply in batched(server, [call] * 6, [])] == [200] * 6

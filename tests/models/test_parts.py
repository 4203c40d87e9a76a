"""A served model whose sizes or branches depend on data is a model like any other."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from api.support import metric, send, wait_for_metric
from harness import serve
from kernelserve_client import KernelserveError
from onnx_models import parse
from runtime.support import infer, ok, refused, run, step, upload_file, warmth
from runtime.waiting import assert_as_if_alone, v2_request

WEIGHT = np.random.default_rng(0).standard_normal((256, 256)).astype("f") / 16


def repeater():
    """It repeats its rows as often as the first of them says, between two layers."""
    text = """(float[n, 256] x) => (float[m, 256] y) {
        h = MatMul(x, w)  flat = Reshape(x, all)  times = Gather(flat, first)
        k = Cast<to=7>(times)  to = Concat<axis=0>(k, one)  t = Tile(h, to)  y = MatMul(t, w) }"""
    return parse(text, w=WEIGHT, all=[-1], first=[0], one=[1])


def rows(times, count=2):
    x = np.random.default_rng(count).standard_normal((count, 256)).astype("f")
    x[0, 0] = times
    return x


def repeated(x):
    return np.tile(x @ WEIGHT @ WEIGHT, (int(x[0, 0]), 1))


def upload(server, model):
    return ok(upload_file(server, model))["name"]


def test_each_computed_size_has_a_plan_in_the_cache(cold):
    name = upload(cold, repeater())
    assert ok(cold.request("GET", f"/v1/models/{name}"))["outputs"]["y"]["shape"] == ["m", 256]
    for times, cache in (3, "miss"), (3, "hit"), (5, "miss"), (3, "hit"), (0, "miss"):
        body = ok(infer(cold, name, x=rows(times)))
        assert_allclose(body["outputs"]["y"], repeated(rows(times)), atol=1e-4)
        assert warmth(body) == cache


def test_a_profile_has_the_steps_of_every_part(server):
    body = ok(infer(server, upload(server, repeater()), profile=True, x=rows(3)))
    shapes = [each["shapes"] for each in body["kernels"] if each["op"] == "matmul"]
    assert shapes == [[[2, 256]], [[6, 256]]]


@pytest.mark.parametrize("times", [1e6, 1e12, 1e18])
def test_a_size_past_a_limit_is_refused_and_the_model_goes_on(small, times):
    name = upload(small, repeater())
    refused(infer(small, name, x=rows(times)), 413, "too_large")
    assert_allclose(ok(infer(small, name, x=rows(2)))["outputs"]["y"], repeated(rows(2)), atol=1e-4)


def test_the_work_of_all_the_parts_counts_together():
    text = """(float[n, 256] x) => (float[] y) {
        h = MatMul(x, w)  top = ReduceMax(h)  c = Cast<to=9>(top)
        y = If(c) <then_branch = a () => (float[] p) { p = MatMul(h, w) },
                   else_branch = b () => (float[] q) { q = Identity(top) }> }"""
    with serve("--max-request-work", "2.2e8") as server:  # each layer takes 1.3e8
        name = upload(server, parse(text, w=WEIGHT))
        ok(infer(server, name, x=np.zeros((1000, 256), "f")))
        error = refused(infer(server, name, x=rows(1, 1000)), 413, "too_large")
        assert "max_request_work" in error["message"]


def test_calls_with_different_sizes_are_batched(queueing):
    text = """(float[n, 256] x) => (float[] y) {
        h = MatMul(x, w)  top = ReduceMax<keepdims=0>(h, columns)  high = Greater(top, bar)
        y = Compress<axis=0>(x, high) }"""
    path = f"/v1/models/{upload(queueing, parse(text, w=WEIGHT, columns=[1], bar=np.float32(3)))}"
    calls = [(path, {"inputs": {"x": rows(0, count)}}) for count in (40, 50, 60)]
    for call in calls:
        assert 0 < len(ok(queueing.request("POST", *call))["outputs"]["y"]) < 40
    assert_as_if_alone(queueing, calls, [3])


def test_a_later_part_pauses_and_stops(queueing):
    products = "  ".join(f"h{n + 1} = MatMul(h{n}, h0)" for n in range(60))
    text = f"""(float[2, 2] x) => (float[] y) {{
        top = ReduceMax(x)  flat = Reshape(top, all)  k = Cast<to=7>(flat)
        to = Concat<axis=0>(k, k)  h0 = Expand(top, to)  {products}  y = ReduceSum(h60) }}"""
    name, short = upload(queueing, parse(text, all=[-1])), upload(queueing, repeater())
    misses = metric(queueing, "cache_misses_total")
    stopped = metric(queueing, "errors_total", code="caller_gone")
    with send(queueing, v2_request(name, 0, x=np.full((2, 2), 4096))):  # nearly the most work
        wait_for_metric(queueing, "cache_misses_total", misses + 2)
        ok(infer(queueing, short, x=rows(3, 50)))
    wait_for_metric(queueing, "errors_total", stopped + 1, code="caller_gone")


def test_a_sequence_keeps_state_of_a_computed_size(ks):
    text = """(float[n] x, float[k] state) => (float[] y, float[k2] next) {
        high = Greater(x, zero)  new = Compress(x, high)  next = Concat<axis=0>(state, new)
        total = ReduceSum(next)  large = Greater(total, ten)
        y = If(large) <then_branch = a () => (float[] p) { p = Neg(total) },
                       else_branch = b () => (float[] q) { q = Tile(total, big) }> }"""
    proto = parse(text.replace("big", "two"), zero=np.float32(0), ten=np.float32(10), two=[2])
    model = ks.load(proto.SerializeToString(), state={"state": "next"})
    with ks.sequence(model) as sequence:
        steps = [1, -1, 2], [-5], [4, 5]
        got = [sequence.run({"x": np.float32(x)}).y.tolist() for x in steps]
    assert got == [[3, 3], [3, 3], [-12]]


def test_a_refused_step_leaves_the_state_as_it_was(ks):
    text = """(float[2, 1] x, float[1] state) => (float[] y, float[1] next) {
        top = ReduceMax<keepdims=0>(x)  next = Add(state, top)  k = Cast<to=7>(next)
        y = ConstantOfShape(k) }"""
    with ks.sequence(ks.load(parse(text).SerializeToString(), state={"state": "next"})) as sequence:
        assert sequence.run({"x": np.float32([[2], [0]])}).y.shape == (2,)
        with pytest.raises(KernelserveError, match="max_request"):
            sequence.run({"x": np.float32([[1e13], [0]])})
        assert sequence.run({"x": np.float32([[1], [0]])}).y.shape == (3,)


def test_an_input_may_be_a_variable_or_int32(server, new_variable):
    name = upload(server, parse("(int64[n, m] x) => (int64[] y) { y = NonZero(x) }"))
    x = np.int32([[0, 4], [5, 0]])
    assert ok(infer(server, name, x=x))["outputs"]["y"].tolist() == [[0, 1], [1, 0]]
    body = ok(infer(server, upload(server, repeater()), x=(ref := new_variable(rows(2)))))
    assert_allclose(body["outputs"]["y"], repeated(rows(2)), atol=1e-4)
    assert list(body["variables"]) == [ref["ref"]]


def test_it_cannot_be_a_step_or_skip_padding(server):
    steps = [
        {
            **step("run_model", attrs={"model": upload(server, repeater())}, x="x"),
            "outputs": {"y": "y"},
        }
    ]
    error = refused(run(server, {"x": rows(2)}, steps, ["y"]), 422)
    assert "depend on data cannot be a program's step" in error["message"]
    error = refused(upload_file(server, repeater(), query="?skip_padding=x"), 422)
    assert "depend on data" in error["message"]


def test_a_warm_up_plans_the_parts(cold):
    body = {"model": upload(cold, repeater()), "dims": {"n": 2}}
    ok(cold.request("POST", "/v1/warmup", body))
    assert warmth(ok(infer(cold, body["model"], x=rows(16)))) == "hit"

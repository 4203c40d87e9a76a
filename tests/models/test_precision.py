"""`precision`: which layers it reaches in models and programs, and what a description says."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cpus import capped
from harness import QUEUEING, serve
from kernelserve_client import Client, Program
from onnx_models import parse
from runtime.support import infer, ok, upload_file
from runtime.waiting import assert_as_if_alone
from served_models import save

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((9, 128), np.float32)
W, V = RANDOM.standard_normal((2, 128, 128), np.float32) / 11
HEAD = RANDOM.standard_normal((128, 3), np.float32)


def network():
    text = """(float[n, 128] x) => (float[n, 3] y, float[n, n] similar) {
        [wide] h = MatMul(x, w)
        [narrow] y = MatMul(h, head)
        flipped = Transpose(h)
        [computed] similar = MatMul(h, flipped)
    }"""
    return parse(text, w=W, head=HEAD)


def dense():
    text = "(float[n, 128] x) => (float[n, 128] h) { h = MatMul(x, w) }"
    return parse(text, w=W).SerializeToString()


def described(server, model):
    return ok(server.request("GET", f"/v1/models/{model.name}"))


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def assert_int8(got, want):
    assert got.dtype == want.dtype and 1e-3 < error(got, want) < 0.03


def test_only_layers_that_gain_are_rounded(server):
    exact, rounded = (
        ok(upload_file(server, network(), query=query)) for query in ("", "?precision=int8")
    )
    assert "layers" not in exact and rounded["precision"] == "int8"
    (wide,), (narrow, computed) = rounded["layers"]["int8"], rounded["layers"]["float32"]
    assert "wide" in wide and "narrow" in narrow and "computed" in computed
    assert (rounded["inputs"], rounded["outputs"]) == (exact["inputs"], exact["outputs"])
    assert error(ok(infer(server, exact["name"], x=X))["outputs"]["y"], X @ W @ HEAD) < 1e-5

    outputs = ok(infer(server, rounded["name"], ["h", "y"], x=X))["outputs"]
    assert_int8(outputs["h"], X @ W)
    assert error(outputs["y"], outputs["h"] @ HEAD) < 1e-5
    assert_array_equal(ok(infer(server, rounded["name"], x=X))["outputs"]["y"], outputs["y"])


def test_a_weight_that_is_also_a_table_stays_exact_there(ks):
    text = """(int64[n] ids) => (float[n, 128] rows, float[n, 128] y) {
        rows = Gather(w, ids)
        y = MatMul(rows, w)
    }"""
    model = ks.load(parse(text, w=W).SerializeToString(), precision="int8")
    result = ks.run_model(model, {"ids": np.arange(128)})
    assert_array_equal(result.rows, W)
    assert_int8(result.y, W @ W)


def test_a_model_that_needs_its_sizes_is_rounded_too(server, ks):
    text = "(float[a, n, 128] x) => (float[n, 128] y) { rows = Squeeze(x) y = MatMul(rows, w) }"
    model = ks.load(parse(text, w=W).SerializeToString(), precision="int8")
    assert described(server, model)["layers"] is None
    assert_int8(ks.run_model(model, {"x": X[None]}).y, X @ W)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_quantised_model_is_left_alone(ks, precision):
    text = """(float[n, 128] x) => (int32[n, 128] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, w, zero)
    }"""
    source = parse(text, w=(W * 250).astype(np.int8))
    model = ks.load(source.SerializeToString(), precision=precision)
    exact = ks.run_model(ks.load(source.SerializeToString()), {"x": X}).y
    assert_array_equal(ks.run_model(model, {"x": X}).y, exact)


def test_a_program_rounds_its_constants_and_no_other_factor(server, ks):
    w, v, variable = ks.put(W), ks.put(V), ks.variable("precision-v", V)
    p = Program()
    x, given = p.input("x", "float32", ["n", 128]), p.input("given", "float32", [128, 128])
    merged = p.matmul(w, v)
    p.output(constant=x @ w, folded=x @ merged, merged=merged, trained=x @ variable, sent=x @ given)
    inputs = {"x": X, "given": V}
    assert error(ks.run(p, inputs).constant, X @ W) < 1e-5

    model = ks.load(p, precision="int8")
    result = ks.run_model(model, inputs)
    assert_int8(result.constant, X @ W)
    assert_int8(result.folded, X @ W @ V)
    for got, want in (result.merged, W @ V), (result.trained, X @ V), (result.sent, X @ V):
        assert error(got, want) < 1e-5
    assert error(ks.run(p, inputs).constant, X @ W) < 1e-5
    variable.delete()


def test_a_model_keeps_its_precision_as_a_step(ks):
    inner = Program()
    inner.output(h=inner.input("x", "float32", ["n", 128]) @ ks.put(W))
    for source in inner, dense():
        model = ks.load(source, precision="int8")
        p = Program()
        h = p.run_model(model, {"x": p.input("x", "float32", ["n", 128])}).h
        p.output(h=h, y=h @ ks.put(V))
        result = ks.run(p, {"x": X})
        assert_int8(result.h, X @ W)
        assert error(result.y, result.h @ V) < 1e-5


def test_a_folder_gives_a_program_and_its_models_their_precision(ks, tmp_path):
    p = Program()
    inputs = {"x": p.input("x", "float32", ["n", 128])}
    h = p.run_model(ks.load(dense()), inputs).h
    p.output(h=h, y=h @ ks.put(V))
    p.save(tmp_path / "program")
    settings = json.loads((tmp_path / "program/model.json").read_text())
    (tmp_path / "program/model.json").write_text(json.dumps(settings | {"precision": "int8"}))
    save(network(), tmp_path / "file/model.onnx")
    (tmp_path / "file/model.json").write_text('{"format_version": 2, "precision": "int8"}')

    with serve("--models", tmp_path) as server, Client(server.url) as client:
        counts = {each["name"]: len(each["layers"]["int8"]) for each in client.models()}
        assert counts == {"file": 1, "program": 2}
        result = client.run_model("program", {"x": X})
        assert_int8(result.h, X @ W)
        assert_int8(result.y, result.h @ V)
        assert_int8(client.run_model("file", {"x": X}).y, X @ W @ HEAD)


@pytest.fixture
def without_amx():
    with serve("--threads", 2, program=QUEUEING, env=capped("cooper lake")) as running:
        yield running


# With AMX, oneDNN adds up a lone narrow row of bfloat16 in another order than several rows.
@pytest.mark.parametrize(
    ("cpu", "precision", "share"),
    [("queueing", "int8", 0), ("without_amx", "bfloat16", 0), ("queueing", "bfloat16", 1e-6)],
)
def test_batched_calls_get_what_they_would_alone(request, cpu, precision, share):
    queueing = request.getfixturevalue(cpu)
    text = """(float[1, 128, n] x) => (float[1, n, 128] y) {
        filtered = Conv<pads = [1, 1]>(x, filters)
        rows = Transpose<perm = [0, 2, 1]>(filtered)
        y = MatMul(rows, w)
    }"""
    source = parse(text, w=W, filters=np.stack([W, V, W.T], axis=2))
    held = ok(upload_file(queueing, source, query=f"?precision={precision}"))
    if precision not in held["layers"]:
        pytest.skip(f"this CPU keeps float32 in place of {precision}")
    xs = [X[:3], X[:5] * np.float32("nan"), X[:1] * np.float32(1e20), X]
    calls = [(f"/v1/models/{held['name']}", {"inputs": {"x": x.T[None].copy()}}) for x in xs]
    for call in calls:
        ok(queueing.request("POST", *call))  # so that it has its plan
    assert_as_if_alone(queueing, calls, [4], tolerance=0, share=share)


def test_gradients_pass_through_rounded_layers(ks):
    inner = Program()
    inner.output(h=inner.input("x", "float32", ["n", 128]) @ ks.put(W))
    for source in inner, dense():
        p = Program()
        x = p.input("x", "float32", ["n", 128])
        h = p.run_model(ks.load(source, precision="int8"), {"x": x}).h
        p.output(grad=p.gradients(p.reduce_sum(p.multiply(h, h)), [x])[0])
        assert_int8(ks.run(p, {"x": X}).grad, 2 * X @ W @ W.T)


def test_a_layer_that_is_being_trained_stays_exact(ks):
    weight = ks.variable("precision-lstm", np.tile(W, 4))
    p = Program()
    hidden = p.lstm(p.input("x", "float32", ["n", 128]), weight, ks.put(np.tile(V, 4))).hidden
    p.output(grad=p.gradients(p.reduce_sum(hidden), [weight])[0])
    got = ks.run_model(ks.load(p, precision="int8"), {"x": X}).grad
    assert_array_equal(got, ks.run(p, {"x": X}).grad)
    weight.delete()

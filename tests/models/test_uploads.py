"""POST /v1/models with a program."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import serve
from runtime.support import cache, constant, integers, ok, read, refused, residents, spec, step

PROGRAM = {
    "signature": {"x": spec("batch", 2)},
    "steps": [step("matmul", "h", x="x", y=[[1, 0, 2], [0, 1, 2]]), step("relu", "y", x="h")],
    "outputs": ["y", "h"],
}


def upload(server, program):
    return f"/v1/models/{ok(server.request('POST', '/v1/models', program))['name']}"


def test_a_program_is_stored_described_called_and_deleted(server):
    path = upload(server, PROGRAM)
    described = ok(server.request("GET", path))
    assert described["inputs"] == {"x": {"dtype": "float32", "shape": ["batch", 2]}}
    assert described["outputs"]["y"] == {"dtype": "float32", "shape": ["batch", 3]}
    assert ok(server.request("GET", "/v1/models"))["models"] == []
    assert described["name"] not in residents(server)

    call = {"inputs": {"x": [[1, -2]]}, "outputs": ["y"]}
    body = ok(server.request("POST", path, call))
    assert {name: out.tolist() for name, out in body["outputs"].items()} == {"y": [[1, 0, 0]]}
    ok(server.request("DELETE", path))
    for method in "POST", "GET", "DELETE":
        refused(server.request(method, path, call), 404, "model_not_found")


def test_the_name_follows_the_content_and_not_its_spelling(server):
    respelt = dict(reversed(PROGRAM.items())) | {"signature": {"x": spec("batch", 2, dtype="f32")}}
    as_json = server.request(
        "POST", "/v1/models", json.dumps(respelt).encode(), {"Content-Type": None}
    )
    assert f"/v1/models/{ok(as_json)['name']}" == upload(server, PROGRAM)
    assert upload(server, PROGRAM | {"outputs": ["y"]}) != upload(server, PROGRAM)


def test_refs_are_looked_up_by_every_call(server, new_variable):
    weight = integers(3, seed=71)
    ref, total = constant(server, weight), new_variable(np.zeros(3, np.float32))
    steps = [step("add", "y", x="x", y="w"), step("axpy", None, {"in_place": True}, x="y", y=total)]
    path = upload(server, {"inputs": {"w": ref}, "steps": steps, "outputs": []})

    def call(**inputs):
        return server.request("POST", path, {"inputs": inputs})

    assert "'x'" in refused(call(), 422, "missing_input")["message"]
    assert list(ok(call(x=1))["variables"]) == [total["ref"]]
    ok(server.request("DELETE", f"/v1/tensors/{ref['ref']}"))
    assert refused(call(x=1), 404, "tensor_not_found")["names"] == [ref["ref"]]
    ok(call(x=1, w=ref | {"tensor": weight}))
    assert_array_equal(read(server, total), 2 * (weight + 1))
    ok(server.request("DELETE", f"/v1/tensors/{total['ref']}"))
    refused(call(x=1), 404, "tensor_not_found")


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"steps": [step("rellu", "y", x="x")]}, "operator_not_found", "step 0 (rellu)"),
        ({"steps": [step("matmul", "y", x="x", y=[[1]])]}, "shape_mismatch", "x [batch, 2]"),
        ({"outputs": ["z"]}, "invalid_program", "'z'"),
        ({"outputs": None}, "invalid_request", "outputs is required: a list of the names"),
        ({"outputs": None, "output": ["y"]}, "invalid_request", "Did you mean 'outputs'"),
        ({"steps": {}}, "invalid_request", "steps must be a list of steps, but is {}"),
        ({"steps": [{"op": 1}]}, "invalid_request", "step 0: op must be an operator's name"),
        ({"steps": [{"op": "relu", "outputs": ["y"]}]}, "invalid_request", '{"out": "h"}'),
        ({"steps": [{"op": "relu", "input": {}}]}, "invalid_request", "step 0 (relu): unknown key"),
        ({"steps": [step("relu", x={"dtype": "f32"})]}, "invalid_tensor", "(relu): input 'x': "),
        ({"inputs": {"w": "x"}}, "invalid_tensor", "input 'w': "),
        ({"signature": {"x": spec(-1)}}, "invalid_request", "signature of 'x': shape must be"),
        ({"signature": {"x": spec(dtype="int46")}}, "invalid_tensor", "Did you mean 'int64'"),
        ({"signature": {"x": 3}}, "invalid_request", "must be a map of dtype, shape"),
    ],
)
def test_a_mistake_is_named_at_the_upload(server, change, code, words):
    error = server.request("POST", "/v1/models", PROGRAM | change).body["error"]
    assert (error["code"], words in error["message"]) == (code, True), error


def test_an_upload_is_counted_and_evicted_with_the_constants():
    with serve("--max-store-bytes", "100KiB") as server:
        path = upload(server, PROGRAM)
        constant(server, integers(24_000))
        refused(server.request("GET", path), 404, "model_not_found")
        upload(server, PROGRAM)
        assert residents(server) == {}


@pytest.mark.parametrize("apart", [0, 0.002, 0.01])
def test_callers_of_one_new_shape_share_one_build(server, apart):
    """Those that come later find the build at different stages."""
    epsilons = [apart + n / 9e3 for n in range(300)]
    steps = [
        step("layer_norm", f"h{n + 1}", {"epsilon": e}, x=f"h{n}") for n, e in enumerate(epsilons)
    ]
    path = upload(server, {"signature": {"h0": spec("n", 8)}, "steps": steps, "outputs": ["h300"]})
    before = cache(server)["misses"]
    body = {"inputs": {"h0": integers(3, 8)}}

    def call(number):
        time.sleep(number * apart)
        return ok(server.request("POST", path, body))

    with ThreadPoolExecutor(16) as pool:
        bodies = list(pool.map(call, range(16)))
    assert cache(server)["misses"] == before + 1
    assert len({body["outputs"]["h300"].tobytes() for body in bodies}) == 1

    late = {"Kernelserve-Timeout-Ms": "0"}
    refused(server.request("POST", path, {"inputs": {"h0": integers(5, 8)}}, late), 504)
    assert cache(server)["misses"] == before + 1

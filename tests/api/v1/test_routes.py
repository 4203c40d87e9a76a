"""What each route answers. tests/ops checks the numbers."""

import re

import numpy as np
import pytest

from api.support import ADD, ADD_JSON, JSON, added, message, refusal
from harness import MSGPACK
from kernelserve import __version__

PHASES = ["receive", "decode", "queue", "prepare", "compute", "encode"]


@pytest.mark.parametrize("accept", [MSGPACK, "application/json"])
def test_the_phases_add_up_and_match_the_header(server, accept):
    reply = server.request("POST", "/v1/ops/add", ADD, {"Accept": accept})
    timing = reply.body["timing"]
    assert all(type(value) is float and value >= 0 for value in timing.values())
    assert sum(timing[f"{phase}_us"] for phase in PHASES) == pytest.approx(timing["total_us"])
    in_header = re.findall(r"(\w+);dur=([\d.]+)", reply.headers["Server-Timing"])
    assert {f"{name}_us": float(ms) * 1e3 for name, ms in in_header} == pytest.approx(timing)


@pytest.mark.parametrize(
    ("content_type", "accept", "expected"),
    [
        ("application/x-msgpack", None, MSGPACK),
        ("application/vnd.msgpack", "*/*", MSGPACK),
        (MSGPACK, "text/html", MSGPACK),
        (MSGPACK, "application/json, application/msgpack", MSGPACK),
        (MSGPACK, "application/msgpack;q=0.5, application/json", "application/json"),
        ("application/json", "application/x-msgpack", MSGPACK),
        (None, None, "application/json"),
    ],
)
def test_the_reply_follows_the_request_unless_accept_differs(
    server, content_type, accept, expected
):
    body = ADD if "msgpack" in (content_type or "") else ADD_JSON
    headers = {"Content-Type": content_type, "Accept": accept}
    reply = server.request("POST", "/v1/ops/add", body, headers)
    assert added(reply) and reply.headers["Content-Type"] == expected


@pytest.mark.parametrize(
    ("method", "path", "body", "expected", "cause"),
    [
        ("GET", "/nowhere", None, (404, "not_found"), "/docs"),
        ("GET", "/docs/assets/none.js", None, (404, "not_found"), "/docs"),
        ("GET", "/v1/run", None, (405, "method_not_allowed"), "takes POST"),
        ("POST", "/v1/ops/matmull", ADD, (404, "operator_not_found"), "'matmul'"),
        ("POST", "/v1/models/none", ADD, (404, "model_not_found"), "'none'"),
        ("GET", "/v1/tensors/none", None, (404, "tensor_not_found"), "none"),
        ("POST", "/v1/ops/add", b"", (400, "unreadable"), "empty"),
        ("POST", "/v1/ops/add", b"\x81\xa1a", (400, "unreadable"), "not msgpack"),
        ("POST", "/v1/ops/add", ADD_JSON, (400, "unreadable"), "application/json"),
        ("POST", "/v1/ops/add", [1], (422, "invalid_request"), "must be a map"),
        ("POST", "/v1/ops/add", ADD | {"atrs": {}}, (422, "invalid_request"), "mean 'attrs'"),
        ("POST", "/v1/ops/add", ADD | {"outputs": "out"}, (422, "invalid_request"), "a list"),
        ("POST", "/v1/ops/add", {"inputs": {"x": "a"}}, (422, "invalid_tensor"), "add: input 'x'"),
        ("POST", "/v1/run", {"steps": [1], "outputs": []}, (422, "invalid_request"), "step 0"),
        ("POST", "/v1/warmup", {"plans": [{}]}, (422, "invalid_request"), "plan 0"),
    ],
)
def test_a_mistake_gets_its_code_and_cause(server, method, path, body, expected, cause):
    reply = server.request(method, path, body)
    assert refusal(reply) == expected
    assert cause in message(reply)


def test_a_wrong_method_lists_the_right_ones(server):
    assert server.request("POST", "/v1/tensors/w").headers["Allow"] == "DELETE, GET, HEAD, PUT"


def test_a_constant_is_stored_read_and_used(server):
    weight = np.arange(20_000, dtype=np.float32)
    name = server.request("POST", "/v1/tensors", weight).body["name"]
    np.testing.assert_array_equal(server.request("GET", f"/v1/tensors/{name}").body, weight)
    out = server.call("add", {"x": {"ref": name}, "y": 1})["outputs"]["out"]
    np.testing.assert_array_equal(out, weight + 1)
    assert name in [each["name"] for each in server.request("GET", "/v1/tensors").body["tensors"]]
    assert refusal(server.request("PUT", f"/v1/tensors/{name}", weight + 1)) == (
        422,
        "hash_mismatch",
    )


def test_a_variable_is_created_once_and_can_be_written_back(server):
    path, only_new = "/v1/tensors/routes.v", {"If-None-Match": "*"}
    created = server.request("PUT", path, np.float32([1, 2]), only_new).body
    attached = server.request("PUT", path, np.float32([3, 4]), only_new).body
    assert (created["created"], attached["created"]) == (True, False)

    read = server.request("GET", path, headers={"Accept": "application/json"}).body
    assert (read["data"], read["variables"]) == ([1, 2], created["variables"])
    assert server.request("PUT", path, read).body["version"] == created["version"] + 1
    assert server.request("DELETE", path).status == 200
    assert server.request("GET", path).status == 404


def test_an_idempotency_key_applies_an_update_once(server):
    server.request("PUT", "/v1/tensors/routes.once", np.float32([0]))

    def update(x):
        body = {"inputs": {"x": [x], "y": {"ref": "routes.once"}}, "attrs": {"in_place": True}}
        return server.request("POST", "/v1/ops/axpy", body, {"Idempotency-Key": "routes-1"})

    assert [update(1).status, update(1).status] == [200, 200]
    assert refusal(update(2)) == (422, "idempotency_key_reused")
    assert server.request("GET", "/v1/tensors/routes.once").body.tolist() == [1]


def test_a_warm_up_makes_the_first_call_a_hit(server):
    spec = {"dtype": "f32", "shape": [37, 41]}
    plan = {"op": "subtract", "inputs": {"x": spec, "y": spec}}
    assert server.request("POST", "/v1/warmup", {"plans": [plan]}).body == {"built": 1, "cached": 0}
    assert server.request("POST", "/v1/warmup", plan).body == {"built": 0, "cached": 1}
    x = np.ones((37, 41), np.float32)
    assert server.call("subtract", {"x": x, "y": x})["kernels"][0]["cache"] == "hit"


def test_the_cache_can_be_emptied(small):
    assert added(small.request("POST", "/v1/ops/add", ADD))
    assert small.request("GET", "/v1/cache").body["entries"] > 0
    assert small.request("DELETE", "/v1/cache").body["entries"] == 0


def test_a_model_is_listed_and_needs_only_its_inputs(small):
    assert [each["name"] for each in small.request("GET", "/v1/models").body["models"]] == [
        "double"
    ]
    reply = small.request("POST", "/v1/models/double", b'{"inputs": {"x": [[1, 2]]}}', JSON)
    assert reply.body["outputs"]["y"] == {"dtype": "float32", "shape": [1, 2], "data": [2, 4]}


def test_a_large_result_is_whole_in_json(server):
    x = np.arange(100_000, dtype=np.float32)
    body = {"inputs": {"x": x, "y": "Infinity"}}
    reply = server.request("POST", "/v1/ops/minimum", body, {"Accept": "application/json"})
    assert reply.body["outputs"]["out"]["data"] == x.tolist()


def test_info_names_the_versions_and_the_machine(server):
    info = server.request("GET", "/v1/info", headers={"Accept": None}).body
    assert info["version"] == __version__
    assert info["onednn"].startswith("3.") and info["isa"] and info["threads"] >= 1
    assert info["limits"]["max_body_bytes"] == 256 << 20

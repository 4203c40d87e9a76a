"""ONNX files, from --models and by upload."""

import gzip
import hashlib
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import serve
from onnx_models import parse, reference
from runtime.support import (
    cache,
    constant,
    failed_start,
    infer,
    integers,
    ok,
    refused,
    run,
    sparse,
    step,
    upload_file,
    warmth,
)
from served_models import IDS, encoded, encoder, reshaper, save, unsupported, weights


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save(encoder(0), root / "plain/model.onnx")
    save(encoder(1), root / "hub/onnx/model.onnx", external="model.onnx_data")
    (root / "hub/1_Pooling").mkdir()
    save(encoder(9), root / "triton/9/model.onnx")
    save(encoder(2), root / "triton/10/model.onnx")
    (root / "triton/11").mkdir()
    save(encoder(9), root / "chosen/model.onnx")
    save(encoder(3), root / "chosen/onnx/small.onnx")
    options = {"format_version": 2, "onnx": "onnx/small.onnx", "warmup": [{"batch": 2, "seq": 3}]}
    (root / "chosen/model.json").write_text(json.dumps(options))
    (root / "linked").symlink_to(save(encoder(4), root / ".2026-01/model.onnx").parent)
    save(encoder(5), root / "loose.onnx")
    save(unsupported(), root / "leftover.onnx")
    with serve("--models", root) as server:
        yield server


def uploaded(server, model):
    return ok(upload_file(server, model))["name"]


@pytest.mark.parametrize(
    ("seed", "name"), list(enumerate(["plain", "hub", "triton", "chosen", "linked", "loose"]))
)
def test_each_layout_is_served_under_its_name(served, seed, name):
    reply = ok(infer(served, name, ids=IDS))
    assert_array_equal(reply["outputs"]["hidden"], encoded(seed=seed), strict=True)
    assert reply["revision"] == ok(served.request("GET", f"/v1/models/{name}"))["revision"]
    assert warmth(reply) == ("hit" if name == "chosen" else "miss")


def test_a_stray_file_that_cannot_be_served_is_logged(served):
    assert "leftover.onnx" in served.log()
    refused(infer(served, "leftover", x=integers(2, 2)), 404, "model_not_found")


def test_a_lone_file_is_served_under_its_stem(tmp_path):
    path = tmp_path / "encoder.v2.onnx"
    path.symlink_to(save(encoder(), tmp_path / "blobs/0123"))
    with serve("--models", path) as server:
        assert ok(server.request("GET", "/v1/models"))["models"] == [
            {
                "name": "encoder.v2",
                "revision": hashlib.sha256(path.read_bytes()).hexdigest(),
                "inputs": {"ids": {"dtype": "int64", "shape": ["batch", "seq"]}},
                "outputs": {"hidden": {"dtype": "float32", "shape": ["batch", "seq", 8]}},
            }
        ]
        assert "/v1/models/encoder.v2" in ok(server.request("GET", "/openapi.json"))["paths"]


def test_every_model_that_cannot_be_served_is_named_at_the_start(tmp_path):
    save(unsupported(), tmp_path / "one/model.onnx")
    path = save(encoder(), tmp_path / "two/model.onnx")
    path.write_bytes(path.read_bytes()[:500])
    said = failed_start("--models", tmp_path)
    assert all(word in said for word in ("'one'", "Det", "Unique", "'two'", "truncated")), said


def test_an_input_may_be_int32_a_list_or_a_constant(served):
    for ids in (IDS.astype("int32"), IDS.tolist(), constant(served, IDS)):
        hidden = ok(infer(served, "plain", ids=ids))["outputs"]["hidden"]
        assert_array_equal(hidden, encoded(), strict=True)


def test_an_int32_input_that_is_returned_has_the_declared_dtype(server):
    name = uploaded(server, parse("(int64[n] x) => (int64[n] y) { y = Identity(x) }"))
    y = ok(infer(server, name, x=np.int32([-1, 7])))["outputs"]["y"]
    assert_array_equal(y, np.int64([-1, 7]), strict=True)


@pytest.mark.parametrize(
    ("request_", "code", "mentions"),
    [
        ({}, "missing_input", "'ids' is required: int64 [batch, seq]"),
        ({"idz": IDS}, "unknown_input", "Did you mean 'ids'"),
        ({"ids": IDS[0]}, "shape_mismatch", "must be int64 [batch, seq], but is int64 [3]"),
        ({"ids": IDS.astype("float32")}, "dtype_mismatch", "but is float32"),
        ({"ids": [[0.5]]}, "invalid_tensor", "input 'ids'"),
        ({"ids": sparse([0], IDS[:1], 2)}, "invalid_tensor", "dense"),
        ({"ids": [[10]]}, "invalid_value", "lookup"),
        ({"ids": [[0] * 17]}, "shape_mismatch", "'ids' is too long"),
        ({"ids": [[0] * 17]}, "shape_mismatch", "at most 16"),
        ({"ids": IDS, "outputs": ["hiden"]}, "unknown_output", "Did you mean 'hidden'"),
        ({"ids": IDS, "profile": "yes"}, "invalid_request", "true or false"),
    ],
)
def test_a_bad_call_is_explained(served, request_, code, mentions):
    assert mentions in refused(infer(served, "plain", **request_), 422, code)["message"]


@pytest.mark.parametrize("shape", [(1, 16), (0, 3), (2, 0)])
def test_the_extreme_sizes_run(served, shape):
    ids = np.ones(shape, np.int64)
    assert_array_equal(ok(infer(served, "plain", ids=ids))["outputs"]["hidden"], encoded(ids))


def test_any_inner_value_can_be_asked_for(server):
    name = uploaded(server, encoder(width=256))  # large enough for a pack to replace its weight
    words, places, w = weights(0, 256).values()
    outputs = ok(infer(server, name, ["product", "length", "hidden", "ids"], ids=IDS))["outputs"]
    assert_array_equal(outputs["product"], (words[IDS] + places[:3]) @ w)
    assert_array_equal(outputs["hidden"], encoded(width=256))
    assert_array_equal(outputs["length"], [3])
    assert_array_equal(outputs["ids"], IDS)
    assert ok(infer(server, name, [], ids=IDS))["outputs"] == {}


def test_inputs_may_differ_in_a_dimension_that_they_share(server):
    text = "(float[n, 2] x, float[n, 2] y) => (float[m, 2] z) { z = Concat<axis = 0>(x, y) }"
    name = uploaded(server, model := parse(text))
    for rows in [(2, 2), *((1, n) for n in range(2, 14)), (1, 2)]:
        inputs = {"x": integers(rows[0], 2), "y": integers(rows[1], 2, seed=1)}
        z = ok(infer(server, name, **inputs))["outputs"]["z"]
        assert_array_equal(z, reference(model, inputs)["z"])


def test_a_value_that_decides_a_shape_is_part_of_the_key(server):
    name, x = uploaded(server, reshaper()), integers(6)
    shapes = [[2, 3], [3, 2], np.int32([6, 1]), constant(server, np.array([1, 6])), [2, 3]]
    replies = [ok(infer(server, name, x=x, shape=shape)) for shape in shapes]
    assert [r["outputs"]["y"].shape for r in replies] == [(2, 3), (3, 2), (6, 1), (1, 6), (2, 3)]
    assert [warmth(reply) for reply in replies] == ["miss"] * 4 + ["hit"]
    refused(infer(server, name, x=x, shape=[4, 4]), 422)
    warm_up = server.request("POST", "/v1/warmup", {"model": name, "dims": {"n": 6}})
    assert "decides a shape" in refused(warm_up, 422)["message"]


def test_a_profile_has_each_step_and_the_default_each_kind(server):
    text = """(float[n, 4] x) => (float[n, 2] y) {
        [widen] h = MatMul(x, a)
        [normalise] p = LogSoftmax(h)
        [narrow] y = MatMul(p, b)
    }"""
    name, x = uploaded(server, parse(text, a=integers(4, 5), b=integers(5, 2))), integers(3, 4)
    steps = ok(infer(server, name, profile=True, x=x))["kernels"]
    assert [(each["op"], each["name"], each["shapes"]) for each in steps] == [
        ("matmul", "widen", [[3, 5]]),
        ("log_softmax", "normalise", [[3, 5]]),
        ("matmul", "narrow", [[3, 2]]),
    ]
    for profile in (None, False):
        reply = ok(infer(server, name, profile=profile, x=x))
        assert [each["op"] for each in reply["kernels"]] == ["matmul", "log_softmax"]
        total = sum(each["compute_us"] for each in reply["kernels"])
        assert total == pytest.approx(reply["timing"]["compute_us"], abs=0.01)


def test_a_program_and_an_operator_can_be_profiled_too(server):
    steps = [step("relu", "h", x="x"), step("relu", "y", x="h")]
    body = {"inputs": {"x": [1, 2]}, "steps": steps, "outputs": ["y"]}

    def kernels(path, body):
        return ok(server.request("POST", path, body))["kernels"]

    usual = ok(run(server, **body))["kernels"]
    assert [set(each) for each in usual] == [{"op", "impl", "cache", "compute_us"}] * 2
    assert len(kernels("/v1/run", body | {"profile": False})) == 1
    assert kernels("/v1/run", body | {"profile": True})[1]["name"] == "step 1 (relu)"
    assert kernels("/v1/ops/relu", {"inputs": {"x": [1, 2]}, "profile": True})[0]["shapes"] == [[2]]


@pytest.mark.parametrize(
    "content_type", ["application/octet-stream", "application/x-www-form-urlencoded", None]
)
def test_an_upload_is_named_by_its_content(served, content_type):
    data = encoder(20).SerializeToString()
    for body in (data, gzip.compress(data)):
        name = ok(upload_file(served, body, content_type))["name"]
        assert name == f"sha256:{hashlib.sha256(data).hexdigest()}"
    assert name not in [each["name"] for each in ok(served.request("GET", "/v1/models"))["models"]]
    assert_array_equal(ok(infer(served, name, ids=IDS))["outputs"]["hidden"], encoded(seed=20))
    ok(served.request("DELETE", f"/v1/models/{name}"))
    assert refused(infer(served, name, ids=IDS), 404, "model_not_found")["names"] == [name]


def test_an_unlabelled_program_is_still_a_program(server):
    text = json.dumps({"steps": [step("relu", "y", x="x")], "outputs": ["y"]})
    assert list(ok(upload_file(server, f"\ufeff\n {text}".encode(), None))["outputs"]) == ["y"]


def test_external_data_comes_with_the_upload_and_never_from_the_server(server, tmp_path):
    onnx = save(encoder(21, 256), tmp_path / "model.onnx", external="weights/data").read_bytes()
    error = refused(upload_file(server, onnx), 422, "invalid_model")
    assert error["missing_files"] == ["weights/data"]

    data, names = (tmp_path / "weights/data").read_bytes(), set()
    for content, expected in [(data, encoded(IDS, 21, 256)), (bytes(len(data)), 0)]:
        body = {"onnx": onnx, "external_data": {"weights/data": content}}
        names.add(name := ok(server.request("POST", "/v1/models", body))["name"])
        assert_array_equal(ok(infer(server, name, ids=IDS))["outputs"]["hidden"], expected)
    assert len(names) == 2


@pytest.mark.parametrize(
    ("arguments", "status", "mentions"),
    [
        ((b"",), 400, "empty"),
        ((encoder().SerializeToString()[:300],), 400, "truncated"),
        ((unsupported(),), 422, "Unique"),
        ((encoder(), "text/plain"), 415, "application/octet-stream"),
        ((encoder(), None, "?precision=int4"), 422, "bfloat16 or int8"),
        ((encoder(), None, "?skip_padding=idz"), 422, "Did you mean 'ids'"),
        ((encoder(), None, "?precision=int8&precision=bfloat16"), 422, "two values"),
        ((encoder(), None, "?precison=float32"), 422, "precison"),
        ((b'{"onnx": "model.onnx"}', "application/json"), 422, "bytes"),
    ],
)
def test_a_bad_upload_is_explained(server, arguments, status, mentions):
    assert mentions in refused(upload_file(server, *arguments), status)["message"]


def test_uploads_take_turns_in_the_store_and_their_plans_go_with_them():
    with serve("--max-store-bytes", "3MiB", "--max-body-bytes", "2MiB") as server:
        names = []
        for seed in range(4):
            model = encoder(seed, 512)  # a little over 1 MiB, which no 16-bit pack can hold
            weight = model.graph.initializer[-1]
            weight.raw_data = np.float32(0.1).tobytes() + weight.raw_data[4:]
            names.append(uploaded(server, model))
            ok(infer(server, names[-1], ids=IDS))
        assert [infer(server, name, ids=IDS).status for name in names] == [404, 404, 200, 200]
        assert cache(server)["entries"] == 2
        message = refused(upload_file(server, encoder(0, 1024)), 413, "too_large")["message"]
        assert "max_body_bytes" in message and "--models" in message


def test_two_sizes_under_one_name_run_if_they_can_and_are_named_if_not(server):
    name = uploaded(server, parse("(float[n] x, float[n] mask) => (float[n] y) {y = Mul(x, mask)}"))
    assert ok(infer(server, name, x=[1, 2, 3], mask=[2]))["outputs"]["y"].tolist() == [2, 4, 6]
    error = refused(infer(server, name, x=[1, 2, 3], mask=[1, 1]), 422, "shape_mismatch")
    assert "n is 3 in 'x' but 2 in 'mask'" in error["message"]

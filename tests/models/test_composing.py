"""Models as steps of programs, over plain HTTP."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import serve
from onnx_models import parse
from runtime.support import (
    DATA,
    failed_start,
    infer,
    integers,
    memory,
    ok,
    read,
    refused,
    run,
    spec,
    step,
    upload_file,
    warmth,
)
from served_models import IDS, encoded, encoder, reshaper, save

SCORES = np.array([21, 43, 65, 87], np.float32)  # of each id, in the version 1 model
SIGNATURE = {"ids": spec("rows", "length", dtype="int64")}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = shutil.copytree(DATA / "models_v1", tmp_path_factory.mktemp("served") / "models")
    shutil.copytree(DATA / "models_v2", root, dirs_exist_ok=True)
    save(encoder(), root / "encoder.onnx")
    save(reshaper(), root / "reshaper.onnx")
    with serve("--models", root) as server:
        yield server


def model(name, outputs, **inputs):
    return step("run_model", outputs, {"model": name}, **inputs)


def store(server, steps, outputs, **fields):
    body = {"steps": steps, "outputs": outputs, **fields}
    return ok(server.request("POST", "/v1/models", body))


POOLING = [
    model("encoder", {"hidden": "h"}, ids="ids"),
    step("reduce_sum", "y", {"axis": 1}, x="h"),
]


@pytest.mark.parametrize("signature", [None, SIGNATURE])
def test_pooling_follows_an_encoder_at_any_size(served, signature):
    for ids in (IDS, IDS[:1, :2], IDS.tolist()):
        reply = ok(run(served, {"ids": ids}, POOLING, ["y"], signature))
        assert_array_equal(reply["outputs"]["y"], encoded(ids).sum(1))
    assert warmth(reply) == "hit"


def test_one_model_runs_twice_at_other_sizes_and_on_computed_inputs(served):
    steps = [
        step("concat", "twice", {"axis": 1}, xs=["ids", "ids"]),
        step("cast", "narrow", {"dtype": "int32"}, x="twice"),
        model("encoder", {"hidden": "long", "length": "n"}, ids="narrow"),
        model("encoder", {"hidden": "short"}, ids=[[7]]),
    ]
    outputs = ok(run(served, {"ids": IDS}, steps, ["long", "short", "n"], SIGNATURE))["outputs"]
    assert_array_equal(outputs["long"], encoded(np.hstack([IDS, IDS])))
    assert_array_equal(outputs["short"], encoded([[7]]))
    assert_array_equal(outputs["n"], [6])


def test_a_saved_program_is_a_step_too(served):
    steps = [
        step("add", "next", {"out_dtype": "int64"}, x="ids", y=1),
        model("scorer", {"total": "t"}, ids="next"),
        step("multiply", "y", x="t", y=2),
    ]
    ids = IDS % 3
    y = ok(run(served, {"ids": ids}, steps, ["y"], SIGNATURE))["outputs"]["y"]
    assert_array_equal(y, 2 * SCORES[ids + 1].sum(1))


def test_stored_programs_nest_and_are_described(served):
    inner = store(served, POOLING, ["y"], signature=SIGNATURE)
    steps = [model(inner["name"], {"y": "pooled"}, ids="words"), step("add", "z", x="pooled", y=1)]
    outer = store(served, steps, ["z"], signature={"words": spec("n", 3, dtype="int64")})
    assert outer["outputs"] == {"z": {"dtype": "float32", "shape": ["n", 8]}}
    z = ok(infer(served, outer["name"], words=IDS))["outputs"]["z"]
    assert_array_equal(z, encoded().sum(1) + 1)

    ok(served.request("DELETE", f"/v1/models/{inner['name']}"))
    assert refused(infer(served, outer["name"], words=IDS), 404)["names"] == [inner["name"]]


def test_a_stored_step_updates_its_variable(server, new_variable):
    total = new_variable(np.zeros(2, np.float32))
    inner = store(server, [step("axpy", None, {"in_place": True}, x="x", y=total)], [])["name"]
    reply = ok(run(server, {"x": [1, 2]}, [model(inner, {}, x="x")]))
    assert reply["variables"][total["ref"]]["version"] == 2
    assert_array_equal(read(server, total), [1, 2])


def test_an_inner_signature_holds_at_every_size(server):
    inner = store(server, [step("relu", "y", x="x")], ["y"], signature={"x": spec(2)})["name"]
    steps, signature = [model(inner, {"y": "y"}, x="x")], {"x": spec("n")}
    assert ok(run(server, {"x": [-1, 2]}, steps, ["y"], signature))["outputs"]["y"].tolist() == [
        0,
        2,
    ]
    message = refused(run(server, {"x": [1, 2, 3]}, steps, ["y"], signature), 422)["message"]
    assert message == "step 0 (run_model): the input 'x' must be float32 [2], but is float32 [3]"


def test_a_shape_tensor_must_come_with_the_call(served):
    steps = [step("relu", "r", x="x"), model("reshaper", {"y": "y"}, x="r", shape="shape")]
    for shape in ([2, 3], [3, 2]):
        reply = run(served, {"x": integers(6), "shape": shape}, steps, ["y"], {"x": spec("n")})
        assert_array_equal(ok(reply)["outputs"]["y"], np.maximum(integers(6), 0).reshape(shape))
    steps = [step("cast", "shape", {"dtype": "int64"}, x=[2, 3]), *steps]
    assert (
        "decides a shape" in refused(run(served, {"x": integers(6)}, steps, ["y"]), 422)["message"]
    )


@pytest.mark.parametrize(
    ("wrong", "status", "mentions"),
    [
        (model("encodr", {"hidden": "y"}, ids="ids"), 404, "Did you mean 'encoder'"),
        (model(None, {"hidden": "y"}, ids="ids"), 422, "a model's name"),
        (model("encoder", {"out": "y"}, ids="ids"), 422, "Choose from: hidden"),
        (model("encoder", {"hidden": "y"}), 422, "'ids' is required"),
        (model("encoder", {"hidden": "y"}, ids="r"), 422, "must be int64 [batch, seq]"),
        (model("encoder", {"hidden": "y"}, ids="absent"), 422, "'absent'"),
        (model("encoder", {"hidden": "r"}, ids="ids"), 422, "already taken"),
        (model("encoder", {"hidden": "y"}, ids=[[0] * 17]), 422, "at most 16"),
        (model("encoder", {"hidden": "y"}, ids=[[10]]), 422, "step 1 (run_model): lookup"),
        (model("scorer", {"total": "y"}, ids="ids"), 422, "step 1 (run_model): step 0"),
        (model("scorer", {"total": "y"}, ids="ids", table="r"), 422, "unknown input 'table'"),
    ],
)
def test_an_error_names_the_step(served, wrong, status, mentions):
    reply = run(served, {"ids": IDS}, [step("tanh", "r", x="ids"), wrong], ["y"], SIGNATURE)
    message = refused(reply, status)["message"]
    assert message.startswith("step 1 (run_model): ") and mentions in message, message


@pytest.mark.parametrize(("depth", "calls", "cause"), [(10, 1, "nested"), (6, 20, "max_steps")])
def test_nesting_is_bounded(server, depth, calls, cause):
    name = store(server, [step("relu", "y", x="x")], ["y"])["name"]
    for _ in range(depth):
        steps = [model(name, {"y": f"y{n or ''}"}, x="x") for n in range(calls)]
        name = store(server, steps, ["y"])["name"]
    assert cause in refused(infer(server, name, x=[1]), 413)["message"]


def test_programs_share_a_models_weights_and_packs(server):
    w = np.ones((2048, 2048), np.float32)
    text = "(float[n, 2048] x) => (float[n, 2048] y) { y = MatMul(x, w) }"
    name = ok(upload_file(server, parse(text, w=w)))["name"]
    ok(infer(server, name, x=w[:1]))
    before = memory(server)
    for index in range(8):
        steps = [model(name, {"y": f"y{index}"}, x="x")]
        reply = ok(run(server, {"x": w[:1]}, steps, [f"y{index}"]))
        assert_array_equal(reply["outputs"][f"y{index}"], 2048 * w[:1])
    assert memory(server) - before < w.nbytes
    ok(server.request("DELETE", f"/v1/models/{name}"))


def test_a_missing_model_can_come_with_the_call(server):
    data = encoder(30).SerializeToString()
    name = ok(upload_file(server, data))["name"]
    ok(server.request("DELETE", f"/v1/models/{name}"))
    body = {"steps": [model(name, {"hidden": "h"}, ids=IDS)], "outputs": ["h"]}
    refused(server.request("POST", "/v1/run", body), 404, "model_not_found")
    reply = ok(server.request("POST", "/v1/run", body | {"models": [{"onnx": data}]}))
    assert_array_equal(reply["outputs"]["h"], encoded(seed=30))


def test_a_version_2_folder_is_served(served):
    # It doubles relu(x @ [[1, -1], [2, 0]]), and sums each row.
    reply = ok(infer(served, "pooled", x=[[1, 1], [-3, 1]]))
    assert_array_equal(reply["outputs"]["total"], np.float32([6, 6]), strict=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda places: {}, "unknown entry of `models`"),
        (lambda places: dict.fromkeys(places, "../other"), "inside the model's folder"),
        (lambda places: dict.fromkeys(places, "models/absent"), "No such file"),
    ],
)
def test_a_saved_program_must_hold_its_models(tmp_path, change, cause):
    path = shutil.copytree(DATA / "models_v2/pooled", tmp_path / "pooled") / "model.json"
    saved = json.loads(path.read_text())
    path.write_text(json.dumps(saved | {"models": change(saved["models"])}))
    assert cause in failed_start("--models", tmp_path)

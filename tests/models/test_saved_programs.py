import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import serve
from kernelserve_client import Program
from runtime.support import (
    DATA,
    cache,
    failed_start,
    infer,
    integers,
    ok,
    refused,
    residents,
    warmth,
)

SCORES = np.array([21, 43, 65, 87], np.float32)  # of each id, in the version 1 model
WEIGHT = integers(64, 32, dtype=ml_dtypes.bfloat16)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = shutil.copytree(DATA / "models_v1", tmp_path_factory.mktemp("served") / "models")
    p = Program()
    x = p.input("x", "bfloat16", ["batch", 64])
    p.output(y=p.matmul(x, WEIGHT, activation="relu", out_dtype="float32"))
    p.save(folder / "dense")
    # Models belong on stateless replicas too, and take no room in the store.
    with serve("--models", folder, "--no-variables", "--max-store-bytes", 1) as server:
        yield server


def test_declared_shapes_are_warm_when_the_server_is_ready(served):
    assert warmth(ok(infer(served, "scorer", ids=np.array([[0, 1, 2]])))) == "hit"


@pytest.mark.parametrize("shape", [(3, 2), (2, 2), (4, 7), (0, 3)])
def test_a_version_1_model_takes_any_batch_and_length(served, shape):
    ids = np.random.default_rng(0).integers(4, size=shape)
    outputs = ok(infer(served, "scorer", ids=ids))["outputs"]
    assert_array_equal(outputs["scores"], SCORES[ids], strict=True)
    assert_array_equal(outputs["total"], SCORES[ids].sum(1), strict=True)


def test_a_plain_http_caller_sends_only_lists(served):
    body = b'{"inputs": {"ids": [[0, 3]]}, "outputs": ["total"]}'
    reply = served.request("POST", "/v1/models/scorer", body, {"Content-Type": None})
    assert ok(reply)["outputs"] == {"total": {"dtype": "float32", "shape": [1], "data": [108]}}


def test_a_saved_program_is_served_and_its_weights_are_packed_once(served):
    before = cache(served)["packings"]
    for batch in (1, 5, 40):
        x = integers(batch, 64, seed=batch, dtype=ml_dtypes.bfloat16)
        expected = np.maximum(x.astype(np.float32) @ WEIGHT.astype(np.float32), 0)
        assert_array_equal(ok(infer(served, "dense", x=x))["outputs"]["y"], expected)
    assert cache(served)["packings"] <= before + 1
    assert residents(served) == {}


def test_models_are_listed_with_their_inputs_and_outputs(served):
    dense, scorer = ok(served.request("GET", "/v1/models"))["models"]
    assert scorer["inputs"] == {"ids": {"dtype": "int64", "shape": ["batch", "seq"]}}
    assert list(scorer["outputs"]) == ["scores", "total"]
    assert (dense["name"], dense["outputs"]["y"]["dtype"]) == ("dense", "float32")
    assert dense["outputs"]["y"]["shape"] in (["batch", 32], [-1, 32])


def test_more_shapes_can_be_warmed_later(served):
    plan = {"model": "scorer", "dims": {"batch": 9, "seq": 2}}
    assert ok(served.request("POST", "/v1/warmup", plan))["built"] == 1
    assert warmth(ok(infer(served, "scorer", ids=np.zeros((9, 2), np.int64)))) == "hit"
    reply = served.request("POST", "/v1/warmup", {"model": "scorer", "dims": {"batch": 9}})
    assert "seq" in refused(reply, 422)["message"]


@pytest.mark.parametrize(
    ("name", "request_", "status", "mentions"),
    [
        ("scorrer", {"ids": [[0]]}, 404, "'scorer'"),
        ("scorer", {}, 422, "ids"),
        ("scorer", {"idz": [[0]]}, 422, "'ids'"),
        ("scorer", {"ids": [0]}, 422, "[1]"),
        ("scorer", {"ids": [[4]]}, 422, "step 0"),
        ("scorer", {"ids": np.full((1, 1), 0.5)}, 422, "int64"),
        ("scorer", {"ids": [[0]], "table": integers(4, 2)}, 422, "table"),
        ("scorer", {"ids": [[0]], "outputs": ["words"]}, 422, "words"),
        ("scorer", {"ids": [[0]], "outputs": ["weight"]}, 422, "weight"),
    ],
)
def test_a_bad_request_is_explained(served, name, request_, status, mentions):
    assert mentions in refused(infer(served, name, **request_), status)["message"]


def test_a_model_that_cannot_run_stops_the_start(tmp_path):
    path = shutil.copytree(DATA / "models_v1" / "scorer", tmp_path / "scorer") / "model.json"
    model = json.loads(path.read_text()) | {"warmup": []}
    model["steps"][3]["op"] = "matmull"
    path.write_text(json.dumps(model))
    said = failed_start("--models", tmp_path)
    assert all(word in said for word in ("scorer", "step 3", "matmull")), said

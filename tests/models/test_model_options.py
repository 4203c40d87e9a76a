"""`precision` and `skip_padding` reach a model the same way, however it comes."""

import json
import pickle

import numpy as np
import pytest

from harness import serve
from kernelserve_client import Client, InvalidRequest, Program
from onnx_models import parse
from runtime.support import ok, refused, upload_file
from served_models import save

MODEL = parse(
    "(float[b, n] x, float[b, n] mask) => (float[b, n] y) { y = Add(x, one) }", one=np.float32(1)
)
FILE = MODEL.SerializeToString()
BOTH = {"precision": "int8", "skip_padding": "mask"}
INPUTS = {"x": np.ones((2, 2), np.float32), "mask": np.array([[1, 1], [1, 0]], np.float32)}
UNPADDED = [[2, 2], [2, 0]]


def test_each_set_of_options_is_another_model(server):
    queries = ["", "?precision=int8", "?precision=bfloat16", "?skip_padding=mask"]
    names = [ok(upload_file(server, MODEL, query=query))["name"] for query in queries]
    assert len(set(names)) == len(queries)
    for query in "?precision=float32", "?precision=&skip_padding=":
        assert ok(upload_file(server, MODEL, query=query))["name"] == names[0]


def test_the_url_the_sdk_and_model_json_agree(server, ks, tmp_path):
    described = ok(upload_file(server, MODEL, query="?precision=int8&skip_padding=mask"))
    assert described.items() >= BOTH.items()
    assert ks.load(FILE, **BOTH).name == described["name"]

    save(MODEL, tmp_path / "adder/model.onnx")
    with serve("--models", tmp_path) as other, Client(other.url) as client:
        assert client.run_model("adder", INPUTS).y.tolist() == [[2, 2], [2, 2]]
        (tmp_path / "adder/model.json").write_text(json.dumps({"format_version": 2} | BOTH))
        assert ok(other.request("POST", "/v1/reload"))["loaded"] == ["adder"]
        result = client.run_model("adder", INPUTS)
        assert (result.y.tolist(), result.revision) == (UNPADDED, described["revision"])


def test_a_model_keeps_its_options_when_it_heals_and_when_it_is_saved(server, ks, tmp_path):
    model = pickle.loads(pickle.dumps(ks.load(FILE, **BOTH)))
    ok(server.request("DELETE", f"/v1/models/{model.name}"))
    assert ks.run_model(model, INPUTS).y.tolist() == UNPADDED

    p = Program()
    p.output(y=p.run_model(model, {n: p.input(n, "float32", ["b", "n"]) for n in INPUTS}).y)
    p.save(tmp_path / "outer")
    (part,) = tmp_path.glob("outer/models/*/model.json")
    assert json.loads(part.read_text()).items() >= BOTH.items()
    with serve("--models", tmp_path) as other, Client(other.url) as client:
        assert client.run_model("outer", INPUTS).y.tolist() == UNPADDED


def test_a_programs_models_take_its_precision(server, ks):
    p = Program()
    inputs = {name: p.input(name, "float32", ["b", "n"]) for name in INPUTS}
    p.output(y=p.run_model(ks.load(FILE, skip_padding="mask"), inputs).y)
    part = ks.load(FILE, **BOTH).name
    outer = ks.load(p, precision="int8")
    ok(server.request("DELETE", f"/v1/models/{part}"))
    assert ks.run_model(outer, INPUTS).y.tolist() == UNPADDED
    ok(server.request("GET", f"/v1/models/{part}"))


def test_a_wrong_option_is_named(server, ks):
    with pytest.raises(InvalidRequest, match="float32, bfloat16 or int8, but is 'fp16'"):
        ks.load(FILE, precision="fp16")
    with pytest.raises(InvalidRequest, match="the name of the mask input, but is True"):
        ks.load(FILE, skip_padding=True)
    reply = server.request("POST", "/v1/models?precision=bfloat16", {"onnx": FILE} | BOTH)
    assert "'bfloat16' in the URL, but 'int8' in the body" in refused(reply, 422)["message"]

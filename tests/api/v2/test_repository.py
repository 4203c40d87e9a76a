"""ONNX models and the model repository, as NVIDIA's tritonclient sees them."""

import pytest
import tritonclient.http as triton
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from harness import serve
from runtime.support import ok, upload_file
from served_models import IDS, encoded, encoder, save


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save(encoder(0), root / "a/3/model.onnx")
    with serve("--models", root) as server:
        server.root = root
        yield server


@pytest.fixture
def client(served):
    with triton.InferenceServerClient(f"127.0.0.1:{served.port}") as opened:
        yield opened


def hidden(client, name, **options):
    ids = triton.InferInput("ids", IDS.shape, "INT64").set_data_from_numpy(IDS)
    result = client.infer(name, [ids], **options)
    assert result.get_response()["model_name"] == name
    return result.as_numpy("hidden")


def test_the_version_is_the_number_of_the_folder(client):
    metadata = client.get_model_metadata("a")
    assert metadata["versions"] == ["3"]
    assert metadata["inputs"] == [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}]
    assert_array_equal(hidden(client, "a", model_version="3"), encoded())
    assert not client.is_model_ready("a", "1")


def test_a_model_is_loaded_unloaded_and_listed(served, client):
    def entry():
        first, second = client.get_model_repository_index()
        assert first == {"name": "a", "version": "3", "state": "READY"}
        return second

    assert "model_repository" in client.get_server_metadata()["extensions"]
    path = save(encoder(1), served.root / "b/model.onnx")
    assert entry()["state"] == "UNAVAILABLE"
    client.load_model("b")
    assert_array_equal(hidden(client, "b"), encoded(seed=1))

    path.write_bytes(b"damaged")
    with pytest.raises(InferenceServerException, match="cannot be read"):
        client.load_model("b")
    assert entry()["state"] == "READY" and "cannot be read" in entry()["reason"]
    assert_array_equal(hidden(client, "b"), encoded(seed=1))

    client.unload_model("b")
    save(encoder(2), path)
    ok(served.request("POST", "/v1/reload"))
    assert entry() == {"name": "b", "state": "UNAVAILABLE", "reason": "unloaded"}
    assert not client.is_model_ready("b")
    assert len(ok(served.request("POST", "/v2/repository/index", b'{"ready": true}'))) == 1
    client.load_model("b")
    assert_array_equal(hidden(client, "b"), encoded(seed=2))


def test_a_model_that_is_not_served_still_hides_an_operator(served, client):
    def assert_is_absent(cause):
        assert not client.is_model_ready("relu")
        x = triton.InferInput("x", IDS.shape, "INT64").set_data_from_numpy(IDS)
        for call in client.get_model_metadata, lambda name: client.infer(name, [x]):
            with pytest.raises(InferenceServerException, match=f"'relu' is not served.*{cause}"):
                call("relu")

    (path := served.root / "relu.onnx").write_bytes(b"damaged")
    assert served.request("POST", "/v1/reload").status == 422
    assert_is_absent("cannot be read")
    save(encoder(), path)
    client.load_model("relu")
    client.unload_model("relu")
    assert_is_absent("unloaded")
    path.unlink()
    ok(served.request("POST", "/v1/reload"))
    assert client.get_model_metadata("relu")["inputs"][0]["name"] == "x"


def test_what_cannot_be_loaded_is_explained(client):
    for call in (client.load_model, client.unload_model):
        with pytest.raises(InferenceServerException, match="unknown model 'absent'"):
            call("absent")
    with pytest.raises(InferenceServerException, match="config"):
        client.load_model("a", config="{}")


def test_an_upload_runs_and_is_unloaded(served, client):
    name = ok(upload_file(served, encoder(4)))["name"]
    assert client.get_model_config(name)["output"][0]["dims"] == [-1, -1, 8]
    assert_array_equal(hidden(client, name), encoded(seed=4))
    assert name.encode() not in served.request("GET", "/metrics").body
    client.unload_model(name)
    assert not client.is_model_ready(name)


def test_a_reply_names_the_revision(served):
    body = b'{"inputs": [{"name": "ids", "datatype": "INT32", "shape": [1, 1], "data": [3]}]}'
    reply = served.request("POST", "/v2/models/a/infer", body)
    assert ok(reply)["outputs"][0]["data"] == encoded([[3]]).ravel().tolist()
    revision = ok(served.request("GET", "/v1/models/a"))["revision"]
    assert reply.headers["Kernelserve-Revision"] == revision

"""The Open Inference Protocol, as NVIDIA's tritonclient speaks it."""

import asyncio
import json
import time

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from api.support import JSON, ask, head
from kernelserve.ops import OPERATORS

X = np.float32([[1, -2], [3, 4]])


@pytest.fixture
def client(small):
    with triton.InferenceServerClient(f"127.0.0.1:{small.port}") as opened:
        yield opened


def inputs(binary=True, **arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in arrays.items()
    ]


def test_the_server_describes_itself(client):
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]


@pytest.mark.parametrize("version", ["", "1"])
def test_a_model_is_described_and_runs(client, version):
    assert client.is_model_ready("double", version)
    metadata = client.get_model_metadata("double", version)
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    config = client.get_model_config("double", version)
    assert config["output"] == [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1, 2]}]

    result = client.infer("double", inputs(x=X), version, request_id="r1", priority=1)
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * X)
    response = result.get_response()
    assert (response["id"], response["model_name"]) == ("r1", "double")
    assert response["outputs"][0]["parameters"] == {"binary_data_size": X.nbytes}
    *phases, total = response["parameters"].values()
    assert sum(phases) == pytest.approx(total) == response["parameters"]["total_us"]


def test_every_operator_is_a_model(client):
    assert all(client.get_model_metadata(name)["inputs"] for name in OPERATORS)
    assert not client.is_model_ready("none") and not client.is_model_ready("add", "2")


@pytest.mark.parametrize("binary", [True, False])
def test_parameters_are_attributes_and_outputs_may_mix_formats(client, binary):
    outputs = [triton.InferRequestedOutput("mean", False), triton.InferRequestedOutput("out", True)]
    result = client.infer(
        "layer_norm", inputs(binary, x=X), outputs=outputs, parameters={"epsilon": 0.0}
    )
    assert result.get_output("mean")["data"] == [-0.5, 3.5]
    np.testing.assert_allclose(result.as_numpy("out"), [[1, -1], [-1, 1]], atol=1e-6)


@pytest.mark.parametrize("shape", ["[4, 1]", "4,1", [4, 1]])
def test_a_list_attribute_may_be_text(client, shape):
    result = client.infer("reshape", inputs(x=X), parameters={"shape": shape})
    assert result.as_numpy("out").shape == (4, 1)


def test_a_list_input_is_sent_as_numbered_inputs(client):
    result = client.infer("concat", inputs(xs_1=-X, xs_0=X))
    np.testing.assert_array_equal(result.as_numpy("out"), np.concatenate([X, -X]))


def test_a_sparse_result_comes_as_rows_and_values(client):
    result = client.infer("embedding_grad", inputs(table=X, ids=np.int64([1]), grad_out=X[:1]))
    assert result.as_numpy("grad_table.rows").tolist() == [1]
    np.testing.assert_array_equal(result.as_numpy("grad_table.values"), X[:1])


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("size", [0, 3, 50_001])
def test_binary_inputs_of_mixed_widths_are_read(client, size, compression):
    x, y = np.arange(size).astype(np.int8), np.arange(size, dtype=np.float64)
    result = client.infer("add", inputs(x=x, y=y), request_compression_algorithm=compression)
    np.testing.assert_array_equal(result.as_numpy("out"), x + y)


def test_bfloat16_is_binary_only(client, small):
    sent = inputs(x=X.astype(ml_dtypes.bfloat16))
    assert client.infer("relu", sent).as_numpy("out").tolist() == [[1, 0], [3, 4]]
    with pytest.raises(InferenceServerException, match=r"BF16.*binary"):
        client.infer("relu", sent, outputs=[triton.InferRequestedOutput("out", False)])
    listed = {"inputs": [{"name": "x", "datatype": "BF16", "shape": [1], "data": [1]}]}
    reply = small.request("POST", "/v2/models/relu/infer", json.dumps(listed).encode(), JSON)
    assert reply.status == 422 and "BF16 must be sent as binary" in reply.body["error"]


def test_the_timeout_is_in_microseconds(client):
    assert client.infer("relu", inputs(x=X), timeout=60_000_000).as_numpy("out") is not None
    with pytest.raises(InferenceServerException, match=r"\[504\]"):
        client.infer("relu", inputs(x=X), timeout=2)


@pytest.mark.parametrize(
    ("model", "sent", "parameters", "cause"),
    [
        ("doubel", inputs(x=X), None, r"\[404\].*Did you mean 'double'"),
        ("double", inputs(x=X), {"axis": 1}, "no attributes"),
        ("softmax", inputs(x=X), {"axes": 1}, "Did you mean 'axis'"),
        ("relu", inputs(x=X) * 2, None, "given twice"),
        ("sum", inputs(xs_0=X, xs_2=X), None, "without a gap"),
        ("relu", inputs(x=np.uint16([1])), None, "dtype must be one of"),
    ],
)
def test_an_error_is_text(client, model, sent, parameters, cause):
    with pytest.raises(InferenceServerException, match=cause):
        client.infer(model, sent, parameters=parameters)


@pytest.mark.parametrize(("header", "data"), [("x", 4), ("9999", 4), (None, 3), (None, 5)])
def test_binary_sizes_must_agree(small, header, data):
    entry = {"name": "x", "datatype": "FP32", "shape": [1], "parameters": {"binary_data_size": 4}}
    text = json.dumps({"inputs": [entry]}).encode()
    headers = {"Inference-Header-Content-Length": header or len(text)}
    reply = small.request("POST", "/v2/models/relu/infer", text + bytes(data), headers)
    assert reply.status in (400, 422) and "bytes" in reply.body["error"]


def test_the_asyncio_client_works(small):
    async def call():
        async with triton_aio.InferenceServerClient(f"127.0.0.1:{small.port}") as client:
            assert await client.is_model_ready("double")
            with pytest.raises(InferenceServerException, match="unknown model"):
                await client.get_model_metadata("none")
            return [await client.infer("double", inputs(binary, x=X)) for binary in (True, False)]

    for result in asyncio.run(call()):
        np.testing.assert_array_equal(result.as_numpy("y"), 2 * X)


@pytest.mark.parametrize(("model", "expected"), [("relu", [0, 3]), ("double", [-2, 6])])
def test_the_parameters_that_client_libraries_add_are_ignored(small, model, expected):
    added = {
        "content_type": "np",
        "headers": {"a": "b"},
        "triton_enable_empty_final_response": True,
    }
    tensor = {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [-1, 3]}

    def infer(parameters):
        body = json.dumps({"inputs": [tensor], "parameters": parameters}).encode()
        return small.request("POST", f"/v2/models/{model}/infer", body, JSON)

    assert infer(added).body["outputs"][0]["data"] == expected
    assert infer(added | {"content_types": 1}).status == 422


@pytest.mark.parametrize("path", ["/v2/models/relu/infer", "http://localhost/v2", "/v1/run"])
@pytest.mark.parametrize(
    ("line", "status"),
    [("no colon", 400), ("Transfer-Encoding: gzip, chunked", 400), ("Long: " + "x" * 70_000, 431)],
    ids=["malformed", "coding", "long"],
)
def test_a_request_that_never_reaches_a_route_gets_its_protocols_error(small, path, line, status):
    reply = ask(small, head(path, line))
    assert (reply.status, type(reply.body["error"])) == (status, str if "v2" in path else dict)


@pytest.mark.parametrize("priority", [-1, 1.5, "high", True, 1 << 64])
def test_a_priority_is_a_whole_number(small, priority):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    body = json.dumps({"inputs": [tensor], "parameters": {"priority": priority}}).encode()
    reply = small.request("POST", "/v2/models/relu/infer", body, JSON)
    assert reply.status == 422 and "priority must be a whole number" in reply.body["error"]


def test_statistics_count_the_calls_of_both_protocols(client, small):
    def statistics():
        (entry,) = client.get_inference_statistics("double", "1")["model_stats"]
        return entry

    before, started = statistics(), time.time()
    over_v2 = client.infer("double", inputs(x=X)).get_response()["parameters"]
    native = small.request("POST", "/v1/models/double", {"inputs": {"x": X}}).body["timing"]
    assert small.request("POST", "/v1/models/double", {"inputs": {"x": X[0]}}).status == 422
    after = statistics()

    def gained(key, unit):
        return after["inference_stats"][key][unit] - before["inference_stats"][key][unit]

    assert [after[key] - before[key] for key in ("inference_count", "execution_count")] == [2, 2]
    assert [gained(key, "count") for key in ("success", "fail", "queue")] == [2, 1, 2]
    for key, phase in ("success", "total_us"), ("compute_infer", "compute_us"):
        assert gained(key, "ns") == round((over_v2[phase] + native[phase]) * 1000)
    assert int(started * 1000) <= after["last_inference"] <= time.time() * 1000
    assert after["batch_stats"][0]["batch_size"] == 1
    assert client.get_inference_statistics()["model_stats"] == [after]


def test_operators_and_uploads_have_statistics_of_their_own(client, small):
    step = {"op": "abs", "inputs": {"x": "x"}, "outputs": {"out": "counted"}}
    name = small.request("POST", "/v1/models", {"steps": [step], "outputs": ["counted"]}).body[
        "name"
    ]
    for model in (name, "erf"):
        before = client.get_inference_statistics(model)["model_stats"][0]["inference_count"]
        client.infer(model, inputs(x=X))
        (entry,) = client.get_inference_statistics(model)["model_stats"]
        assert (entry["name"], entry["inference_count"]) == (model, before + 1)
    with pytest.raises(InferenceServerException, match="unknown model"):
        client.get_inference_statistics("absent")

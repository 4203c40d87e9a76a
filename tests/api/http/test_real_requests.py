"""Requests as people really send them give the clean request's result, or name the cause."""

import gzip
import pickle
import zlib

import msgpack
import numpy as np
import pytest

from api.support import ADD, ADD_JSON, JSON, added, message, refusal
from harness import encode

X = np.float32([1, 2])


def add_to(server, x):
    return server.request("POST", "/v1/ops/add", {"inputs": {"x": x, "y": [10, 20]}})


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        *((name, "<f4") for name in ("f32", "FP32", "<f4", "Float32", "torch.float32")),
        *((layout, layout) for layout in (">f4", ">f8", ">f2", ">i4", "<i8", "|u1")),
    ],
)
def test_a_dtype_may_be_spelt_in_other_ways(server, dtype, layout):
    assert added(add_to(server, {"dtype": dtype, "shape": [2], "data": X.astype(layout).tobytes()}))


def test_so_may_out_dtype(server):
    reply = server.call("add", ADD["inputs"], {"out_dtype": "FP16"})
    assert reply["outputs"]["out"].dtype == np.float16


@pytest.mark.parametrize("layout", ["<f4", ">f8"])
def test_a_msgpack_numpy_array_is_read(server, layout):
    data = X.astype(layout).tobytes()
    array = {b"nd": True, b"type": layout, b"kind": b"", b"shape": [2], b"data": data}
    assert added(add_to(server, array))


def test_a_msgpack_numpy_pickle_is_never_loaded(server, tmp_path):
    class LeavesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    data = pickle.dumps(LeavesAFile())
    array = {b"nd": True, b"type": [["", "|O"]], b"kind": b"O", b"shape": [1], b"data": data}
    reply = add_to(server, array)
    assert refusal(reply) == (422, "invalid_tensor") and "numeric" in message(reply)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("size", [3, 20_001, 100_001])
@pytest.mark.parametrize("padding", range(8))
def test_data_may_come_at_any_offset(server, size, padding):
    x = np.arange(size, dtype=np.float64)
    sent = {"dtype": "float64", "shape": [size], "pad": bytes(padding), "data": x.tobytes()}
    out = server.call("add", {"x": sent, "y": x.astype(np.float32)})["outputs"]["out"]
    np.testing.assert_array_equal(out, 2 * x)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"\xef\xbb\xbf" + ADD_JSON, JSON),
        (ADD_JSON, {"Content-Type": "Application/JSON; charset=UTF-8"}),
        (ADD_JSON.decode().encode("utf-16"), {"Content-Type": "application/json; charset=utf-16"}),
        (ADD_JSON, {"Content-Type": "application/x-www-form-urlencoded", "Accept": "*/*"}),
        (ADD_JSON[:-1] + b', "attrs": {"axis": null}, "outputs": null}\r\n', JSON),
        (b'{"inputs": {"x": {"dtype": "f32", "data": [1, 2]}, "y": [10, 20], "z": null}}', JSON),
        (gzip.compress(ADD_JSON, mtime=0), JSON | {"Content-Encoding": "gzip"}),
        (gzip.compress(ADD_JSON[:9], mtime=0) + gzip.compress(ADD_JSON[9:], mtime=0), JSON),
        (gzip.compress(encode(ADD), mtime=0), {"Content-Encoding": "gzip"}),
        (zlib.compress(encode(ADD)), {"Content-Encoding": "deflate"}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_body_is_read_as_it_was_meant(server, body, headers):
    assert added(server.request("POST", "/v1/ops/add/", body, headers))


def test_a_large_compressed_body_is_whole(server):
    x = np.random.default_rng(0).integers(0, 9, 1 << 20).astype(np.float32)
    body = gzip.compress(encode({"inputs": {"x": x, "y": 1}}), 1)
    reply = server.request("POST", "/v1/ops/add", body, {"Content-Encoding": "gzip"})
    np.testing.assert_array_equal(reply.body["outputs"]["out"], x + 1)


def test_non_finite_numbers_may_be_quoted_or_bare(server):
    body = b'{"inputs": {"x": [NaN, "Infinity", -Infinity], "y": 1}}'
    out = server.request("POST", "/v1/ops/add", body, JSON).body["outputs"]["out"]
    assert out["data"] == ["NaN", "Infinity", "-Infinity"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (ADD_JSON, {"Content-Type": "text/plain"}, 415, "'text/plain'"),
        (ADD_JSON, JSON | {"Content-Encoding": "br"}, 415, "gzip or deflate"),
        (ADD_JSON, JSON | {"Content-Encoding": "gzip"}, 400, "not gzip"),
        (gzip.compress(ADD_JSON, mtime=0)[:-4], JSON, 400, "cut short"),
        (encode(ADD), {"Content-Type": None}, 400, "Content-Type: application/msgpack"),
        (b"{'inputs': {}}", JSON, 400, "double quotes"),
        (b"// add\n" + ADD_JSON, JSON, 400, "at '// add"),
        (b'{"inputs": {"\\ud800": 1}}', JSON, 400, "surrogate"),
        (msgpack.packb({"data": b"\xff"}, use_bin_type=False), {}, 400, "use_bin_type"),
        (msgpack.packb({"inputs": msgpack.ExtType(0, b"1234")}), {}, 400, "extension"),
        (encode(ADD), {"Kernelserve-Timeout-Ms": "soon"}, 422, "Kernelserve-Timeout-Ms"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(server, body, headers, status, cause):
    reply = server.request("POST", "/v1/ops/add", body, headers)
    assert reply.status == status and cause in message(reply)

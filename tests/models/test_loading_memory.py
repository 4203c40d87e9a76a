"""Limits hold while a model loads, and count what it truly takes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from api.support import metric
from cpus import capped
from harness import serve
from kernelserve.settings import MIB
from onnx_models import parse, reference
from runtime.support import cache, infer, integers, ok, peak_memory, refused, upload_file
from served_models import save

WIDTH = 1024  # so a float32 layer has 4 MiB
X = np.ones((2, WIDTH), np.float32)


def layers(count, body, last="Identity", **weights):
    """`body` takes x{i} to x{next}."""
    nodes = " ".join(body.format(i=i, next=i + 1) for i in range(count))
    return parse(
        f"(float[n, {WIDTH}] x0) => (float[] y) {{ {nodes} y = {last}(x{count}) }}", **weights
    )


def folding(count, last="Identity"):
    """One weight in the file, and as many as `count` once they are folded."""
    body = "w{i} = Mul(w, s{i})  m{i} = MatMul(x{i}, w{i})  x{next} = Tanh(m{i})"
    scales = {f"s{i}": np.float32(2 + i) for i in range(count)}
    return layers(count, body, last, w=np.ones((WIDTH, WIDTH), np.float32), **scales)


def dense(count):
    weights = {f"w{i}": np.full((WIDTH, WIDTH), i, np.float32) for i in range(count)}
    return layers(count, "m{i} = MatMul(x{i}, w{i})  x{next} = Tanh(m{i})", **weights)


def stored(server):
    return metric(server, "store_bytes")


@pytest.fixture(scope="module")
def small_store():
    with serve("--max-store-bytes", "40MiB", env=capped("avx2")) as server:
        yield server


def test_an_upload_is_refused_before_its_folds_are_made(small_store):
    name = ok(upload_file(small_store, folding(2)))["name"]
    before = peak_memory(small_store)
    assert upload_file(small_store, folding(200)).body["error"]["code"] == "store_full"
    assert peak_memory(small_store) - before < 200 * MIB  # of 800
    ok(infer(small_store, name, x0=X))


def test_what_only_a_call_folds_counts_too(small_store):
    before = stored(small_store)
    name = ok(upload_file(small_store, folding(3, "Squeeze")))["name"]
    loaded = stored(small_store)
    ok(infer(small_store, name, x0=X))
    assert loaded > before and stored(small_store) - loaded >= 12 * MIB
    ok(small_store.request("DELETE", f"/v1/models/{name}"))

    name = ok(upload_file(small_store, folding(200, "Squeeze")))["name"]
    assert infer(small_store, name, x0=X).body["error"]["code"] == "store_full"


def test_an_int8_pack_counts_by_its_true_size(small_store):
    body = """q, scale, zero = DynamicQuantizeLinear(x0)  sum = MatMulInteger(q, w, zero)
        x1 = Cast<to=1>(sum)"""
    before = stored(small_store)
    ok(upload_file(small_store, layers(1, body, w=np.ones((WIDTH, WIDTH), np.int8))))
    assert MIB <= stored(small_store) - before < 1.25 * MIB


def test_packs_past_a_models_reserve_are_in_the_cache(small_store):
    model = parse(
        "(uint8[n, 512] x) => (int32[] y) { a = MatMulInteger(x, w)  y = Squeeze(a) }",
        w=integers(512, 512, dtype=np.int8),
    )
    name, before = ok(upload_file(small_store, model))["name"], cache(small_store)["packed_bytes"]
    x = np.ones((3, 512), np.uint8)
    assert_array_equal(
        ok(infer(small_store, name, x=x))["outputs"]["y"], reference(model, {"x": x})["y"]
    )
    assert cache(small_store)["packed_bytes"] - before >= 512 * 512


def test_a_start_and_a_reload_stay_within_the_budget(tmp_path):
    save(folding(2), tmp_path / "kept.onnx")
    save(folding(200), tmp_path / "vast.onnx")
    with serve("--max-memory", "400MiB", "--models", tmp_path) as server:
        assert "max_memory" in server.log()
        assert infer(server, "vast", x0=X).status != 200
        save(folding(201), tmp_path / "kept.onnx")
        error = refused(server.request("POST", "/v1/reload"), 422, "invalid_model")
        assert "max_memory" in error["models"]["kept"]
        ok(infer(server, "kept", x0=X))
        assert peak_memory(server) < 400 * MIB


def test_a_version_that_has_no_room_fails_alone(tmp_path):
    for version, count in (1, 2), (2, 200), (3, 3):
        save(folding(count), tmp_path / f"m/{version}/model.onnx")
    (tmp_path / "m/config.pbtxt").write_text("version_policy { all {} }")
    with serve("--max-memory", "400MiB", "--models", tmp_path) as server:
        assert ok(server.request("GET", "/v1/models/m"))["versions"] == ["1", "3"]
        assert "max_memory" in server.request("GET", "/v2/models/m/versions/2").body["error"]
        assert peak_memory(server) < 400 * MIB


def test_a_file_is_not_in_memory_beside_its_weights(tmp_path):
    save(dense(1), tmp_path / "small.onnx")
    with serve("--models", tmp_path) as server:
        before, path = peak_memory(server), save(dense(24), tmp_path / "large.onnx")
        ok(server.request("POST", "/v1/reload"))
        assert peak_memory(server) - before < 1.6 * path.stat().st_size

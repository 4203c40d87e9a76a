"""Nothing that is dropped into --models takes another model away."""

import json
import os
import shutil

import pytest
from numpy.testing import assert_array_equal

from harness import serve
from kernelserve.formats import layout
from kernelserve_client import Program
from runtime.support import infer, ok
from served_models import IDS, encoded, encoder, save

WHOLE = encoder(9).SerializeToString()
PIPE = None
STRAYS = [
    ("model.onnx", WHOLE),
    ("model.onnx", WHOLE[:20]),
    ("model.onnx/notes.txt", b""),
    ("model.json", b"{"),
    ("model.json", b'{"format_version": 2, "precision": "int8"}'),
    ("model.json", b'{"format_version": 2, "onnx": "absent.onnx"}'),
    ("config.pbtxt", b"{"),
    ("onnx/model.onnx", WHOLE),
    ("1/model.onnx", WHOLE[:20]),
    ("backup/model.onnx", WHOLE),
    ("notes/today.txt", b""),
    ("loose/notes.txt", b""),
    ("copy of loose.onnx", WHOLE),
    (os.fsdecode(b"caf\xe9/notes.txt"), b""),
    ("pipe.onnx", PIPE),
    ("model.json", PIPE),
]


def drop(root, place, content):
    path = root / place
    path.parent.mkdir(exist_ok=True)
    os.mkfifo(path) if content is PIPE else path.write_bytes(content)
    return root / place.split("/")[0]


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["a/model.onnx"], {"a"}),
        (["loose.onnx", "model_b.onnx"], {"loose", "model_b"}),
        (["model.onnx"], {"root"}),
        (["onnx/model.onnx"], {"root"}),
        (["2/model.onnx"], {"root"}),
    ],
)
def test_every_name_is_still_found_at_a_reload_and_at_a_start(tmp_path, files, names):
    for index, (place, content) in enumerate(STRAYS):
        root = tmp_path / str(index) / "root"
        for file in files:
            save(encoder(), root / file)
        running = layout.Root(root)
        before = running.models()
        assert before.keys() == names
        if not any(
            file.startswith(place.split("/")[0] + "/") or place.startswith(file) for file in files
        ):
            drop(root, place, content)
        for after in running.models(), layout.Root(root).models():
            assert after.items() >= before.items(), place


@pytest.mark.parametrize(
    ("files", "program_file"),
    [
        (["model.onnx", "model_O2.onnx", "model_qint8_avx512.onnx", "onnx/model.onnx"], None),
        (["encoder.onnx", "decoder.onnx"], {"onnx": "encoder.onnx"}),
        (["a/model.onnx", "b.onnx"], {"steps": [], "models": {"a": "a", "b": "b.onnx"}}),
        (["1/model.onnx", "02/model.onnx"], None),
    ],
)
def test_a_models_own_files_are_not_other_models(tmp_path, files, program_file):
    for file in files:
        save(encoder(), tmp_path / "root" / file)
    if program_file:
        (tmp_path / "root/model.json").write_text(json.dumps(program_file))
    assert list(layout.Root(tmp_path / "root").models()) == ["root"]


def lay_out(root):
    save(encoder(0), root / "a/model.onnx")
    save(encoder(1), root / "loose.onnx")


def assert_both_are_served(server):
    for seed, name in enumerate(["a", "loose"]):
        assert_array_equal(
            ok(infer(server, name, ids=IDS))["outputs"]["hidden"], encoded(seed=seed)
        )
        assert "precision" not in ok(server.request("GET", f"/v1/models/{name}"))
    for method, path in ("GET", "/"), ("POST", "/v2/repository/index"):
        ok(server.request(method, path))


def assert_nothing_else_is_left(server):
    ok(server.request("POST", "/v1/reload"))
    index = ok(server.request("POST", "/v2/repository/index"))
    assert index == [{"name": name, "version": "1", "state": "READY"} for name in ("a", "loose")]


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def test_each_stray_comes_and_goes_under_a_running_server(tmp_path):
    lay_out(tmp_path)
    with serve("--models", tmp_path) as server:
        for place, content in [*STRAYS, ("a/2/model.onnx", b"damaged")]:
            stray = drop(tmp_path, place, content)
            assert server.request("POST", "/v1/reload").status in (200, 422), place
            assert_both_are_served(server)
            remove(stray / "2" if stray.name == "a" else stray)
            assert_nothing_else_is_left(server)


def test_a_server_starts_among_strays(tmp_path):
    lay_out(tmp_path)
    places = dict(STRAYS) | {"model.json": b"{", "a/2/model.onnx": b"damaged"}
    del places["model.onnx/notes.txt"]
    strays = {drop(tmp_path, place, content) for place, content in places.items()}
    p = Program()
    p.output(y=p.reshape(p.input("x", "float32", ["n"]), shape=[2]))
    p.save(tmp_path / "cold", warmup=[{"n": 3}])
    with serve("--models", tmp_path) as server:
        assert_both_are_served(server)
        assert "warm-up failed" in server.log()
        for stray in {*strays, tmp_path / "cold", tmp_path / "a/2"} - {tmp_path / "a"}:
            remove(stray)
        assert_nothing_else_is_left(server)

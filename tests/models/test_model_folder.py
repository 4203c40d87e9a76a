"""Reading --models, tried without a server."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from kernelserve.errors import StartupError
from kernelserve.formats import layout
from kernelserve.formats.folder import read_model
from runtime.support import DATA, failed_start, spec, step
from served_models import encoder, save


def load_models(root):
    found = layout.Root(root).models()
    for name, source in found.items():
        layout.check_name(name, source.path)
    return {name: read_model(layout.allowed_versions(each)[0]) for name, each in found.items()}


ORIGINAL = load_models(DATA / "models_v1")


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(DATA / "models_v1" / "scorer", tmp_path / "scorer")


def complaint(folder):
    with pytest.raises(StartupError) as caught:
        load_models(folder)
    return str(caught.value)


def test_hidden_folders_and_stray_files_are_ignored(model):
    for name in (".git", "..data", "lost+found", "__MACOSX"):
        (model.parent / name).mkdir()
    (model.parent / "README.md").touch()
    assert load_models(model.parent) == ORIGINAL


def test_the_folder_may_be_one_model(model, monkeypatch):
    monkeypatch.chdir(model)
    assert load_models(model) == load_models(model.relative_to(model)) == ORIGINAL


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(model, encoding):
    path = model / "model.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert load_models(model.parent) == ORIGINAL


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 3, "new_key": 1}, "upgrade kernelserve"),
        ({"format_version": None}, "format_version: Field required"),
        ({"format_version": "1"}, "format_version: Input should be 1"),
        ({"signature": None}, "signature: Field required"),
        ({"signature": {"ids": spec(2, dtype="int46")}}, "Did you mean 'int64'"),
        ({"signature": {"ids": spec(-1)}}, "signature.ids.shape.0"),
        ({"signature": {"ids": spec(1), "table": spec(1)}}, "'table' is both"),
        ({"warm_up": []}, "warm_up"),
        ({"precision": "int8"}, "precision needs a format_version of 2"),
        ({"models": {}}, "models needs a format_version of 2"),
        ({"steps": []}, "steps"),
        ({"steps": [step("relu", "y", x="tabel")]}, "step 0 (relu) reads 'tabel'"),
        ({"steps": [step("relu", "y", x={"ref": "v"})]}, "steps.0.inputs.x"),
    ],
)
def test_a_mistake_in_the_program_names_the_file_and_the_cause(model, change, cause):
    path = model / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    message = complaint(model.parent)
    assert str(path) in message
    assert cause in message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.json", None, "has no model.json"),
        ("model.json", b'{"steps": [\n}', "line 2"),
        ("model.json", b"[]", "must be a JSON object"),
        ("model.json", b'{"steps": [], "steps": []}', "'steps' 2 times"),
        ("weights.safetensors", None, "weights.safetensors is missing"),
        ("weights.safetensors", b"version https://git-lfs", "not a whole safetensors file"),
    ],
)
def test_a_missing_or_damaged_file_is_named(model, name, content, cause):
    (model / name).unlink()
    if content:
        (model / name).write_bytes(content)
    message = complaint(model.parent)
    assert name in message
    assert cause in message


def test_a_weight_of_an_unknown_dtype_is_named(model):
    save_file({"table": np.ones(2, np.uint16)}, model / "weights.safetensors")
    assert "'table' is U16" in complaint(model.parent)


@pytest.mark.parametrize("name", ["my model", "two\nlines", "-flag"])
def test_a_name_must_be_safe_in_urls_and_logs(model, name):
    model.rename(model.parent / name)
    message = complaint(model.parent)
    assert "rename" in message
    assert "\n" not in message


def test_a_missing_folder_is_named(tmp_path):
    assert "absent: No such file" in failed_start("--models", tmp_path / "absent")


def test_a_link_to_a_model_keeps_its_name(model, tmp_path):
    link = tmp_path / "served" / "scorer"
    link.parent.mkdir()
    link.symlink_to(model.rename(tmp_path / "2026-01-02T03:04"))
    assert load_models(link) == load_models(link.parent) == ORIGINAL


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors", "../ranker"])
def test_a_link_to_nowhere_is_an_error(model, name):
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to("unmounted")
    for folder in (model.parent, model / name if name == "../ranker" else model):
        assert f"{(model / name).name} is a link to unmounted" in complaint(folder)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
def test_a_git_lfs_pointer_is_named(model, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    (model / name).write_text(pointer)
    assert f"{name}: it is a Git LFS pointer" in complaint(model)


@pytest.mark.parametrize("place", ["model.onnx", "onnx/model.onnx", "7/model.onnx"])
def test_an_onnx_folder_may_be_given_by_itself(tmp_path, place):
    path = save(encoder(), tmp_path / "encoder" / place)
    (tmp_path / "encoder/1_Pooling").mkdir()
    assert load_models(tmp_path / "encoder")["encoder"].path == path


def test_a_model_may_be_named_like_a_part_of_one(model):
    for name in ("onnx", "1"):
        save(encoder(), model.parent / name / "model.onnx")
    assert load_models(model.parent).keys() >= {"1", "onnx", "scorer"}


def test_a_saved_program_outranks_a_file_beside_it(model):
    path = save(encoder(), model / "model.onnx")
    assert load_models(model) == ORIGINAL
    assert load_models(path)["model"].path == path


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format_version": None}, "format_version: Field required"),
        ({"onnx": "../other.onnx"}, "onnx: must be a path inside"),
        ({"onnx": "/other.onnx"}, "onnx: must be a path inside"),
        ({"onnx": "other.onnx"}, "other.onnx: No such file"),
        ({"precision": "int4"}, "precision: Input should be"),
        ({"skip_padding": True}, "skip_padding: Input should be"),
        ({"warm_up": []}, "warm_up"),
    ],
)
def test_a_mistake_in_an_onnx_models_options_is_named(tmp_path, options, cause):
    save(encoder(), tmp_path / "encoder/model.onnx")
    (tmp_path / "encoder/model.json").write_text(json.dumps({"format_version": 2} | options))
    assert cause in complaint(tmp_path)


def test_a_warmup_entry_must_size_every_dimension_of_a_program(model):
    path = model / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"warmup": [{"batch": 1}]}))
    assert "warmup.0: dims lacks a size for seq" in failed_start("--models", model)

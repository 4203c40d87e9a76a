"""`kernelserve check`."""

import json
import re
import subprocess
import sys

import numpy as np
from safetensors.numpy import save_file

from harness import PATIENCE
from onnx_models import parse
from runtime.support import DATA
from served_models import encoder, reshaper, save, unsupported


def check(path, *flags):
    command = [sys.executable, "-m", "kernelserve", "check", path, *flags]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert "Traceback" not in finished.stderr, finished.stderr
    return finished


def test_it_shows_the_inputs_the_outputs_and_the_fused_operators(tmp_path):
    finished = check(save(encoder(), tmp_path / "encoder.onnx"))
    lines = [line.strip() for line in finished.stdout.splitlines()]
    assert finished.returncode == 0
    assert {"ids: int64 [batch, seq]", "hidden: float32 [batch, seq, 8]", "matmul: 1"} <= set(lines)
    assert "relu" not in finished.stdout


def test_it_checks_every_version_of_a_policy(tmp_path):
    for version, model in enumerate([encoder(), unsupported(), encoder()], 1):
        save(model, tmp_path / f"m/{version}/model.onnx")
    (tmp_path / "m/config.pbtxt").write_text("version_policy { all {} }")
    finished = check(tmp_path / "m")
    assert re.findall(r"m: version (\d)", finished.stdout) == ["3", "1"]
    assert finished.returncode == 1 and "model 'm': version 2: " in finished.stderr


def test_it_reads_a_saved_program():
    finished = check(DATA / "models_v2/pooled/model.json")
    assert finished.returncode == 0 and "total: float32 [rows]" in finished.stdout


def test_it_says_all_that_is_wrong_with_every_model(tmp_path):
    save(unsupported(), tmp_path / "a/model.onnx")
    save(reshaper(), tmp_path / "b/model.onnx")
    save(encoder(), tmp_path / "c/model.onnx")
    options = {"format_version": 2, "warmup": [{"batch": 1, "seq": 17}]}
    (tmp_path / "c/model.json").write_text(json.dumps(options))
    finished = check(tmp_path)
    assert finished.returncode == 1
    causes = ("'a'", "first", "Det", "second", "Unique", "'c'", "at most 16")
    assert all(word in finished.stderr for word in causes), finished.stderr
    assert "shape: int64 [2]" in finished.stdout


def test_nothing_to_check_is_a_failure(tmp_path):
    (tmp_path / "model.pt").touch()
    for name, cause in {"": "no model", "a.onnx": "No such file", "model.pt": "ends in"}.items():
        finished = check(tmp_path / name)
        assert finished.returncode == 1 and cause in finished.stderr


def test_it_compares_a_precision_with_float32(tmp_path):
    width = 576  # fills whole panels on every CPU, so padding hides none of the saving
    finished = check(save(encoder(width=width), tmp_path / "encoder.onnx"), "--precision", "int8")
    assert finished.returncode == 0 and "layers in int8: 1" in finished.stdout
    assert "input ids: int64 [1, 16]" in finished.stdout  # as long as its table of positions allows
    assert 0.999 < float(re.search(r"output hidden: cosine ([\d.]+)", finished.stdout)[1]) < 1
    assert re.search(r"time: \S+ ms -> \S+ ms, \S+ times the speed", finished.stdout)
    before, after = re.search(r"memory: about (\S+)KiB -> (\S+)KiB", finished.stdout).groups()
    # Whole numbers are packed in two bytes, so int8 saves one for each weight, less its scales.
    assert 0.8 <= (float(before) - float(after)) * 1024 / width**2 <= 1


def test_it_compares_on_given_inputs_or_asks_for_them(tmp_path):
    model = parse("(float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    path, inputs = save(model, tmp_path / "model.onnx"), tmp_path / "inputs.safetensors"
    finished = check(path, "--precision", "int8")
    assert finished.returncode == 1 and "--inputs" in finished.stderr
    save_file({"x": np.ones(6, np.float32), "shape": np.array([2, 3])}, inputs)
    finished = check(path, "--precision", "int8", "--inputs", inputs)
    assert finished.returncode == 0 and "output y: the same" in finished.stdout
    inputs.write_text("x,shape")
    finished = check(path, "--precision", "int8", "--inputs", inputs)
    assert finished.returncode == 1 and "not a whole safetensors file" in finished.stderr


def test_a_model_that_runs_in_parts_is_warmed_and_compared(tmp_path):
    text = """(float[n, 256] x) => (float[] y) {
        top = ReduceMax<keepdims=0>(x, columns)  high = Greater(top, zero)
        rows = Compress<axis=0>(x, high)  y = MatMul(rows, w) }"""
    model = parse(text, columns=[1], zero=np.float32(0), w=np.eye(256, dtype="f"))
    save(model, tmp_path / "model.onnx")
    (tmp_path / "model.json").write_text('{"format_version": 2, "warmup": [{"n": 3}]}')
    finished = check(tmp_path, "--precision", "int8")
    assert finished.returncode == 0, finished.stderr
    for words in "it runs in parts", "  nonzero: 1", "  matmul: 1", "output y: ":
        assert words in finished.stdout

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
    causes = ("'a'", "first", "Det", "second", "NonZero", "'c'", "at most 16")
    assert all(word in finished.stderr for word in causes), finished.stderr
    assert "shape: int64 [2]" in finished.stdout


def test_nothing_to_check_is_a_failure(tmp_path):
    (tmp_path / "model.pt").touch()
    for name, cause in {"": "no model", "a.onnx": "No such file", "model.pt": "ends in"}.items():
        finished = check(tmp_path / name)
        assert finished.returncode == 1 and cause in finished.stderr


def test_it_compares_a_precision_with_float32(tmp_path):
    finished = check(save(encoder(width=128), tmp_path / "encoder.onnx"), "--precision", "int8")
    assert finished.returncode == 0 and "layers in int8: 1" in finished.stdout
    assert "input ids: int64 [1, 16]" in finished.stdout  # as long as its table of positions allows
    assert 0.999 < float(re.search(r"output hidden: cosine ([\d.]+)", finished.stdout)[1]) < 1
    assert re.search(r"time: \S+ ms -> \S+ ms, \S+ times the speed", finished.stdout)
    before, after = re.search(r"memory: about (\S+)KiB -> (\S+)KiB", finished.stdout).groups()
    assert round(float(before) - float(after)) == 128 * 128 * 3 // 1024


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

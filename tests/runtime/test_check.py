"""`kernelserve check`."""

import json
import subprocess
import sys

from harness import PATIENCE
from runtime.support import DATA
from served_models import encoder, reshaper, save, unsupported


def check(path):
    command = [sys.executable, "-m", "kernelserve", "check", path]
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

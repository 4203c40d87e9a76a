"""Each example checks its own claims, and exits with an error if one fails."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.models import generating

from harness import serve

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *arguments, env=None):
    command = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))


@pytest.mark.parametrize(
    ("script", "claims"),
    [
        ("sentence_search.py", 2),
        ("image_classifier.py", 2),
        ("classifier_head.py", 2),
        ("word2vec.py", 4),
        ("bfloat16_training.py", 2),
        ("torch_lstm.py", 6),
        ("lstm_tagger.py", 2),
    ],
)
def test_example_starts_a_server_and_proves_its_claims(script, claims):
    finished = run(script)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("ok: ") == claims


@pytest.mark.timeout(900)  # the first run installs Optimum, and exports the model
@pytest.mark.parametrize(
    ("script", "model", "printed"),
    [("transcribe.py", "whisper-tiny", "cold and clear"), ("chat.py", "smollm2", "Paris")],
)
def test_example_generates_as_transformers_does(script, model, printed):
    finished = run(script, generating.folder(model))
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("ok: ") == 2
    assert printed in finished.stdout


@pytest.mark.parametrize("script", ["sentence_search.py", "word2vec.py"])
def test_example_uses_a_given_server_and_leaves_no_variables(script):
    with serve("--api-key", "sesame") as server:
        finished = run(script, "--url", server.url, env={"KERNELSERVE_API_KEY": "sesame"})
        assert finished.returncode == 0, finished.stdout + finished.stderr
        key = {"Authorization": "Bearer sesame"}
        assert server.request("GET", "/v1/cache", headers=key).body["misses"] > 0
        tensors = server.request("GET", "/v1/tensors", headers=key).body["tensors"]
        assert not [tensor for tensor in tensors if tensor["kind"] == "variable"]


def test_example_says_why_a_server_refused_it():
    with serve("--no-variables") as server:
        finished = run("word2vec.py", "--url", server.url)
    assert finished.returncode == 1
    assert "Kernelserve-State" in finished.stderr
    assert "Traceback" not in finished.stderr

"""The snippets in the pages of the manual run as they are printed."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

import decoders
import served_models
from harness import serve

DOCS = Path(__file__).parents[2] / "docs"


def snippets(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert found
    return found


def run_shell(page, server):
    script = "\n".join(snippets(page, "sh")).replace("http://127.0.0.1:8000", server.url)
    return subprocess.check_output(["sh", "-ec", script], text=True)


@pytest.fixture
def run_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(page, server):
        monkeypatch.setenv("KERNELSERVE_URL", server.url)
        names = {}
        exec("\n".join(snippets(page, "python")), names)
        names["ks"].close()
        return names

    return run


def test_programs_page(server, run_python):
    assert run_python("programs.md", server)["result"].probabilities.shape == (2, 3)
    dense = Path("models/dense")
    dense.mkdir()
    (dense / "model.json").write_text(*snippets("model-folders.md", "json"))
    weights = {"weight": np.ones((64, 2), np.float32), "bias": np.ones(2, np.float32)}
    save_file(weights, dense / "weights.safetensors")

    with serve("--models", "models") as restarted:
        printed = run_shell("programs.md", restarted)
    assert all(text in printed for text in ("[-7.0]", '"dense"', '"probabilities"'))


def test_protocol_page(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    served_models.save(served_models.encoder(), tmp_path / "model.onnx")
    printed = run_shell("protocol.md", server)
    assert "[11.0,22.0,13.0,24.0]" in printed and '"precision":"int8"' in printed


def test_generation_page(tmp_path, monkeypatch, capsys):
    """The first snippet needs transformers, and only makes the prompt."""
    decoders.llama(tmp_path / "smollm2")
    names = {"prompt": decoders.prompt(12), "tokenizer": SimpleNamespace(decode=str)}
    with serve("--models", tmp_path) as server:
        monkeypatch.setenv("KERNELSERVE_URL", server.url)
        exec("\n".join(snippets("generation.md", "python")[1:]), names)
        names["ks"].close()
        events = run_shell("generation.md", server)
    assert len(names["r"].tokens) and "token" in names
    assert capsys.readouterr().out.endswith("[2. 4.]\n[22. 44.]\n")
    assert events.startswith('data: {"tokens":[') and '"finish_reason"' in events


def test_open_inference_page(server):
    (code,) = snippets("open-inference.md", "python")
    exec(code.replace(":8000", f":{server.port}"), names := {})
    assert names["result"].as_numpy("out").shape == (8, 768)


def test_training_page(run_python):
    with serve("--data-dir", "data") as server:
        names = run_python("training.md", server)
        script = snippets("training.md", "sh")[0].replace("http://127.0.0.1:8000", server.url)
        assert "[2.0,4.0,6.0]" in subprocess.check_output(["sh", "-ec", script], text=True)
    assert (names["result"].stalled, names["result"].moving) == (1, 0.8984375)

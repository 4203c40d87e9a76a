"""The snippets in the pages about programs and training run as they are printed."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import serve

DOCS = Path(__file__).parents[2] / "docs"


def snippets(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert found
    return found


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
    (dense / "model.json").write_text(*snippets("programs.md", "json"))
    weights = {"weight": np.ones((64, 2), np.float32), "bias": np.ones(2, np.float32)}
    save_file(weights, dense / "weights.safetensors")

    with serve("--models", "models") as restarted:
        script = "\n".join(snippets("programs.md", "sh"))
        script = script.replace("http://127.0.0.1:8000", restarted.url)
        printed = subprocess.check_output(["sh", "-ec", script], text=True)
    assert all(text in printed for text in ("[-7.0]", '"dense"', '"probabilities"'))


def test_training_page(run_python):
    with serve("--data-dir", "data") as server:
        names = run_python("training.md", server)
        script = snippets("training.md", "sh")[0].replace("http://127.0.0.1:8000", server.url)
        assert "[2.0,4.0,6.0]" in subprocess.check_output(["sh", "-ec", script], text=True)
    assert (names["result"].stalled, names["result"].moving) == (1, 0.8984375)

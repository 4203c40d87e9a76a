import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import serve


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A server with limits that are cheap to reach, one thread, a data folder and a model."""
    folder = tmp_path_factory.mktemp("models") / "double"
    folder.mkdir()
    step = {"op": "matmul", "inputs": {"x": "x", "y": "w"}, "outputs": {"out": "y"}}
    model = {
        "format_version": 1,
        "signature": {"x": {"dtype": "float32", "shape": ["batch", 2]}},
        "steps": [step],
        "outputs": ["y"],
    }
    (folder / "model.json").write_text(json.dumps(model))
    save_file({"w": 2 * np.eye(2, dtype=np.float32)}, folder / "weights.safetensors")
    flags = (
        "--max-body-bytes 1MiB --max-in-flight-bytes 3MiB --max-list-entries 5000 --max-queue 2 "
        "--max-store-bytes 4MiB --max-request-bytes 512MiB --threads 1 --allowed-hosts ks.example"
    )
    folders = ("--models", folder.parent, "--data-dir", tmp_path_factory.mktemp("data"))
    with serve(*flags.split(), *folders) as running:
        yield running
        assert '"status": 500' not in running.log()

import json
import os
import uuid

import numpy as np
import pytest
from safetensors.numpy import save_file

import kernelserve_client
from harness import QUEUEING, serve
from kernelserve import _native
from kernelserve.runtime.machine import usable_cpus
from runtime import support

# Importing ONNX Runtime would start threads that report to its makers, and that race at exit.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The tests' servers run side by side, and must leave the checkout's own variables alone.
os.environ["KERNELSERVE_DATA_DIR"] = "false"
# In the servers too, as pyproject.toml has it for this process.
os.environ["PYTHONWARNINGS"] = "error:the rewrite limit was reached"


@pytest.fixture(scope="session", autouse=True)
def threads():
    """Some tests run plans in this process, whose first plan fixes the number of threads."""
    _native.configure(usable_cpus(), 1 << 26)


@pytest.fixture(scope="session")
def server():
    """One server with the default settings, shared by every test that needs no other."""
    with serve() as running:
        yield running
        assert running.process.poll() is None, f"the server died:\n{running.log()}"


@pytest.fixture(scope="session")
def queueing():
    """For tests of dynamic batching, which needs the calls to wait for the same lane."""
    with serve("--threads", 2, program=QUEUEING) as running:
        yield running


@pytest.fixture(scope="session")
def ks(server):
    with kernelserve_client.Client(server.url) as client:
        yield client


@pytest.fixture
def new_variable(server):
    """Creates variables on the shared server, and deletes them after the test."""
    refs = []

    def create(array):
        refs.append(support.variable(server, f"test-{uuid.uuid4().hex}", array))
        return refs[-1]

    yield create
    for ref in refs:
        server.request("DELETE", f"/v1/tensors/{ref['ref']}")


@pytest.fixture
def cold(server):
    """The shared server, with no plans."""
    assert server.request("DELETE", "/v1/cache").status < 300
    return server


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

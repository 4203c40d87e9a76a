import os

import pytest

import kernelserve_client
from harness import QUEUEING, serve
from kernelserve import _native
from kernelserve.runtime.machine import usable_cpus

# Importing ONNX Runtime would start threads that report to its makers, and that race at exit.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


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
    """For tests of merging, which needs the calls to wait for the same lane."""
    with serve("--threads", 2, program=QUEUEING) as running:
        yield running


@pytest.fixture(scope="session")
def ks(server):
    with kernelserve_client.Client(server.url) as client:
        yield client

import pytest

import kernelserve_client
from harness import serve


@pytest.fixture(scope="session")
def server():
    """One server with the default settings, shared by every test that needs no other."""
    with serve() as running:
        yield running
        assert running.process.poll() is None, f"the server died:\n{running.log()}"


@pytest.fixture(scope="session")
def ks(server):
    with kernelserve_client.Client(server.url) as client:
        yield client

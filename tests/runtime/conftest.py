import uuid

import pytest

from runtime import support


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

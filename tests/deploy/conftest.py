import pytest

from deploy.cluster import Cluster
from deploy.tools import KEY
from kernelserve_client import Client


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two stateless replicas and one for variables. A test replaces any that it stops."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        running.start()
        for role in "stateless", "stateless", "variables":
            running.add(role)
        yield running


@pytest.fixture
def ks(cluster):
    with Client(cluster.proxy.url, api_key=KEY) as client:
        yield client

import functools

import pytest

import decoders
from generation.support import STATE_BYTES, wait_for_held
from harness import QUEUEING, serve
from kernelserve_client import Client
from served_models import encoder, save


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoders")
    for name, write in decoders.WRITERS.items():
        write(root / name)
    decoders.llama(root / "unlimited", longest=None)
    save(encoder(), root / "embedder" / "model.onnx")
    return root


@pytest.fixture(scope="session")
def reference(root):
    return functools.cache(lambda name: decoders.Reference(root / name))


@pytest.fixture(scope="session")
def generating(root):
    flags = "--models", root, "--threads", 2, "--max-state-bytes", STATE_BYTES, "--max-queue", 16
    with serve(*flags, program=QUEUEING) as running:
        yield running
        assert '"level": "error"' not in running.log()


@pytest.fixture
def server(generating):
    """Every test must leave it with all of its memory for state returned."""
    yield generating
    wait_for_held(generating, generations=0, sequences=0, bytes=0)


@pytest.fixture
def ks(server):
    with Client(server.url, retry_for=0) as client:
        yield client

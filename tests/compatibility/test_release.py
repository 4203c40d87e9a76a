"""What was written against a release keeps working. The release's files come from git."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import numpy
import pytest

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[2]
# Each release runs what it added. The other tests of its SDK pin the list of operators, import the
# server, or are slow.
SDK_TESTS = {
    "b5f877c": "calls concurrency lstm_weights programs residents transport",
    "fe1b898": "calls models program_errors programs saving_variables stored_programs symbols",
}
# With the number of claims that each checks.
EXAMPLES = {
    "b5f877c": {
        "sentence_search.py": 2,
        "word2vec.py": 4,
        "bfloat16_training.py": 2,
        "torch_lstm.py": 6,
    },
    "fe1b898": {"classifier_head.py": 2, "lstm_tagger.py": 2},
}
# In place of a release's own helpers, which import its server.
CONFTEST = """
import pytest
from harness import serve
from kernelserve_client import Client

@pytest.fixture(scope="session")
def server():
    with serve() as running:
        yield running

@pytest.fixture(scope="session")
def ks(server):
    with Client(server.url) as client:
        yield client
"""
ONNX_MODELS = """
import numpy, onnx

def parse(text, **weights):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]> model ' + text)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(numpy.asarray(array), name))
    return model
"""
START_THE_CURRENT_SERVER = f"""
import os, sys
os.execv({sys.executable!r}, [{sys.executable!r}, "-m", "kernelserve", *sys.argv[1:]])
"""
PRINT_SIGNATURES = """
import inspect, json, typing
import kernelserve_client as sdk

def parameters(method):
    for at, each in enumerate(inspect.signature(method).parameters.values()):
        if each.kind is each.VAR_KEYWORD:
            for keywords in typing.get_args(typing.get_type_hints(method)[each.name]):
                for name in keywords.__annotations__:
                    yield name, ["keyword", name in keywords.__required_keys__]
        else:
            place = "keyword" if each.kind is each.KEYWORD_ONLY else at
            yield each.name, [place, each.default is each.empty]

print(json.dumps({
    f"{owner.__name__}.{name}": dict(parameters(method))
    for owner in (sdk.Client, sdk.AsyncClient, sdk.Program)
    for name, method in inspect.getmembers(owner, inspect.isfunction)
    if not name.startswith("_")
}))
"""


def run(*command, cwd):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=SDK_TESTS)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param, numbered=False)
    run("git", "archive", "--output", folder / "files.tar", request.param, cwd=ROOT)
    run("tar", "--extract", "--file", "files.tar", cwd=folder)
    (folder / "tests/conftest.py").write_text(CONFTEST)
    (folder / "tests/onnx_models.py").write_text(ONNX_MODELS)
    return folder


@pytest.fixture(scope="module")
def released_python(release):
    """It imports the release's SDK, and `-m kernelserve` starts the current server."""
    venv.create(release / "env", symlinks=True)
    (packages,) = (release / "env").glob("lib/python*/site-packages")
    installed = Path(numpy.__file__).parents[1]
    (packages / "borrowed.pth").write_text(f"{release / 'client'}\n{installed}")
    (packages / "kernelserve.py").write_text(START_THE_CURRENT_SERVER)
    python = release / "env/bin/python"
    where = "import kernelserve_client as sdk; print(sdk.__file__)"
    assert run(python, "-c", where, cwd=release).startswith(str(release))
    return python


def test_the_released_sdk_passes_its_own_tests_against_the_current_server(release, released_python):
    files = (f"tests/sdk/test_{name}.py" for name in SDK_TESTS[release.name].split())
    assert " passed" in run(released_python, "-m", "pytest", *files, cwd=release)


def test_every_released_method_takes_the_calls_that_it_took(release, released_python):
    """Each parameter keeps its place and whether it is required. A new one is optional."""
    then, now = (
        json.loads(run(python, "-c", PRINT_SIGNATURES, cwd=release))
        for python in (released_python, sys.executable)
    )
    assert then["Client.matmul_grad"]["bias"] == ["keyword", False]
    for method, released in then.items():
        kept = {name: how for name, how in now[method].items() if name in released or how[1]}
        assert kept == released, method


def test_the_released_examples_prove_their_claims_on_the_current_sdk(release):
    for script, claims in EXAMPLES[release.name].items():
        assert run(sys.executable, f"examples/{script}", cwd=release).count("ok: ") == claims

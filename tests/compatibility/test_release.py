"""What was written against a release keeps working. The release's files come from git."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.compatibility, pytest.mark.timeout(900)]

RELEASES = ["b5f877c"]
ROOT = Path(__file__).parents[2]
EXAMPLES = {
    "sentence_search.py": 2,
    "word2vec.py": 4,
    "bfloat16_training.py": 2,
    "torch_lstm.py": 6,
}
# The other tests of the SDK pin the list of operators, or import the server.
SDK_TESTS = ["calls", "concurrency", "lstm_weights", "programs", "residents", "transport"]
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


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    run("git", "archive", "--output", folder / "files.tar", request.param, cwd=ROOT)
    run("tar", "--extract", "--file", "files.tar", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def released_python(release):
    """It imports the release's SDK, and `-m kernelserve` starts the current server."""
    venv.create(release / "env", symlinks=True)
    (packages,) = (release / "env").glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(f"{release / 'client'}\n{sysconfig.get_path('purelib')}")
    (packages / "kernelserve.py").write_text(START_THE_CURRENT_SERVER)
    python = release / "env/bin/python"
    where = "import kernelserve_client as sdk; print(sdk.__file__)"
    assert run(python, "-c", where, cwd=release).startswith(str(release))
    return python


def test_the_released_sdk_passes_its_own_tests_against_the_current_server(release, released_python):
    files = (f"tests/sdk/test_{name}.py" for name in SDK_TESTS)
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


@pytest.mark.parametrize("sdk", ["released", "current"])
@pytest.mark.parametrize("script", EXAMPLES)
def test_a_released_example_proves_its_claims(release, released_python, script, sdk):
    python = released_python if sdk == "released" else sys.executable
    assert run(python, f"examples/{script}", cwd=release).count("ok: ") == EXAMPLES[script]

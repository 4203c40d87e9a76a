"""The packages, installed as a user would into new environments outside the checkout."""

import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from harness import serve

pytestmark = pytest.mark.timeout(1800)

ROOT = Path(__file__).parents[2]
SEARCH_PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")


@pytest.fixture(scope="module", autouse=True)
def outside_the_checkout(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("elsewhere"))
        for name in SEARCH_PATHS:
            patch.delenv(name, raising=False)
        yield


def run(*command, env=None):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement, env=None):
    """The bin folder of a new environment that has `requirement` and nothing else."""
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", requirement, env=env)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the last commit, as `pip install git+URL` builds the wheel that it installs."""
    folder = tmp_path_factory.mktemp("wheel")
    # With the options and relative paths of the development build, ccache can reuse its objects.
    options = [*os.getenv("BUILD_OPTIONS", "").split(), "-C", "build-dir=.venv/build"]
    env = {"TMPDIR": str(folder), "CCACHE_BASEDIR": str(folder)}
    build = ["wheel", "--no-deps", "--wheel-dir", folder, *options]
    run(sys.executable, "-m", "pip", *build, f"git+{ROOT.as_uri()}", env=env)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("from-wheel"), wheel)


def assert_multiplies(server):
    x, y = np.random.default_rng(0).integers(-4, 5, (2, 256, 256)).astype("float32")
    np.testing.assert_array_equal(server.call("matmul", {"x": x, "y": y})["outputs"]["out"], x @ y)


def loaded_onednn(server):
    mapped = Path(f"/proc/{server.process.pid}/maps").read_text().split()
    (library,) = {Path(word) for word in mapped if "libdnnl" in word}
    return library


def test_an_installed_server_computes_with_its_own_onednn(from_wheel):
    with serve(program=[from_wheel / "kernelserve"]) as server:
        assert_multiplies(server)
        assert loaded_onednn(server).is_relative_to(from_wheel.parent)


def test_the_wheel_carries_onednn_with_its_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert b"Apache License" in archive.read("kernelserve/onednn/LICENSE")
        assert archive.read("kernelserve/onednn/THIRD-PARTY-PROGRAMS")
        assert not [name for name in archive.namelist() if "libgomp" in name]


def test_the_client_needs_no_compiler_and_brings_no_server(from_wheel, tmp_path):
    no_compiler = {"PATH": str(tmp_path / "bin"), "CC": "false", "CXX": "false"}
    programs = install(tmp_path, ROOT / "client", env=no_compiler)

    installed = run(programs / "pip", "list", "--format=freeze").lower().split()
    names = {line.partition("==")[0] for line in installed}
    assert "kernelserve-client" in names
    assert not names & {"kernelserve", "fastapi", "starlette", "uvicorn", "pydantic"}

    with serve(program=[from_wheel / "kernelserve"]) as server:
        env = {"KERNELSERVE_URL": server.url}
        assert "matches" in run(programs / "python", ROOT / "deploy/job.py", env=env)


@pytest.mark.parametrize("order", ["torch, kernelserve._native", "kernelserve._native, torch"])
def test_the_native_module_and_torch_share_a_process(from_wheel, order):
    # torch is large, so it is borrowed from this environment. Each library has its own oneDNN, and
    # the first one loaded decides whose OpenMP both get.
    torch_folder = Path(importlib.util.find_spec("torch").origin).parents[1]
    script = f"""
import sys
sys.path.append({str(torch_folder)!r})
import {order}
from kernelserve.cli import main

convolved = torch.conv2d(torch.ones(8, 16, 32, 32), torch.ones(16, 16, 3, 3))
assert (convolved == 16 * 3 * 3).all()
main()
"""
    with serve("--threads", 2, program=[from_wheel / "python", "-c", script]) as server:
        assert_multiplies(server)
        assert loaded_onednn(server).is_relative_to(from_wheel.parent)

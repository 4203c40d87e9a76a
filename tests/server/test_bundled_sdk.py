"""The command, installed as from a wheel, after pip has had its way with the SDK's files."""

import base64
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernelserve
import kernelserve_client
from harness import PATIENCE


@pytest.fixture
def site(tmp_path):
    for package in (kernelserve, kernelserve_client):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    info = tmp_path / "kernelserve-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: kernelserve\nVersion: 0.1.0\n")
    with (info / "RECORD").open("w") as record:
        for path in tmp_path.rglob("*.py"):
            digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest())
            print(f"{path.relative_to(tmp_path)},sha256={digest.decode()[:-1]},1", file=record)
    return tmp_path


def run(site):
    """With -S, Python ignores the hooks that lead back to the checkout."""
    libraries = [each for each in sys.path if each.endswith("-packages")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *libraries])}
    command = [sys.executable, "-S", "-m", "kernelserve", "bench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=PATIENCE)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stderr


def test_a_whole_installation_says_nothing(site):
    assert run(site) == (0, "")


def test_an_uninstalled_sdk_is_named(site):
    shutil.rmtree(site / "kernelserve_client")
    (site / "kernelserve_client" / "__pycache__").mkdir(parents=True)
    status, said = run(site)
    assert status == 1 and "is missing" in said and "--force-reinstall" in said


@pytest.mark.parametrize(("change", "expected"), [("# newer", 0), ("del Tensor", 1)])
def test_another_sdk_is_named(site, change, expected):
    with (site / "kernelserve_client" / "_values.py").open("a") as file:
        print(change, file=file)
    status, said = run(site)
    assert status == expected and "is not the SDK" in said and "--force-reinstall" in said

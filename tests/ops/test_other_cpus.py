"""The code paths of older CPUs. A skip here names one that this CPU cannot test."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cpus import CAPS, capped
from harness import serve


@pytest.mark.parametrize("cpu", CAPS)
def test_a_cap_gives_that_cpus_instruction_set(cpu):
    with serve(env=capped(cpu)) as server:
        info = server.request("GET", "/v1/info").body
    assert (info["isa"].upper(), info["loops"]) == (CAPS[cpu].onednn, CAPS[cpu].microkernels)
    assert info["native_bfloat16"] == ("avx512_bf16" in CAPS[cpu].needs)
    assert info["vnni"] == ("avx512_vnni" in CAPS[cpu].needs)


@pytest.mark.parametrize("cpu", ["avx2", "baseline"])
def test_plans_are_right_on_older_cpus(cpu):
    """A process keeps to one instruction set, so the tests of plans run again in another."""
    files = sorted(Path(__file__).parent.rglob("test_plans_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, env=os.environ | capped(cpu), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

"""A process keeps to one instruction set, so the tests of plans run again in others."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ops.conftest import OTHER_PATHS


@pytest.mark.parametrize("path", ["avx2", "baseline"])
def test_plans_are_right_on_older_cpus(path):
    files = sorted(Path(__file__).parent.glob("test_plans_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    _, caps = OTHER_PATHS[path]
    done = subprocess.run(command, env=os.environ | caps, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

"""The operator reference and the SDK's methods follow the declarations."""

import subprocess
import sys
from pathlib import Path

CHECK = """
import dataclasses, runpy
from kernelserve.ops import OPERATORS
for name in {added!r}:
    OPERATORS[name] = dataclasses.replace(OPERATORS["relu"], name=name, attrs=())
runpy.run_module("codegen", run_name="__main__")
"""


def check(*added):
    """The exit status and the complaint, with some more operators declared."""
    command = [sys.executable, "-c", CHECK.format(added=added), "--check"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    return done.returncode, done.stderr


def test_the_generated_files_match_the_declarations():
    assert check() == (0, "")


def test_a_new_operator_makes_them_stale():
    stale = "operators.md, _operators.py, _tables.py"
    assert check("novel") == (1, f"Stale: {stale}. Run `make generate`.\n")

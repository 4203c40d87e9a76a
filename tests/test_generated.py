"""The tables of operators and the SDK's methods follow the declarations."""

import subprocess
import sys
from pathlib import Path

CHECK = """
import dataclasses, runpy
from kernelserve.formats.onnx.converters import CONVERTERS
from kernelserve.ops import OPERATORS
{change}
runpy.run_module("codegen", run_name="__main__")
"""


def check(change=""):
    """The exit status and the complaint, after a change to the declarations."""
    command = [sys.executable, "-c", CHECK.format(change=change), "--check"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    return done.returncode, done.stderr


def test_the_generated_files_match_the_declarations():
    assert check() == (0, "")


def test_a_new_operator_makes_them_stale():
    stale = "operators.md, _operators.py, _tables.py"
    added = 'OPERATORS["novel"] = dataclasses.replace(OPERATORS["relu"], name="novel", attrs=())'
    assert check(added) == (1, f"Stale: {stale}. Run `make generate`.\n")


def test_a_new_onnx_converter_makes_the_models_page_stale():
    added = 'CONVERTERS["Novel"] = CONVERTERS["Relu"]'
    assert check(added) == (1, "Stale: models.md. Run `make generate`.\n")

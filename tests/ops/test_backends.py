"""Which back end the selectors choose, and what a new size makes oneDNN generate."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ops.checks import assert_close
from ops.graphs import Graphs, graphs_elsewhere

NEW_SIZES = """
from kernelserve import _native
from kernelserve.ir import sizes
from kernelserve.ir.types import TensorType
from kernelserve.passes import planner_of
from ops.graphs import LIMITS, graph_of

_native.configure(2, 1 << 26)
N, kept = sizes.named("n"), []
for op, shapes, groups in [
    ("conv", {"x": (1, 32, 6, N), "weight": (64, 16, 1, 1)}, 2),
    ("conv", {"x": (1, 32, N), "weight": (64, 32, 3)}, 1),
]:
    types = {name: TensorType("float32", shape) for name, shape in shapes.items()}
    planner = planner_of(graph_of(op, types, {"groups": groups}), name=op)
    kept.append((planner, planner.plan({"n": 200}, {}, LIMITS)))
print("new sizes", flush=True)
for planner, _ in kept:
    for n in range(130, 400, 7):
        planner.plan({"n": n}, {}, LIMITS)
"""


def python(code, **env):
    options = {"cwd": Path(__file__).parents[1], "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", code], env=os.environ | env, **options)


@pytest.fixture(scope="module")
def only_onednn():
    with graphs_elsewhere({"KERNELSERVE_BACKEND": "onednn"}, 2) as graphs:
        yield graphs


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "ours"),
    [
        ("matmul", {"x": (7, 300), "y": (300, 130)}, {}, "float32_gemm"),
        ("matmul", {"x": (50, 2, 3), "y": (50, 3, 2)}, {}, "tiny_gemm"),
        ("conv", {"x": (1, 32, 9, 9), "weight": (32, 1, 3, 3)}, {"groups": 32}, "depthwise"),
        ("conv", {"x": (1, 24, 9, 9), "weight": (40, 24, 1, 1)}, {}, "pointwise"),
    ],
)
def test_onednn_can_take_the_place_of_our_kernels(only_onednn, op, shapes, attrs, ours):
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal(shape, "float32") for name, shape in shapes.items()}
    usual, other = (graphs.call(op, inputs, attrs) for graphs in (Graphs(), only_onednn))
    assert f"kernelserve:{ours}" in usual["kernels"][0]["impl"]
    assert f"kernelserve:{ours}" not in other["kernels"][0]["impl"]
    assert_close(other["outputs"]["out"], usual["outputs"]["out"], term_size=10)


def test_an_unknown_back_end_is_refused():
    code = "from kernelserve import _native; _native.configure(1, 0)"
    done = python(code, KERNELSERVE_BACKEND="mkl")
    assert "KERNELSERVE_BACKEND must be auto or onednn, not mkl" in done.stderr


def test_new_sizes_create_no_primitives():
    done = python(NEW_SIZES, ONEDNN_VERBOSE="2")
    assert done.returncode == 0, done.stderr
    first, later = done.stdout.split("new sizes")
    assert ",create:" in first
    assert ",create:" not in later

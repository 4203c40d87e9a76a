"""Checks the server that arm.sh built, on emulated CPUs."""

import re

import numpy as np
import pytest

from deploy.tools import ROOT
from harness import serve
from kernelserve_client import Client
from ops import checks, recorded

# Pointer authentication is too slow to emulate.
CPUS = {"asimd": "neoverse-n1", "sve_256": "max,pauth=off,sve256=on", "sve_512": "a64fx"}


@pytest.fixture(scope="module", params=CPUS)
def isa(request):
    return request.param


@pytest.fixture(scope="module")
def server(isa):
    program = [ROOT / "build/arm/python", "-m", "kernelserve"]
    with serve("--threads", 2, program=program, env={"QEMU_CPU": CPUS[isa]}) as running:
        yield running


def test_info_and_the_log_say_what_the_cpu_is_and_that_it_is_slow(server, isa):
    info = server.request("GET", "/v1/info").body
    assert (info["isa"], info["loops"]) == (isa, "baseline")
    assert (info["reference_kernels"], info["native_bfloat16"]) == (True, False)
    assert f"on this CPU ({isa}), many matmuls run oneDNN's slow reference kernel" in server.log()


@pytest.mark.parametrize(("dtype", "rows"), [("float32", 4), ("float32", 128), ("int8", 128)])
def test_no_product_claims_a_generated_gemm(server, dtype, rows):
    x = np.ones((rows, 96), dtype)
    with Client(server.url) as ks:
        y = np.ones((96, 96), dtype)
        results = [ks.matmul(x, y), ks.matmul(x, ks.put(y))]
    names = [result.kernels[0].impl for result in results]
    assert all((result.out == 96).all() for result in results)
    assert not any("gemm:jit" in name for name in names), names
    if rows == 4 or dtype == "int8":  # the others are oneDNN's choice, which depends on the CPU
        assert names[0] == "gemm:ref"


@pytest.mark.parametrize("name", recorded.CASES)
def test_conformance(server, name, monkeypatch):
    monkeypatch.setattr(checks, "REFERENCE_KERNEL", re.compile("(?!)"))  # here they are expected
    recorded.assert_matches_cold_and_warm(checks.Operators({"Arm": server}), name)

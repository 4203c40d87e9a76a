"""Which CPUs the kernel's workers may use, as the system reports it."""

import contextlib
import os
import sys

import numpy as np
import pytest

from harness import serve

CPUS = set(sorted(os.sched_getaffinity(0))[:2])
ON_TWO_CPUS = [
    "taskset",
    "--cpu-list",
    ",".join(map(str, CPUS)),
    sys.executable,
    "-m",
    "kernelserve",
]

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="there is only one CPU")


def confined_threads(server):
    allowed = []
    for thread in os.listdir(f"/proc/{server.process.pid}/task"):
        with contextlib.suppress(ProcessLookupError):
            allowed.append(os.sched_getaffinity(int(thread)))
    assert all(cpus <= CPUS for cpus in allowed)
    return sum(cpus != CPUS for cpus in allowed)


def multiply(server, size):
    ones = np.ones((size, size), np.float32)
    assert (server.call("matmul", {"x": ones, "y": ones})["outputs"]["out"] == size).all()


def test_a_worker_is_confined_for_long_jobs_and_freed_for_short_ones():
    with serve("--threads", 2, program=ON_TWO_CPUS) as server:
        for _ in range(2):
            multiply(server, 768)
            assert confined_threads(server) == 1
            multiply(server, 256)
            assert confined_threads(server) == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_a_thread_pool_that_does_not_match_the_cpus_is_left_to_the_system(threads):
    with serve("--threads", threads, program=ON_TWO_CPUS) as server:
        multiply(server, 768)
        assert confined_threads(server) == 0


@pytest.mark.parametrize(
    "binding",
    [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}, {"GOMP_CPU_AFFINITY": str(min(CPUS))}],
)
def test_openmp_binding_confines_nothing(binding):
    with serve(program=ON_TWO_CPUS, env=binding) as server:
        multiply(server, 256)
        assert confined_threads(server) == 0

from contextlib import ExitStack

import pytest

from cpus import CAPS
from harness import serve
from ops.checks import Operators
from ops.graphs import Graphs, graphs_elsewhere
from ops.strategies import DEEP_EXAMPLES

OLDER_CPUS = ["cascade lake", "skylake", "avx2", "baseline"]
# Each has its environment and its number of threads. test_other_cpus.py reports the CPUs that are
# left out. Five threads split most problems unevenly.
OTHER_PATHS = {
    **{cpu: (CAPS[cpu].env, None) for cpu in OLDER_CPUS if CAPS[cpu].is_available},
    "1 thread": ({}, 1),
    "5 threads": ({}, 5),
}


@pytest.fixture(scope="session")
def everywhere(server):
    """The operators on this CPU's best code path and on each other one that it can run."""
    with ExitStack() as stack:
        others = {
            path: stack.enter_context(serve(*(["--threads", threads] if threads else []), env=env))
            for path, (env, threads) in OTHER_PATHS.items()
        }
        graphs = {
            path: stack.enter_context(graphs_elsewhere(env, threads))
            for path, (env, threads) in OTHER_PATHS.items()
        }
        yield Operators({"default": server, **others}, {"default": Graphs(), **graphs})


@pytest.fixture(scope="session")
def ops(server, request):
    """The operators on the best code path alone, except in a deep run."""
    if DEEP_EXAMPLES:
        return request.getfixturevalue("everywhere")
    return Operators({"default": server})

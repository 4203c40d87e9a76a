from contextlib import ExitStack

import pytest

from harness import serve
from ops.checks import Operators
from ops.graphs import Graphs, graphs_elsewhere
from ops.strategies import DEEP_EXAMPLES

# Skylake and AVX2 have neither VNNI nor bfloat16, and Cascade Lake has only the first.
# Five threads split most problems unevenly.
OTHER_PATHS = {
    "cascade lake": ([], {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"}),
    "skylake": ([], {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}),
    "avx2": ([], {"ONEDNN_MAX_CPU_ISA": "AVX2", "KERNELSERVE_ISA": "avx2"}),
    "baseline": ([], {"ONEDNN_MAX_CPU_ISA": "SSE41", "KERNELSERVE_ISA": "baseline"}),
    "1 thread": (["--threads", "1"], {}),
    "5 threads": (["--threads", "5"], {}),
}


@pytest.fixture(scope="session")
def everywhere(server):
    """The operators on this CPU's best code path and on each of the others."""
    with ExitStack() as stack:
        others = {
            path: stack.enter_context(serve(*flags, env=env))
            for path, (flags, env) in OTHER_PATHS.items()
        }
        graphs = {
            path: stack.enter_context(graphs_elsewhere(env, int(flags[1]) if flags else None))
            for path, (flags, env) in OTHER_PATHS.items()
        }
        yield Operators({"default": server, **others}, {"default": Graphs(), **graphs})


@pytest.fixture(scope="session")
def ops(server, request):
    """The operators on the best code path alone, except in a deep run."""
    if DEEP_EXAMPLES:
        return request.getfixturevalue("everywhere")
    return Operators({"default": server})

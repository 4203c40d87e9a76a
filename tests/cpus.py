"""Caps on the instruction set, which make a process take an older CPU's code paths.

A cap above what this CPU has would silently run the same code as a lower one, so it is skipped.
"""

from pathlib import Path
from typing import NamedTuple

import pytest

FLAGS = set(Path("/proc/cpuinfo").read_text().split())
AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}


class Cap(NamedTuple):
    onednn: str
    microkernels: str
    needs: set  # flags of /proc/cpuinfo

    @property
    def env(self):
        return {"ONEDNN_MAX_CPU_ISA": self.onednn, "KERNELSERVE_ISA": self.microkernels}

    @property
    def is_available(self):
        return self.needs <= FLAGS


# Skylake and AVX2 have neither VNNI nor bfloat16, Cascade Lake has the first, and Cooper Lake has
# both but no AMX.
CAPS = {
    "cooper lake": Cap("AVX512_CORE_BF16", "avx512", AVX512 | {"avx512_vnni", "avx512_bf16"}),
    "cascade lake": Cap("AVX512_CORE_VNNI", "avx512", AVX512 | {"avx512_vnni"}),
    "skylake": Cap("AVX512_CORE", "avx512", AVX512),
    "avx2": Cap("AVX2", "avx2", {"avx2", "fma"}),
    "baseline": Cap("SSE41", "baseline", {"sse4_1"}),
}


def capped(cpu):
    """The environment of a process that acts as `cpu`. Skips the test if this CPU cannot."""
    if missing := CAPS[cpu].needs - FLAGS:
        pytest.skip(f"no test runs as {cpu}: this CPU lacks {', '.join(sorted(missing))}")
    return CAPS[cpu].env

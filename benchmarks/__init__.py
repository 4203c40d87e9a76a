"""Benchmarks of kernelserve against its peers and against itself. README.md has the method."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "benchmarks"
LOOPBACK = "127.0.0.1"

# NumPy only works out references here, and its BLAS threads would spin beside what is being timed.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

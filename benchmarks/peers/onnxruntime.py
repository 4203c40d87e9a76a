"""ONNX Runtime: the kernel peer, and the sessions inside the other servers."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.peers import Job
from benchmarks.timing import Timed, stopwatch
from benchmarks.worker import Variants

# Spinning and pinned threads are quickest alone, but inside a server they can starve the HTTP
# threads and the caller. Threads left spinning would slow the next trial, so sleeping goes first.
SERVER_THREADING = ("sleeping", "spinning")
KERNEL_THREADING = ("spinning", "pinned")


def open_session(model: Path, threads: int, threading: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    spin = "0" if threading == "sleeping" else "1"
    options.add_session_config_entry("session.intra_op.allow_spinning", spin)
    cpus = sorted(os.sched_getaffinity(0))
    if threading == "pinned" and 1 < threads <= len(cpus):
        # It counts processors from 1, and leaves the calling thread free.
        places = ";".join(str(cpu + 1) for cpu in cpus[1:threads])
        options.add_session_config_entry("session.intra_op_thread_affinities", places)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def variants(job: Job) -> Variants:
    return {threading: partial(_bound, job, threading) for threading in KERNEL_THREADING}


def _bound(job: Job, threading: str) -> Timed:
    """With I/O binding a run neither converts its inputs nor allocates its output."""
    session = open_session(job.model, job.threads, threading)
    binding = session.io_binding()
    for name, array in job.inputs.items():
        binding.bind_cpu_input(name, array)
    out = np.empty(session.get_outputs()[0].shape, np.float32)
    binding.bind_output("out", "cpu", 0, np.float32, out.shape, out.ctypes.data)

    def run() -> np.ndarray:
        session.run_with_iobinding(binding)
        return out

    return stopwatch(run)

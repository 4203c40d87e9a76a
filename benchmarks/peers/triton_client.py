"""Calls Triton through tritonclient, with binary tensors and reused request objects."""

from functools import partial

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput

from benchmarks import LOOPBACK
from benchmarks.peers import Job
from benchmarks.peers.onnxruntime import SERVER_THREADING
from benchmarks.timing import Timed, stopwatch
from benchmarks.worker import Variants


def variants(job: Job) -> Variants:
    return {threading: partial(_caller, job, threading) for threading in SERVER_THREADING}


def _caller(job: Job, threading: str) -> Timed:
    client = InferenceServerClient(f"{LOOPBACK}:{job.port}")
    model = f"{job.model.stem}-{threading}"
    inputs = [InferInput(name, shape, "FP32") for name, shape in job.case.inputs.items()]

    def call() -> np.ndarray:
        for tensor in inputs:
            tensor.set_data_from_numpy(job.arrays[tensor.name()], binary_data=True)
        return client.infer(model, inputs).as_numpy("out")

    return stopwatch(call)

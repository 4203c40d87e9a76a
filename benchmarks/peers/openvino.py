"""OpenVINO with its latency hint, static shapes and tensors that are set once."""

from functools import partial

import numpy as np
import openvino

from benchmarks.peers import Job, ModelJob
from benchmarks.timing import Timed
from benchmarks.worker import Variants


def variants(job: Job) -> Variants:
    return {} if "peepholes" in job.arrays else model_variants(job)


def model_variants(job: Job | ModelJob) -> Variants:
    return {"pinned": partial(_compiled, job, True), "unpinned": partial(_compiled, job, False)}


def _compiled(job: Job | ModelJob, pinned: bool) -> Timed:
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job.threads,
        "INFERENCE_PRECISION_HINT": "f32",  # or it would drop to bfloat16 where the CPU has it
        "ENABLE_CPU_PINNING": pinned,
        "ENABLE_HYPER_THREADING": True,  # or it might use fewer threads than the others
    }
    core = openvino.Core()
    model = core.read_model(job.model)
    model.reshape({name: list(array.shape) for name, array in job.inputs.items()})
    request = core.compile_model(model, "CPU", config).create_infer_request()
    for name, array in job.inputs.items():
        request.get_tensor(name).data[...] = array

    def timed() -> tuple[float, np.ndarray]:
        out = request.infer(share_outputs=True)[0]
        # Its own clock, in milliseconds, leaves out its Python wrapper, as compute_us does ours.
        return request.latency * 1e3, out

    return timed

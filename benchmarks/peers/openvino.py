"""OpenVINO in float32, with static shapes wherever the inputs allow them."""

from functools import partial

import numpy as np
import openvino

from benchmarks.cases import Arrays
from benchmarks.peers import CrowdJob, Job, ModelJob, streams
from benchmarks.timing import Timed
from benchmarks.worker import Variants


def variants(job: Job) -> Variants:
    return {} if "peepholes" in job.arrays else model_variants(job)


def model_variants(job: Job | ModelJob) -> Variants:
    return {"pinned": partial(_compiled, job, True), "unpinned": partial(_compiled, job, False)}


def crowd_variants(job: CrowdJob) -> Variants:
    def open_streams(count: int, batches: list[Arrays]) -> list[streams.Run]:
        compiled = _compile(job, batches, {"NUM_STREAMS": count})
        return [partial(_infer, compiled.create_infer_request()) for _ in range(count)]

    return streams.variants(job, open_streams)


def _infer(request: openvino.InferRequest, inputs: Arrays) -> np.ndarray:
    return request.infer(inputs, share_inputs=True)[0]


def _compile(
    job: Job | ModelJob | CrowdJob, batches: list[Arrays], options: dict[str, object]
) -> openvino.CompiledModel:
    config = {
        "INFERENCE_NUM_THREADS": job.threads,
        "INFERENCE_PRECISION_HINT": "f32",  # or it would drop to bfloat16 where the CPU has it
        "ENABLE_HYPER_THREADING": True,  # or it might use fewer threads than the others
    }
    core = openvino.Core()
    model = core.read_model(job.model)
    sizes = {name: zip(*(each[name].shape for each in batches), strict=True) for name in batches[0]}
    model.reshape(
        {name: [a[0] if len(set(a)) == 1 else -1 for a in axes] for name, axes in sizes.items()}
    )
    return core.compile_model(model, "CPU", config | options)


def _compiled(job: Job | ModelJob, pinned: bool) -> Timed:
    options = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": pinned}
    request = _compile(job, [job.inputs], options).create_infer_request()
    for name, array in job.inputs.items():
        request.get_tensor(name).data[...] = array

    def timed() -> tuple[float, np.ndarray]:
        out = request.infer(share_outputs=True)[0]
        # Its own clock, in milliseconds, leaves out its Python wrapper, as compute_us does ours.
        return request.latency * 1e3, out

    return timed

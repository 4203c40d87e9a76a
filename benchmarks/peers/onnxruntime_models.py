"""Whole models on ONNX Runtime: as exported, and MiniLM also after its transformer optimiser."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.cases import Arrays
from benchmarks.peers import CrowdJob, ModelJob, streams
from benchmarks.peers.onnxruntime import KERNEL_THREADING, open_session
from benchmarks.timing import Timed, stopwatch
from benchmarks.worker import Variants

# The heads and the width of each model that the optimiser is told about.
OPTIMISED = {"minilm": (12, 384)}


def answer(job: ModelJob) -> np.ndarray:
    return answers(job, [job.inputs])[0]


def answers(job: ModelJob, requests: list[Arrays]) -> list[np.ndarray]:
    session = _open(job, "exported, spinning")
    return [_run(session, inputs) for inputs in requests]


def variants(job: ModelJob) -> Variants:
    def warm(variant: str) -> Timed:
        return stopwatch(partial(_run, _open(job, variant), job.inputs))

    forms = ["exported", "optimised"] if job.name in OPTIMISED else ["exported"]
    names = [f"{form}, {threading}" for form in forms for threading in KERNEL_THREADING]
    return {name: partial(warm, name) for name in names}


def crowd_variants(job: CrowdJob) -> Variants:
    def open_streams(model: Path, count: int, _: list[Arrays]) -> list[streams.Run]:
        """The streams share one session, and so one copy of the weights."""
        return [partial(_run, open_session(model, job.threads // count, "spinning"))] * count

    found = streams.variants(job, partial(open_streams, job.model))
    if job.name in OPTIMISED:
        found |= streams.variants(job, partial(open_streams, _optimised(job)), "optimised, ")
    return found


def stream(job: ModelJob, variant: str, requests: list[Arrays]) -> list[tuple[float, np.ndarray]]:
    """The time and the answer of each request, on a session that has run only the job's inputs."""
    session = _open(job, variant)
    _run(session, job.inputs)
    return [stopwatch(partial(_run, session, inputs))() for inputs in requests]


def creation_time(job: ModelJob) -> float:
    return stopwatch(partial(_open, job, "exported, spinning"))()[0]


def _open(job: ModelJob, variant: str) -> InferenceSession:
    form, threading = variant.split(", ")
    return open_session(
        job.model if form == "exported" else _optimised(job), job.threads, threading
    )


def _optimised(job: ModelJob | CrowdJob) -> Path:
    optimised = Path(sys.prefix, f"{job.name}.onnx")  # made again whenever the environment is
    if not optimised.exists():
        unfinished = optimised.with_suffix(".part.onnx")
        # Level 0 only fuses; the session applies the other optimisations when it loads the file.
        fused = optimize_model(str(job.model), "bert", *OPTIMISED[job.name], opt_level=0)
        fused.save_model_to_file(str(unfinished))
        unfinished.rename(optimised)
    return optimised


def _run(session: InferenceSession, inputs: Arrays) -> np.ndarray:
    return session.run(None, inputs)[0]

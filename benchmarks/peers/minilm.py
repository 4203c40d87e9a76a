"""all-MiniLM-L6-v2 on ONNX Runtime, as published and after its transformer optimiser."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.cases import Arrays
from benchmarks.peers.onnxruntime import KERNEL_THREADING, open_session
from benchmarks.timing import Timed, stopwatch
from benchmarks.worker import Variants

REPOSITORY, FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
HEADS, WIDTH = 12, 384
FORMS = ("published", "optimised")


def answer(inputs: Arrays, threads: int) -> np.ndarray:
    """The embeddings that every contender must match."""
    return _embed(open_session(_model("published"), threads, "spinning"), inputs)


def variants(job: tuple[Arrays, int]) -> Variants:
    def warm(form: str, threading: str) -> Timed:
        inputs, threads = job
        return stopwatch(partial(_embed, open_session(_model(form), threads, threading), inputs))

    return {
        f"{form}, {threading}": partial(warm, form, threading)
        for form in FORMS
        for threading in KERNEL_THREADING
    }


def from_cold(requests: list[Arrays], threads: int, variant: str) -> list[tuple[float, np.ndarray]]:
    """The time and the answer of each request, on a new session."""
    form, threading = variant.split(", ")
    session = open_session(_model(form), threads, threading)
    return [stopwatch(partial(_embed, session, inputs))() for inputs in requests]


def _model(form: str) -> Path:
    published = Path(hf_hub_download(REPOSITORY, FILE))
    if form == "published":
        return published
    optimised = Path(sys.prefix, "minilm.onnx")  # made again whenever the environment is
    if not optimised.exists():
        unfinished = optimised.with_suffix(".part.onnx")
        # Level 0 only fuses; the session applies the other optimisations when it loads the file.
        fused = optimize_model(str(published), "bert", HEADS, WIDTH, opt_level=0)
        fused.save_model_to_file(str(unfinished))
        unfinished.rename(optimised)
    return optimised


def _embed(session: InferenceSession, inputs: Arrays) -> np.ndarray:
    """The ONNX file stops at the tokens' states. kernelserve's model also pools them."""
    mask = inputs["attention_mask"]
    states = session.run(None, inputs | {"token_type_ids": np.zeros_like(mask)})[0]
    total = (mask[:, None].astype(np.float32) @ states)[:, 0]
    return total / np.linalg.norm(total, axis=-1, keepdims=True)

"""Generators and a reranker, as their exporters write them. No file is edited after its export."""

import os
import subprocess
import tempfile
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import ROOT, environments
from benchmarks.models import FOLDER

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
T5 = "google-t5/t5-small"


def _run(environment: str, module: str, *arguments: object) -> None:
    command = [environments.python(environment), "-m", module, *map(str, arguments)]
    env = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, cwd=ROOT, env=env, check=True, stdout=subprocess.DEVNULL)


def by_optimum(source: str, task: str, folder: Path) -> None:
    options = "--model", source, "--task", task, folder
    _run("optimum", "optimum.exporters.onnx", *options)


def by_genai(precision: str, folder: Path) -> None:
    options = (
        "-m",
        SMOLLM2,
        "-o",
        folder,
        "-p",
        precision,
        "-e",
        "cpu",
        "-c",
        folder.parent / "cache",
    )
    extra = "--extra_options", "hf_token=false", "prune_lm_head=true"
    _run("genai", "onnxruntime_genai.models.builder", *options, *extra)


def for_openvino(weights: str, folder: Path) -> None:
    options = "--model", SMOLLM2, "--weight-format", weights, "--disable-convert-tokenizer", folder
    _run("openvino-genai", "optimum.commands.optimum_cli", "export", "openvino", *options)


WRITERS: dict[str, Callable[[Path], None]] = {
    "smollm2": partial(by_optimum, SMOLLM2, "text-generation-with-past"),
    "smollm2-genai": partial(by_genai, "fp32"),
    "smollm2-genai-int8": partial(by_genai, "int8"),
    "smollm2-genai-int4": partial(by_genai, "int4"),
    "smollm2-openvino": partial(for_openvino, "fp32"),
    "smollm2-openvino-int8": partial(for_openvino, "int8"),
    "smollm2-gguf": partial(_run, "llama", "benchmarks.models.gguf_writer", SMOLLM2),
    "whisper-tiny": partial(by_optimum, WHISPER, "automatic-speech-recognition-with-past"),
    "t5-small": partial(by_optimum, T5, "text2text-generation-with-past"),
    "ms-marco": partial(by_optimum, CROSS_ENCODER, "text-classification"),
}


def folder(name: str) -> Path:
    """Exports the model on first use. The folder can be given to `--models`."""
    if not (path := FOLDER / name).exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        # The folder gets its name last, so that an interrupted export is not taken for a model.
        with tempfile.TemporaryDirectory(dir=FOLDER, prefix=".") as scratch:
            WRITERS[name](unfinished := Path(scratch, name))
            unfinished.rename(path)
    return path


def spoken(text: str) -> np.ndarray:
    """Whisper's features of the first 30 seconds of what espeak-ng makes of the text."""
    from transformers import WhisperFeatureExtractor

    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-s", "150", "-w", file.name, text], check=True)
        with wave.open(file.name) as sound:
            samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 32768
            seconds = np.arange(len(samples)) / sound.getframerate()
    resampled = np.interp(np.arange(0, seconds[-1], 1 / 16_000), seconds, samples)
    extract = WhisperFeatureExtractor.from_pretrained(WHISPER)
    return extract(resampled, sampling_rate=16_000, return_tensors="np").input_features

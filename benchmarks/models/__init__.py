"""Real models as their users would export them, for the benchmarks and for tests/real_models."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import ROOT
from benchmarks.cases import Arrays

FOLDER = ROOT / "build" / "models"
WORD_IDS = 1000, 30_000


@dataclass(frozen=True)
class Model:
    name: str
    inputs: Callable[..., Arrays]  # seeded inputs, from a batch size and a length if it has one
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # the first is the one timed
    quantised_from: str | None = None
    is_optimised: bool = False  # by ONNX Runtime's tools, into its own operators

    def samples(self) -> list[Arrays]:
        return [self.inputs(*shape) for shape in self.shapes]

    def file(self) -> Path:
        """Downloads or exports the model on first use. Its folder can be given to `--models`."""
        path = FOLDER / self.name / "model.onnx"
        if not path.exists():
            # In a process of its own, so that PyTorch's threads and memory go when it is done.
            command = [sys.executable, "-m", "benchmarks.models.export", self.name]
            subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        return path


def words(batch: int, length: int) -> Arrays:
    return {"input_ids": np.random.default_rng(length).integers(*WORD_IDS, (batch, length))}


def sentences(batch: int, length: int) -> Arrays:
    """The first row is full, and each later one has more padding."""
    lengths = np.linspace(length, 0, batch, endpoint=False)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": words(batch, length)["input_ids"] * mask, "attention_mask": mask}


def typed_sentences(batch: int, length: int) -> Arrays:
    return sentences(batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def noise(name: str, *shape: int) -> Arrays:
    return {name: np.random.default_rng(shape).standard_normal(shape, np.float32)}


def images(batch: int, side: int) -> Arrays:
    return noise("pixel_values", batch, 3, side, side)


def spectrograms(batch: int) -> Arrays:
    """Whisper takes 30 seconds, and no other length."""
    return noise("input_features", batch, 80, 3000)


def text_lines(batch: int, width: int) -> Arrays:
    return noise("x", batch, 3, 48, width)


sound = partial(noise, "input_values")

TEXT = (1, 128), (3, 23)
IMAGES = (1, 224), (2, 160)
SOUND = (1, 24_000), (2, 17_000)  # samples, at 16 kHz

MODELS = {
    model.name: model
    for model in [
        Model("minilm", typed_sentences, TEXT),
        Model("minilm-int8", typed_sentences, TEXT, quantised_from="minilm"),
        Model("minilm-optimised", typed_sentences, TEXT, is_optimised=True),
        Model("minilm-int4", typed_sentences, TEXT, quantised_from="minilm"),
        Model("distilbert", sentences, TEXT),
        Model("distilgpt2", sentences, TEXT),
        Model("resnet18", images, IMAGES),
        Model("resnet50", images, IMAGES),
        Model("ocr-recogniser", text_lines, ((1, 320), (2, 200))),
        Model("ocr-classifier", text_lines, ((6, 192), (1, 192))),  # RapidOCR's batch is 6
        Model("whisper", spectrograms, ((1,), (2,))),
        Model("conformer", sound, SOUND),
        Model("conformer-qdq", sound, SOUND, quantised_from="conformer"),
        Model("tagger", words, TEXT),
    ]
}

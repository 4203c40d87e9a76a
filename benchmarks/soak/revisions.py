"""Two small models whose weights follow from a seed, so that each revision has its own answers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import onnx
from benchmarks import reference
from benchmarks.cases import Arrays, Case
from kernelserve_client import Program

WORDS = 100

Answer = Callable[[Arrays], np.ndarray]

_ENCODER = """<ir_version: 10, opset_import: ["": 18]>
encoder (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 32] out) {
    embedded = Gather(words, ids)
    wide = MatMul(embedded, up)
    active = Relu(wide)
    tokens = MatMul(active, down)
    axes = Constant<value_ints = [1]>()
    mean = ReduceMean(tokens, axes)
    out = Add(tokens, mean)
}"""


class Kind(NamedTuple):
    write: Callable[[Path, int], Answer]  # puts a revision in a folder, given its seed
    request: Callable[[np.random.Generator], Arrays]


def _write_encoder(folder: Path, seed: int) -> Answer:
    """An ONNX file, with `skip_padding`. Padding would leak into its mean."""
    shapes = {"up": [512, 1024], "down": [1024, 32]}
    weights = Case("encoder", "", {"words": [WORDS, 512]}, shapes).arrays(seed)
    model = onnx.parser.parse_model(_ENCODER)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "model.json").write_text(json.dumps({"format_version": 2, "skip_padding": "mask"}))
    by_word = np.maximum(weights["words"].astype(np.float64) @ weights["up"], 0) @ weights["down"]

    def answer(inputs: Arrays) -> np.ndarray:
        mask = inputs["mask"][..., None]
        tokens = by_word[inputs["ids"]] * mask
        return tokens + mask * tokens.sum(1, keepdims=True) / mask.sum(1, keepdims=True)

    return answer


def _encoder_request(rng: np.random.Generator) -> Arrays:
    """Mostly one sentence. Sometimes a padded batch, which is long work."""
    lengths = rng.integers(1, 65, 32) if rng.random() < 0.1 else rng.integers(1, 33, 1)
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    return {"ids": rng.integers(WORDS, size=mask.shape), "mask": mask}


def _write_tagger(folder: Path, seed: int) -> Answer:
    """A saved program."""
    shapes = {"weight_x": [128, 512], "weight_h": [128, 512], "bias": [512]}
    weights = Case("tagger", "", {"words": [WORDS, 128]}, shapes).arrays(seed)
    words, p = weights.pop("words"), Program()
    p.output(out=p.lstm(p.embedding(words, p.input("ids", "int64", ["length"])), **weights).hidden)
    p.save(folder)
    return lambda inputs: reference.expected("lstm", {"x": words[inputs["ids"]], **weights})


def _tagger_request(rng: np.random.Generator) -> Arrays:
    return {"ids": rng.integers(WORDS, size=rng.integers(1, 25))}


KINDS = {
    "encoder": Kind(_write_encoder, _encoder_request),
    "tagger": Kind(_write_tagger, _tagger_request),
}

"""Converts sentence-transformers/all-MiniLM-L6-v2 into a kernelserve model folder.

    python examples/minilm/convert.py models/minilm
    kernelserve serve --models models

The model takes `input_ids` and `attention_mask`, both int64 [batch, seq], and gives `embedding`:
for each sentence, the mean of its tokens' states, scaled to length 1.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from kernelserve_client import Program, Symbol

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
WARMUP = [{"batch": 1, "seq": 128}, {"batch": 16, "seq": 128}]

# Added to a padded token's attention score, so that softmax gives it a weight of exactly 0.
MASKED = -1e9


def build_program() -> Program:
    """The whole model, weights included. Downloads them on first use."""
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    bert = _Bert(config, load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    p = bert.program
    ids = p.input("input_ids", "int64", ["batch", "seq"])
    mask = p.cast(p.input("attention_mask", "int64", ["batch", "seq"]), dtype="float32")

    score_bias = p.reshape(p.multiply(p.subtract(1, mask), MASKED), shape=["batch", 1, 1, "seq"])
    states = bert.embed(ids)
    for index in range(config["num_hidden_layers"]):
        states = bert.attend(f"encoder.layer.{index}.attention", states, score_bias)
        states = bert.feed_forward(f"encoder.layer.{index}", states)

    # A sum will do for the mean, since its length is about to be divided out.
    total = p.matmul(p.reshape(mask, shape=["batch", 1, "seq"]), states)
    total = p.reshape(total, shape=["batch", bert.width])
    length = p.sqrt(p.reduce_sum(p.multiply(total, total), axis=-1, keepdims=True))
    p.output(embedding=p.divide(total, p.maximum(length, 1e-12)))
    return p


def save_model(folder: Path) -> None:
    """Write the model to `folder`, whose name is the one it is served under."""
    build_program().save(folder, warmup=WARMUP)


class _Bert:
    """Adds BERT's blocks to a program, given weights under their Hugging Face names."""

    def __init__(self, config: dict, weights: dict[str, np.ndarray]) -> None:
        self.program = Program()
        self.weights = weights
        self.width = config["hidden_size"]
        self.heads = config["num_attention_heads"]
        self.head_width = self.width // self.heads
        self.epsilon = config["layer_norm_eps"]

    def embed(self, ids: Symbol) -> Symbol:
        p = self.program
        words, positions, types = (
            self.weights[f"embeddings.{kind}_embeddings.weight"]
            for kind in ("word", "position", "token_type")
        )
        # Every token of a single sentence has type 0.
        positions = p.slice(positions + types[0], starts=[0], ends=["seq"])
        return self._normalise("embeddings", p.add(p.embedding(words, ids), positions))

    def attend(self, name: str, states: Symbol, score_bias: Symbol) -> Symbol:
        p = self.program
        # Scaling the query's weights once saves scaling the scores on every call.
        query = self._heads(f"{name}.self.query", states, scale=self.head_width**-0.5)
        key = self._heads(f"{name}.self.key", states)
        value = self._heads(f"{name}.self.value", states)
        attention = p.softmax(p.matmul(query, key, score_bias, transpose_y=True))
        context = p.transpose(p.matmul(attention, value), axes=[0, 2, 1, 3])
        context = p.reshape(context, shape=["batch", "seq", self.width])
        return self._output(f"{name}.output", context, residual=states)

    def feed_forward(self, name: str, states: Symbol) -> Symbol:
        weight, bias = self._linear(f"{name}.intermediate.dense")
        inner = self.program.matmul(states, weight, bias, activation="gelu")
        return self._output(f"{name}.output", inner, residual=states)

    def _heads(self, name: str, states: Symbol, scale: float = 1.0) -> Symbol:
        """A projection of the states, as [batch, heads, seq, head_width]."""
        p = self.program
        weight, bias = self._linear(name)
        projected = p.matmul(states, weight * scale, bias * scale)
        split = p.reshape(projected, shape=["batch", "seq", self.heads, self.head_width])
        return p.transpose(split, axes=[0, 2, 1, 3])

    def _output(self, name: str, x: Symbol, residual: Symbol) -> Symbol:
        weight, bias = self._linear(f"{name}.dense")
        return self._normalise(name, self.program.matmul(x, weight, bias, residual))

    def _normalise(self, name: str, x: Symbol) -> Symbol:
        scale, bias = (self.weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return self.program.layer_norm(x, scale, bias, epsilon=self.epsilon)

    def _linear(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """PyTorch stores a linear layer's weight as [outputs, inputs]."""
        return self.weights[f"{name}.weight"].T, self.weights[f"{name}.bias"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to save it, such as models/minilm")
    save_model(parser.parse_args().folder)

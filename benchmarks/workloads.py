"""The networks that the training suite times: their sizes, first weights and batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.cases import Arrays

LEARNING_RATE = 1e-4
HEADS = 8


@dataclass(frozen=True)
class Workload:
    """The suite and the peer each have a function that gives the network's loss."""

    name: str
    network: Callable[..., tuple[Arrays, Arrays]]
    sizes: dict[str, int]
    goal: float  # the most time, against PyTorch's

    def arrays(self) -> tuple[Arrays, Arrays]:
        """The weights and the batch."""
        return self.network(np.random.default_rng(0), **self.sizes)

    def tiny(self) -> "Workload":
        return replace(self, sizes={name: min(size, 16) for name, size in self.sizes.items()})


def _weights(rng: np.random.Generator, **shapes: tuple[int, ...]) -> Arrays:
    return {
        name: rng.standard_normal(shape, np.float32) * shape[0] ** -0.5
        for name, shape in shapes.items()
    }


def language_model(
    rng: np.random.Generator, batch: int, steps: int, width: int, words: int
) -> tuple[Arrays, Arrays]:
    weights = _weights(
        rng,
        weight_x=(width, 4 * width),
        weight_h=(width, 4 * width),
        bias=(4 * width,),
        head=(width, words),
        head_bias=(words,),
    )
    weights["table"] = rng.standard_normal((words, width), np.float32)
    text = rng.integers(words, size=(steps + 1, batch))
    return weights, {"ids": text[:-1], "labels": text[1:]}


def transformer_block(
    rng: np.random.Generator, batch: int, length: int, width: int
) -> tuple[Arrays, Arrays]:
    """Causal, with LayerNorm first and GELU. The loss is a mean square."""
    shapes = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    weights = _weights(rng, **shapes, **{f"{name}_bias": n[1:] for name, n in shapes.items()})
    for name in "first_norm", "second_norm":
        weights[name], weights[f"{name}_bias"] = np.ones(width, "f4"), np.zeros(width, "f4")
    return weights, {"x": rng.standard_normal((batch, length, width), np.float32)}


WORKLOADS = [
    Workload(
        f"LSTM language model, batch 32, 35 steps, width 256, {words:,} words",
        language_model,
        {"batch": 32, "steps": 35, "width": 256, "words": words},
        goal=1,
    )
    for words in (1000, 10_000)
] + [
    Workload(
        f"Transformer block, batch {batch}, length {length}, width {width}",
        transformer_block,
        {"batch": batch, "length": length, "width": width},
        goal=1.1,
    )
    for batch, length, width in [(8, 128, 256), (2, 1024, 512)]
]

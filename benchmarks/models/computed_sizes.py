"""Real models whose sizes depend on data: two speech synthesisers and a detector."""

import numpy as np

from benchmarks.cases import Arrays
from benchmarks.models import Model, images


def phonemes(batch: int, length: int) -> Arrays:
    """For piper, with its noise off: a start, each phoneme followed by a blank, and an end."""
    ids = np.zeros((batch, 2 * length + 3), np.int64)
    ids[:, 2:-1:2] = np.random.default_rng(length).integers(14, 60, (batch, length))
    ids[:, 0], ids[:, -1] = 1, 2
    lengths = np.full(batch, ids.shape[1])
    return {"input": ids, "input_lengths": lengths, "scales": np.float32([0, 1, 0])}


def styled_phonemes(batch: int, length: int) -> Arrays:
    """For Kokoro. The style is noise and no real voice, which takes the same work."""
    ids = np.pad(np.random.default_rng(length).integers(43, 69, (batch, length)), ((0, 0), (1, 1)))
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


PIPER = Model("piper", phonemes, ((1, 40), (2, 13)))
KOKORO = Model("kokoro", styled_phonemes, ((1, 12), (1, 7)))
DETECTOR = Model("detector", images, ((1, 320), (1, 192)))
COMPUTED_SIZES = {model.name: model for model in (PIPER, KOKORO, DETECTOR)}

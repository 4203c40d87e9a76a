"""Trains an LSTM to tag the words of ragged sentences, and then serves it as a model.

python examples/lstm_tagger.py
"""

import tempfile
from pathlib import Path

import numpy as np
from common import check, connect

from kernelserve_client import Program, Symbol, Variable

WIDTH, STEPS, BATCH, LEARNING_RATE = 32, 50, 16, 0.02
# A noun may be a verb too, and only the words before it tell which.
LEXICON = {
    "DET": "the a",
    "ADJ": "old red calm",
    "NOUN": "duck fish ship",
    "VERB": "duck fish ship",
}
TAGS, WORDS = list(LEXICON), sorted(set(" ".join(LEXICON.values()).split()))


def sentences(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """They lie end to end, with no padding."""

    def phrase() -> list[str]:
        return ["DET"] * rng.integers(2) + ["ADJ"] * rng.integers(4) + ["NOUN"]

    patterns = [[*phrase(), "VERB", *phrase()] for _ in range(count)]
    tags = [tag for pattern in patterns for tag in pattern]
    return {
        "words": np.array([WORDS.index(rng.choice(LEXICON[tag].split())) for tag in tags]),
        "lengths": np.array([len(pattern) for pattern in patterns]),
        "tags": np.array([TAGS.index(tag) for tag in tags]),
    }


def first_weights(rng: np.random.Generator) -> dict[str, np.ndarray]:
    shapes = {"table": (len(WORDS), WIDTH), "head": (WIDTH, len(TAGS)), "bias": (4 * WIDTH,)}
    shapes |= dict.fromkeys(["weight_x", "weight_h"], (WIDTH, 4 * WIDTH))
    return {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}


def tagger(p: Program, w: dict[str, Variable]) -> Symbol:
    x = p.embedding(w["table"], p.input("words", "int64", ["steps"]))
    lengths = p.input("lengths", "int64", ["batch"])
    return p.lstm(x, w["weight_x"], w["weight_h"], w["bias"], lengths=lengths).hidden @ w["head"]


def training_step(w: dict[str, Variable]) -> Program:
    p = Program()
    loss = p.reduce_mean(p.softmax_cross_entropy(tagger(p, w), p.input("tags", "int64", ["steps"])))
    for weight, grad in zip(w.values(), p.gradients(loss, w.values()), strict=True):
        p.adam(weight, grad, learning_rate=LEARNING_RATE)
    p.output(loss=loss)
    return p


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as models, connect(None, "--models", models) as ks:
        weights = {name: ks.variable(name, value) for name, value in first_weights(rng).items()}
        step = training_step(weights)
        losses = [ks.run(step, sentences(rng, BATCH)).loss for _ in range(STEPS)]
        check(f"the loss falls from {losses[0]:.3f} to {losses[-1]:.3f}", losses[-1] < 0.05)

        p = Program()
        p.output(tags=p.argmax(tagger(p, weights), axis=1))
        p.save(Path(models, "tagger"))
        ks.reload()

        unseen = sentences(rng, 500)
        right = unseen.pop("tags") == ks.run_model("tagger", unseen).tags
        check(f"the served model tags {right.mean():.1%} of new words rightly", right.mean() > 0.99)


if __name__ == "__main__":
    main()

"""Trains a topic classifier on top of the frozen all-MiniLM-L6-v2, with one request a step.

python examples/classifier_head.py
"""

import uuid

import numpy as np
import torch
from common import check, command_line, connect
from huggingface_hub import hf_hub_download
from sentence_search import INPUTS, ONNX_FILE, REPOSITORY, embed_with_transformers, with_pooling
from transformers import AutoTokenizer

from kernelserve_client import Program, Symbol

# No topic can be exactly a third of a batch of 8. If one were, its bias's first gradient would be
# zero but for rounding, which Adam scales up into a step that differs from one CPU to the next.
STEPS, BATCH, LEARNING_RATE, TOLERANCE = 20, 8, 0.05, 1e-3

# Model-written and model-labelled. The last two of each topic are held out.
TOPICS = {
    "cooking": [
        "Simmer the sauce until it thickens.",
        "Whisk the eggs with a pinch of salt.",
        "The cake needs forty minutes in the oven.",
        "Chop the onions finely and fry them in butter.",
        "Marinate the chicken overnight.",
        "This soup could use more pepper.",
    ],
    "football": [
        "The keeper saved a penalty in the last minute.",
        "They won the league by three points.",
        "The referee sent off two defenders.",
        "A header from the corner levelled the match.",
        "Their striker has scored in every game this season.",
        "The cup final went to extra time.",
    ],
    "computers": [
        "The laptop will not boot after the update.",
        "Back up the database before you migrate it.",
        "This function leaks memory.",
        "The compiler reports a syntax error.",
        "Install the driver and restart the server.",
        "My program crashes when the disk is full.",
    ],
}


def losses_in_pytorch(features: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> list[float]:
    head, losses = torch.nn.Linear(features.shape[1], len(TOPICS)), []
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    optimiser = torch.optim.Adam(head.parameters(), LEARNING_RATE)
    for rows in batches:
        logits = head(torch.from_numpy(features[rows]))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels[rows]))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    url = command_line(__doc__).parse_args().url
    sentences = [sentence for each in TOPICS.values() for sentence in each]
    padded = AutoTokenizer.from_pretrained(REPOSITORY)(sentences, padding=True)
    tokens = {name: np.array(padded[name], np.int64) for name in INPUTS}
    labels, place = np.divmod(np.arange(len(sentences)), len(sentences) // len(TOPICS))
    seen, held_out = np.flatnonzero(place < 4), np.flatnonzero(place >= 4)
    batches = np.random.default_rng(0).choice(seen, (STEPS, BATCH))

    with connect(url) as ks:
        encoder = ks.load(with_pooling(ks.load(hf_hub_download(*ONNX_FILE))))
        head = [
            ks.variable(f"head-{uuid.uuid4().hex}", np.zeros(shape, np.float32))
            for shape in [(384, len(TOPICS)), len(TOPICS)]
        ]

        def classifier() -> tuple[Program, Symbol]:
            p = Program()
            inputs = {name: p.input(name, "int64", ["batch", "seq"]) for name in INPUTS}
            return p, p.run_model(encoder, inputs).embedding @ head[0] + head[1]

        step, logits = classifier()
        wanted = step.input("labels", "int64", ["batch"])
        loss = step.reduce_mean(step.softmax_cross_entropy(logits, wanted))
        for variable, grad in zip(head, step.gradients(loss, head), strict=True):
            step.adam(variable, grad, learning_rate=LEARNING_RATE)
        step.output(loss=loss)

        def rows_of(rows: np.ndarray) -> dict[str, np.ndarray]:
            return {name: array[rows] for name, array in tokens.items()}

        losses = [ks.run(step, {**rows_of(rows), "labels": labels[rows]}).loss for rows in batches]

        predict, logits = classifier()
        predict.output(topic=predict.argmax(logits, axis=1))
        topics = ks.run(predict, rows_of(held_out)).topic
        for variable in head:
            variable.delete()

    print(f"In {STEPS} steps the loss went from {losses[0]:.3f} to {losses[-1]:.3f}.\n")
    for row, topic in zip(held_out, topics, strict=True):
        print(f"{list(TOPICS)[topic]:>10}  {sentences[row]}")
    print()

    theirs = losses_in_pytorch(embed_with_transformers(tokens), labels, batches)
    error = np.abs(np.subtract(losses, theirs)).max()
    check(f"every loss is within {TOLERANCE} of PyTorch's ({error:.1e})", error < TOLERANCE)
    check("each held-out sentence gets its topic", (topics == labels[held_out]).all())


if __name__ == "__main__":
    main()

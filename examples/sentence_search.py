"""Embeds sentences with all-MiniLM-L6-v2 in one request, and searches them by meaning.

python examples/sentence_search.py ["a question of your own" ...]
"""

import numpy as np
import torch
from common import check, command_line, connect
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoTokenizer

from kernelserve_client import Model, Program

ONNX_FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"  # the tokenizer, and the model to check with
INPUTS = "input_ids", "attention_mask", "token_type_ids"
TOLERANCE = 1e-4

SENTENCES = [
    "Knead the dough for ten minutes, then leave it somewhere warm to rise.",
    "The night train to Vienna leaves from platform four.",
    "Our cat sleeps on the radiator all winter.",
    "The central bank raised interest rates by half a point to slow inflation.",
    "Restart the router if the connection keeps dropping.",
    "She scored twice in extra time, and the cup was won.",
    "Water tomatoes at the roots, early in the morning, and never let the soil dry out completely.",
    "Jupiter has dozens of moons.",
]
# Each question, and the sentence that answers it.
QUESTIONS = {
    "How do I bake bread?": SENTENCES[0],
    "My wifi is unreliable": SENTENCES[4],
    "Who triumphed in the football final?": SENTENCES[5],
    "Why is borrowing money more expensive now?": SENTENCES[3],
}


def with_pooling(encoder: Model) -> Program:
    """The ONNX file stops at the tokens' states. This makes a unit vector of each sentence's."""
    p = Program()
    inputs = {name: p.input(name, "int64", ["batch", "seq"]) for name in INPUTS}
    states = p.run_model(encoder, inputs).last_hidden_state
    mask = p.reshape(inputs["attention_mask"], shape=["batch", "seq", 1])
    # A sum will do for the mean, since its length is about to be divided out.
    total = p.reduce_sum(p.multiply(states, mask), axis=1)
    length = p.sqrt(p.reduce_sum(p.multiply(total, total), axis=1, keepdims=True))
    p.output(embedding=p.divide(total, length))
    return p


@torch.no_grad()
def embed_with_transformers(tokens: dict[str, np.ndarray]) -> np.ndarray:
    inputs = {name: torch.from_numpy(array) for name, array in tokens.items()}
    states = AutoModel.from_pretrained(REPOSITORY)(**inputs).last_hidden_state
    mask = inputs["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1)).numpy()


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("questions", nargs="*", help="more questions to search for")
    arguments = parser.parse_args()
    questions = [*QUESTIONS, *arguments.questions]

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    batch = tokenizer(SENTENCES + questions, padding=True, truncation=True, max_length=256)
    tokens = {name: np.array(batch[name], np.int64) for name in INPUTS}

    with connect(arguments.url) as ks:
        encoder = ks.load(hf_hub_download(*ONNX_FILE))
        result = ks.run(with_pooling(encoder), tokens)
    count, length = tokens["input_ids"].shape
    print(
        f"One request embedded {count} sentences, padded to {length} tokens, "
        f"in {result.timing.compute_us / 1000:.1f} ms.\n"
    )

    documents, queries = np.split(result.embedding, [len(SENTENCES)])
    answers = {}
    for question, scores in zip(questions, queries @ documents.T, strict=True):
        answers[question] = SENTENCES[scores.argmax()]
        print(f"{question}\n  {scores.max():.2f}  {answers[question]}")
    print()

    error = np.abs(result.embedding - embed_with_transformers(tokens)).max()
    check(f"the embeddings match transformers within {TOLERANCE} ({error:.1e})", error < TOLERANCE)
    check("each sample question finds its answer", QUESTIONS.items() <= answers.items())


if __name__ == "__main__":
    main()

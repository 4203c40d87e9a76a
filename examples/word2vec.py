"""Two processes train one word2vec table on the server, by sparse SGD, in float32 and bfloat16.

    python examples/word2vec.py

This is skip-gram with negative sampling. The table's first half holds the words' vectors, and its
second half their vectors as context. A step sends only word ids, and touches only their rows.
"""

import multiprocessing
import uuid
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
from common import check, command_line, connect
from tqdm import tqdm

from kernelserve_client import Client, Program, Variable

WORKERS, STEPS, BATCH = 2, 600, 256  # steps for each worker
WIDTH, WINDOW, NEGATIVES, LEARNING_RATE = 32, 3, 5, 0.025
TOLERANCE = 0.05

TOPICS = {
    "kitchen": "oven flour butter whisk simmer garlic ladle dough pepper roast skillet broth",
    "sea": "harbour anchor tide sail mast reef keel wave gull rudder buoy lagoon",
    "music": "violin chord tempo melody choir drum sonata flute rhythm piano octave encore",
    "space": "orbit comet planet rocket nebula lunar galaxy crater eclipse meteor probe quasar",
    "garden": "tulip compost spade hedge seedling prune trellis mulch fern orchard weed ivy",
    "money": "loan budget invoice profit tax wage credit audit bond pension debt coin",
    "weather": "storm drizzle frost thunder fog breeze hail cloud monsoon sleet gale rainbow",
    "sport": "goal referee sprint league medal coach tackle racket trophy stadium relay umpire",
}
TOPIC_WORDS = [word for words in TOPICS.values() for word in words.split()]
WORDS = [*TOPIC_WORDS, "the", "a", "and", "of", "with", "near"]
TOPIC_SIZE = len(TOPIC_WORDS) // len(TOPICS)


def generate_text(rng: np.random.Generator, sentences: int, length: int = 10) -> np.ndarray:
    """Word ids, [sentences, length]. A sentence mixes one topic's words with the common ones."""
    shape = (sentences, length)
    topics = rng.integers(len(TOPICS), size=(sentences, 1))
    on_topic = topics * TOPIC_SIZE + rng.integers(TOPIC_SIZE, size=shape)
    common = rng.integers(len(TOPIC_WORDS), len(WORDS), size=shape)
    return np.where(rng.random(shape) < 0.15, common, on_topic)


def sample(rng: np.random.Generator, text: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """Words, each with one true neighbour followed by words drawn from anywhere in the text."""
    sentences, length = text.shape
    sentence, position = rng.integers(sentences, size=count), rng.integers(length, size=count)
    offset = rng.integers(1, WINDOW + 1, size=count) * rng.choice([-1, 1], size=count)
    neighbours = text[sentence, (position + offset) % length]
    contexts = np.column_stack([neighbours, rng.choice(text.ravel(), (count, NEGATIVES))])
    labels = np.zeros((count, 1, 1 + NEGATIVES), bool)
    labels[..., 0] = True
    words = text[sentence, position][:, None]
    return {"words": words, "contexts": contexts + len(WORDS), "labels": labels}


def skip_gram(table: Variable, train: bool) -> Program:
    p = Program()
    words = p.input("words", "int64", ["batch", 1])
    contexts = p.input("contexts", "int64", ["batch", 1 + NEGATIVES])
    labels = p.input("labels", "bool", ["batch", 1, 1 + NEGATIVES])

    word_vectors, context_vectors = p.embedding(table, words), p.embedding(table, contexts)
    logits = p.matmul(word_vectors, context_vectors, transpose_y=True)
    losses = p.sigmoid_cross_entropy(logits, labels, out_dtype="float32")
    p.output(loss=p.reduce_mean(losses))
    if train:
        (rows,) = p.gradients(p.reduce_sum(losses), [table])  # sparse: the rows that were read
        p.sgd(table, rows, learning_rate=p.input("learning_rate"), in_place=True)
    return p


def work(url: str, name: str, worker: int, text: np.ndarray) -> None:
    """One client process, with its own share of the text and its own line of progress."""
    rng = np.random.default_rng([1, worker])
    with Client(url) as ks:
        table = ks.variable(name)
        step = skip_gram(table, train=True)
        progress = tqdm(range(STEPS), f"{table.dtype:8} worker {worker}", position=worker)
        for index in progress:
            learning_rate = LEARNING_RATE * (1 - index / STEPS)
            result = ks.run(step, {**sample(rng, text, BATCH), "learning_rate": learning_rate})
            progress.set_postfix(loss=f"{float(result.loss):.3f}", refresh=False)


def train(ks: Client, pool: ProcessPoolExecutor, dtype: type) -> tuple[float, np.ndarray]:
    """The loss on text that no worker saw, and the words' vectors."""
    rng = np.random.default_rng(0)
    initial = rng.uniform(-0.5, 0.5, (2 * len(WORDS), WIDTH)) / WIDTH
    table = ks.variable(f"word2vec-{uuid.uuid4().hex[:8]}", initial.astype(dtype))
    first_version = table.version
    jobs = [
        pool.submit(work, ks.url, table.name, worker, generate_text(rng, 10_000))
        for worker in range(WORKERS)
    ]
    for job in jobs:
        job.result()

    loss = ks.run(skip_gram(table, train=False), sample(rng, generate_text(rng, 2000), 8192)).loss
    vectors = table.read()[: len(TOPIC_WORDS)].astype(np.float32)
    updates = table.version - first_version
    table.delete()
    check(
        f"the {table.dtype} table took each of {updates} updates once", updates == WORKERS * STEPS
    )
    return float(loss), vectors


def nearest_words(vectors: np.ndarray) -> np.ndarray:
    """For each word, the three others that are most like it."""
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    similarity = unit @ unit.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argsort(-similarity)[:, :3]


def main() -> None:
    arguments = command_line(__doc__).parse_args()
    processes = multiprocessing.get_context("spawn")
    with (
        connect(arguments.url) as ks,
        ProcessPoolExecutor(WORKERS, processes, tqdm.set_lock, (processes.RLock(),)) as pool,
    ):
        float32_loss, _ = train(ks, pool, np.float32)
        bfloat16_loss, vectors = train(ks, pool, ml_dtypes.bfloat16)

    nearest = nearest_words(vectors)
    print("\nNearest words, from the bfloat16 table:")
    for word in range(0, len(TOPIC_WORDS), TOPIC_SIZE):
        print(f"  {WORDS[word]:8} {', '.join(WORDS[other] for other in nearest[word])}")
    topics = np.arange(len(TOPIC_WORDS)) // TOPIC_SIZE
    check("every word's nearest words share its topic", (topics == topics[nearest].T).all())

    gap = abs(bfloat16_loss / float32_loss - 1)
    print(f"Held-out loss: float32 {float32_loss:.4f}, bfloat16 {bfloat16_loss:.4f}")
    check(f"bfloat16 ends within {TOLERANCE:.0%} of float32 ({gap:.2%})", gap < TOLERANCE)


if __name__ == "__main__":
    main()

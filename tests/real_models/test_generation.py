"""Stock exports that generate or keep state, against transformers and ONNX Runtime."""

import functools
import json
import pydoc_data.topics
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from benchmarks.models import FOLDER
from benchmarks.models.generating import SMOLLM2, T5, WHISPER, folder, spoken
from numpy.testing import assert_allclose

import decoders
import onnx
from cpus import capped
from harness import serve
from kernelserve_client import Client
from runtime.support import memory
from runtime.waiting import batch_mates

pytestmark = pytest.mark.timeout(900)  # a first run exports the models

COUNT = 16
TEXT = (
    "The river rises in the northern hills and flows south for three hundred miles before it "
    "reaches the sea. For centuries, farmers along its banks have depended on the spring floods, "
    "which leave a layer of rich soil on their fields. When the first dam was built, the floods "
    "stopped, and the towns downstream grew quickly. Electricity became cheap, factories opened, "
    "and many young people left the villages to look for work. Not everyone was pleased. The fish "
    "could no longer swim upstream to lay their eggs, and their numbers fell year after year. "
    "Scientists who studied the problem suggested a ladder: a series of small pools, each a "
    "little higher than the last. It took ten years to persuade the government to pay for it, "
    "but only two for the salmon to return. Today visitors come from all over the country to "
    "watch them leap, and the oldest fishermen say that the water has never been so clear."
)
SENTENCES = [each + "." for each in TEXT.split(". ")[:3]]


def require_speech():
    if not shutil.which("espeak-ng"):
        pytest.skip("the speech is made by espeak-ng, which is not installed")


@contextmanager
def served(path, **options):
    with serve("--models", path, **options) as server, Client(server.url, timeout=600) as ks:
        yield server, ks


@functools.cache
def ids_of(source, text):
    return transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="np").input_ids


def greedy(network, given, skip, **options):
    """transformers' new tokens in float32, without the one that ends them."""
    made = network.generate(torch.tensor(given), max_new_tokens=COUNT, do_sample=False, **options)
    end = network.generation_config.eos_token_id
    return [token for token in made[0, skip:].tolist() if token != end]


@functools.cache
def smollm2_cases():
    network = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompts = [ids_of(SMOLLM2, each) for each in ("Once", "def fibonacci(n):", TEXT[:-60])]
    return [({"input_ids": ids}, greedy(network, ids, ids.shape[1])) for ids in prompts]


def t5_cases():
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32)
    prompts = [ids_of(T5, f"translate English to German: {each}") for each in SENTENCES]
    return [({"input_ids": ids}, greedy(network, ids, 1)) for ids in prompts]


def whisper_cases():
    require_speech()
    network = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER, dtype=torch.float32)
    first, second = spoken("Hello world."), spoken(SENTENCES[0])
    start = [50258, 50261, 50359, 50363]  # which has it write German
    return [
        ({"input_features": first}, greedy(network, first, 0)),
        ({"input_features": second}, greedy(network, second, 0)),
        (
            {"input_features": second, "decoder_input_ids": start},
            greedy(network, second, 0, language="de", task="transcribe"),
        ),
    ]


CASES = {
    "smollm2": smollm2_cases,
    "smollm2-genai": smollm2_cases,
    "t5-small": t5_cases,
    "whisper-tiny": whisper_cases,
}


@pytest.mark.parametrize("name", CASES)
def test_greedy_tokens_are_transformers_alone_and_among_others(name):
    inputs, expected = map(list, zip(*CASES[name](), strict=True))
    with served(folder(name)) as (server, ks), ThreadPoolExecutor(6) as callers:

        def tokens(given):
            result = ks.generate(name, given, max_new_tokens=COUNT)
            assert result.kernels[0].impl == "kernelserve:cached_attention"
            return result.tokens.tolist()

        assert list(map(tokens, inputs)) == expected and all(expected)

        # A short generation can end before the next one's encoder does, so two long ones run too.
        endless = functools.partial(ks.generate, name, max_new_tokens=150, stop_tokens=[])
        others = callers.map(endless, inputs[:2])
        assert list(callers.map(tokens, inputs * 2)) == expected * 2
        for other, start in zip(others, expected, strict=False):
            assert other.tokens[: len(start)].tolist() == start
        assert batch_mates(server) > 0


def log_probabilities(logits):
    return torch.tensor(logits[0]).log_softmax(-1).numpy()


@pytest.mark.parametrize("name", ["smollm2-genai-int8", "smollm2-genai-int4"])
def test_a_quantised_file_runs_as_in_onnx_runtime_and_stays_small(server, tmp_path, name):
    """Both quantise the activations too, each in its own way. So ours is compared with ONNX
    Runtime's exact arithmetic on the file's weights, and may stray as far as its usual one does."""
    model = onnx.load(folder(name) / "model.onnx")
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    ids = ids_of(SMOLLM2, TEXT)[:, :96]

    def stepwise(step):
        return np.stack([step(each)[0, -1] for each in np.split(ids, 24, axis=1)])

    def by_onnx_runtime(path):
        return stepwise(functools.partial(decoders.Reference(path, head_size=64).step, cache={}))

    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, Path(scratch, "model.onnx"))
        exact, usual = by_onnx_runtime(Path(scratch)), by_onnx_runtime(folder(name))
    (path := tmp_path / name).mkdir()
    for file in (
        "model.onnx",
        "model.onnx.data",
        "genai_config.json",
    ):  # a tokenizer takes memory too
        shutil.copy(folder(name) / file, path)
    with served(path) as (own, ks), ks.sequence(name) as sequence:
        ks.generate(name, {"input_ids": ids}, max_new_tokens=4)
        grown = memory(own, "RssAnon") - memory(server, "RssAnon")
        ours = stepwise(lambda new: sequence.run({"input_ids": new}).logits)

    def error(found):
        return (found - exact).std(axis=1).mean()  # a shift of all the logits means nothing

    size = (folder(name) / "model.onnx.data").stat().st_size
    assert error(ours) <= 1.25 * error(usual)
    assert grown < 1.15 * size + (64 << 20)  # the importer's libraries, the graphs and the plans


@functools.cache
def passages():
    """With their float32 logits. A few hundred tokens would leave a perplexity 1% to chance."""
    topics = "execmodel", "objects", "exceptions", "truth", "import", "class", "context-managers"
    texts = TEXT, *(" ".join(pydoc_data.topics.topics[each].split()) for each in topics)
    step = decoders.Reference(folder("smollm2")).step
    return [(ids, step(ids, {})) for ids in (ids_of(SMOLLM2, each)[:, :256] for each in texts)]


@pytest.mark.parametrize("cpu", [None, "avx2"])
def test_int8_keeps_the_perplexity_within_a_hundredth(tmp_path, cpu):
    (path := tmp_path / "chat").mkdir()
    for file in folder("smollm2").iterdir():
        (path / file.name).symlink_to(file)
    (path / "model.json").write_text(json.dumps({"format_version": 2, "precision": "int8"}))
    losses = []
    with served(path, env=cpu and capped(cpu)) as (_, ks):
        for ids, exact in passages():
            # A prompt and single tokens take different kernels.
            parts = np.split(ids, range(ids.size - 8, ids.size), axis=1)
            with ks.sequence("chat") as sequence:
                logits = np.concatenate([sequence.run({"input_ids": x}).logits for x in parts], 1)
            lost = log_probabilities(exact) - log_probabilities(logits)
            losses += [*lost[np.arange(ids.size - 1), ids[0, 1:]]]
    assert any(losses) and np.exp(np.mean(losses)) < 1.01


def silero_vad():
    if not (path := FOLDER / "silero-vad" / "model.onnx").exists():
        with tempfile.TemporaryDirectory() as scratch:
            download = "download", "-q", "--no-deps", "-d", scratch, "silero-vad==6.3"
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            with zipfile.ZipFile(next(Path(scratch).iterdir())) as wheel:
                data = wheel.read("silero_vad/data/silero_vad.onnx")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return path


def test_sixteen_interleaved_voice_detectors_match_onnx_runtime(ks, tmp_path):
    require_speech()
    subprocess.run(["espeak-ng", "-w", tmp_path / "speech.wav", TEXT], check=True)
    samples = np.fromfile(tmp_path / "speech.wav", np.int16, offset=44).astype("f4") / 32768
    streams = samples[: 16 * 30 * 576].reshape(16, 30, 1, 576)  # 512 samples after 64 of context
    streams[::2, 10:] = 0
    path, rate = silero_vad(), np.array(16_000)
    model, session = ks.load(path, state={"state": "stateN"}), decoders.session(path)
    states, seen = [np.zeros((2, 1, 128), "f4")] * 16, []

    def step(sequence, chunk):
        return sequence.run({"input": chunk, "sr": rate}).output

    with ExitStack() as stack, ThreadPoolExecutor(16) as callers:
        sequences = [stack.enter_context(ks.sequence(model)) for _ in streams]
        for chunks in streams.swapaxes(0, 1):
            for at, ours in enumerate(callers.map(step, sequences, chunks)):
                feeds = {"input": chunks[at], "state": states[at], "sr": rate}
                expected, states[at] = session.run(None, feeds)
                assert_allclose(ours, expected, atol=1e-4, strict=True)
                seen.append(ours.item())
    assert min(seen) < 0.1 and max(seen) > 0.9

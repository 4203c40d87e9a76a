"""Greedy generation in process. Each peer is imported in its own environment, when it is used."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CONTEXT = 256  # positions that each sequence has room for

# Given prompts [batch, length], it yields each step's tokens [batch].
Steps = Callable[[np.ndarray], Iterator[np.ndarray]]


class Run(NamedTuple):
    tokens: np.ndarray  # [batch, count]
    first: float  # seconds to the first step's tokens
    rest: float  # and from there to the last's


def run(peer: str, path: Path, threads: int, prompts: np.ndarray, count: int) -> Run:
    if peer == "openvino":
        return _openvino(path, threads, prompts, count)
    load = {"genai": _genai, "llama": _llama}[peer]
    steps, started = load(path, threads)(prompts), perf_counter()
    tokens, first = [next(steps)], perf_counter()
    tokens += [next(steps) for _ in range(count - 1)]
    return Run(np.stack(tokens, 1), first - started, perf_counter() - first)


@functools.lru_cache(1)
def _genai(folder: Path, threads: int) -> Steps:
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    session = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    model = og.Model(config)

    def steps(prompts: np.ndarray) -> Iterator[np.ndarray]:
        options = og.GeneratorParams(model)
        options.set_search_options(max_length=CONTEXT, min_length=CONTEXT, batch_size=len(prompts))
        generator = og.Generator(model, options)
        generator.append_tokens(prompts.astype(np.int32))
        while True:
            generator.generate_next_token()
            yield generator.get_next_tokens().copy()

    return steps


@functools.lru_cache(1)
def _llama(file: Path, threads: int) -> Steps:
    import llama_cpp as ll
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    ll.llama_backend_init()
    model = ll.llama_model_load_from_file(bytes(file), ll.llama_model_default_params())
    vocabulary = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(model))

    @functools.cache
    def context_for(sequences: int) -> object:
        options = ll.llama_context_default_params()
        options.n_ctx, options.n_seq_max = sequences * CONTEXT, sequences
        options.n_threads = options.n_threads_batch = threads
        return ll.llama_init_from_model(model, options)

    batch = ll.llama_batch_init(2048, 0, 1)

    def steps(tokens: np.ndarray) -> Iterator[np.ndarray]:
        context, past = context_for(len(tokens)), 0
        ll.llama_memory_clear(ll.llama_get_memory(context), False)
        while True:
            batch.n_tokens, length = tokens.size, tokens.shape[1]
            for at, token in enumerate(tokens.ravel().tolist()):
                batch.token[at], batch.pos[at] = token, past + at % length
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, at // length
                batch.logits[at] = at % length == length - 1
            if status := ll.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode gave {status}")
            logits = np.ctypeslib.as_array(ll.llama_get_logits(context), (len(tokens), vocabulary))
            past, tokens = past + length, logits.argmax(1)[:, None]
            yield tokens[:, 0]

    return steps


@functools.lru_cache(1)
def _pipeline(folder: Path, threads: int) -> object:
    import openvino_genai

    # It would otherwise compute in bfloat16 where the CPU can, and keep its cache in 8 bits.
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    options = {} if folder.name.endswith("int8") else exact
    options["INFERENCE_NUM_THREADS"] = threads
    scheduling = openvino_genai.SchedulerConfig()
    return openvino_genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", options)


def _openvino(folder: Path, threads: int, prompts: np.ndarray, count: int) -> Run:
    import openvino
    import openvino_genai

    def timed(count: int) -> tuple[np.ndarray, float]:
        options = openvino_genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        rows = [openvino.Tensor(each[None].copy()) for each in prompts]
        pipeline, started = _pipeline(folder, threads), perf_counter()
        results = pipeline.generate(rows, [options] * len(rows))
        return np.array([each.m_generation_ids[0] for each in results]), perf_counter() - started

    (_, first), (tokens, whole) = timed(1), timed(count)
    return Run(tokens, first, whole - first)


@functools.lru_cache(1)
def _sessions(folder: Path, threads: int) -> list[object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Three sessions would otherwise spin against each other.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    names = "encoder_model", "decoder_model", "decoder_with_past_model"
    return [onnxruntime.InferenceSession(folder / f"{name}.onnx", options) for name in names]


def encode_and_decode(
    folder: Path, threads: int, inputs: dict[str, np.ndarray], start: list[int], count: int
) -> tuple[float, list[int]]:
    """A loop over ONNX Runtime. Gives its microseconds and its tokens."""
    encoder, first, later = _sessions(folder, threads)
    config = json.loads((folder / "generation_config.json").read_text())
    started, tokens = perf_counter(), []
    known = {"encoder_hidden_states": encoder.run(None, inputs)[0], "input_ids": np.array([start])}
    known["encoder_attention_mask"] = inputs.get("attention_mask")
    ports = {each: (each.get_inputs(), each.get_outputs()) for each in (first, later)}
    reads = {each: [port.name for port in own[0]] for each, own in ports.items()}
    writes = {
        each: [port.name.replace("present", "past_key_values") for port in own[1]]
        for each, own in ports.items()
    }
    suppressed = np.array(config.get("suppress_tokens", []), int)
    for session in first, *[later] * (count - 1):
        results = session.run(None, {name: known[name] for name in reads[session]})
        known.update(zip(writes[session], results, strict=True))
        logits = known["logits"][0, -1]
        logits[suppressed] = -np.inf
        if not tokens:
            logits[config.get("begin_suppress_tokens", [])] = -np.inf
        tokens.append(int(logits.argmax()))
        known["input_ids"] = np.array([tokens[-1:]])
    return (perf_counter() - started) * 1e6, tokens

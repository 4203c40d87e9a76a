"""One caller's generation: its tokens, its end, its forms on the wire, and its mistakes."""

import asyncio
import contextlib
import json
from collections import Counter

import msgpack
import numpy as np
import pytest

import decoders
from api.support import metric
from decoders import END, LONGEST, VOCABULARY, prompt
from generation.support import call, generate, tokens
from harness import MSGPACK, encode, from_wire
from kernelserve_client import AsyncClient, KernelserveError, NotFound
from runtime.support import cache, infer, ok, refused, warmth

every_layout = pytest.mark.parametrize("model", decoders.WRITERS)


@every_layout
@pytest.mark.parametrize("length", [1, 7, 128, 131])  # a prompt goes in chunks of 128
def test_greedy_tokens_are_onnx_runtimes(ks, reference, model, length):
    ids = prompt(length)
    result = ks.generate(model, {"input_ids": ids}, max_new_tokens=12, stop_tokens=[])
    assert result.tokens.tolist() == reference(model).greedy(ids, 12)
    assert (result.tokens.dtype, result.finish_reason) == (np.int64, "length")
    assert 0 < result.timing.first_token_us <= result.timing.total_us
    impl = "swapped_state" if model in ("swapped", "stacked") else "cached_attention"
    assert [kernel.impl for kernel in result.kernels] == [f"kernelserve:{impl}"]


@pytest.mark.parametrize("model", ["llama", "encoder_decoder"])
def test_a_prompt_may_come_as_a_tokenizer_gives_it(server, reference, model):
    ids = prompt(5)
    for given in ids.tolist(), [ids.tolist()], ids[None], ids.astype("i4"):
        inputs = {"input_ids": given, "attention_mask": np.ones_like(given)}
        reply = generate(server, model, None, inputs=inputs)
        assert tokens(reply) == reference(model).greedy(ids, 12)


def test_an_encoders_padding_is_masked(server, reference):
    ids = prompt(5)
    inputs = {"input_ids": [*ids, 0, 0], "attention_mask": [1] * 5 + [0, 0]}
    reply = generate(server, "encoder_decoder", None, inputs=inputs)
    assert tokens(reply) == reference("encoder_decoder").greedy(ids, 12)


def test_a_caller_may_start_the_decoder(server, reference):
    inputs = {"input_ids": prompt(5), "decoder_input_ids": [7, 8, 9]}
    expected = reference("encoder_decoder").greedy(prompt(5), 12, start=[7, 8, 9])
    assert tokens(generate(server, "encoder_decoder", None, inputs=inputs)) == expected


def test_a_plain_call_runs_the_encoder(server, reference):
    ids = prompt(5)[None]
    reply = infer(server, "encoder_decoder", input_ids=ids, attention_mask=np.ones_like(ids))
    expected = reference("encoder_decoder").encode(ids[0])["encoder_hidden_states"]
    np.testing.assert_allclose(ok(reply)["outputs"]["last_hidden_state"], expected, atol=1e-4)


def test_an_upload_generates_and_is_sent_again_once_evicted(ks, server, root, reference):
    model = ks.load(root / "llama" / "model.onnx")
    expected, inputs = reference("llama").greedy(prompt(5), 6), {"input_ids": prompt(5)}
    for ask in ks.generate, ks.stream:
        assert server.request("DELETE", f"/v1/models/{model.name}").status < 300
        answer = ask(model, inputs, max_new_tokens=6)
        assert list(answer if ask == ks.stream else answer.tokens) == expected


@every_layout
def test_the_token_that_stops_is_not_returned(server, reference, model):
    whole = reference(model).greedy(prompt(7), 12)
    for stop in whole[0], whole[-1]:
        reply = generate(server, model, prompt(7), stop_tokens=[VOCABULARY + 1, stop])
        assert (tokens(reply), reply.body["finish_reason"]) == (whole[: whole.index(stop)], "stop")


@pytest.mark.parametrize("model", ["llama", "genai"])
def test_by_default_it_stops_at_the_end_token_or_after_128(ks, reference, model):
    reasons = set()
    for seed in range(100):
        expected = reference(model).greedy(prompt(3, seed), 128, stop=[END])
        if (reason := "length" if len(expected) == 128 else "stop") not in reasons:
            result = ks.generate(model, {"input_ids": prompt(3, seed)})
            assert (result.tokens.tolist(), result.finish_reason) == (expected, reason)
        if len(reasons := reasons | {reason}) == 2:
            return
    pytest.fail(f"every prompt ended for the reason {reasons}")


@pytest.mark.parametrize("model", ["llama", "genai"])
def test_the_models_own_limit_ends_it(server, model):
    reply = generate(server, model, prompt(LONGEST - 3), max_new_tokens=2**61)
    assert (len(tokens(reply)), reply.body["finish_reason"]) == (3, "length")
    error = refused(generate(server, model, prompt(LONGEST)), 422, "shape_mismatch")
    assert f"at most {LONGEST}" in error["message"]


def test_no_tokens_may_be_asked_for(ks):
    result = ks.generate("llama", {"input_ids": [5]}, max_new_tokens=0)
    assert (result.tokens.shape, result.finish_reason) == ((0,), "length")
    assert list(ks.stream("llama", {"input_ids": [5]}, max_new_tokens=0)) == []


@pytest.mark.parametrize("model", ["llama", "genai", "merged", "encoder_decoder"])
def test_a_token_needs_no_new_plan(server, model):
    ok(generate(server, model, prompt(5, 1), max_new_tokens=2))
    misses = metric(server, "cache_misses_total")
    assert warmth(ok(generate(server, model, prompt(5, 2), max_new_tokens=300))) == "hit"
    assert metric(server, "cache_misses_total") == misses


def test_a_cache_that_is_swapped_does_not_fill_the_plan_cache(server):
    before = cache(server)["entries"]
    ok(generate(server, "swapped", prompt(5), max_new_tokens=100))
    assert cache(server)["entries"] - before < 20


# Sampling


def sampled(server, model="llama", **options):
    return tokens(generate(server, model, prompt(4), **{"temperature": 1, **options}))


@pytest.mark.parametrize("model", ["llama", "swapped"])
def test_a_seed_decides_the_tokens(server, model):
    seeds = 0, 0, 1, -1, 2**64 - 2, None, None
    drawn = [tuple(sampled(server, model, seed=seed)) for seed in seeds]
    assert drawn[0] == drawn[1] and len(set(drawn)) == len(seeds) - 1


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_p": 0}, {"temperature": 1e-9}, {"temperature": 0, "top_k": 9}]
)
def test_sampling_narrows_to_greedy(server, reference, options):
    assert sampled(server, **options) == reference("llama").greedy(prompt(4), 12)


@pytest.mark.parametrize(("top_k", "top_p"), [(4, 1), (0, 0.3), (6, 0.6)])
def test_tokens_are_drawn_by_temperature_then_top_k_then_top_p(server, reference, top_k, top_p):
    weights = np.exp(reference("llama").step([prompt(4)], {})[0, -1].astype(float) / 1.5)
    kept = np.argsort(-weights)[: top_k or None]
    shares = weights[kept] / weights[kept].sum()
    kept = kept[np.cumsum(shares) - shares < top_p]
    expected, count = weights[kept] / weights[kept].sum(), 150
    options = {"temperature": 1.5, "top_k": top_k, "top_p": top_p, "max_new_tokens": 1}
    drawn = Counter(sampled(server, seed=seed, **options)[0] for seed in range(count))
    assert drawn.keys() == set(kept) and len(kept) > 1
    spread = np.sqrt(expected * (1 - expected) / count)
    assert np.all(np.abs([drawn[token] / count for token in kept] - expected) < 3.5 * spread)


# Streams


def read_stream(server, body, content_type):
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", call("llama", None)[0], body, {"Content-Type": content_type})
        response = connection.getresponse()
        assert (response.status, response.headers["Transfer-Encoding"]) == (200, "chunked")
        return response.headers["Content-Type"], response.read()


def test_a_stream_is_msgpack_objects_in_a_row(server, reference):
    content_type, data = read_stream(server, encode(call("llama", [5], stream=True)[1]), MSGPACK)
    (unpacker := msgpack.Unpacker(object_hook=from_wire)).feed(data)
    *parts, result = unpacker
    expected = reference("llama").greedy([5], 12)
    assert [token for part in parts for token in part["tokens"]] == expected
    assert result["outputs"]["tokens"].tolist() == expected
    assert (content_type, result["finish_reason"]) == (MSGPACK, "length")


def test_json_is_answered_whole_or_as_server_sent_events(server, reference):
    (path, body), expected = call("llama", [5]), reference("llama").greedy([5], 12)
    headers = {"Content-Type": "application/json"}
    whole = ok(server.request("POST", path, json.dumps(body).encode(), headers))
    assert whole["outputs"]["tokens"] == {"dtype": "int64", "shape": [12], "data": expected}

    content_type, data = read_stream(server, json.dumps(body | {"stream": True}), *headers.values())
    *events, rest = data.split(b"\n\n")
    assert content_type == "text/event-stream" and not rest
    assert all(event.startswith(b"data: ") for event in events)
    *parts, result = (json.loads(event[6:]) for event in events)
    assert [token for part in parts for token in part["tokens"]] == expected
    assert result["outputs"] == whole["outputs"] and result["timing"]["first_token_us"] > 0


@every_layout
def test_the_sdk_streams_what_it_would_return_whole(ks, server, model):
    inputs = {"input_ids": prompt(5)}
    options = {"temperature": np.float32(0.7), "seed": np.int64(1), "max_new_tokens": 9}
    options["stop_tokens"] = set()

    async def both():
        async with AsyncClient(server.url) as client:
            streamed = [token async for token in client.stream(model, inputs, **options)]
            return streamed, (await client.generate(model, inputs, **options)).tokens.tolist()

    streamed = list(ks.stream(model, inputs, **options))
    assert [type(token) for token in streamed] == [int] * 9
    assert asyncio.run(both()) == (streamed, streamed)


def test_a_stream_that_is_refused_has_the_usual_status(ks, server):
    refused(generate(server, "llama", [VOCABULARY], stream=True), 422, "invalid_value")
    with pytest.raises(NotFound):
        next(ks.stream("lama", {"input_ids": [5]}))


def test_a_failure_in_the_middle_of_a_stream_is_raised_after_its_tokens(ks, tmp_path):
    # An upload has no file that gives its limit, so it runs off its table of positions.
    model, seen = ks.load(decoders.genai(tmp_path, longest=8) / "decoder.onnx"), []
    with pytest.raises(KernelserveError) as caught:
        for token in ks.stream(model, {"input_ids": prompt(5)}):
            seen.append(token)
    assert caught.value.code == "invalid_value"
    assert seen == decoders.Reference(tmp_path).greedy(prompt(5), 4)


# Mistakes


@pytest.mark.parametrize(
    "option",
    [
        {"max_new_tokens": -1},
        {"max_new_tokens": 1.5},
        {"max_new_tokens": 2**63},
        {"temperature": -0.1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_k": -1},
        {"top_k": True},
        {"top_p": 1.1},
        {"seed": 0.5},
        {"stop_tokens": 2},
        {"stop_tokens": [-1]},
        {"stream": 1},
        {"max_tokens": 5},
    ],
    ids=str,
)
def test_a_bad_option_is_named(server, option):
    error = refused(generate(server, "llama", [5], **option), 422)
    assert next(iter(option)) in error["message"]


@pytest.mark.parametrize("model", ["llama", "swapped", "encoder_decoder"])
@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ({}, "missing_input"),
        ({"input_ids": [5], "inputs_embeds": [5]}, "unknown_input"),
        ({"input_ids": []}, "shape_mismatch"),
        ({"input_ids": np.array(5)}, "shape_mismatch"),
        ({"input_ids": [[5], [6]]}, "shape_mismatch"),
        ({"input_ids": [5], "attention_mask": [1, 1]}, "shape_mismatch"),
        ({"input_ids": np.ones(3, "f4")}, "dtype_mismatch"),
        ({"input_ids": np.ones(3, bool)}, "dtype_mismatch"),
        ({"input_ids": [5, -1]}, "invalid_value"),
        ({"input_ids": [5, VOCABULARY]}, "invalid_value"),
        ({"input_ids": [VOCABULARY, 5]}, "invalid_value"),
        ({"input_ids": [2**62]}, "invalid_value"),
    ],
    ids=str,
)
def test_a_bad_prompt_is_refused(server, model, inputs, code):
    error = generate(server, model, None, inputs=inputs).body["error"]
    assert error["code"] == code and error["message"].startswith(model), error


def test_a_prompt_has_no_padding(server):
    inputs = {"input_ids": [0, 5], "attention_mask": [0, 1]}
    assert "all ones" in refused(generate(server, "llama", None, inputs=inputs), 422)["message"]


def test_text_is_no_prompt(server):
    assert "input_ids" in refused(generate(server, "llama", "Hello"), 422)["message"]


def test_a_model_without_a_cache_says_how_to_export_one(server):
    assert "-with-past" in refused(generate(server, "embedder", [5]), 422)["message"]
    refused(generate(server, "lama", [5]), 404, "model_not_found")


def test_the_sdk_refuses_an_unknown_option(ks):
    with pytest.raises(TypeError, match="max_length"):
        ks.generate("llama", {"input_ids": [5]}, max_length=3)

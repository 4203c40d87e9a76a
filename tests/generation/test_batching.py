"""Continuous batching: callers join and leave between steps, and each gets what it would alone."""

import asyncio
import contextlib

import pytest
from numpy.testing import assert_array_equal

import decoders
import onnx
from api.support import raw_request, send
from decoders import VOCABULARY, prompt
from generation.support import call, endless, generate, held, tokens, wait_for_held
from kernelserve_client import AsyncClient
from runtime.support import infer, ok, refused, warmth
from runtime.waiting import answers, batch_mates, running
from served_models import IDS, encoded


def together(server, calls):
    """The replies to generations that have all arrived before any takes a step."""
    with running(server, priority=1):
        connections = [send(server, raw_request(*each)) for each in calls]
        wait_for_held(server, generations=len(calls))
    return answers(connections)


@pytest.mark.parametrize("model", decoders.WRITERS)
def test_each_caller_gets_its_own_tokens(server, reference, model):
    asked = [(prompt(length, 1), 40 - length % 32) for length in (1, 2, 9, 9, 30, 140)]
    before = batch_mates(server)
    replies = together(server, [call(model, ids, max_new_tokens=n) for ids, n in asked])
    assert [*map(tokens, replies)] == [reference(model).greedy(*each) for each in asked]
    assert batch_mates(server) > before or model in ("swapped", "stacked")


def test_a_seed_draws_the_same_among_others(server):
    calls = [call("llama", prompt(20 + seed), temperature=1, seed=seed) for seed in range(4)]
    among_others = [*map(tokens, together(server, calls))]
    assert among_others == [tokens(server.request("POST", *each)) for each in calls]


def test_one_callers_failure_is_its_own(server, reference):
    prompts = [[5, 6], [5, VOCABULARY], [7, 8]]
    first, bad, last = together(server, [call("llama", ids) for ids in prompts])
    refused(bad, 422, "invalid_value")
    assert [tokens(first), tokens(last)] == [reference("llama").greedy(x, 12) for x in prompts[::2]]


def test_an_id_that_the_models_dtype_cannot_hold_is_refused(ks, server, root, reference):
    narrow = onnx.load(root / "llama" / "model.onnx")
    narrow.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    name = ks.load(narrow.SerializeToString()).name
    assert tokens(generate(server, name, [5])) == reference("llama").greedy([5], 12)
    refused(generate(server, name, [2**32 + 5]), 422, "invalid_value")


def test_a_long_prompt_joins_a_running_batch_in_chunks(server, reference):
    ok(generate(server, "unlimited", prompt(128 + 5, 2)))
    with endless(server):
        before, ids = batch_mates(server), prompt(4 * 128 + 5, 2)
        reply = generate(server, "unlimited", ids)
        assert batch_mates(server) == before + 1
    assert tokens(reply) == reference("unlimited").greedy(ids, 12)
    assert warmth(reply.body) == "hit"  # so none of its steps had more than 128 tokens


def test_other_calls_get_their_turn(server, reference):
    with endless(server):
        assert_array_equal(ok(infer(server, "embedder", ids=IDS))["outputs"]["hidden"], encoded())
        assert tokens(generate(server, "genai", [5])) == reference("genai").greedy([5], 12)
        assert held(server)["generations"] == 1


ENDLESS = {"max_new_tokens": 200_000, "stop_tokens": []}


def test_a_caller_that_hangs_up_stops_its_work(server):
    before = held(server)["generated_tokens"]
    with send(server, raw_request(*call("unlimited", [5], **ENDLESS))):
        wait_for_held(server, generations=1)
    wait_for_held(server, generations=0, bytes=0)
    assert held(server)["generated_tokens"] - before < ENDLESS["max_new_tokens"]


def test_closing_a_stream_stops_its_work(ks, server, reference):
    arguments, expected = ("unlimited", {"input_ids": [5]}), reference("unlimited").greedy([5], 3)

    async def leave():
        async with AsyncClient(server.url) as client:
            async with contextlib.aclosing(client.stream(*arguments, **ENDLESS)) as stream:
                assert [await anext(stream) for _ in range(3)] == expected
            wait_for_held(server, generations=0)

    asyncio.run(leave())
    with contextlib.closing(ks.stream(*arguments, **ENDLESS)) as stream:
        assert [next(stream) for _ in range(3)] == expected
    wait_for_held(server, generations=0)
    assert ks.generate(*arguments, max_new_tokens=3).tokens.tolist() == expected


def test_a_stream_that_is_not_read_holds_nothing(ks, server, reference):
    stream = ks.stream("llama", {"input_ids": [5]}, max_new_tokens=200, stop_tokens=[])
    first = next(stream)
    wait_for_held(server, generations=0, bytes=0)
    assert [first, *stream] == reference("llama").greedy([5], 200)

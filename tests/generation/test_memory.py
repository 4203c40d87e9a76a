"""Generations' caches are inside max_state_bytes, and finished ones serve later prompts."""

import contextlib

import pytest

from api.support import raw_request, receive, send
from decoders import prompt
from generation.support import (
    MIB,
    POSITION_BYTES,
    STATE_BYTES,
    call,
    endless,
    generate,
    held,
    tokens,
    wait_for_held,
)
from onnx_models import parse
from runtime.support import ok, refused


@pytest.fixture
def large(reference):
    """The options of a generation that reserves 100 MiB, and stops at its first token."""
    stop = reference("unlimited").greedy([5], 1)
    return {"max_new_tokens": 100 * MIB // POSITION_BYTES, "stop_tokens": stop}


def test_a_cache_that_could_never_fit_is_refused(server):
    reply = generate(server, "unlimited", [5], max_new_tokens=STATE_BYTES // POSITION_BYTES)
    message = refused(reply, 413, "too_large")["message"]
    assert "max_state_bytes" in message and "max_new_tokens" in message


def test_new_work_waits_for_memory_until_the_queue_is_full(server, large):
    request = raw_request(*call("unlimited", [5], **large))
    with contextlib.ExitStack() as stack:
        with endless(server, 200 * MIB):
            waiting = [stack.enter_context(send(server, request)) for _ in range(16)]
            wait_for_held(server, generations=17)
            refused(generate(server, "unlimited", [5], **large), 429, "queue_full")
            assert 200 * MIB <= held(server)["bytes"] < 201 * MIB
        assert [ok(receive(each))["finish_reason"] for each in waiting] == ["stop"] * 16


def test_one_that_waits_behind_another_can_leave_or_run_out_of_time(server, large):
    request = raw_request(*call("unlimited", [5], **large))
    with endless(server, 200 * MIB), send(server, request):
        wait_for_held(server, generations=2)
        with send(server, request):
            wait_for_held(server, generations=3)
        wait_for_held(server, generations=2)
        late = generate(server, "unlimited", [5], {"Kernelserve-Timeout-Ms": "50"}, **large)
        assert late.body["error"]["code"] == "deadline_exceeded"


def test_memory_that_sequences_hold_is_not_waited_for(ks, server, large):
    text = f"(float[1] x, uint8[{160 * MIB}] h) => (float[1] y, uint8[{160 * MIB}] next)"
    model = parse(text + "{ y = Neg(x) next = Identity(h) }").SerializeToString()
    with ks.sequence(ks.load(model, state={"h": "next"})) as sequence:
        sequence.run({"x": [1.0]})
        refused(generate(server, "unlimited", [5], **large), 429, "state_full")
    ok(generate(server, "unlimited", [5], **large))


@pytest.mark.parametrize("model", ["llama", "genai", "merged"])
def test_a_prompt_reuses_the_part_that_a_recent_one_shares(server, reference, model):
    def reused(ids):
        reply = generate(server, model, ids)
        assert tokens(reply) == reference(model).greedy(ids, 12)
        return reply.body["cached_tokens"]

    first = prompt(40, 7).tolist()
    assert reused(first) == 0
    assert reused(first) == 39  # the last token is run again for its logits
    assert reused([*first[:30], 0, 1]) == 30
    assert reused([0, *first[1:]]) == 0
    next_turn = [*first, *reference(model).greedy(first, 12), 9, 9]
    assert reused(next_turn) == 40 + 11


def test_reuse_does_not_change_what_a_seed_draws(server):
    fresh, again = (generate(server, "llama", prompt(150, 8), temperature=1, seed=3) for _ in "ab")
    assert [each.body["cached_tokens"] for each in (fresh, again)] == [0, 149]
    assert tokens(fresh) == tokens(again)


def test_one_models_cache_never_serves_another(server):
    for model in "llama", "genai", "encoder_decoder", "encoder_decoder":
        assert ok(generate(server, model, prompt(20, 9)))["cached_tokens"] == 0


def test_kept_caches_give_way_to_new_work(server, large):
    ok(generate(server, "llama", prompt(500, 10)))
    assert held(server)["spare_bytes"] >= 500 * POSITION_BYTES
    nearly_all = {**large, "max_new_tokens": (STATE_BYTES - MIB // 10) // POSITION_BYTES}
    ok(generate(server, "unlimited", [5], **nearly_all))
    assert held(server)["spare_bytes"] < MIB // 10
    assert ok(generate(server, "llama", prompt(500, 10)))["cached_tokens"] == 0

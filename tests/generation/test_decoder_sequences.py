"""A decoder in a sequence: the caller chooses the tokens, and the cache stays on the server."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from api.support import metric
from decoders import VOCABULARY, prompt
from generation.support import POSITION_BYTES, held
from kernelserve_client import KernelserveError
from onnx_models import parse
from onnx_models import reference as run_reference
from runtime.support import infer, ok
from runtime.waiting import batched

every_layout = pytest.mark.parametrize(
    "model", ["llama", "genai", "merged", "swapped", "multi_head", "stacked"]
)
KEY = "0.key"


def assert_close(actual, expected):
    assert_allclose(actual, expected, atol=1e-4, strict=True)


@every_layout
def test_steps_need_only_their_ids(ks, reference, model):
    cache = {}
    with ks.sequence(model) as sequence:
        for count in 5, 1, 1, 70, 1, 3:  # which outgrows the first cache
            ids = prompt(count, sequence.steps)[None]
            result = sequence.run({"input_ids": ids.tolist()})
            assert list(result.outputs) == ["logits"]
            assert_close(result.logits, reference(model).step(ids, cache))


@pytest.mark.parametrize("model", ["llama", "genai", "merged"])
def test_a_token_needs_no_new_plan(ks, server, model):
    with ks.sequence(model) as sequence:
        for _ in range(2):
            sequence.run({"input_ids": [[5]]})
        misses = metric(server, "cache_misses_total")
        for _ in range(70):
            result = sequence.run({"input_ids": [[5]]})
        assert {kernel.cache for kernel in result.kernels} == {"hit"}
        assert metric(server, "cache_misses_total") == misses
        assert 72 * POSITION_BYTES < held(server)["bytes"] < 3 * 72 * POSITION_BYTES


@every_layout
def test_the_cache_can_be_read_and_set(ks, reference, model):
    cache, step = {}, reference(model).step
    with ks.sequence(model) as first, ks.sequence(model) as second:
        first.run({"input_ids": [[5, 6, 7]]}, [])
        step([[5, 6, 7]], cache), step([[8]], cache)
        names = {name: re.sub("past(_key_values)?", "present", name) for name in cache}
        read = first.run({"input_ids": [[8]]}, list(names.values())).outputs
        for name, output in names.items():
            assert_close(read[output], cache[name])

        given = {name: read[output] for name, output in names.items()}
        for token in 9, 10:
            expected = step([[token]], cache)
            assert_close(first.run({"input_ids": [[token]]}).logits, expected)
            assert_close(second.run({"input_ids": [[token]], **given}).logits, expected)
            given = {}


@every_layout
def test_a_failed_step_leaves_the_cache_as_it_was(ks, reference, model):
    cache = {}
    with ks.sequence(model) as sequence:
        for ids in [[5, 6]], [[7]], [[8]]:
            assert_close(sequence.run({"input_ids": ids}).logits, reference(model).step(ids, cache))
            for bad in [[VOCABULARY]], [[5] * 99 + [VOCABULARY]], [[5], [6]], [5]:
                with pytest.raises(KernelserveError) as caught:
                    sequence.run({"input_ids": bad})
                assert caught.value.status == 422


def test_a_tokenizers_mask_of_ones_does_not_have_to_be_kept_up(ks, reference):
    cache, step = {}, reference("llama").step
    with ks.sequence("llama") as sequence:
        result = sequence.run({"input_ids": [[5, 6]], "attention_mask": [[1, 1]]})
        assert_close(result.logits, step([[5, 6]], cache))
        assert_close(sequence.run({"input_ids": [[7]]}).logits, step([[7]], cache))


def test_a_padded_batch_keeps_its_own_mask_and_positions(ks, reference):
    cache, mask = {}, np.array([[0, 0, 1], [1, 1, 1]])
    with ks.sequence("llama") as sequence:
        for ids in np.array([[0, 0, 5], [6, 7, 8]]), np.array([[9], [10]]), np.array([[3], [4]]):
            positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
            given = {"attention_mask": mask, "position_ids": positions}
            logits = sequence.run({"input_ids": ids, **given}).logits
            assert_close(logits[:, -1], reference("llama").step(ids, cache, **given)[:, -1])
            mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        with pytest.raises(KernelserveError, match="attention_mask"):
            sequence.run({"input_ids": ids})


def test_without_a_sequence_the_caller_carries_the_cache(server, reference):
    reference("llama").step([[5, 6]], cache := {})
    inputs = {"input_ids": [[7]], "attention_mask": [[1, 1, 1]], "position_ids": [[2]]}
    outputs = ok(infer(server, "llama", **inputs, **cache))["outputs"]
    assert_close(outputs["logits"], reference("llama").step([[7]], cache))
    assert_close(outputs[f"present.{KEY}"], cache[f"past_key_values.{KEY}"])
    assert infer(server, "llama", **inputs).body["error"]["code"] == "missing_input"


@pytest.mark.parametrize("model", ["llama", "genai"])
def test_steps_at_different_lengths_are_batched(server, reference, model):
    def step(id, ids, **place):
        body = {"inputs": {"input_ids": [ids]}, "sequence": {"id": id, **place}}
        return f"/v1/models/{model}", body

    caches = {length: {} for length in (3, 8, 20)}
    for length, cache in caches.items():
        for ids, start in (prompt(length).tolist(), True), ([5], False):
            ok(server.request("POST", *step(length, ids, start=start)))
            reference(model).step([ids], cache)
    replies = batched(server, [step(length, [9], end=True) for length in caches], [3])
    for reply, cache in zip(replies, caches.values(), strict=True):
        assert_close(ok(reply)["outputs"]["logits"], reference(model).step([[9]], cache))


def test_a_cache_with_one_head_stays_in_place(ks):
    """Multi-query attention, as Gemma has."""
    one_head = "float[batch, 1, {}, 16] {}".format
    text = f"""(float[batch, new, 4, 16] x,
        {one_head("old", "past_k")}, {one_head("old", "past_v")})
    => (float[batch, 4, new, 16] y, {one_head("all", "present_k")}, {one_head("all", "present_v")})
    {{
        query = Transpose<perm = [0, 2, 1, 3]>(x)
        mean = ReduceMean(x, heads)
        top = ReduceMax(x, heads)
        k = Transpose<perm = [0, 2, 1, 3]>(mean)
        v = Transpose<perm = [0, 2, 1, 3]>(top)
        present_k = Concat<axis = 2>(past_k, k)
        present_v = Concat<axis = 2>(past_v, v)
        keys = Expand(present_k, four)
        values = Expand(present_v, four)
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)
        scores = MatMul(query, turned)
        shares = Softmax(scores)
        y = MatMul(shares, values)
    }}"""
    model = parse(text, heads=[2], four=[1, 4, 1, 1])
    cache = dict.fromkeys(["past_k", "past_v"], np.zeros((1, 1, 0, 16), "f4"))
    with ks.sequence(ks.load(model.SerializeToString())) as sequence:
        for x in np.random.default_rng(0).standard_normal((3, 1, 2, 4, 16), "f4"):
            expected, result = run_reference(model, {"x": x, **cache}), sequence.run({"x": x})
            cache = {name: expected[name.replace("past", "present")] for name in cache}
            assert_close(result.y, expected["y"])
            assert "cached_attention" in {kernel.op for kernel in result.kernels}

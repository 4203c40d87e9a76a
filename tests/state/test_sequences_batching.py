"""Steps of different sequences run together, and those of one sequence in order."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from api.support import raw_request, send, wait_for_metric
from generation.support import held
from onnx_models import parse, reference
from runtime.support import ok, upload_file
from runtime.waiting import answers, batched, queued, running

CHUNK, WIDTH, HEADS, CONTEXT, KERNEL = 4, 32, 2, 8, 5
STATE = '{"att_cache":"r_att_cache","cnn_cache":"r_cnn_cache","offset":"r_offset"}'


def conformer():
    """One layer of a chunked conformer, with its caches as WeNet exports U2++. Attention's grows
    until it has CONTEXT frames, and the causal convolution's has a fixed size."""
    size, left = WIDTH // HEADS, KERNEL - 1
    text = f"""(float[1, t, {WIDTH}] chunk, int64[1] offset,
        float[1, {HEADS}, cached, {2 * size}] att_cache, float[1, {WIDTH}, {left}] cnn_cache)
    => (float[1, t, {WIDTH}] output, int64[1] r_offset,
        float[1, {HEADS}, kept, {2 * size}] r_att_cache, float[1, {WIDTH}, {left}] r_cnn_cache) {{
        length = Shape<start = 1, end = 2>(chunk)
        r_offset = Add(offset, length)
        frames = Slice(counting, zero, length)
        places = Add(frames, offset)
        encoding = Gather(positions, places)
        x = Add(chunk, encoding)

        normed = LayerNormalization(x, gain)
        qkv = MatMul(normed, w_qkv)
        split = Reshape(qkv, by_head)
        heads = Transpose<perm = [0, 2, 1, 3]>(split)
        q, k, v = Split<axis = 3, num_outputs = 3>(heads)
        old_k, old_v = Split<axis = 3, num_outputs = 2>(att_cache)
        keys = Concat<axis = 2>(old_k, k)
        values = Concat<axis = 2>(old_v, v)
        both = Concat<axis = 3>(keys, values)
        r_att_cache = Slice(both, context, end, two)
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)
        scores = MatMul(q, turned)
        shares = Softmax(scores)
        mixed = MatMul(shares, values)
        by_frame = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(by_frame, whole)
        attended = Add(x, joined)

        channels = Transpose<perm = [0, 2, 1]>(attended)
        padded = Concat<axis = 2>(cnn_cache, channels)
        r_cnn_cache = Slice(padded, left, end, two)
        doubled = Conv(padded, w_pointwise)
        signal, gate = Split<axis = 1, num_outputs = 2>(doubled)
        opened = Sigmoid(gate)
        gated = Mul(signal, opened)
        convolved = Conv<group = {WIDTH}>(gated, w_depthwise)
        back = Transpose<perm = [0, 2, 1]>(convolved)
        summed = Add(attended, back)
        output = MatMul(summed, w_out)
    }}"""
    shapes = {
        "positions": (64, WIDTH),
        "w_qkv": (WIDTH, 3 * WIDTH),
        "w_pointwise": (2 * WIDTH, WIDTH, 1),
        "w_depthwise": (WIDTH, 1, KERNEL),
        "w_out": (WIDTH, WIDTH),
    }
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.2, shape).astype("f4") for name, shape in shapes.items()}
    sizes = {"zero": [0], "two": [2], "end": [2**63 - 1], "context": [-CONTEXT], "left": [-left]}
    sizes |= {"by_head": [0, 0, HEADS, -1], "whole": [0, 0, -1], "counting": np.arange(64)}
    return parse(text, gain=np.ones(WIDTH, "f4"), **weights, **sizes)


class Stream:
    """A sequence of random chunks, and ONNX Runtime's outputs for it."""

    def __init__(self, model, id):
        self._path, self._id = f"/v1/models/{model}", id
        self._random = np.random.default_rng(id)
        self._state = {
            "offset": np.zeros(1, np.int64),
            "att_cache": np.zeros((1, HEADS, 0, 2 * WIDTH // HEADS), "f4"),
            "cnn_cache": np.zeros((1, WIDTH, KERNEL - 1), "f4"),
        }

    def call(self, frames=CHUNK, **place):
        chunk = self._random.standard_normal((1, frames, WIDTH), "f4")
        return self._path, {"inputs": {"chunk": chunk}, "sequence": {"id": self._id, **place}}

    def check(self, call, reply):
        expected = reference(conformer(), call[1]["inputs"] | self._state)
        self._state = {name: expected[f"r_{name}"] for name in self._state}
        assert list(ok(reply)["outputs"]) == ["output"]
        assert_allclose(reply.body["outputs"]["output"], expected["output"], atol=1e-4)

    def run(self, server, frames=CHUNK, **place):
        self.check(call := self.call(frames, **place), server.request("POST", *call))


@pytest.fixture
def streams(queueing):
    model = ok(upload_file(queueing, conformer(), query=f"?state={STATE}"))["name"]
    streams = [Stream(model, id) for id in range(1, 5)]
    for stream in streams:
        for number in range(4):  # until the caches are full, and their plan is warm
            stream.run(queueing, start=not number)
    yield streams
    for stream in streams:
        stream.run(queueing, frames=3, end=True)
    assert held(queueing)["bytes"] == 0


def test_steps_of_different_sequences_are_batched(queueing, streams):
    calls = [stream.call() for stream in streams]
    for stream, call, reply in zip(streams, calls, batched(queueing, calls, [4]), strict=True):
        stream.check(call, reply)


def test_a_step_that_is_cancelled_or_late_changes_nothing(queueing, streams):
    left, late, kept, _ = streams
    with running(queueing, priority=1):
        queued(queueing, raw_request(*left.call())).close()
        wait_for_metric(queueing, "queue_depth", 0)
        reply = queueing.request("POST", *late.call(), {"Kernelserve-Timeout-Ms": "20"})
        assert reply.body["error"]["code"] == "deadline_exceeded"
        waiting = queued(queueing, raw_request(*(call := kept.call())))
    kept.check(call, *answers([waiting]))


def test_a_retry_that_comes_while_its_first_attempt_waits_is_applied_once(queueing, streams):
    call = streams[0].call(step=4)
    with running(queueing, priority=1):
        first = queued(queueing, raw_request(*call))
        second = send(queueing, raw_request(*call))
        held(queueing)  # by whose reply the retry has been read
    first, second = answers([first, second])
    streams[0].check(call, first)
    assert_allclose(ok(second)["outputs"]["output"], first.body["outputs"]["output"], rtol=0)

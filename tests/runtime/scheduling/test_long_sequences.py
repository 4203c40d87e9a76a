"""A recurrent layer pauses and stops between its time steps. Nothing is timed."""

import select
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from api.support import metric, raw_request, started
from harness import serve, wait_until
from runtime.support import constant, integers, ok, out, post
from runtime.waiting import queued

X, W = integers(64, 256), integers(256, 256, seed=1)


@pytest.fixture(scope="module")
def server():
    with serve("--threads", 2, "--max-request-work", 1e16) as started:
        yield started


@pytest.mark.parametrize(("op", "gates"), [("lstm", 4), ("gru", 3)])
def test_an_endless_sequence_is_preempted_and_ends_when_its_caller_leaves(server, op, gates):
    inputs = {
        "x": np.zeros((1 << 23, 1), "int8"),
        "weight_x": np.zeros((1, gates * 1024), "f4"),
        "weight_h": constant(server, np.zeros((1024, gates * 1024), "f4")),
    }
    call = {"inputs": inputs, "outputs": ["h_n"]}
    endless = raw_request(f"/v1/ops/{op}", call)
    with started(server, endless, {"op": op, **call}) as first:
        second = queued(server, endless)
        for _ in range(20):
            assert_array_equal(out(server, "matmul", {"x": X, "y": W}), X @ W)
        assert not select.select([first, second], [], [], 0)[0]
    with second:
        wait_until(lambda: metric(server, "queue_depth") == 0, "the second call to start")


@pytest.mark.parametrize("op", ["lstm", "lstm_grad"])
def test_a_sequence_gives_the_same_bits_however_often_its_own_layer_preempts_it(server, op):
    def results(steps):
        inputs = {"x": integers(steps, 2, 256, seed=steps), "weight_x": weight, "weight_h": weight}
        inputs |= {"grad_hidden": inputs["x"]} if op == "lstm_grad" else {}
        return ok(post(server, op, inputs))["outputs"]

    weight = constant(server, integers(256, 1024) / 128)
    long, short = results(2000), results(2)
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(results, 2000)
        while not paused.done():
            np.testing.assert_equal(results(2), short)
    np.testing.assert_equal(paused.result(), long)

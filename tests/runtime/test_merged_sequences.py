"""Waiting calls to a recurrent layer, whose sequences, states and mistakes stay their own."""

import numpy as np
import pytest

from runtime.support import constant, integers
from runtime.waiting import assert_as_if_alone

WIDTH = 32


@pytest.fixture(scope="module")
def server(queueing):
    return queueing


@pytest.fixture(scope="module")
def weights(server):
    shapes = {"weight_x": (WIDTH, 4 * WIDTH), "weight_h": (WIDTH, 4 * WIDTH), "bias": (4 * WIDTH,)}
    return {name: constant(server, integers(*shape) / 16) for name, shape in shapes.items()}


def sequence(steps, *more, dtype=np.float32):
    return integers(steps, *more, WIDTH, seed=steps, dtype=dtype)


@pytest.mark.parametrize("attrs", [{}, {"reverse": True}])
def test_merged_sequences_equal_lone_ones(server, weights, attrs):
    calls = [("lstm", {"x": sequence(n), **weights}, attrs) for n in (5, 1, 12, 0, 7, 7)]
    for reply in assert_as_if_alone(server, calls, []):
        *phases, whole = reply.body["timing"].values()
        assert min(phases) >= 0
        assert sum(phases) == pytest.approx(whole, abs=1)


def test_merged_sequences_keep_their_own_lengths_states_and_layouts(server, weights):
    def state(batch, seed):
        return {"h0": integers(batch, WIDTH, seed=seed) / 4, "c0": integers(batch, WIDTH) / 4}

    inputs = [
        {"x": sequence(5)},
        {"x": sequence(6), **state(1, 1)},
        {"x": sequence(4), **state(1, 2)},
        {"x": sequence(9), "lengths": [4, 0, 5]},
        {"x": sequence(7), "lengths": [1, 6], **state(2, 3)},
        {"x": sequence(8), "lengths": [5, 3], **state(2, 4)},
        {"x": sequence(3, 2)},
        {"x": sequence(4, 2), "lengths": [2, 4]},
    ]
    assert_as_if_alone(server, [("lstm", each | weights, {}) for each in inputs * 2], [])


def test_one_callers_nan_reaches_nobody_else(server, weights):
    poisoned = sequence(6)
    poisoned[2, :2] = np.nan, np.inf
    xs = [sequence(4), poisoned, sequence(9), sequence(6)]
    replies = assert_as_if_alone(server, [("lstm", {"x": x, **weights}, {}) for x in xs], [])
    has_nan = [any(np.isnan(x).any() for x in r.body["outputs"].values()) for r in replies]
    assert has_nan == [False, True, False, False]


def test_one_callers_mistake_fails_nobody_else(server, weights):
    # The two wrong totals would cancel out in a merged batch.
    lengths = [[2, 4], [2, 5], [3, 3], [2, 3], [7, -1], [6, 0]]
    calls = [("lstm", {"x": sequence(6), "lengths": each, **weights}, {}) for each in lengths]
    calls += [("lstm", {"x": sequence(n), **weights}, {}) for n in (2, 3)]
    calls += [("lstm", {"x": integers(6, WIDTH + 1), **weights}, {})]
    replies = assert_as_if_alone(server, calls, [])
    assert [reply.status for reply in replies] == [200, 422, 200, 422, 422, 200, 200, 200, 422]

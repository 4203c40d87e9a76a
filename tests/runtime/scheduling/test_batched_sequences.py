"""Waiting calls to a recurrent layer, whose sequences, states and mistakes stay their own."""

import numpy as np
import pytest

from runtime.support import constant, integers, step
from runtime.waiting import assert_as_if_alone

WIDTH = 40
LAYERS = {
    "lstm": ("lstm", 4, {}),
    "gru": ("gru", 3, {}),
    "gru in two rounds": ("gru", 3, {"linear_before_reset": False}),
}


@pytest.fixture(scope="module")
def server(queueing):
    return queueing


class Layer:
    """Makes calls that have the same resident weights."""

    def __init__(self, server, op, gates, attrs, dtype="float32"):
        self.op, self.columns, self.attrs = op, gates * WIDTH, attrs
        self.weights = {
            name: constant(server, (integers(WIDTH, self.columns, seed=seed) / 32).astype(dtype))
            for seed, name in enumerate(["weight_x", "weight_h"])
        }

    def __call__(self, x, attrs=None, **inputs):
        return self.op, {"x": x, **self.weights, **inputs}, self.attrs | (attrs or {})

    def state(self, sequences, seed):
        names = ["h0", "c0"] if self.op == "lstm" else ["h0"]
        return {n: integers(sequences, WIDTH, seed=[seed, i]) / 4 for i, n in enumerate(names)}


@pytest.fixture(params=LAYERS)
def layer(server, request):
    return Layer(server, *LAYERS[request.param])


def sequence(steps, *more, dtype=np.float32):
    return integers(steps, *more, WIDTH, seed=steps, dtype=dtype)


def test_batched_calls_keep_their_own_lengths_states_layouts_and_options(server, layer):
    calls = [
        layer(sequence(5)),
        layer(sequence(0), **layer.state(1, 0)),
        layer(sequence(12), {"reverse": True}, **layer.state(1, 1)),
        layer(sequence(9), lengths=[4, 0, 5], bias=integers(layer.columns) / 4),
        layer(sequence(7), {"out_dtype": "float16"}, lengths=[1, 6], **layer.state(2, 2)),
        layer(sequence(3, 70), {"candidate_activation": "sigmoid"}),
        layer(sequence(4, 2), {"reverse": True}, lengths=[2, 4]),
        layer(sequence(2, 5), {"batch_first": True}, lengths=[5, 3], **layer.state(2, 3)),
    ]
    for reply in assert_as_if_alone(server, calls, [len(calls)]):
        *phases, whole = reply.body["timing"].values()
        assert min(phases) >= 0
        assert sum(phases) == pytest.approx(whole, abs=1)


def test_only_calls_that_pack_the_weights_alike_are_batched(server):
    layer = Layer(server, *LAYERS["gru"])
    narrow = [constant(server, integers(8, layer.columns, seed=seed) / 32) for seed in (0, 1)]
    kinds = [
        layer,
        lambda x: layer(x, {"gate_order": "zrn"}),
        lambda x: layer(x, {"linear_before_reset": False}),
        lambda x: layer(x[:, :8], weight_x=narrow[0]),
        lambda x: layer(x[:, :8], weight_x=narrow[1]),
    ]
    calls = [kind(sequence(steps)) for steps in (3, 6) for kind in kinds]
    assert_as_if_alone(server, calls, [2] * len(kinds))


@pytest.mark.parametrize("name", LAYERS)
def test_bfloat16_calls_are_batched_whatever_their_number_of_sequences(server, name):
    layer, wide = Layer(server, *LAYERS[name], "bfloat16"), {"out_dtype": "float32"}
    calls = [layer(sequence(n, 2 * n - 1, dtype="bfloat16"), wide) for n in range(1, 7)]
    assert_as_if_alone(server, calls, [6])


def test_quantised_calls_keep_their_own_scales_and_their_exact_results(server):
    weight = constant(server, integers(WIDTH, 4 * WIDTH, dtype=np.int8))
    calls = [
        (
            "lstm",
            {"x": (sequence(n, 2) + n + 9).astype("uint8"), "weight_x": weight, "weight_h": weight}
            | {"lengths": [n, 1]},
            {"x_scale": 0.03 * n, "x_zero_point": n + 9, "weight_scale": 0.1 / n},
        )
        for n in (2, 5, 3)
    ]
    assert_as_if_alone(server, calls, [3], tolerance=0)


def test_programs_are_batched_at_an_lstm_that_they_differentiate(server):
    weights = Layer(server, *LAYERS["lstm"]).weights
    steps = [
        step("lstm", {"hidden": "h"}, x="x", peepholes="peepholes", **weights),
        step("reduce_sum", "loss", x="h"),
        step("gradients", {"grad_0": "grad"}, loss="loss", values=["x"]),
    ]
    inputs = [{"x": sequence(n), "peepholes": integers(3 * WIDTH, seed=n) / 8} for n in (4, 9, 2)]
    calls = [("/v1/run", {"inputs": each, "steps": steps, "outputs": ["grad"]}) for each in inputs]
    assert_as_if_alone(server, calls, [3])


def test_one_callers_nan_reaches_nobody_else(server, layer):
    poisoned = sequence(6)
    poisoned[2, :2] = np.nan, np.inf
    xs = [sequence(4), poisoned, sequence(9), sequence(6)]
    replies = assert_as_if_alone(server, [layer(x) for x in xs], [4])
    has_nan = [any(np.isnan(x).any() for x in r.body["outputs"].values()) for r in replies]
    assert has_nan == [False, True, False, False]


def test_one_callers_mistake_neither_fails_nor_parts_the_others(server, layer):
    # Two of the wrong totals would cancel out in a batch.
    lengths = [[2, 5], [2, 4], [3, 3], [2, 3], [7, -1], [6, 0]]
    calls = [layer(sequence(6), lengths=each) for each in lengths]
    calls += [layer(sequence(2)), layer(integers(6, WIDTH + 1))]
    replies = assert_as_if_alone(server, calls, [4])
    assert [reply.status for reply in replies] == [422, 200, 200, 422, 422, 200, 200, 422]

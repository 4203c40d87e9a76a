"""lstm in floating point."""

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.checks import assert_close
from ops.strategies import (
    examples,
    float_dtypes,
    lstm_problems,
    mostly,
    narrow_out_dtypes,
    outputs_among,
    some_of,
)
from ops.values import LSTM_OUTPUTS, Normal, Shuffled, Uniform, lstm_inputs, sample

WEIGHTS = ["weight_x", "weight_h", "bias", "peepholes"]
CELL_ACTIVATIONS = ["sigmoid", "tanh", "relu", "identity"]


@examples(150)
def test_lstm_matches_the_recurrence(ops, data):
    dtype = data.draw(float_dtypes)
    inputs, attrs = data.draw(lstm_problems(dtype, data.draw(mostly(dtype, float_dtypes))))
    attrs["out_dtype"] = data.draw(narrow_out_dtypes)
    outputs = data.draw(outputs_among(LSTM_OUTPUTS))
    ops.check("lstm", inputs, attrs, outputs, resident=data.draw(some_of([*WEIGHTS, "h0"])))


@pytest.mark.parametrize("activation", CELL_ACTIVATIONS)
@pytest.mark.parametrize("place", ["gate", "candidate", "cell"])
def test_each_activation_works_in_each_place(everywhere, place, activation):
    inputs = lstm_inputs((5, 7), batch=3, width=19) | {"lengths": Shuffled((2, 1, 2))}
    everywhere.check("lstm", inputs, {f"{place}_activation": activation}, LSTM_OUTPUTS, calls=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("batch", "width"), [(1, 17), (1, 256), (17, 100), (33, 256), (150, 17), (150, 100), (4, 400)]
)
def test_lstm_is_right_across_tiles_and_threads(everywhere, batch, width, dtype):
    lengths = tuple((5 * n + 6) % 7 for n in range(batch))
    packed = lstm_inputs((sum(lengths), 37), batch, width, dtype, dtype)
    packed["lengths"] = Shuffled(lengths)
    everywhere.check("lstm", packed, {"reverse": True}, LSTM_OUTPUTS, resident=WEIGHTS, calls=1)
    even = lstm_inputs((3, batch, 37), batch, width, dtype, dtype) | {"peepholes": None}
    everywhere.check("lstm", even, {"gate_order": "iofc"}, calls=1)


@pytest.mark.parametrize("peepholes", [False, True])
def test_every_number_of_running_sequences_is_right(everywhere, peepholes):
    lengths = tuple(range(1, 20))
    inputs = lstm_inputs((sum(lengths), 9), len(lengths), 53) | {"lengths": Shuffled(lengths)}
    inputs |= {} if peepholes else {"peepholes": None}
    everywhere.check("lstm", inputs, outputs=LSTM_OUTPUTS, resident=WEIGHTS, calls=1)


def test_the_report_names_no_kernel_twice(server):
    for batch in 1, 16, 32, 33:
        inputs = sample(lstm_inputs((2, batch, 8), batch, 32), np.random.default_rng(0))
        names = server.call("lstm", inputs)["kernels"][0]["impl"].split("+")
        assert "kernelserve:lstm" in names
        assert len(set(names)) == len(names)


def test_a_long_sequence_does_not_drift(everywhere):
    everywhere.check("lstm", lstm_inputs((1100, 8), batch=1, width=32), calls=1)


def test_saturated_gates_stay_finite(everywhere):
    inputs = lstm_inputs((4, 3, 1), batch=3, width=20) | {"x": Normal((4, 3, 1), spread=1e20)}
    everywhere.check("lstm", inputs, outputs=LSTM_OUTPUTS, calls=1)


@pytest.mark.parametrize("batch_first", [False, True])
def test_other_lengths_reuse_the_plan_and_leave_no_trace(everywhere, batch_first):
    rng = np.random.default_rng(0)
    for call, lengths in enumerate([[5] * 5, [1, 0, 5, 2, 2], [0] * 5]):
        inputs = sample(lstm_inputs((5, 5, 6), batch=5, width=9), rng) | {"lengths": lengths}
        attrs = {"batch_first": batch_first}
        everywhere.call("lstm", inputs, attrs, LSTM_OUTPUTS, warm=call > 0)
        everywhere.check("lstm", inputs, attrs, LSTM_OUTPUTS, calls=1)


@examples(10)
def test_chunks_that_carry_their_state_match_one_call(server, data):
    cut = data.draw(st.integers(0, 9))
    inputs = sample(lstm_inputs((9, 2, 5), batch=2, width=33), np.random.default_rng(cut))
    whole = server.call("lstm", inputs)["outputs"]
    first = server.call("lstm", inputs | {"x": inputs["x"][:cut]})["outputs"]
    carried = {"x": inputs["x"][cut:], "h0": first["h_n"], "c0": first["c_n"]}
    second = server.call("lstm", inputs | carried)["outputs"]
    assert_close(np.concatenate([first["hidden"], second["hidden"]]), whole["hidden"])
    assert_close(second["c_n"], whole["c_n"])


def test_no_features_leave_the_bias_whatever_the_steps(ops):
    for steps in 3, 5, 0:
        ops.check("lstm", lstm_inputs((steps, 0), batch=1, width=4))


@pytest.mark.parametrize("x_dtype", ["float32", "bfloat16", "uint8", "int32"])
def test_x_and_each_weight_may_differ_in_dtype(everywhere, x_dtype):
    inputs = lstm_inputs((3, 2, 7), batch=2, width=21, dtype=x_dtype)
    inputs["x"] = Uniform((3, 2, 7), x_dtype, 0, 3)
    for first, second in ("bfloat16", "float16"), ("int8", "bfloat16"):
        inputs["weight_x"] = Normal((7, 84), first, 0.3)
        inputs["weight_h"] = Normal((21, 84), second, 0.2)
        everywhere.check("lstm", inputs, resident=WEIGHTS, calls=1)


def test_countless_empty_sequences_are_refused_though_no_result_is_large(server):
    inputs = sample(lstm_inputs((1, 16), batch=1, width=1), np.random.default_rng(0))
    inputs |= {"x": np.empty((0, 2**56, 16), "float32"), "h0": None, "c0": None}
    reply = server.request("POST", "/v1/ops/lstm", {"inputs": inputs, "outputs": ["hidden"]})
    assert reply.status == 413, reply.body

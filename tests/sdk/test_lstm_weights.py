"""Converted weights must give what their own framework gives."""

from pathlib import Path

import msgpack
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import kernelserve_client as sdk
from harness import from_wire
from onnx import TensorProto, helper

CASES = Path(__file__).parents[1] / "data/conformance/core"
LENGTHS = [3, 5, 1]


def run_onnx(direction, width, tensors):
    names = ["X", "W", "R", "B", "lengths", "", "", "P"]
    node = helper.make_node("LSTM", names, ["Y"], hidden_size=width, direction=direction)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
        for name, value in tensors.items()
    ]
    output = helper.make_tensor_value_info("Y", TensorProto.FLOAT, None)
    graph = helper.make_graph([node], "lstm", inputs, [output])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, tensors)[0]


@pytest.mark.parametrize(
    ("direction", "sides"),
    [("forward", [False]), ("reverse", [True]), ("bidirectional", [False, True])],
)
def test_onnx_directions_with_peepholes(ks, random, direction, sides):
    n, x = len(sides), random(5, 3, 4)
    weights = {"W": random(n, 24, 4), "R": random(n, 24, 6), "B": random(n, 48), "P": random(n, 18)}
    expected = run_onnx(direction, 6, {"X": x, "lengths": np.int32(LENGTHS), **weights})
    for index, reverse in enumerate(sides):
        result = ks.lstm(x, lengths=LENGTHS, **sdk.lstm_from_onnx(**weights, reverse=reverse))
        assert_allclose(result.hidden, expected[:, index], atol=2e-5)


@pytest.mark.parametrize("case", ["plain", "peep", "peep_init_reverse", "zero_len"])
def test_paddle_bias_and_lod(ks, case):
    recorded = msgpack.unpackb((CASES / f"lstm_{case}.msgpack").read_bytes(), object_hook=from_wire)
    given = recorded["request"]["inputs"]
    # The recording holds these apart. fusion_lstm takes them as one row, and offsets for lengths.
    bias = np.concatenate([given.pop(name) for name in ("bias", "peepholes") if name in given])
    lod = [[0, *np.cumsum(given.pop("lengths")).tolist()]]
    reverse = recorded["request"]["attrs"]["reverse"]
    weights = sdk.lstm_from_paddle(
        given.pop("weight_x"), given.pop("weight_h"), bias[None], reverse=reverse
    )
    result = ks.lstm(**given, lengths=sdk.lengths_from_lod(lod), **weights)
    assert_allclose(result.hidden, recorded["expected"]["hidden"], atol=recorded["tolerance"])


def test_weights_in_another_layout_are_refused(random):
    x, h = random(4, 24), random(6, 24)
    state = {"weight_ih_l0": x.T, "weight_hh_l0": h.T}
    for reason, convert in {
        r"\[M, 4D\] and \[D, 4D\]": lambda: sdk.lstm_from_paddle(x.T, h.T),
        r"\[1, 24\] or \[1, 42\]": lambda: sdk.lstm_from_paddle(x, h, random(1, 48)),
        "start at 0": lambda: sdk.lengths_from_lod([3, 2]),
        "one level": lambda: sdk.lengths_from_lod([[0, 1], [0, 4]]),
        "directions": lambda: sdk.lstm_from_onnx(x.T, h.T),
        r"P must be \[1, 18\]": lambda: sdk.lstm_from_onnx(x.T[None], h.T[None], P=random(18)),
        "weight_ih_l1": lambda: sdk.lstm_from_torch(state, 1),
        "proj_size": lambda: sdk.lstm_from_torch(state | {"weight_hr_l0": random(2, 6)}),
    }.items():
        with pytest.raises(ValueError, match=reason):
            convert()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (["bias_ih_l0"], "no bias_hh_l0"),
        (["bias_hh_l0"], "no bias_ih_l0"),
        (["bias_ih_l0_orig", "bias_hh_l0_orig"], "bias_ih_l0_orig"),
        (["bias_ih_l0_g", "bias_ih_l0_v", "bias_hh_l0_g", "bias_hh_l0_v"], "bias_ih_l0_g"),
        (["bias_ih_l0", "parametrizations.bias_hh_l0.original"], "remove_parametrizations"),
    ],
)
def test_a_torch_bias_that_cannot_be_worked_out_is_refused(random, keys, reason):
    state = {"weight_ih_l0": random(24, 4), "weight_hh_l0": random(24, 6)}
    with pytest.raises(ValueError, match=reason):
        sdk.lstm_from_torch(state | {key: random(24) for key in keys})


def test_the_biases_of_other_layers_and_directions_are_not_taken_for_ours(random):
    state = {"weight_ih_l1": random(24, 4), "weight_hh_l1": random(24, 6)}
    others = ["bias_ih_l10", "bias_ih_l1_reverse", "bias_hh_l1_reverse_orig", "head.bias_ih_l1"]
    assert "bias" not in sdk.lstm_from_torch(state | {key: random(24) for key in others}, 1)

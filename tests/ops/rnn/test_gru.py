"""gru, against the recurrence in float64."""

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.checks import assert_close, given
from ops.reference import UNARY, sequence_positions
from ops.refusals import refusal
from ops.strategies import examples, float_dtypes, narrow_out_dtypes, sizes, some_of
from ops.values import Normal, Shuffled, Uniform, constant, ones, sample

WEIGHTS = ["weight_x", "weight_h", "bias", "bias_h"]
both_forms = pytest.mark.parametrize("linear", [True, False])


def gru_step(from_x, h, weight_h, bias_h, attrs):
    def gates(sums):
        return dict(zip(attrs.get("gate_order", "rzn"), np.split(sums, 3), strict=True))

    gate = UNARY[attrs.get("gate_activation", "sigmoid")]
    of_x, of_h = gates(from_x), gates(h @ weight_h + bias_h)
    r, z = (gate(of_x[name] + of_h[name]) for name in "rz")
    linear = attrs.get("linear_before_reset", True)
    reset = r * of_h["n"] if linear else gates((r * h) @ weight_h + bias_h)["n"]
    return (1 - z) * UNARY[attrs.get("candidate_activation", "tanh")](of_x["n"] + reset) + z * h


def gru(attrs, x, weight_x, weight_h, bias=0, bias_h=0, h0=0, lengths=None):
    lengths = None if lengths is None else lengths.astype(int)
    sequences = sequence_positions(x.shape, lengths, attrs.get("batch_first"))
    hidden = np.zeros((*x.shape[:-1], len(weight_h)))
    h, from_x = np.zeros((len(sequences), len(weight_h))) + h0, x @ weight_x + bias
    for n, positions in enumerate(sequences):
        for at in positions[:: -1 if attrs.get("reverse") else 1]:
            h[n] = hidden[at] = gru_step(from_x[at], h[n], weight_h, bias_h, attrs)
    return {"hidden": hidden, "h_n": h}


def gru_inputs(x_shape, batch, width, dtype="float32"):
    features = x_shape[-1]
    return {
        "x": Normal(x_shape, dtype),
        "weight_x": Normal((features, 3 * width), dtype, max(features, 1) ** -0.5),
        "weight_h": Normal((width, 3 * width), dtype, max(width, 1) ** -0.5),
        "bias": Normal((3 * width,), dtype, 0.5),
        "bias_h": Normal((3 * width,), dtype, 0.5),
        "h0": Normal((batch, width), dtype, 0.5),
    }


def check(ops, inputs, attrs, outputs=None, resident=(), warm=False):
    inputs, attrs = sample(given(inputs), np.random.default_rng(0)), given(attrs)
    want = gru(attrs, **{name: x.astype("float64") for name, x in inputs.items()})
    dtype = inputs["x"].dtype.name
    dtype = attrs.get("out_dtype", dtype if dtype.endswith("16") else "float32")
    sent = {name: constant(x) if name in resident else x for name, x in inputs.items()}
    for where, got in ops.call("gru", sent, attrs, outputs, warm).items():
        assert got.keys() == set(outputs or want)
        for name, result in got.items():
            assert result.dtype == dtype
            assert_close(result, want[name], where=f"{name} of {where}")


@examples(120)
def test_gru_matches_the_recurrence(ops, data):
    draw = data.draw
    lengths = tuple(draw(st.lists(st.integers(0, 4), max_size=5)))
    features, batch = draw(sizes), len(lengths)
    layout = draw(st.sampled_from(["packed", "time_major", "batch_major"]))
    rows = {"packed": (sum(lengths),), "time_major": (4, batch), "batch_major": (batch, 4)}[layout]
    inputs = gru_inputs((*rows, features), batch, draw(sizes), draw(float_dtypes))
    inputs |= dict.fromkeys(draw(some_of(["bias", "bias_h", "h0"])))
    if layout == "packed" or draw(st.booleans()):
        inputs["lengths"] = Shuffled(lengths, draw(st.sampled_from(["int32", "int64"])))
    attrs = {
        "batch_first": layout == "batch_major",
        "gate_order": "".join(draw(st.permutations("rzn"))),
        "reverse": draw(st.booleans()),
        "linear_before_reset": draw(st.booleans()),
        "out_dtype": draw(narrow_out_dtypes),
    }
    outputs = draw(st.sampled_from([None, ["hidden"], ["h_n"]]))
    check(ops, inputs, attrs, outputs, draw(some_of(WEIGHTS)))


@both_forms
@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu", "identity"])
@pytest.mark.parametrize("place", ["gate", "candidate"])
def test_each_activation_works_in_each_place(everywhere, place, activation, linear):
    inputs = gru_inputs((5, 7), batch=3, width=19) | {"lengths": Shuffled((2, 1, 2))}
    check(everywhere, inputs, {f"{place}_activation": activation, "linear_before_reset": linear})


@both_forms
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("batch", "width"), [(1, 256), (20, 3), (17, 100), (33, 256), (190, 17)])
def test_gru_is_right_across_tiles_and_threads(everywhere, batch, width, dtype, linear):
    lengths = tuple((5 * n + 6) % 7 for n in range(batch))
    inputs = gru_inputs((sum(lengths), 37), batch, width, dtype) | {"lengths": Shuffled(lengths)}
    check(everywhere, inputs, {"reverse": True, "linear_before_reset": linear}, resident=WEIGHTS)


@both_forms
def test_a_packed_sequence_of_any_length_reuses_the_plan(everywhere, linear):
    for call, steps in enumerate([3, 300, 0]):
        inputs = gru_inputs((steps, 8), batch=1, width=32)
        check(everywhere, inputs, {"linear_before_reset": linear}, warm=call > 0)


def test_bytes_are_numbers_beside_float_weights(ops):
    check(ops, gru_inputs((3, 2, 7), 2, 21) | {"x": Uniform((3, 2, 7), "uint8", 0, 3)}, {})


LAYER = {"x": ones(6, 3), "weight_x": ones(3, 6), "weight_h": ones(2, 6)}


@pytest.mark.parametrize(
    ("inputs", "attrs", "words"),
    [
        ({"x": ones(3)}, {}, ["x", "[3]"]),
        ({"weight_x": ones(3, 8)}, {}, ["weight_x", "3D", "[3, 8]"]),
        ({"weight_x": ones(6, 3)}, {}, ["weight_x", "transposed"]),
        ({"weight_h": ones(6, 2)}, {}, ["weight_h", "[2, 6]", "transposed"]),
        ({"bias_h": ones(2)}, {}, ["bias_h", "[6]", "[2]"]),
        ({"h0": ones(2, 2)}, {}, ["h0", "[1, 2]", "[2, 2]"]),
        ({"lengths": [2, 2]}, {}, ["lengths", "4", "6 rows"]),
        ({"lengths": [1.5]}, {}, ["lengths", "integers"]),
        ({name: x.astype("int8") for name, x in LAYER.items()}, {}, ["quantised", "int8"]),
        ({}, {"gate_order": "zrh"}, ["gate_order", "'zrn' for ONNX"]),
    ],
)
def test_a_mistake_is_named(server, inputs, attrs, words):
    refusal(server, "gru", words, inputs=LAYER | inputs, attrs=attrs)

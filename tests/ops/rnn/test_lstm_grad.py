"""lstm_grad against the slopes of the reference. test_lstm_grad_torch.py searches more widely."""

import numpy as np
import pytest

from kernelserve_client import Client, KernelserveError, Program
from ops.checks import assert_close, assert_identical, widen
from ops.lstm_gradients import DIFFERENTIABLE, ragged_problem, with_gradients
from ops.reference import lstm
from ops.values import LSTM_OUTPUTS, lstm_inputs, sample

LAYOUTS = ["packed", "time", "batch"]


def assert_gives_slopes(ops, inputs, attrs):
    """Each gradient must give the loss's slope along a random direction of its input."""
    rng, step = np.random.default_rng(0), 1e-6
    arrays = sample(inputs, rng)
    arguments = {name: widen(each) for name, each in arrays.items()}
    weights = {name: arguments.pop(f"grad_{name}") for name in LSTM_OUTPUTS}

    def loss(name, change):
        results = lstm(**arguments | {name: arguments[name] + change}, **attrs)
        return sum((results[output] * weight).sum() for output, weight in weights.items())

    results = ops.call("lstm_grad", arrays, attrs | {"out_dtype": "float32"})
    for name in DIFFERENTIABLE:
        direction = rng.standard_normal(arrays[name].shape)
        slope = (loss(name, step * direction) - loss(name, -step * direction)) / (2 * step)
        for where, got in results.items():
            terms = got[f"grad_{name}"] * direction
            assert abs(terms.sum() - slope) < 1e-5 * np.linalg.norm(terms), f"{name} of {where}"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_are_the_slopes_of_the_reference(everywhere, layout, reverse, dtype):
    inputs, attrs = ragged_problem(layout, [3, 0, 5, 1], 7, 33, dtype)
    assert_gives_slopes(everywhere, inputs, attrs | {"reverse": reverse, "gate_order": "cifo"})


@pytest.mark.parametrize(
    ("lengths", "features", "units"),
    [([530, 7], 3, 5), ([n % 4 for n in range(70)], 70, 100), ([2] * 520, 2, 3)],
    ids=["two chunks", "several tiles", "a step that fills a chunk"],
)
def test_gradients_are_right_across_chunks_and_tiles(everywhere, lengths, features, units):
    assert_gives_slopes(everywhere, *ragged_problem("packed", lengths, features, units))


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu", "identity"])
@pytest.mark.parametrize("place", ["gate", "candidate", "cell"])
def test_each_activation_has_its_slope_in_each_place(everywhere, place, activation):
    inputs, _ = ragged_problem("packed", [2, 1, 2], 7, 19)
    assert_gives_slopes(everywhere, inputs, {f"{place}_activation": activation})


def test_padding_is_never_read_and_gets_zeros(server):
    inputs, _ = ragged_problem("time", [4, 1, 0], 5, 17)
    clean = sample(inputs, np.random.default_rng(0))
    padding = np.arange(4)[:, None, None] >= clean["lengths"][:, None]
    spoilt = {n: np.where(padding, np.nan, clean[n]) for n in ("x", "grad_hidden", "grad_cell")}
    wanted = server.call("lstm_grad", clean)["outputs"]
    for name, got in server.call("lstm_grad", clean | spoilt)["outputs"].items():
        assert_identical(got, wanted[name], name)
    assert ((wanted["grad_x"] == 0) == padding).all()


def test_a_nan_stays_in_its_own_sequence_and_the_weights(server):
    arrays = sample(with_gradients(lstm_inputs((3, 4, 5), 4, 17), 4), np.random.default_rng(0))
    clean = server.call("lstm_grad", arrays)["outputs"]
    arrays["x"][2, 0, 1] = np.nan
    got = server.call("lstm_grad", arrays)["outputs"]
    assert np.isnan(got["grad_x"][:, 0]).all()
    assert np.isnan(got["grad_weight_h"]).all()
    assert_identical(got["grad_x"][:, 1:], clean["grad_x"][:, 1:])
    assert_identical(got["grad_c0"][1:], clean["grad_c0"][1:])


def test_without_steps_the_final_gradients_pass_to_the_initial_states(server):
    arrays = sample(with_gradients(lstm_inputs((0, 2, 5), 2, 3), 2), np.random.default_rng(0))
    got = server.call("lstm_grad", arrays)["outputs"]
    assert_identical(got.pop("grad_h0"), arrays["grad_h_n"])
    assert_identical(got.pop("grad_c0"), arrays["grad_c_n"])
    for name, gradient in got.items():
        assert_close(gradient, np.zeros(arrays[name.removeprefix("grad_")].shape), where=name)


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"grad_hidden": None}, "missing_input", "one of the inputs grad_hidden, grad_h_n"),
        ({"grad_h_n": np.ones((3, 2), "float32")}, "shape_mismatch", "grad_h_n must be [2, 2]"),
        ({"lengths": [2, 2]}, "invalid_value", "lengths add up to 4, but x has 3 rows"),
        (
            {
                "x": np.ones((3, 4), "uint8"),
                "weight_x": np.ones((4, 8), "int8"),
                "weight_h": np.ones((2, 8), "int8"),
            },
            "dtype_mismatch",
            "a quantised LSTM has no gradient",
        ),
    ],
)
def test_a_mistake_is_named(server, change, code, words):
    inputs = with_gradients(lstm_inputs((3, 4), 2, 2), 2, ["hidden"])
    inputs = sample(inputs, np.random.default_rng(0)) | {"lengths": [2, 1]} | change
    error = server.request("POST", "/v1/ops/lstm_grad", {"inputs": inputs}).body["error"]
    assert error["code"] == code
    assert words in error["message"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_program_takes_two_losses_gradients_from_one_forward_pass(server, dtype):
    inputs, attrs = ragged_problem("batch", [3, 0, 5], 7, 33, dtype)
    arrays, attrs = sample(inputs, np.random.default_rng(0)), attrs | {"reverse": True}
    weights = {name: arrays.pop(f"grad_{name}") for name in LSTM_OUTPUTS}
    p = Program()
    symbols = {name: p.input(name) for name in arrays}
    layer, losses = p.lstm(**symbols, **attrs), ["hidden", "c_n"]
    for output in losses:
        loss = p.reduce_sum(p.multiply(layer[output], weights[output], out_dtype="float32"))
        grads = p.gradients(loss, [symbols[name] for name in DIFFERENTIABLE])
        p.output(**{f"{output}_{n}": grad for n, grad in zip(DIFFERENTIABLE, grads, strict=True)})
    with Client(server.url) as ks:
        got = ks.run(p, arrays)
    assert sum("kernelserve:lstm" in each.impl.split("+") for each in got.kernels) == 1
    for output in losses:
        given = arrays | {f"grad_{output}": weights[output]}
        for name, wanted in server.call("lstm_grad", given, attrs)["outputs"].items():
            assert_identical(got[name.replace("grad", output)], wanted, name)


def test_a_program_refuses_the_gradient_of_a_quantised_lstm(server):
    p, weight = Program(), np.ones((2, 8), "int8")
    bias = p.input("bias")
    layer = p.lstm(np.ones((3, 2), "uint8"), weight, weight, bias)
    p.output(grad=p.gradients(p.reduce_sum(layer.c_n), [bias])[0])
    refusal = pytest.raises(KernelserveError, match="a quantised lstm has no gradient")
    with Client(server.url) as ks, refusal:
        ks.run(p, {"bias": np.ones(8, "float32")})

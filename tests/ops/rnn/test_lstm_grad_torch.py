"""The LSTM's gradients against PyTorch's autograd in float64."""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from kernelserve_client import Client, Program
from ops.checks import assert_close
from ops.lstm_gradients import DIFFERENTIABLE, ragged_problem, with_gradients
from ops.reference import sequence_positions
from ops.strategies import (
    examples,
    float_dtypes,
    lstm_problems,
    mostly,
    narrow_out_dtypes,
    outputs_among,
    some_of,
)
from ops.values import LSTM_OUTPUTS


def forward(x, weight_x, weight_h, bias, peepholes, h0, c0, sequences, reverse, gate_order):
    """Yields each output's name, an index into it, and its value there."""
    peep_i, peep_f, peep_o = peepholes.reshape(3, len(weight_h))
    for n, positions in enumerate(sequences):
        h, c = h0[n], c0[n]
        for at in positions[:: -1 if reverse else 1]:
            sums = (x[at] @ weight_x + h @ weight_h + bias).reshape(4, len(weight_h))
            z = dict(zip(gate_order, sums, strict=True))
            c = (z["f"] + peep_f * c).sigmoid() * c + (z["i"] + peep_i * c).sigmoid() * z[
                "c"
            ].tanh()
            h = (z["o"] + peep_o * c).sigmoid() * c.tanh()
            yield from (("hidden", at, h), ("cell", at, c))
        yield from (("h_n", n, h), ("c_n", n, c))


def backward(lengths=None, batch_first=False, reverse=False, gate_order="ifco", **arrays):
    lengths = None if lengths is None else lengths.astype(int)
    sequences = sequence_positions(arrays["x"].shape, lengths, batch_first)
    units = len(arrays["weight_h"])
    state = np.zeros((len(sequences), units))
    absent = {
        "bias": np.zeros(4 * units),
        "peepholes": np.zeros(3 * units),
        "h0": state,
        "c0": state,
    }
    leaves = {n: torch.tensor((absent | arrays)[n], requires_grad=True) for n in DIFFERENTIABLE}
    loss = sum(0 * leaf.sum() for leaf in leaves.values())
    for name, at, value in forward(*leaves.values(), sequences, reverse, gate_order):
        if f"grad_{name}" in arrays:
            loss = loss + value @ torch.tensor(arrays[f"grad_{name}"][at])
    loss.backward()
    return {f"grad_{name}": leaf.grad.numpy() for name, leaf in leaves.items() if name in arrays}


def check(ops, inputs, attrs, outputs=None, **options):
    """A weight's gradient is a sum over all the steps."""
    steps = np.prod(inputs["x"].shape[:-1])
    ops.check("lstm_grad", inputs, attrs, outputs, reference=backward, terms=steps, **options)


@examples(80)
def test_any_gradients_come_from_those_of_any_outputs(ops, data):
    dtype = data.draw(float_dtypes)
    inputs, attrs = data.draw(lstm_problems(dtype, data.draw(mostly(dtype, float_dtypes))))
    shape, lengths = inputs["x"].shape, inputs.get("lengths")
    sequences = sequence_positions(shape, lengths and lengths.items, attrs["batch_first"])
    given = data.draw(st.lists(st.sampled_from(LSTM_OUTPUTS), min_size=1, unique=True))
    outputs = data.draw(outputs_among([f"grad_{n}" for n in DIFFERENTIABLE if n in inputs]))
    attrs["out_dtype"] = data.draw(narrow_out_dtypes)
    resident = data.draw(some_of(["weight_x", "weight_h"]))
    check(ops, with_gradients(inputs, len(sequences), given), attrs, outputs, resident=resident)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("sequences", "features", "units"), [(190, 37, 17), (5, 270, 260)])
def test_gradients_are_right_across_tiles_and_threads(
    everywhere, sequences, features, units, dtype
):
    lengths = [(5 * n + 6) % 7 for n in range(sequences)]
    inputs, attrs = ragged_problem("batch", lengths, features, units, dtype)
    check(everywhere, inputs, attrs | {"reverse": True}, resident=["weight_h"], calls=1)


def test_a_program_differentiates_a_bidirectional_stack_as_pytorch_does(server):
    torch.manual_seed(0)
    module = torch.nn.LSTM(5, 19, num_layers=2, bidirectional=True).double()
    sequences = [torch.randn(length, 5).double() for length in (4, 1, 9, 4)]
    hidden, (_, c_n) = module(pack_sequence(sequences, enforce_sorted=False))
    (hidden.data.square().sum() + c_n.sum()).backward()

    p, parameters = Program(), dict(module.named_parameters())
    w, x, loss = {name: p.input(name) for name in parameters}, p.input("x"), 0
    for layer in "_l0", "_l1":
        halves = []
        for end in layer, f"{layer}_reverse":
            weights = p.transpose(w[f"weight_ih{end}"]), p.transpose(w[f"weight_hh{end}"])
            bias = w[f"bias_ih{end}"] + w[f"bias_hh{end}"]
            half = p.lstm(x, *weights, bias, lengths=[4, 1, 9, 4], reverse=end != layer)
            halves.append(half.hidden)
            loss += p.reduce_sum(half.c_n)
        x = p.concat(halves, axis=1)
    grads = p.gradients(loss + p.reduce_sum(x * x), w.values())
    p.output(**{f"grad_{name}": grad for name, grad in zip(w, grads, strict=True)})
    inputs = parameters | {"x": torch.cat(sequences)}
    with Client(server.url) as ks:
        got = ks.run(p, {name: each.detach().float() for name, each in inputs.items()})
    for name, parameter in parameters.items():
        assert_close(got[f"grad_{name}"], parameter.grad.numpy(), where=name)

"""Weights converted from PyTorch must give what it gives."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.utils import parametrize, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import kernelserve_client as sdk

LENGTHS = [3, 5, 1]


@pytest.mark.parametrize(("bias", "batch_first"), [(True, False), (False, True)])
def test_torch_layers_and_directions(ks, random, bias, batch_first):
    torch.manual_seed(0)
    module = torch.nn.LSTM(4, 6, 2, bias, batch_first, bidirectional=True)
    x = torch.tensor(random(3, 5, 4) if batch_first else random(5, 3, 4))
    packed, (_, c_n) = module(pack_padded_sequence(x, LENGTHS, batch_first, enforce_sorted=False))
    cells = []
    for layer in range(2):
        sides = [sdk.lstm_from_torch(module, layer, reverse=reverse) for reverse in (False, True)]
        results = [ks.lstm(x, lengths=LENGTHS, **weights) for weights in sides]
        x = np.concatenate([result.hidden for result in results], axis=-1)
        cells += [result.c_n for result in results]
    assert_allclose(x, pad_packed_sequence(packed, batch_first)[0].detach(), atol=1e-5)
    assert_allclose(cells, c_n.detach(), atol=1e-5)


def test_a_state_dict_gives_the_same_weights_as_its_module():
    module = torch.nn.LSTM(4, 6)
    state = torch.nn.ModuleDict({"rnn": module}).state_dict()
    assert repr(sdk.lstm_from_torch(state, prefix="rnn.")) == repr(sdk.lstm_from_torch(module))


def test_a_projection_is_refused():
    with pytest.raises(ValueError, match="proj_size"):
        sdk.lstm_from_torch(torch.nn.LSTM(4, 6, proj_size=2))


@pytest.mark.parametrize("names", [["bias_ih_l0"], ["bias_ih_l0", "bias_hh_l0"], ["weight_hh_l0"]])
def test_pruning_and_parametrizations_are_applied(ks, random, names):
    torch.manual_seed(0)
    pruned, squashed, x = torch.nn.LSTM(4, 6), torch.nn.LSTM(4, 6), torch.tensor(random(5, 3, 4))
    for name in names:
        prune.l1_unstructured(pruned, name, amount=0.5)
        parametrize.register_parametrization(squashed, name, torch.nn.Sigmoid())
    model = torch.nn.ModuleDict({"pruned": pruned, "squashed": squashed})
    for source, name in (model, "pruned"), (model.state_dict(), "pruned"), (model, "squashed"):
        hidden = ks.lstm(x, **sdk.lstm_from_torch(source, prefix=f"{name}.")).hidden
        assert_allclose(hidden, model[name](x)[0].detach(), atol=1e-5)
    with pytest.raises(ValueError, match=f"squashed.{names[0]} is stored as"):
        sdk.lstm_from_torch(model.state_dict(), prefix="squashed.")

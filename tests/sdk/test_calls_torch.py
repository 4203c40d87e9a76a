"""PyTorch's tensors and dtypes as operands and attributes."""

import gc

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
FORMS = {
    "list of tensors": (list(torch.tensor(GRID, requires_grad=True)), "float32"),
    "transposed": (torch.tensor(GRID.T.copy()).T, "float32"),
    "parameter": (torch.nn.Parameter(torch.tensor(GRID)), "float32"),
    "bfloat16": (torch.tensor(GRID.T.copy(), requires_grad=True).bfloat16().T, "bfloat16"),
}


@pytest.mark.parametrize("form", FORMS)
def test_takes_any_tensor(ks, form):
    value, dtype = FORMS[form]
    for operand in (value, ks.put(value)):
        out = ks.transpose(operand).out
        assert out.dtype.name == dtype
        assert_array_equal(out.astype(np.float32), GRID.T)


def test_attributes_may_be_tensors_and_dtypes(ks):
    out = ks.dequantize(GRID, x_scale=torch.arange(4.0), out_dtype=torch.bfloat16).out
    assert out.dtype.name == "bfloat16"
    assert_array_equal(out.astype(np.float32), GRID * np.arange(4))


def test_a_tensor_keeps_its_results_memory_from_being_reused(ks, random):
    x = random(512, 512)
    view = torch.from_numpy(ks.add(x, 1).out)[1]
    gc.collect(0)
    ks.add(x, 2)
    assert_array_equal(view, x[1] + 1)

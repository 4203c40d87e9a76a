"""PyTorch without autograd, writing into a preallocated output wherever it can."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.peers import Job
from benchmarks.timing import stopwatch
from benchmarks.worker import Variants

Calls = dict[str, Callable[[], torch.Tensor]]

ELEMENTWISE = {"add": torch.add, "subtract": torch.sub, "multiply": torch.mul}


def variants(job: Job) -> Variants:
    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    torch.set_flush_denormal(True)
    # A copy gets PyTorch's own 64-byte alignment.
    tensors = {name: torch.tensor(array) for name, array in job.arrays.items()}
    calls = _calls(job.case.op, tensors, job.case.attrs)
    return {name: partial(stopwatch, call) for name, call in calls.items()}


def _calls(op: str, tensors: dict[str, torch.Tensor], attrs: dict[str, float]) -> Calls:
    if op == "matmul":
        return _products(**tensors)
    if op == "lstm":
        return {} if "peepholes" in tensors else _lstm(**tensors)
    x = tensors["x"]
    if op == "layer_norm":
        affine = tensors["scale"], tensors["bias"]
        return {"eager": partial(torch.nn.functional.layer_norm, x, x.shape[-1:], *affine)}
    y = tensors["y"]
    out = torch.empty(torch.broadcast_shapes(x.shape, y.shape))
    if op == "axpy":
        return {"eager": partial(torch.add, y, x, alpha=attrs["alpha"], out=out)}
    return {"eager": partial(ELEMENTWISE[op], x, y, out=out)}


def _products(x: torch.Tensor, y: torch.Tensor) -> Calls:
    """Eager products, and those on packed weights that torch.compile picks for a frozen model."""
    rows, weight = len(x), y.T.contiguous()
    out = torch.empty(rows, len(weight))
    onednn, mkl = torch.ops.mkldnn, torch.ops.mkl
    for_onednn = onednn._reorder_linear_weight(weight, rows)
    for_mkl = mkl._mkl_reorder_linear_weight(weight, rows)
    return {
        "eager": partial(torch.mm, x, y, out=out),
        "transposed": partial(torch.mm, x, weight.T, out=out),
        "oneDNN packed": partial(onednn._linear_pointwise, x, for_onednn, None, "none", [], ""),
        "MKL packed": partial(mkl._mkl_linear, x, for_mkl, weight, None, rows),
    }


def _lstm(
    x: torch.Tensor, weight_x: torch.Tensor, weight_h: torch.Tensor, bias: torch.Tensor
) -> Calls:
    layer = torch.nn.LSTM(len(weight_x), len(weight_h)).eval()
    layer.load_state_dict(
        {
            "weight_ih_l0": weight_x.T,
            "weight_hh_l0": weight_h.T,
            "bias_ih_l0": bias,
            "bias_hh_l0": torch.zeros_like(bias),
        }
    )
    return {"eager": lambda: layer(x)[0]}

"""A training step in eager PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from benchmarks import workloads
from benchmarks.timing import Timed, stopwatch
from benchmarks.worker import Variants
from benchmarks.workloads import HEADS, LEARNING_RATE, Workload

Tensors = dict[str, torch.Tensor]
Job = tuple[Workload, int]  # with the number of threads


def language_model(
    weights: Tensors, ids: torch.Tensor, labels: torch.Tensor, sparse: bool = False
) -> torch.Tensor:
    x = functional.embedding(ids, weights["table"], sparse=sparse)
    state = torch.zeros(1, *x.shape[1:])
    layer = [weights[name] for name in ("weight_x", "weight_h", "bias")]
    layer.append(torch.zeros_like(weights["bias"]))
    # This is what torch.nn.LSTM calls, for one layer with biases, in training.
    hidden, *_ = torch.lstm(x, (state, state), layer, True, 1, 0.0, True, False, False)
    logits = functional.linear(hidden, weights["head"], weights["head_bias"])
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def transformer_block(weights: Tensors, x: torch.Tensor) -> torch.Tensor:
    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, weights[name], weights[f"{name}_bias"])

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], weights[name], weights[f"{name}_bias"])

    normal = norm(x, "first_norm")
    heads = (
        linear(normal, name).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        for name in ("query", "key", "value")
    )
    attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
    x = x + linear(attended.transpose(1, 2).flatten(2), "out")
    x = x + linear(functional.gelu(linear(norm(x, "second_norm"), "up")), "down")
    return (x * x).mean()


LOSSES: dict[object, Callable[..., torch.Tensor]] = {
    workloads.language_model: language_model,
    workloads.transformer_block: transformer_block,
}


def variants(job: Job) -> Variants:
    def timed(**options: bool) -> Timed:
        return stopwatch(_step(job, **options))

    sparse = {"sparse table": partial(timed, sparse=True)} if "table" in job[0].arrays()[0] else {}
    return {"dense": timed, **sparse}


def losses(job: Job, steps: int) -> list[float]:
    step = _step(job)
    return [step() for _ in range(steps)]


def _step(job: Job, sparse: bool = False) -> Callable[[], float]:
    workload, threads = job
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    arrays, batch = workload.arrays()
    weights = {}
    for name in list(arrays):
        weight = torch.tensor(arrays.pop(name))
        weights[name] = (weight if name == "table" else weight.t().contiguous()).requires_grad_()
    inputs = {name: torch.tensor(array) for name, array in batch.items()}
    dense = [weight for name, weight in weights.items() if not (sparse and name == "table")]
    optimisers = [torch.optim.Adam(dense, LEARNING_RATE, fused=True)]
    network = partial(LOSSES[workload.network], weights, **inputs)
    if sparse:
        optimisers.append(torch.optim.SparseAdam([weights["table"]], LEARNING_RATE))
        network = partial(network, sparse=True)

    def step() -> float:
        loss = network()
        loss.backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        return loss.item()

    return step

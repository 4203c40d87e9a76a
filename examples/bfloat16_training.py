"""Trains a small MLP in bfloat16, one request a step, beside PyTorch from the same start.

    python examples/bfloat16_training.py

The weights never leave the server. They are float32 variables that each step reads through
`cast`, so that updates too small for bfloat16 still add up.
"""

import uuid
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from common import check, command_line, connect

from kernelserve_client import Client, Program, Variable

SIZES = (32, 128, 64, 10)  # features, two hidden layers, classes
STEPS, BATCH, LEARNING_RATE = 200, 128, 0.05
TOLERANCE = 0.02

Batch = tuple[torch.Tensor, torch.Tensor]


def training_step(parameters: list[Variable]) -> Program:
    """Forward, backward and update. `parameters` holds each layer's weight, then its bias."""
    p = Program()
    x = p.input("x", "bfloat16", ["batch", SIZES[0]])
    labels = p.input("labels", "int64", ["batch"])
    learning_rate = p.input("learning_rate", "float32", [])

    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        x = x @ p.cast(weight, dtype="bfloat16") + p.cast(bias, dtype="bfloat16")
        x = x if bias is parameters[-1] else p.relu(x)
    loss = p.reduce_mean(p.softmax_cross_entropy(x, labels, out_dtype="float32"))
    p.output(loss=loss)

    for parameter, grad in zip(parameters, p.gradients(loss, parameters), strict=True):
        p.sgd(parameter, grad, learning_rate=learning_rate, in_place=True)
    return p


def train_on_server(ks: Client, start: list[torch.Tensor], batches: list[Batch]) -> list[float]:
    run = uuid.uuid4().hex[:8]
    parameters = [ks.variable(f"mlp-{run}.{index}", value) for index, value in enumerate(start)]
    step = training_step(parameters)
    losses = []
    for x, labels in batches:
        result = ks.run(step, {"x": x, "labels": labels, "learning_rate": LEARNING_RATE})
        losses.append(float(result.loss))
    for parameter in parameters:
        parameter.delete()
    return losses


def train_in_pytorch(start: list[torch.Tensor], batches: list[Batch]) -> list[float]:
    parameters = [value.clone().requires_grad_() for value in start]
    optimiser = torch.optim.SGD(parameters, lr=LEARNING_RATE)
    losses = []
    for x, labels in batches:
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            x = x @ weight.bfloat16() + bias.bfloat16()
            x = x if bias is parameters[-1] else x.relu()
        loss = torch.nn.functional.cross_entropy(x.float(), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def initial_parameters() -> Iterator[torch.Tensor]:
    for inputs, outputs in pairwise(SIZES):
        yield torch.randn(inputs, outputs) * inputs**-0.5
        yield torch.zeros(outputs)


def noisy_clusters() -> Iterator[Batch]:
    """Points around one centre for each class. The classes overlap."""
    centres = torch.randn(SIZES[-1], SIZES[0]) * 0.5
    for _ in range(STEPS):
        labels = torch.randint(len(centres), [BATCH])
        yield (centres[labels] + torch.randn(BATCH, SIZES[0])).bfloat16(), labels


def main() -> None:
    arguments = command_line(__doc__).parse_args()
    torch.manual_seed(0)
    start, batches = list(initial_parameters()), list(noisy_clusters())
    with connect(arguments.url) as ks:
        ours = np.array(train_on_server(ks, start, batches))
    theirs = np.array(train_in_pytorch(start, batches))

    print("step  kernelserve  PyTorch")
    for step in (*range(0, STEPS, 25), STEPS - 1):
        print(f"{step:4}  {ours[step]:11.4f}  {theirs[step]:7.4f}")
    gap = np.abs(ours / theirs - 1).max()
    check(f"every step's loss is within {TOLERANCE:.0%} of PyTorch's ({gap:.2%})", gap < TOLERANCE)
    check("the loss more than halved", ours[-1] < ours[0] / 2)


if __name__ == "__main__":
    main()

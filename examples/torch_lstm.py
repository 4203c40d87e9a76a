"""Runs LSTMs from PyTorch: a stack on a ragged batch, and a stream fed in chunks.

python examples/torch_lstm.py
"""

import numpy as np
import torch
from common import check, command_line, connect
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from kernelserve_client import Client, Program, lstm_from_torch

FEATURES, WIDTH = 40, 64
TOLERANCE = 1e-4


def bidirectional_program(module: torch.nn.LSTM) -> Program:
    """Every layer and direction in one request. Sequences lie end to end, with no padding."""
    p = Program()
    x = p.input("x", "float32", ["steps", module.input_size])
    lengths = p.input("lengths", "int64", ["batch"])
    passes = []
    for layer in range(module.num_layers):
        both = [
            p.lstm(x, lengths=lengths, **lstm_from_torch(module, layer, reverse=reverse))
            for reverse in (False, True)
        ]
        x = p.concat([each.hidden for each in both], axis=1)
        passes += both

    stacked = [len(passes), "batch", module.hidden_size]
    p.output(
        hidden=x,
        h_n=p.reshape(p.concat([each.h_n for each in passes]), shape=stacked),
        c_n=p.reshape(p.concat([each.c_n for each in passes]), shape=stacked),
    )
    return p


def ragged_batch(ks: Client) -> None:
    module = torch.nn.LSTM(FEATURES, WIDTH, num_layers=2, bidirectional=True)
    lengths = [17, 3, 50, 1, 29, 50, 8]
    sequences = [torch.randn(length, FEATURES) for length in lengths]

    inputs = {"x": torch.cat(sequences), "lengths": np.array(lengths)}
    result = ks.run(bidirectional_program(module), inputs)

    hidden, (h_n, c_n) = module(pack_sequence(sequences, enforce_sorted=False))
    print(f"Two layers, two directions, lengths {lengths}:")
    compare("hidden matches PyTorch", result.hidden, torch.cat(unpack_sequence(hidden)))
    compare("h_n matches PyTorch", result.h_n, h_n)
    compare("c_n matches PyTorch", result.c_n, c_n)


def stream(ks: Client) -> None:
    module = torch.nn.LSTM(FEATURES, WIDTH)
    weights = lstm_from_torch(module)
    signal = torch.randn(100, 4, FEATURES)  # [time, batch, features]

    pieces, h, c = [], None, None
    for chunk in signal.split(16):
        result = ks.lstm(chunk, h0=h, c0=c, **weights)
        h, c = result.h_n, result.c_n
        pieces.append(result.hidden)
    chunked = np.concatenate(pieces)

    whole = ks.lstm(signal, **weights)
    print(f"\nOne direction, {len(signal)} steps in {len(pieces)} chunks:")
    compare("hidden matches the unchunked call", chunked, whole.hidden)
    compare("c_n matches the unchunked call", c, whole.c_n)
    compare("hidden matches PyTorch", chunked, module(signal)[0])


def compare(claim: str, actual: np.ndarray, expected: np.ndarray | torch.Tensor) -> None:
    error = np.abs(actual - torch.as_tensor(expected).numpy()).max()
    holds = actual.shape == expected.shape and error < TOLERANCE
    check(f"{claim} within {TOLERANCE} ({error:.1e})", holds)


def main() -> None:
    arguments = command_line(__doc__).parse_args()
    torch.manual_seed(0)
    with connect(arguments.url) as ks, torch.no_grad():
        ragged_batch(ks)
        stream(ks)


if __name__ == "__main__":
    main()

"""The tagger example learns as the same network does in PyTorch."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def losses_in_pytorch(weights, batches, learning_rate):
    import torch  # only these tests' extra has it
    from torch.nn.utils.rnn import pack_sequence, unpack_sequence

    w = {name: torch.tensor(value) for name, value in weights.items()}
    table, head = w["table"].requires_grad_(), w["head"].requires_grad_()
    lstm = torch.nn.LSTM(table.shape[1], len(head))
    lstm.weight_ih_l0.data, lstm.weight_hh_l0.data = w["weight_x"].T, w["weight_h"].T
    lstm.bias_ih_l0.data = w["bias"]
    lstm.bias_hh_l0.requires_grad_(False).zero_()
    adam = torch.optim.Adam([table, head, *lstm.parameters()], learning_rate)
    for batch in batches:
        sentences = table[batch["words"]].split(batch["lengths"].tolist())
        hidden, _ = lstm(pack_sequence(sentences, enforce_sorted=False))
        logits = torch.cat(unpack_sequence(hidden)) @ head
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch["tags"]))
        adam.zero_grad()
        loss.backward()
        adam.step()
        yield loss.item()


def test_the_loss_follows_pytorchs_for_fifty_steps(ks, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    tagger = SimpleNamespace(**runpy.run_path(EXAMPLES / "lstm_tagger.py"))
    rng = np.random.default_rng(0)
    weights = tagger.first_weights(rng)
    batches = [tagger.sentences(rng, tagger.BATCH) for _ in range(50)]

    step = tagger.training_step({n: ks.variable(f"tagger.{n}", x) for n, x in weights.items()})
    losses = [ks.run(step, batch).loss for batch in batches]
    wanted = list(losses_in_pytorch(weights, batches, tagger.LEARNING_RATE))
    np.testing.assert_allclose(losses, wanted, rtol=1e-3)

"""The sampler, against transformers' order: the temperature, then top-k, then top-p."""

import numpy as np
import pytest

from kernelserve.errors import ServiceError
from ops import graphs

LOGITS = np.random.default_rng(0).normal(0, 3, 500).astype(np.float32)
NUMBERS = np.linspace(0, 1, 40, endpoint=False) + 1 / 79


def sample(logits, temperature=0, top_k=0, top_p=1, number=0, listed=(), are_allowed=False):
    sampling = np.float64([temperature, top_k, top_p, number, are_allowed])
    inputs = {"logits": np.float32(logits), "sampling": sampling, "listed": np.int64(listed)}
    return int(graphs.run("sample", inputs)[0]["out"])


def probabilities(temperature, top_k, top_p):
    order = np.argsort(-LOGITS)[: top_k or None]
    weights = np.exp((LOGITS[order] - LOGITS.max()).astype(float) / temperature)
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    return np.bincount(order, weights, len(LOGITS)) / weights.sum()


@pytest.mark.parametrize(
    "settings", [(1, 0, 1), (0.5, 5, 1), (2, 0, 0.9), (3, 50, 0.5), (1, 499, 1), (1, 0, 1e-9)]
)
def test_each_token_has_its_share_of_the_numbers(settings):
    want = np.searchsorted(np.cumsum(probabilities(*settings)), NUMBERS, side="right")
    assert [sample(LOGITS, *settings, number) for number in NUMBERS] == want.tolist()


def test_the_greedy_choice_is_the_first_of_the_largest():
    assert sample([1, 7, -np.inf, 7]) == 1
    assert sample([1, 7, 3], temperature=1e-300, number=0.999) == 1


@pytest.mark.parametrize("number", [0, 1 - 2**-53])
def test_a_token_that_is_ruled_out_is_never_drawn(number):
    assert sample([9, 1, 9], 1, number=number, listed=[0, 2, 99]) == 1
    assert sample([9, 1, 9], 1, number=number, listed=[1], are_allowed=True) == 1


@pytest.mark.parametrize("logits", [[1, np.nan], [1, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_not_finite_are_an_error(logits):
    with pytest.raises(ServiceError, match="logits are not finite"):
        sample(logits)

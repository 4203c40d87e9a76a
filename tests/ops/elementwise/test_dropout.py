"""Seeded dropout, and the labels that a loss ignores."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kernelserve_client import KernelserveError, Program

ONES = np.ones(200_003, np.float32)


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 0.9, 1])
def test_it_drops_a_share_and_scales_the_rest(ks, p):
    x = np.random.default_rng(0).uniform(1, 2, ONES.shape).astype(np.float32)
    out = ks.dropout(x, p=p, seed=1).out
    assert abs(np.mean(out == 0) - p) <= 4 * np.sqrt(p * (1 - p) / x.size)
    assert_allclose(out[out != 0] * (1 - p), x[out != 0], rtol=1e-6)


def test_neighbouring_seeds_and_elements_are_independent(ks):
    masks = [ks.dropout(ONES, seed=seed).out for seed in (0, 1, -1, 2**40, 2**40 + 1)]
    masks += [np.roll(masks[0], shift) for shift in (1, 2, 1024)]
    assert abs(np.corrcoef(masks) - np.eye(len(masks))).max() < 4.5 / np.sqrt(ONES.size)


def test_a_seed_gives_one_mask_on_any_cpu_with_any_threads(everywhere, ks):
    mask = ks.dropout(ONES, seed=3).out
    everywhere.gives("dropout", {"x": ONES}, {"seed": 3}, out=mask)
    for size in 0, 1, 31, 32, 33:
        narrow = ks.dropout(ONES[:size].astype("bfloat16"), seed=3).out
        assert_array_equal(narrow, mask[:size].astype("bfloat16"), strict=True)


def test_the_gradient_has_the_same_mask_and_a_new_seed_needs_no_plan(ks):
    p = Program()
    x = p.input("x", "float32", [7, 33])
    out = p.dropout(x, p=p.input("p"), seed=p.input("seed"))
    p.output(out=out, grad=p.gradients(p.reduce_sum(out), [x])[0])
    ones = np.ones((7, 33), np.float32)
    for seed, chance in (5, 0.25), (2**40, 0.5), (2**40 + 1, 0.0):
        result = ks.run(p, {"x": ones, "seed": seed, "p": chance})
        assert_array_equal(result.out, ks.dropout(ones, p=chance, seed=seed).out)
        assert_array_equal(result.grad, result.out)
    assert result.kernels[0].cache == "hit"


def test_a_float_seed_must_not_have_lost_digits(ks):
    p = Program()
    p.output(out=p.dropout(ONES[:99], seed=p.input("seed") + 1))
    assert_array_equal(ks.run(p, {"seed": 6}).out, ks.dropout(ONES[:99], seed=7).out)
    with pytest.raises(KernelserveError, match=r"seed must be int64, or a float that is whole and"):
        ks.run(p, {"seed": 2**30})


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"p": 1.5, "seed": 0}, r"p must lie in \[0, 1\], but is 1.5"),
        ({"p": -0.1, "seed": 0}, r"p must lie in \[0, 1\]"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({}, "seed is required"),
    ],
)
def test_a_mistake_is_refused(ks, attrs, message):
    with pytest.raises(KernelserveError, match=message):
        ks.dropout(ONES[:3], **attrs)


@pytest.mark.parametrize("ignored", [-100, 0])
def test_an_ignored_example_costs_nothing_whatever_its_logits(ks, ignored):
    logits = np.random.default_rng(0).standard_normal((2, 3, 33), np.float32)
    labels = np.array([[1, ignored, 32], [ignored, 5, 6]])
    counts, others = labels != ignored, np.maximum(labels, 0)
    loss = ks.softmax_cross_entropy(logits, others).out * counts
    grad = ks.softmax_cross_entropy_grad(logits, others, 2.0 * counts).grad_logits
    logits[0, 1] = np.nan
    assert_array_equal(ks.softmax_cross_entropy(logits, labels, ignore_index=ignored).out, loss)
    twos = np.full((2, 3), 2, np.float32)
    found = ks.softmax_cross_entropy_grad(logits, labels, twos, ignore_index=ignored)
    assert_array_equal(found.grad_logits, grad)


def test_ignore_index_excuses_no_other_label_and_takes_no_probabilities(ks):
    with pytest.raises(KernelserveError, match=r"labels must lie in \[0, 2\), but element 1 is -1"):
        ks.softmax_cross_entropy([[1, 2], [3, 4]], [-100, -1], ignore_index=-100)
    with pytest.raises(KernelserveError, match="ignore_index needs class ids"):
        ks.softmax_cross_entropy([[1, 2]], [[0.5, 0.5]], ignore_index=0)

"""The random operators: their distributions, and when they repeat themselves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kernelserve.errors import ServiceError
from kernelserve_client import Program
from onnx_models import load, parse, run

HALF = np.full((2, 64), 0.5, "float32")
# Each has braces for more attributes.
NODES = [
    "RandomUniform<shape=[2, 64]{}>()",
    "RandomNormal<shape=[2, 64]{}>()",
    "RandomUniformLike<low=-1.0{}>(x)",
    "RandomNormalLike<mean=1.0{}>(x)",
    "Bernoulli<dtype=1{}>(x)",
    "Multinomial<sample_size=64{}>(x)",
]


def twice(node, x="x"):
    """Two equal nodes, which read the input `x` or the weight `w`."""
    node = node.replace("(x)", f"({x})")
    body = f"a = {node} b = {node} y = Cast<to=1>(a) z = Cast<to=1>(b) same = Identity(x)"
    return parse(f"(float[2, 64] x) => (float[] y, float[] z, float[] same) {{{body}}}", 22, w=HALF)


def drawn(node, x=HALF):
    kind = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    model = parse(f"({kind}[n, m] x) => (y) {{ y = {node} }}", 22)
    return run(load(model), {"x": x})["y"]


@pytest.mark.parametrize("x", ["x", "w"])
@pytest.mark.parametrize("node", NODES)
def test_no_two_nodes_and_no_two_calls_draw_the_same(ks, node, x):
    model = ks.load(twice(node.format(""), x).SerializeToString())
    calls = [ks.run_model(model, {"x": HALF}) for _ in range(3)]
    assert len({call[name].tobytes() for call in calls for name in "yz"}) == 6


@pytest.mark.parametrize("node", NODES)
def test_a_program_does_not_fold_what_it_draws_from_a_resident_tensor(ks, node):
    p, model = Program(), ks.load(twice(node.format("")).SerializeToString())
    first, second = (p.run_model(model, {"x": ks.put(HALF)}) for _ in range(2))
    zero = p.input("zero", "float32", ())
    p.output(y=p.add(first.y, zero), z=p.add(second.y, zero))
    calls = [ks.run(p, {"zero": np.float32(0)}) for _ in range(3)]
    assert len({call[name].tobytes() for call in calls for name in "yz"}) == 6


@pytest.mark.parametrize("node", NODES)
def test_a_seed_gives_the_same_numbers_on_each_call_and_in_another_process(ks, node):
    model = twice(node.format(", seed=0.5"))
    here = run(load(model), {"x": HALF})["y"]
    for _ in range(2):
        assert_array_equal(ks.run_model(ks.load(model.SerializeToString()), {"x": HALF}).y, here)
    assert not np.array_equal(drawn(node.format(", seed=0.25")), here)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_uniform_numbers_fill_their_range_without_its_top(dtype):
    y = drawn("RandomUniformLike<low=-1.0, high=3.0, seed=1.0>(x)", np.zeros((400, 500), dtype))
    assert (y.dtype, y.shape) == (dtype, (400, 500)) and y.min() >= -1 and y.max() < 3
    assert_allclose(np.histogram(y, 8, (-1, 3))[0] / y.size, 1 / 8, atol=0.003)
    assert dtype != "float64" or (y != y.astype("float32")).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_normal_numbers_have_normal_quantiles_and_independent_neighbours(dtype):
    y = drawn("RandomNormalLike<mean=2.0, scale=3.0, seed=1.0>(x)", np.zeros((400, 500), dtype))
    assert y.dtype == dtype
    z = (y.astype("float64").ravel() - 2) / 3
    below = [(z < bound).mean() for bound in (-2, -1, 0, 1, 3)]
    assert_allclose(below, [0.02275, 0.15866, 0.5, 0.84134, 0.99865], atol=0.003)
    assert abs(np.corrcoef(z[1:], z[:-1])[0, 1]) < 0.01


def test_bernoulli_gives_ones_by_each_element_s_chance():
    chances = np.float32([0, 0.2, 1])
    y = drawn("Bernoulli<dtype=9, seed=1.0>(x)", np.tile(chances, (50_000, 1)))
    assert y.dtype == bool
    assert_allclose(y.mean(0), chances, rtol=0.03)
    assert y[:, 2].all()


def test_multinomial_draws_by_the_softmax_of_each_row():
    logits = np.float32([[-np.inf, 1000, 1001, -np.inf], [0, 0, -1, 1]])
    y = drawn("Multinomial<sample_size=50000, seed=1.0>(x)", logits)
    assert (y.dtype, y.shape) == ("int32", (2, 50_000))
    for row, samples in zip(logits, y, strict=True):
        weights = np.exp(row - row.max())
        assert_allclose(np.bincount(samples, minlength=4) / 50_000, weights / weights.sum(), 0.05)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("RandomNormal<shape=[-1]>()", "no negative size"),
        ("RandomNormalLike<dtype=7>(x)", "only floats"),
        ("RandomUniform<shape=[1000000, 1000000]>()", "max_request_bytes"),
        ("Multinomial<dtype=1>(x)", "int32 or int64"),
    ],
)
def test_a_mistake_is_refused(node, message):
    with pytest.raises(ServiceError, match=message):
        drawn(node)

"""A walk of the rules ends, and soon, whatever the rules are."""

import numpy as np
import pytest

from kernelserve.passes.rewriter import rewrite, rule
from onnx_models import parse, reference
from rewriting import B, Builder, operators, run

WEIGHTS = {"kernel": np.full((1, 1, 3, 3), 0.1, "f"), "dense": np.eye(4, dtype="f")[::-1]}
DENOISED = "noise = Conv<pads=[1, 1, 1, 1]>(x, kernel)  y = Sub(x, noise)"
TIME_MAJOR = """steps = Transpose<perm=[1, 0, 2]>(x)  mixed = MatMul(steps, dense)
    back = Transpose<perm=[1, 0, 2]>(mixed)  y = Add(x, back)"""


@pytest.mark.parametrize(
    ("inputs", "body", "shapes"),
    [
        ("float[n, 1, h, w] x", DENOISED, {"x": (2, 1, 4, 5)}),
        ("float[] x", DENOISED, {"x": (2, 1, 4, 5)}),
        ("float[1, 5, 4] x", TIME_MAJOR, {"x": (1, 5, 4)}),
        (
            "float[1, 3] x, float[3, 1] z",
            "row = Transpose(z)  y = Concat<axis=0>(x, row)",
            {"x": (1, 3), "z": (3, 1)},
        ),
    ],
)
def test_a_transpose_that_is_free_on_either_operand_moves_once(ks, inputs, body, shapes):
    model = parse(f"({inputs}) => (float[] y) {{ {body} }}", **WEIGHTS)
    feeds = {name: Builder().random(shape, "float32") for name, shape in shapes.items()}
    result = ks.run_model(ks.load(model.SerializeToString()), feeds)
    np.testing.assert_allclose(result.y, reference(model, feeds)["y"], atol=1e-6)


def test_a_residual_of_one_channel_is_fused():
    g = Builder()
    x = g.input(B, 1, 5, 6)
    assert g.check(g.add(x, g.conv(x, g.weight(1, 1, 3, 3), padding=(1,)))) == {"conv": 1}


@rule("add")
def swapped(g, node):
    return g.amend(node, x=node["y"], y=node["x"])


@rule("add")
def as_difference(g, node):
    return g.add("subtract", x=node["x"], y=g.add("multiply", x=node["y"], y=g.scalar(-1)))


@rule("subtract")
def as_sum(g, node):
    return g.add("add", x=node["x"], y=g.add("multiply", x=node["y"], y=g.scalar(-1)))


def _rewritten_sum(rules):
    g = Builder()
    graph = g.returning(g.add(g.input(3), g.input(3)))
    return rewrite(graph, rules, g.evaluator), g.feeds({})


@pytest.mark.parametrize(
    ("rules", "left"),
    [([swapped], {"add": 1}), ([as_difference, as_sum], {"multiply": 2, "add": 1})],
)
def test_rules_that_undo_each_other_stop_without_the_limit(rules, left):
    assert operators(_rewritten_sum(rules)[0]) == left


def test_at_the_limit_the_graph_runs_as_it_stands():
    def another():
        return rule("add")(lambda g, node: swapped.rewrite(g, node))

    with pytest.warns(RuntimeWarning, match="the rewrite limit was reached"):
        graph, (x, y) = _rewritten_sum([another() for _ in range(1000)])
    np.testing.assert_array_equal(run(graph, [x, y], {})[0], x + y)

"""A model's packs are pinned, and replace the originals that nothing else can read."""

import gc

import numpy as np
import pytest

from kernelserve import _native
from kernelserve.passes import optimize, release_originals
from kernelserve.passes.constants import is_released
from rewriting import Builder, L, run


@pytest.fixture
def g():
    return Builder()


def settled(g, *outputs):
    graph = optimize(g.returning(*outputs), g.evaluator)
    release_originals(g.graph, graph, g.evaluator)
    return graph


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("uint8", "int8")])
def test_one_pack_serves_every_size_and_inner_output(g, transposed, dtypes):
    weight = g.weight(*(96, 80)[:: -1 if transposed else 1], dtype=dtypes[1])
    product = g.matmul(g.input(L, 96, dtype=dtypes[0]), weight, transpose_y=transposed)
    result = g.relu(product)
    feeds = {rows: g.feeds({"L": rows}) for rows in (0, 1, 2, 17, 200)}
    wanted = {rows: run(g.returning(result, product), x, {"L": rows}) for rows, x in feeds.items()}

    *_, packings = _native.pack_stats()
    graphs = settled(g, result), optimize(g.returning(g.multiply(product, 2)), g.evaluator)
    assert is_released(weight)
    for rows, x in feeds.items():
        np.testing.assert_array_equal(run(graphs[0], x, {"L": rows})[0], wanted[rows][0])
        np.testing.assert_array_equal(run(graphs[1], x, {"L": rows})[0], wanted[rows][1] * 2)
    assert _native.pack_stats()[2] == packings


def test_a_weight_that_any_node_reads_in_another_way_is_kept(g):
    x, tied, both = g.input(L, 64), g.weight(64, 64), g.weight(64, 64)
    g.tanh(tied)
    g.matmul(x, both, transpose_y=True)
    settled(g, g.matmul(g.matmul(x, tied), both))
    assert not is_released(tied)
    assert not is_released(both)


def test_any_other_read_of_a_released_weight_is_an_error(g):
    x, weight = g.input(64, 64), g.weight(64, 64)
    settled(g, g.matmul(x, weight))
    for result in g.add(x, weight), g.matmul(x, weight, transpose_y=True), weight:
        with pytest.raises(RuntimeError, match="only a pack is left"):
            run(g.returning(result), g.feeds({}), {})
    with pytest.raises(RuntimeError, match="only a pack is left"):
        run(optimize(g.returning(g.tanh(weight)), g.evaluator), g.feeds({}), {})


def test_a_computed_weight_is_computed_again_for_another_reader(g):
    weight = g.tanh(g.weight(64, 64))
    product = g.matmul(g.input(L, 64), weight)
    (node,) = settled(g, product).nodes
    assert is_released(node["y"])
    assert optimize(g.returning(product), g.evaluator).nodes[0]["y"] is node["y"]
    assert g.check(product, weight) == {"matmul": 1}


def test_results_last_only_as_long_as_a_graph_holds_them(g):
    graph = optimize(g.returning(g.exp(g.tanh(g.weight(100)))), g.evaluator)
    assert g.evaluator.footprint.nbytes == 400
    del graph
    gc.collect()
    assert g.evaluator.footprint.nbytes == 0

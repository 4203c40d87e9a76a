"""The graphs that are kept for a model."""

from kernelserve.runtime.graphs import Graphs


def test_the_least_recently_used_makes_way():
    graphs = Graphs(2)
    first = {key: graphs.get(key, object) for key in "aba"}
    graphs.get("c", object)
    assert graphs.get("a", object) is first["a"]
    assert graphs.get("b", object) is not first["b"]


def test_a_graph_goes_with_any_model_whose_weights_it_holds():
    graphs = Graphs(2)
    both, one = graphs.get("both", object, ["old", "new"]), graphs.get("one", object, ["new"])
    graphs.drop("old")
    assert graphs.get("one", object) is one
    assert graphs.get("both", object) is not both

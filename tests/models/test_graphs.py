"""The graphs that are kept for a model."""

from kernelserve.models.graphs import Graphs


def test_the_least_recently_used_makes_way():
    graphs = Graphs(2)
    first = {key: graphs.get(key, object) for key in "aba"}
    graphs.get("c", object)
    assert graphs.get("a", object) is first["a"]
    assert graphs.get("b", object) is not first["b"]

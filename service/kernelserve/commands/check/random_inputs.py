"""Makes up inputs for a model that is tried without any."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kernelserve.errors import ServiceError
from kernelserve.ir.graph import Graph, Value
from kernelserve.models.compiler import graph_for_any_size
from kernelserve.models.samples import sample_inputs
from kernelserve.models.served import ServedModel
from kernelserve.models.signature import dimensions
from kernelserve.wire import FLOAT_DTYPES, NUMPY_DTYPES, Tensor, brief, from_array

_LENGTHS = (128, 16)
_LOOKUPS = {"gather": ("x", "indices"), "embedding": ("table", "ids")}
_KEEP_VALUES = ("reshape", "transpose", "cast")


def random_inputs(served: ServedModel) -> Iterator[dict[str, Tensor]]:
    """Sets of seeded inputs, the likeliest sizes first. Floats are normal, indices pick any row of
    their table, and other integers are 1, which suits a mask."""
    inputs, graph = served.model.signature.inputs, graph_for_any_size(served.model)
    for name, port in inputs.items():
        if port["dtype"] is None or port["shape"] is None:
            raise ServiceError("missing_input", f"the input {brief(name)} has no declared shape")
    heights = _table_heights(graph) if graph else {}
    batches = {port["shape"][0]: 1 for port in inputs.values() if len(port["shape"]) > 1}
    guesses = [{d: batches.get(d, size) for d in dimensions(inputs)} for size in _LENGTHS]
    warmed = [{name: dims[name] for name in dimensions(inputs)} for dims in served.warmup[:1]]
    likely = [served.model.signature.specs(dims) for dims in (*warmed, *guesses)]
    for specs in (*likely, sample_inputs(served)):
        random, sample = np.random.default_rng(0), {}
        for name, spec in specs.items():
            if spec.dtype in FLOAT_DTYPES:
                values = random.standard_normal(spec.shape)
            else:
                low, high = (0, heights[name]) if name in heights else (1, 2)
                values = random.integers(low, high, spec.shape).astype(np.float64)
            sample[name] = from_array(np.asarray(values, NUMPY_DTYPES[spec.dtype]))
        yield sample


def _table_heights(graph: Graph) -> dict[str, int]:
    """For each input that indexes tables, the rows of the shortest."""
    names: dict[Value, str] = {value: value.name for value in graph.inputs}
    heights: dict[str, int] = {}
    for node in graph.nodes:
        if node.operator.name in _KEEP_VALUES and node["x"] in names:
            names[node.out] = names[node["x"]]
        elif node.operator.name in _LOOKUPS:
            table, indices = (node[role] for role in _LOOKUPS[node.operator.name])
            height = table.shape[node.attr("axis") if "axis" in node.attrs else 0]
            if (name := names.get(indices)) and isinstance(height, int) and height:
                heights[name] = min(height, heights.get(name, height))
    return heights

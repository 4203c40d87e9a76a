"""Random ONNX graphs give through a real server what ONNX Runtime gives without its rewriting."""

import os

import numpy as np
import pytest

from onnx_models import reference
from random_onnx import HALVES, RandomGraph
from rewriting import assert_same

GRAPHS = int(os.environ.get("RANDOM_GRAPHS", 300))
DTYPES = [*["float32"] * 6, "float16", "float16", "bfloat16", "float64", "int64", "int32"]
SIZES = [{"n": 2, "l": 3}, {"n": 1, "l": 1}]
# Of an output's largest element. A 16-bit cast may round a near tie the other way.
TOLERANCES = {"float32": 1e-4, "float16": 2**-8, "bfloat16": 2**-5, "float64": 1e-11}


def _compare(ks, graph):
    model, asked = graph.model(graph.outputs), list(dict.fromkeys([*graph.outputs, graph.inner]))
    loaded, plain = ks.load(model.SerializeToString()), graph.model(asked, as_float32=True)
    for sizes, outputs in zip(SIZES * 2, [graph.outputs, graph.outputs, asked], strict=False):
        feeds = graph.feeds(**sizes)
        wide = {n: x.astype("float32") if x.dtype.name in HALVES else x for n, x in feeds.items()}
        wanted = reference(plain, wide)
        result = ks.run_model(loaded, feeds, [each.name for each in outputs])
        for name, dtype, _ in outputs:
            with np.errstate(over="ignore"):
                got, expected = result[name], wanted[name].astype(dtype)
            where = f"{name} at {sizes}"
            if dtype in TOLERANCES:
                tolerance = max(TOLERANCES[dtype], TOLERANCES[graph.dtype])
                assert_same(got, expected, tolerance, 1, where)
            elif dtype == "int8":
                assert_same(got, expected, 1 / 128, 128, where)
            else:
                np.testing.assert_array_equal(got, expected, where, strict=True)


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_results_match_onnx_runtime(ks, seed):
    graph = RandomGraph(seed, DTYPES[seed % len(DTYPES)])
    try:
        _compare(ks, graph)
    except Exception as error:
        error.add_note(str(graph))
        raise

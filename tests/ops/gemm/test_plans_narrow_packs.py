"""float32 weights that are exactly 16-bit are packed in 16 bits, and an embedding is held once."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from api.support import metric
from harness import serve
from onnx_models import load, parse, run
from runtime.support import infer, ok, upload_file

HALVES = [np.float16, ml_dtypes.bfloat16]


def normal(*shape, through=np.float32):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return values.astype(through).astype(np.float32)


def product(w):
    return parse(f"(float[m, {len(w)}] x) => (float[] y) {{ y = MatMul(x, w) }}", w=w)


def tied(table, how):
    """A language model with nothing between its embedding and its logits."""
    head, weights = {
        "one tensor": ("y = Gemm<transB=1>(h, table)", {}),
        "a transpose": ("w = Transpose(table)  y = MatMul(h, w)", {}),
        "a copy": ("y = MatMul(h, w)", {"w": table.T.copy()}),
    }[how]
    body = f"rows = Gather(table, ids)  h = Relu(rows)  {head}"
    return parse(f"(int64[m] ids) => (float[] y) {{ {body} }}", table=table, **weights)


@pytest.fixture(scope="module")
def bytes_of():
    with serve() as server:

        def bytes_of(model, **inputs):
            before = metric(server, "store_bytes")
            ok(infer(server, ok(upload_file(server, model))["name"], **inputs))
            return metric(server, "store_bytes") - before

        yield bytes_of


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize(("k", "n"), [(64, 64), (129, 200), (577, 65)])
def test_a_narrow_pack_computes_in_float32(k, n, half):
    w = normal(k, n, through=half)
    model = load(product(w))
    for m in 1, 2, 7, 33:
        x = normal(m, k)
        error = np.abs(run(model, {"x": x})["y"] - x.astype(float) @ w)
        assert (error <= 1e-6 * (np.abs(x) @ np.abs(w))).all()


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("last", [2**-24, 2**15, 1 + 2**-20])  # the third fits neither half
def test_every_weight_keeps_its_value(half, last):
    w = normal(128, 128, through=half)
    w[-1, -1] = last
    assert_array_equal(run(load(product(w)), {"x": np.eye(128, dtype=np.float32)})["y"], w)


@pytest.mark.parametrize("half", HALVES)
def test_a_narrow_pack_takes_half_the_bytes(bytes_of, half):
    w = normal(512, 1024, through=half)
    assert bytes_of(product(w), x=normal(1, 512)) < 0.6 * w.nbytes


@pytest.mark.parametrize("through", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("how", ["one tensor", "a transpose", "a copy"])
def test_a_tied_embedding_is_held_once(bytes_of, how, through):
    table, ids = normal(4001, 128, through=through), np.array([0, 4000, -2, 77])
    model = load(tied(table, how))
    assert_array_equal(run(model, {"ids": ids}, ["rows"])["rows"], table[ids])
    assert_allclose(run(model, {"ids": ids})["y"], np.maximum(table[ids], 0) @ table.T, 0, 1e-4)
    assert bytes_of(tied(table, how), ids=ids) < 1.15 * table.astype(through).nbytes


def test_tables_that_differ_in_one_element_are_not_tied():
    table = normal(600, 64)
    model = tied(table, "a copy")
    table[599, 63] += 1
    model.graph.initializer[0].raw_data = table.tobytes()
    assert_array_equal(run(load(model), {"ids": [599]}, ["rows"])["rows"], table[[599]])

"""One long row gives the right result, and has places at which its plan can pause."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kernelserve import _native
from kernelserve.lowering.blocks import LONG_ROW
from ops import graphs
from ops.values import Normal, sample

LEADERS = []  # a thread's leader must outlive its plans


def run_and_count_pauses(op, dtype, size, attrs):
    """Asks to pause again at each pause. This needs a process of its own, and one thread: a shared
    loop that is always asked to pause never starts."""
    pauses = []

    def pause():
        pauses.append(None)
        LEADERS[-1].request_pause()

    _native.configure(1, 1 << 26)
    LEADERS.append(_native.Leader(0, pause))
    LEADERS[-1].attach()
    LEADERS[-1].request_pause()
    x = np.random.default_rng(0).integers(0, 1000, size).astype(dtype)
    inputs = {"x": x, "y": x} if op == "matmul" else {"x": x}
    if op == "max_pool":
        inputs["x"] = x.reshape(1, 1, -1)
    if op == "fft":
        inputs["x"], attrs = x.reshape(-1, 1), {"length": size}
    if op == "roi_align":
        box = np.float32([[0, 0, 1024, size // 1024]])
        inputs = {"x": x.reshape(1, 1, -1, 1024), "boxes": box, "images": np.int64([0])}
    outputs = ["indices"] if op == "max_pool" else None
    out, *_ = graphs.run(op, inputs, attrs, outputs, threads=1)[0].values()
    match op:
        case "top_k":
            assert_array_equal(out, np.sort(x)[::-1][: attrs["k"]])
        case "cumsum":
            assert_array_equal(out, x.cumsum())
        case "argmax" | "max_pool":
            assert out == x.argmax()
        case "fft":
            assert_allclose(out[0], [x.sum(dtype="float64"), 0], rtol=1e-6)
        case "roi_align":
            assert_allclose(out, x.mean(), rtol=1e-2)
        case _:
            assert_allclose(out, x @ x if op == "matmul" else x.sum(), rtol=0)
    return len(pauses)


@pytest.fixture(scope="module")
def pool():
    with graphs.graphs_elsewhere({}, 1) as elsewhere:
        yield elsewhere.pool


@pytest.mark.parametrize(
    ("op", "dtype", "attrs"),
    [
        ("top_k", "float32", {"k": 3}),
        ("top_k", "float32", {"k": 300_000}),
        ("cumsum", "int64", {}),
        ("argmax", "float64", {}),
        ("max_pool", "float32", {}),
        ("reduce_sum", "int64", {}),
        ("fft", "float32", {}),
        ("roi_align", "float32", {"bins": [1, 1]}),
        ("matmul", "int64", {}),
        ("matmul", "float64", {"out_dtype": "float64"}),
    ],
)
def test_a_longer_row_has_more_places_to_pause(pool, op, dtype, attrs):
    short, long = (
        pool.submit(run_and_count_pauses, op, dtype, size, attrs).result()
        for size in (1 << 19, 1 << 22)
    )
    assert long >= short + 10


ROW = Normal((1, LONG_ROW + 1))


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("softmax", {"x": ROW}),
        ("layer_norm", {"x": ROW, "scale": Normal(ROW.shape[1:])}),
        ("softmax_cross_entropy", {"logits": ROW, "labels": np.array([5])}),
    ],
)
def test_a_row_too_long_for_one_kernel_is_computed_in_steps(ops, op, inputs):
    ops.check(op, inputs, calls=1)
    (where,) = ops.call(op, sample(inputs, np.random.default_rng(0)))
    assert "kernelserve:sum" in where

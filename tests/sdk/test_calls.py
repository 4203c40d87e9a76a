"""Operands in, results out."""

import gc
import pickle

import ml_dtypes
import msgpack
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelserve_client as sdk

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
FORMS = {
    "strided": (np.repeat(GRID, 2, axis=1)[:, ::2], "float32"),
    "reversed": (GRID[::-1].copy()[::-1], "float32"),
    "fortran": (np.asfortranarray(GRID), "float32"),
    "big-endian": (GRID.astype(">f4"), "float32"),
    "read-only, misaligned": (
        np.frombuffer(b"." + GRID.tobytes(), np.float32, offset=1).reshape(3, 4),
        "float32",
    ),
    "bfloat16": (GRID.astype(ml_dtypes.bfloat16), "bfloat16"),
    "int16": (GRID.astype(">i2"), "int32"),
    "uint64": (GRID.astype(np.uint64), "int64"),
    "list": (GRID.astype(int).tolist(), "float32"),
    "tuples": (tuple(map(tuple, GRID.tolist())), "float32"),
    "list of arrays": (list(GRID.astype(np.float16)), "float16"),
    "memoryview": (GRID.data, "float32"),
}


@pytest.mark.parametrize("form", FORMS)
def test_takes_any_array(ks, form):
    value, dtype = FORMS[form]
    for operand in (value, ks.put(value)):
        out = ks.transpose(operand).out
        assert out.dtype.name == dtype
        assert_array_equal(out.astype(np.float32), GRID.T)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (300, 100), (1500, 1000)])
def test_results_are_writable_aligned_arrays(connect, server, random, shape):
    x = random(*shape)
    out = connect(server.url).add(x, 1).out
    assert type(out) is np.ndarray
    assert out.flags.writeable and out.flags.aligned
    assert_array_equal(out, x + 1, strict=True)


def test_a_bare_number_takes_the_other_operands_dtype_but_a_numpy_scalar_keeps_its_own(ks):
    x = GRID.astype(ml_dtypes.bfloat16)
    assert ks.multiply(x, 2.0).out.dtype == x.dtype
    assert ks.multiply(x, np.float32(2)).out.dtype == np.float32


def test_lists_are_indices_where_indices_are_expected(ks):
    assert_array_equal(ks.embedding(GRID, [[2], [0]]).out, GRID[[[2], [0]]])
    assert_array_equal(ks.embedding(GRID, range(2)).out, GRID[:2])


def test_a_list_input_holds_any_operands(ks):
    total = ks.sum((GRID, GRID.tolist(), ks.put(GRID), ks.relu(GRID))).out
    assert_array_equal(total, 4 * GRID)


def test_sparse_rows_go_both_ways(ks):
    rows = sdk.SparseRows([5, 1, 5], GRID, np.int64(9))
    total = ks.sum([rows, rows]).out
    assert (total.rows.tolist(), total.height) == ([1, 5], 9)
    assert_array_equal(total.values, [2 * GRID[1], 2 * (GRID[0] + GRID[2])])


@pytest.mark.parametrize(
    ("value", "kind", "reason"),
    [
        (GRID.astype(np.complex64), TypeError, "complex64"),
        ("weights", TypeError, "str"),
        ([1.0, None], TypeError, "object"),
        (np.array([1 << 63], np.uint64), TypeError, "uint64"),
        (np.ma.masked_less(GRID, 2), TypeError, "mask"),
        ([[1, 2], [3]], ValueError, "rectangular"),
        (sdk.Program().input("x"), TypeError, "outside its program"),
    ],
)
def test_an_operand_that_cannot_be_sent_is_named(ks, value, kind, reason):
    with pytest.raises(kind, match=f"add: y: .*{reason}"):
        ks.add(GRID, value)


def test_sends_only_the_attributes_that_were_given_as_plain_values(relay):
    bodies = []

    def record(exchange, _):
        bodies.append(msgpack.unpackb(exchange.body()))
        return exchange.reply(422, b"")

    ks = sdk.Client(relay(record).url)
    scales = {"x_scale": np.float32(0.5), "y_scale": np.ones(2), "out_dtype": ml_dtypes.bfloat16}
    for attrs in ({}, {"activation": None, **scales}):
        with pytest.raises(sdk.InvalidRequest):
            ks.matmul(1.0, 2.0, **attrs)
    assert bodies[0] == {"inputs": {"x": 1.0, "y": 2.0}}
    assert bodies[1]["attrs"] == {"x_scale": 0.5, "y_scale": [1, 1], "out_dtype": "bfloat16"}


def test_a_result_tells_what_ran_and_where_the_time_went(connect, server, random):
    ks, x = connect(server.url), random(3, 77)
    ks.layer_norm(x, outputs=["mean"])
    result = pickle.loads(pickle.dumps(ks.call("layer_norm", {"x": x}, outputs=["mean"])))
    assert_allclose(result.mean, x.mean(axis=1), atol=1e-6)
    assert result["mean"] is result.mean is result.outputs["mean"]
    assert [(each.op, each.cache) for each in result.kernels] == [("layer_norm", "hit")]
    assert 0 < result.timing.compute_us < result.timing.total_us
    assert result.variables == {}
    with pytest.raises(AttributeError, match=r"no output 'out', only \['mean'\]"):
        _ = result.out


def test_the_servers_complaints_come_through(ks):
    with pytest.raises(sdk.InvalidRequest, match=r"add.*\[3, 4\].*\[5\]") as raised:
        ks.add(GRID, np.zeros(5))
    assert (raised.value.status, raised.value.code) == (422, "shape_mismatch")
    with pytest.raises(sdk.InvalidRequest, match="Did you mean 'epsilon'"):
        ks.layer_norm(GRID, epsilom=0.1)
    with pytest.raises(sdk.NotFound, match="matmul"):
        ks.call("mat mul", {})


def test_memory_is_reused_only_when_no_view_of_it_is_left(server, random):
    ks, x = sdk.Client(server.url), random(512, 512)
    first = ks.add(x, 1).out
    address = first.ctypes.data
    views = [first[0][::2], np.from_dlpack(first)[1], memoryview(first[2])]
    del first
    while views:
        gc.collect(0)
        assert ks.add(x, 2).out.ctypes.data != address
        assert np.isin(np.asarray(views.pop()), x + 1).all()
    held = [ks.add(x, 3).out for _ in range(2)]
    assert address in [out.ctypes.data for out in held]


def test_a_small_output_does_not_keep_a_large_reply_alive(ks, random):
    result = ks.layer_norm(random(512, 512), outputs=["out", "mean"])
    assert result.mean.flags.owndata
    assert not result.out.flags.owndata


def test_warms_a_plan_from_shapes(connect, server, random):
    ks = connect(server.url)
    weight = sdk.Constant(random(13, 7))
    inputs = {"x": sdk.TensorSpec(np.float32, (5, 13)), "y": weight, "bias": random(7)}
    ks.clear_cache()
    assert ks.warmup("matmul", inputs, {"activation": "relu"}) == {"built": 1, "cached": 0}
    assert ks.cache()["entries"] == 1
    assert ks.matmul(random(5, 13), weight, random(7), activation="relu").kernels[0].cache == "hit"

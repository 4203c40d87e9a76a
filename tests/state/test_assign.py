"""assign, which overwrites a variable from inside a program."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from kernelserve_client._values import ITEM_SIZES
from runtime.support import constant, integers, ok, out, post, read, refused, run, stamp, step


def assign(server, ref, value, headers=None):
    return post(server, "assign", {"variable": ref, "value": value}, None, headers)


@pytest.mark.parametrize("shape", [(), (33,), (0, 3), (301, 517)])
@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_every_bit_arrives(server, new_variable, dtype, shape):
    zeros = np.zeros(shape, dtype)
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, zeros.nbytes, "u1")
    ref = new_variable(zeros)
    assert ok(assign(server, ref, bits.view(dtype).reshape(shape)))["outputs"] == {}
    assert read(server, ref).tobytes() == bits.tobytes()
    assert stamp(server, ref)["version"] == 2


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.float32, 0.1),
        (np.float32, [1, 2, 3]),
        (np.float32, np.array([[0.5], [1.5]], bfloat16)),
        (np.float64, np.array([0.1, 0.2, 0.3])),
        (bfloat16, np.full((2, 3), 1.01, np.float32)),
        (np.int64, 2**53 + 1),
        (np.int32, [2**24 + 1, 0, -1]),
        (bool, [True, False, True]),
    ],
)
def test_the_value_is_cast_and_broadcast_as_in_numpy(server, new_variable, dtype, value):
    want = np.zeros((2, 3), dtype)
    ref = new_variable(want)
    ok(assign(server, ref, value))
    want[...] = value
    assert_array_equal(read(server, ref), want, strict=True)


def test_a_program_reads_the_old_values_so_two_variables_can_swap(server, new_variable):
    a, b = integers(50), integers(50, seed=1)
    refs = {"a": new_variable(a), "b": new_variable(b)}
    steps = [step("assign", variable=target, value=source) for target, source in ("ab", "ba")]
    reply = ok(run(server, refs, [*steps, step("subtract", "y", x="a", y="b")], ["y"]))
    assert_array_equal(reply["outputs"]["y"], a - b)
    assert_array_equal([read(server, refs["a"]), read(server, refs["b"])], [b, a])


def test_writes_to_one_variable_are_applied_in_the_order_of_their_steps(server, new_variable):
    ref = new_variable(np.zeros(1, np.float32))
    steps = [
        step("assign", variable=ref, value=5),
        step("axpy", attrs={"in_place": True}, x=[1], y=ref),
    ]
    for order, want in (steps, 6), (steps[::-1], 5):
        ok(run(server, {}, order))
        assert read(server, ref) == want


def test_a_counter_counts_a_retry_once(server, new_variable):
    ref = new_variable(np.array(2**40))
    steps = [
        step("add", "next", {"out_dtype": "int64"}, x=ref, y=1),
        step("assign", variable=ref, value="next"),
    ]
    for key in "aab":
        ok(run(server, {}, steps, headers={"Idempotency-Key": ref["ref"] + key}))
    assert read(server, ref) == 2**40 + 2


def test_a_product_sees_the_new_weight(server, new_variable):
    ref, eye = new_variable(integers(64, 64)), np.eye(64, dtype=np.float32)
    out(server, "matmul", {"x": eye, "y": ref})
    ok(assign(server, ref, eye))
    assert_array_equal(out(server, "matmul", {"x": eye, "y": ref}), eye)


def test_a_refusal_changes_nothing(server, new_variable):
    start = integers(2, 3)
    ref = new_variable(start)
    for shape in (2,), (4, 2, 3):
        error = refused(assign(server, ref, integers(*shape)), 422, "shape_mismatch")
        assert f"{list(shape)} does not broadcast" in error["message"]
    for target in start, constant(server, start):
        assert "must be a variable" in assign(server, target, 1).body["error"]["message"]
    steps = [step("assign", variable=ref, value=9), step("embedding", "y", table=ref, ids=[2])]
    refused(run(server, {}, steps, ["y"]), 422, "invalid_value")
    assert_array_equal(read(server, ref), start)

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import MSGPACK, read_reply, serve
from runtime.support import (
    add_in_place,
    constant,
    integers,
    ok,
    out,
    post,
    read,
    refused,
    run,
    sparse,
    stamp,
    step,
    variable,
)

START, ONES = integers(6, 4), np.ones((6, 4), np.float32)
IN_PLACE = {"in_place": True}


def test_every_write_raises_the_version_and_no_read_does(server, new_variable):
    ref = new_variable(START)
    first = stamp(server, ref)
    update = ok(add_in_place(server, ref, ONES))
    assert update["outputs"] == {}
    assert update["variables"] == {ref["ref"]: first | {"version": first["version"] + 1}}
    assert server.call("relu", {"x": ref})["variables"] == update["variables"]
    assert_array_equal(read(server, ref), START + 1)
    variable(server, ref["ref"], START)
    assert stamp(server, ref) == first | {"version": first["version"] + 2}


def test_without_in_place_a_variable_is_only_read(server, new_variable):
    ref = new_variable(START)
    for x in (ONES, sparse(range(6), ONES, 6)):
        assert_array_equal(out(server, "axpy", {"x": x, "y": ref}), START + 1)
    assert_array_equal(read(server, ref), START)


def test_only_a_variable_is_updated_in_place(server):
    ref = constant(server, START)
    for y in (ref, START):
        assert "variable" in refused(add_in_place(server, y, ONES), 422)["message"]
    assert_array_equal(read(server, ref), START)


def test_a_warm_update_of_a_variable_does_not_let_a_constant_be_updated(server, new_variable):
    ok(add_in_place(server, new_variable(START), ONES))
    ref = constant(server, START)
    refused(add_in_place(server, ref, ONES), 422)
    assert_array_equal(read(server, ref), START)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64])
def test_a_variable_keeps_its_dtype(server, new_variable, dtype):
    ref = new_variable(START.astype(dtype))
    ok(add_in_place(server, ref, ONES))
    ok(add_in_place(server, ref, sparse(range(6), ONES, 6)))
    assert_array_equal(read(server, ref), (START + 2).astype(dtype), strict=True)


def test_rows_that_are_not_named_keep_every_bit(server, new_variable):
    start = np.full((6, 4), 0.1, np.float64)
    ref = new_variable(start)
    ok(add_in_place(server, ref, sparse([2], ONES[:1], 6)))
    assert_array_equal(np.delete(read(server, ref), 2, 0), start[1:], strict=True)


def test_another_shape_or_dtype_is_a_conflict(server, new_variable):
    ref = new_variable(START)
    for other in (START.T, START.astype(np.float16)):
        refused(server.request("PUT", f"/v1/tensors/{ref['ref']}", other), 409, "variable_conflict")
    assert_array_equal(read(server, ref), START)


def test_one_of_many_racing_creators_wins(server):
    def create(n):
        return ok(server.request("PUT", "/v1/tensors/raced", ONES * n, {"If-None-Match": "*"}))

    with ThreadPoolExecutor(8) as pool:
        created = [reply["created"] for reply in pool.map(create, range(8))]
    assert created.count(True) == 1
    assert_array_equal(read(server, {"ref": "raced"}), ONES * created.index(True))
    server.request("DELETE", "/v1/tensors/raced")


@pytest.mark.parametrize("shape", [(4, 4), (512, 512)], ids=["inline", "threaded"])
def test_concurrent_updates_are_never_lost_and_never_seen_in_part(server, new_variable, shape):
    ones = np.ones(shape, np.float32)
    ref, resident = new_variable(0 * ones), constant(server, ones)
    first = stamp(server, ref)["version"]
    same = {"shape": [-1]}

    def write(index):
        x = resident if index % 2 else sparse(range(len(ones)), resident, len(ones))
        return ok(add_in_place(server, ref, x))["variables"][ref["ref"]]["version"]

    def look(index):
        if index % 3 == 0:
            assert np.ptp(read(server, ref)) == 0
            return
        # A reshape may be a view of the variable, which must not change while it is sent.
        body = server.call(*[("relu", {"x": ref}), ("reshape", {"x": ref}, same)][index % 2])
        assert (body["outputs"]["out"] == body["variables"][ref["ref"]]["version"] - first).all()

    with ThreadPoolExecutor(4) as writers, ThreadPoolExecutor(3) as readers:
        versions, looks = writers.map(write, range(120)), readers.map(look, range(90))
        assert sorted(versions) == list(range(first + 1, first + 121))
        list(looks)
    assert_array_equal(read(server, ref), 120 * ones)


def test_a_slow_reader_gets_the_value_that_it_asked_for(server, new_variable):
    ones = np.ones((2048, 2048), np.float32)  # more than a socket buffers
    ref = new_variable(ones)
    connection = server.connect()
    connection.request("GET", f"/v1/tensors/{ref['ref']}", headers={"Accept": MSGPACK})
    response = connection.getresponse()
    ok(add_in_place(server, ref, sparse([0, 2047], ones[:2], 2048)))
    assert_array_equal(read_reply(response).body, ones)
    connection.close()
    assert read(server, ref)[-1, 0] == 2


@pytest.mark.parametrize("bad_row", [6, -1])
def test_an_update_with_one_bad_row_changes_no_row(server, new_variable, bad_row):
    ref = new_variable(START)
    before = stamp(server, ref)
    refused(add_in_place(server, ref, sparse([0, 1, bad_row], ONES[:3], 6)), 422)
    assert_array_equal(read(server, ref), START)
    assert stamp(server, ref) == before


@pytest.mark.parametrize(
    "failing",
    [
        step("embedding", "e", table="a", ids=[6]),
        step("axpy", None, IN_PLACE, x=sparse([0, 6], ONES[:2], 6), y="b"),
        step("matmul", "e", x="a", y="a"),
    ],
    ids=["a later step", "a later update", "a check"],
)
def test_a_program_that_fails_changes_nothing(server, new_variable, failing):
    inputs = {"a": new_variable(START), "b": new_variable(START)}
    before = [stamp(server, ref) for ref in inputs.values()]
    steps = [
        step("axpy", None, IN_PLACE, x=ONES, y="a"),
        step("axpy", None, IN_PLACE, x=sparse([1], ONES[:1], 6), y="b"),
        failing,
    ]
    error = refused(run(server, inputs, steps, list(failing["outputs"].values())), 422)
    assert "step 2" in error["message"]
    assert [stamp(server, ref) for ref in inputs.values()] == before
    for ref in inputs.values():
        assert_array_equal(read(server, ref), START)


def test_a_program_reads_variables_as_they_were_at_its_start(server, new_variable):
    a, b = new_variable(START), new_variable(ONES)
    steps = [
        step("reshape", "view", {"shape": [6, 4]}, x="a"),
        step("axpy", None, IN_PLACE, x="b", y="a"),
        step("axpy", None, IN_PLACE, x="a", y="b"),
        step("axpy", None, IN_PLACE, x="view", y="b"),
        step("axpy", None, IN_PLACE, x=sparse(range(5, -1, -1), a, 6), y="also_a"),
        step("add", "after", x="a", y=0),
    ]
    outputs = ok(run(server, {"a": a, "b": b, "also_a": a}, steps, ["view", "after"]))["outputs"]
    assert_array_equal(outputs["view"], START)
    assert_array_equal(outputs["after"], START)
    assert_array_equal(read(server, a), START + 1 + START[::-1])
    assert_array_equal(read(server, b), 1 + 2 * START)


def test_one_plan_serves_distinct_variables_and_the_same_one_twice(server, new_variable):
    steps = [step("axpy", None, IN_PLACE, x="x", y="y"), step("axpy", None, IN_PLACE, x="x", y="y")]
    a, b = new_variable(START), new_variable(START)
    ok(run(server, {"x": a, "y": b}, steps))
    ok(run(server, {"x": a, "y": a}, steps))
    assert_array_equal(read(server, b), 3 * START)
    assert_array_equal(read(server, a), 3 * START)


def test_a_rate_held_in_a_variable_is_read_before_it_decays(server, new_variable):
    inputs = {"rate": new_variable(np.array(2, np.float32)), "w": new_variable(START)}
    steps = [
        step("axpy", None, {"alpha": -0.5, **IN_PLACE}, x="rate", y="rate"),
        step("sgd", None, {"learning_rate": "rate", **IN_PLACE}, param="w", grad=ONES),
    ]
    ok(run(server, inputs, steps))
    assert read(server, inputs["rate"]) == 1
    assert_array_equal(read(server, inputs["w"]), START - 2)


def test_a_ref_may_pin_its_epoch(server, new_variable):
    ref = new_variable(START)
    pinned = ref | {"epoch": stamp(server, ref)["epoch"]}
    ok(add_in_place(server, pinned, ONES))
    server.request("DELETE", f"/v1/tensors/{ref['ref']}")
    refused(add_in_place(server, pinned, ONES), 404, "tensor_not_found")

    variable(server, ref["ref"], START)
    for reply in (add_in_place(server, pinned, ONES), post(server, "relu", {"x": pinned})):
        error = refused(reply, 409, "epoch_mismatch")
        assert error.items() >= {"name": ref["ref"], **stamp(server, ref)}.items()
    assert_array_equal(read(server, ref), START)


def test_a_variable_cannot_be_written_through_an_attached_tensor(server, new_variable):
    ref = new_variable(START)
    refused(post(server, "relu", {"x": ref | {"tensor": ONES}}), 422)
    assert_array_equal(read(server, ref), START)


def test_small_updates_stall_in_bfloat16_but_not_in_float32(server, new_variable):
    narrow, wide = new_variable(ONES.astype(ml_dtypes.bfloat16)), new_variable(ONES)
    for ref in [narrow, wide] * 16:
        ok(add_in_place(server, ref, ONES / 1024))
    assert_array_equal(read(server, narrow), ONES)
    assert_array_equal(out(server, "cast", {"x": wide}, {"dtype": "bfloat16"}), ONES + 16 / 1024)


def test_a_stateless_replica_refuses_variables_and_names_the_header():
    ref = {"ref": "table"}
    with serve("--no-variables") as server:
        for reply in (
            server.request("PUT", "/v1/tensors/table", START),
            server.request("GET", "/v1/tensors/table"),
            server.request("DELETE", "/v1/tensors/table"),
            server.request("POST", "/v1/checkpoint"),
            add_in_place(server, ref, ONES),
            run(server, {}, [step("relu", "y", x=ref)], ["y"]),
        ):
            assert "Kernelserve-State" in refused(reply, 409, "variables_elsewhere")["message"]
        assert_array_equal(out(server, "add", {"x": constant(server, START), "y": 0}), START)

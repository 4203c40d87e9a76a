import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from runtime.support import add_in_place, ok, read, refused, run, sparse, step, variable

ONES = np.ones((4, 4), np.float32)


@pytest.fixture
def key():
    return {"Idempotency-Key": uuid.uuid4().hex}


def test_a_retried_update_is_applied_once(server, new_variable, key):
    ref = new_variable(0 * ONES)
    first = ok(add_in_place(server, ref, ONES, key))
    ok(add_in_place(server, ref, ONES))
    assert ok(add_in_place(server, ref, ONES, key))["variables"] == first["variables"]
    assert_array_equal(read(server, ref), 2 * ONES)


@pytest.mark.parametrize("size", [4, 512], ids=["inline", "threaded"])
def test_retries_that_overlap_are_applied_once(server, new_variable, key, size):
    ones = np.ones((size, size), np.float32)
    ref = new_variable(0 * ones)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: ok(add_in_place(server, ref, ones, key)), range(16)))
    assert all(reply["variables"] == replies[0]["variables"] for reply in replies)
    assert_array_equal(read(server, ref), ones)


def test_a_retried_program_returns_its_first_outputs(server, new_variable, key):
    ref = new_variable(ONES)
    steps = [
        step("reduce_sum", "loss", x="w"),
        step("axpy", None, {"in_place": True}, x="w", y="w"),
    ]
    for _ in range(3):
        assert ok(run(server, {"w": ref}, steps, ["loss"], headers=key))["outputs"] == {"loss": 16}
    assert_array_equal(read(server, ref), 2 * ONES)


def test_a_retry_whose_outputs_are_forgotten_is_told_so_and_not_applied(server, new_variable, key):
    inputs = {"w": new_variable(ONES), "row": np.zeros(3000, np.float32)}
    steps = [
        step("add", "large", x=np.zeros((3000, 1), np.float32), y="row"),
        step("axpy", None, {"in_place": True}, x=ONES, y="w"),
    ]
    first = ok(run(server, inputs, steps, ["large"], headers=key))
    ok(run(server, inputs, steps, ["large"], headers={"Idempotency-Key": uuid.uuid4().hex}))
    error = refused(run(server, inputs, steps, ["large"], headers=key), 409, "already_applied")
    assert error["variables"] == first["variables"]
    assert_array_equal(read(server, inputs["w"]), 3 * ONES)


def test_a_late_retry_of_an_overwrite_does_not_undo_later_updates(server, new_variable, key):
    ref = new_variable(ONES)
    path = f"/v1/tensors/{ref['ref']}"
    first = ok(server.request("PUT", path, 5 * ONES, key))
    ok(add_in_place(server, ref, ONES))
    assert ok(server.request("PUT", path, 5 * ONES, key)) == first
    assert_array_equal(read(server, ref), 6 * ONES)


def test_a_late_retry_of_a_delete_spares_the_new_variable(server, new_variable, key):
    ref = new_variable(ONES)
    path = f"/v1/tensors/{ref['ref']}"
    assert server.request("DELETE", path, headers=key).status < 300
    variable(server, ref["ref"], 2 * ONES)
    assert server.request("DELETE", path, headers=key).status < 300
    assert_array_equal(read(server, ref), 2 * ONES)


def test_a_key_cannot_stand_for_two_requests(server, new_variable, key):
    ref, other = new_variable(0 * ONES), new_variable(0 * ONES)
    ok(add_in_place(server, ref, ONES, key))
    refused(add_in_place(server, ref, 2 * ONES, key), 422, "idempotency_key_reused")
    refused(add_in_place(server, other, ONES, key), 422, "idempotency_key_reused")
    assert_array_equal(read(server, ref), ONES)
    assert_array_equal(read(server, other), 0 * ONES)


def test_a_refused_request_does_not_use_up_its_key(server, new_variable, key):
    ref = new_variable(0 * ONES)
    refused(add_in_place(server, ref, sparse([9], ONES[:1], 4), key), 422)
    ok(add_in_place(server, ref, ONES, key))
    assert_array_equal(read(server, ref), ONES)

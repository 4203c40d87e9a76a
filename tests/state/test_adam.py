"""adam: its arithmetic, and the life of the moments that it keeps with a variable."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open

from cpus import capped
from harness import serve
from runtime.support import (
    DATA,
    constant,
    failed_start,
    ok,
    out,
    post,
    read,
    refused,
    residents,
    run,
    sparse,
    stamp,
    step,
    variable,
    warmth,
)

RATE = {"learning_rate": 0.01}
UNUSUAL = {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.25, "weight_decay": 3}


class Reference:
    """AdamW in float64, bar the parameter, which keeps its dtype."""

    def __init__(self, param):
        self.param, self.steps = param.copy(), 0
        self.first, self.second = np.zeros(param.shape), np.zeros(param.shape)

    def step(self, grad, learning_rate, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0):
        at = ...
        if isinstance(grad, dict):
            dense = np.zeros(self.param.shape)
            np.add.at(dense, grad["rows"], grad["values"].astype(float))
            grad, at = dense, np.unique(grad["rows"])
        grad = grad[at].astype(float)
        self.steps += 1
        self.first[at] = beta1 * self.first[at] + (1 - beta1) * grad
        self.second[at] = beta2 * self.second[at] + (1 - beta2) * grad**2
        mean = self.first[at] / (1 - beta1**self.steps)
        root = np.sqrt(self.second[at] / (1 - beta2**self.steps))
        decayed = self.param[at].astype(float) * (1 - learning_rate * weight_decay)
        self.param[at] = decayed - learning_rate * mean / (root + epsilon)

    def check(self, got):
        """Each step here moves an element by about 0.01."""
        assert got.dtype == self.param.dtype
        got, want = got.astype(float), self.param.astype(float)
        if self.param.itemsize > 2:
            assert_allclose(got, want, rtol=5e-7, atol=5e-8)
        else:  # a near tie may round the other way
            assert np.count_nonzero(got != want) <= 0.002 * got.size
            assert_allclose(got, want, rtol=2**-6, atol=1e-3)


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) / 8, dtype)


def adam(server, param, grad, attrs=RATE, headers=None):
    return post(server, "adam", {"param": param, "grad": grad}, attrs, headers)


def train(server, ref, reference, grads, attrs=RATE):
    for grad in grads:
        assert ok(adam(server, ref, grad, attrs))["outputs"] == {}
        reference.step(grad, **attrs)
    reference.check(read(server, ref))


def grads(*shape, count=4, dtype=np.float32):
    return [normal(*shape, seed=1 + n, dtype=dtype) for n in range(count)]


def steps_of(server, ref):
    return residents(server)[ref["ref"]].get("adam", {}).get("steps")


@pytest.mark.parametrize("options", [{}, UNUSUAL, {"beta1": 0, "beta2": 0}])
@pytest.mark.parametrize("shape", [(), (31,), (32,), (3, 11), (0, 4), (301, 517)])
def test_dense_steps_follow_the_formula(server, new_variable, shape, options):
    start = normal(*shape)
    train(server, new_variable(start), Reference(start), grads(*shape), RATE | options)


@pytest.mark.parametrize("grad_dtype", [np.float32, bfloat16, np.float64])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
def test_the_moments_are_float32_whatever_the_dtypes(server, new_variable, dtype, grad_dtype):
    start = normal(70, 131, dtype=dtype)
    train(server, new_variable(start), Reference(start), grads(70, 131, count=8, dtype=grad_dtype))


@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets_agree(isa):
    with serve("--threads", 3, env=capped(isa)) as server:
        for dtype in (np.float32, bfloat16):
            start = normal(301, 517, dtype=dtype)
            ref = variable(server, start.dtype.name, start)
            train(server, ref, Reference(start), grads(301, 517, dtype=dtype), RATE | UNUSUAL)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(
    ("count", "shape"), [(1500, (900, 65)), (7, (9, 4099)), (5000, (7000,)), (0, (4, 2))]
)
def test_sparse_rows_are_summed_and_no_other_row_moves(server, new_variable, count, shape, dtype):
    start, rng = normal(*shape, dtype=dtype), np.random.default_rng(0)
    rows = [
        sparse(rng.integers(0, shape[0] - 1, count), values, shape[0])
        for values in grads(count, *shape[1:], dtype=dtype)
    ]
    ref, reference = new_variable(start), Reference(start)
    train(server, ref, reference, rows, RATE | UNUSUAL)
    assert_array_equal(read(server, ref)[-1], start[-1])
    train(server, ref, reference, [normal(*shape), *rows], RATE | UNUSUAL)


def test_a_slight_decay_is_not_rounded_to_a_float_near_one(server, new_variable):
    """As a factor, 1 - 3.1e-8 would be 1 - 6e-8, and take off twice as much as it should."""
    start = normal(4096)
    ref, reference = new_variable(start), Reference(start)
    train(server, ref, reference, [0 * start], RATE | {"weight_decay": 3.1e-6})
    assert np.count_nonzero(read(server, ref) != reference.param) < 4


@pytest.mark.parametrize("options", [{}, UNUSUAL])
def test_an_infinite_parameter_stays_so(server, new_variable, options):
    ref = new_variable(np.full(40, -np.inf, np.float32))
    ok(adam(server, ref, normal(40), RATE | options))
    assert_array_equal(read(server, ref), -np.inf)


def test_moments_start_as_zeros_in_memory_that_others_have_used(server, new_variable):
    start = normal(300, 64)
    for rows in range(300), [7]:
        ref = new_variable(start)
        first = sparse(rows, normal(len(rows), 64), 300)
        train(server, ref, Reference(start), [first, normal(300, 64)], RATE | UNUSUAL)
        server.request("DELETE", f"/v1/tensors/{ref['ref']}")


def test_the_rate_and_the_number_of_rows_need_no_new_plan(cold, new_variable):
    ref, reference = new_variable(normal(6, 3)), Reference(normal(6, 3))
    for count, rate, expected in (2, 0.01, "miss"), (5, 0.02, "hit"), (1, 0, "hit"):
        grad = sparse(range(count), normal(count, 3, seed=count), 6)
        assert warmth(ok(adam(cold, ref, grad, {"learning_rate": rate}))) == expected
        reference.step(grad, rate)
    reference.check(read(cold, ref))


def test_a_product_sees_the_updated_weight(server, new_variable):
    ref, eye = new_variable(normal(64, 64)), np.eye(64, dtype=np.float32)
    out(server, "matmul", {"x": eye, "y": ref})
    ok(adam(server, ref, eye))
    assert_array_equal(out(server, "matmul", {"x": eye, "y": ref}), read(server, ref))


def test_a_gradient_that_is_a_variable_is_read_as_it_was(server, new_variable):
    a, b = normal(40), normal(40, seed=1)
    refs = {"a": new_variable(a), "b": new_variable(b)}
    steps = [step("adam", attrs=RATE | UNUSUAL, param=p, grad=g) for p, g in ("ab", "ba")]
    ok(run(server, refs, steps))
    for name, start, grad in ("a", a, b), ("b", b, a):
        reference = Reference(start)
        reference.step(grad, **RATE, **UNUSUAL)
        reference.check(read(server, refs[name]))


@pytest.mark.parametrize(
    ("grad", "attrs", "code", "words"),
    [
        (normal(3, 2), {}, "invalid_attribute", "learning_rate is required"),
        (normal(3, 2), {"learning_rate": -1}, "invalid_value", "not negative, but is -1"),
        (normal(3, 2), RATE | {"beta1": 1}, "invalid_attribute", "beta1 must be"),
        (normal(3, 2), RATE | {"beta2": -0.1}, "invalid_attribute", "beta2 must be"),
        (normal(3, 2), RATE | {"epsilon": -1}, "invalid_attribute", "epsilon cannot"),
        (normal(3, 2), RATE | {"weight_decay": -1}, "invalid_attribute", "weight_decay cannot"),
        (normal(3, 2), RATE | {"out_dtype": "bfloat16"}, "variable_conflict", "keeps its dtype"),
        (normal(2, 3), RATE, "shape_mismatch", "[2, 3] and [3, 2]"),
        (sparse([3], normal(1, 2), 3), RATE, "invalid_value", "rows of grad"),
        (sparse([0], normal(1, 2), 4), RATE, "shape_mismatch", "same shape"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_moments(server, new_variable, grad, attrs, code, words):
    ref = new_variable(normal(3, 2))
    before = residents(server)[ref["ref"]]
    error = adam(server, ref, grad, attrs).body["error"]
    assert error["code"] == code and words in error["message"]
    assert residents(server)[ref["ref"]] == before


def test_param_must_be_a_float_variable(server, new_variable):
    x = normal(4)
    for param in x, constant(server, x):
        assert "param must be a variable" in adam(server, param, x).body["error"]["message"]
    refused(adam(server, new_variable(np.arange(4)), x), 422, "dtype_mismatch")


@pytest.mark.parametrize("second", ["w", "alias", "view"])
def test_a_second_adam_on_one_variable_is_refused(server, new_variable, second):
    ref = new_variable(normal(4))
    steps = [
        step("reshape", "view", {"shape": [4]}, x="w"),
        *(step("adam", attrs=RATE, param=name, grad=normal(4)) for name in ("w", second)),
    ]
    message = run(server, {"w": ref, "alias": ref}, steps).body["error"]["message"]
    assert "step 2 (adam): step 1 (adam) already updates" in message
    assert stamp(server, ref)["version"] == 1


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_program_that_fails_later_changes_nothing(server, new_variable, steps_before):
    start = normal(5)
    ref, other, reference = new_variable(start), new_variable(start), Reference(start)
    train(server, ref, reference, grads(5, count=steps_before))
    steps = [
        step("adam", attrs=RATE, param=ref, grad=start),
        step("adam", attrs={"learning_rate": "rate"}, param=other, grad=start),
    ]
    refused(run(server, {"rate": np.array(np.nan, np.float32)}, steps), 422, "invalid_value")
    assert (steps_of(server, ref), steps_of(server, other)) == (steps_before or None, None)
    train(server, ref, reference, grads(5))


def test_overwriting_keeps_the_moments_and_deleting_does_not(server, new_variable):
    start = normal(5)
    ref, reference = new_variable(start), Reference(start)
    train(server, ref, reference, grads(5))
    variable(server, ref["ref"], start)
    reference.param[:] = start
    train(server, ref, reference, grads(5))
    ok(post(server, "assign", {"variable": ref, "value": 0}))
    reference.param[:] = 0
    train(server, ref, reference, grads(5))
    assert residents(server)[ref["ref"]]["adam"] == {"steps": 12, "bytes": 40}

    server.request("DELETE", f"/v1/tensors/{ref['ref']}")
    train(server, variable(server, ref["ref"], start), Reference(start), grads(5))


def test_concurrent_steps_and_their_retries_are_each_applied_once(server, new_variable):
    start, grad = normal(400, 500), normal(400, 500, seed=1)
    refs, reference = [new_variable(start) for _ in range(3)], Reference(start)

    def send(job):
        ref, n = job
        ok(adam(server, ref, grad, headers={"Idempotency-Key": f"{ref['ref']}-{n // 2}"}))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(send, [(ref, n) for n in range(12) for ref in refs]))
    for _ in range(6):
        reference.step(grad, **RATE)
    for ref in refs:
        assert steps_of(server, ref) == 6
        reference.check(read(server, ref))


def test_moments_count_against_the_store(tmp_path):
    def free():
        return ok(server.request("GET", "/v1/info"))["bytes_for_constants"]

    x = normal(1 << 16)  # 256 KiB
    with serve("--max-store-bytes", "1200KiB", "--data-dir", tmp_path) as server:
        empty = free()
        a, b = variable(server, "a", x), variable(server, "b", x)
        before = free()
        both = [step("adam", attrs=RATE, param=ref, grad=x) for ref in (a, b)]
        assert "moments" in refused(run(server, {}, both), 507, "store_full")["message"]
        refused(adam(server, a, x, {"learning_rate": -1}), 422)
        assert free() == before
        ok(adam(server, a, x))
        assert free() == before - 2 * x.nbytes
        refused(adam(server, b, x), 507, "store_full")
        assert_array_equal(read(server, b), x)
        for name in "ab":
            server.request("DELETE", f"/v1/tensors/{name}")
        assert free() == empty
        ok(adam(server, variable(server, "a", x), x))
    assert "moments" in failed_start("--max-store-bytes", "600KiB", "--data-dir", tmp_path)


def test_moments_survive_a_restart_and_go_back_with_a_crash(tmp_path):
    def saved():
        ok(server.request("POST", "/v1/checkpoint"))
        return safe_open(tmp_path / "variables.safetensors", "numpy")

    start, key = normal(6, 7), {"Idempotency-Key": "before-the-restart"}
    reference = Reference(start)
    with serve("--data-dir", tmp_path) as server:
        ref = variable(server, "w", start)
        assert saved().metadata()["format_version"] == "3"
        train(server, ref, reference, grads(6, 7))
        ok(adam(server, ref, start, headers=key))
        reference.step(start, **RATE)
    with serve("--data-dir", tmp_path) as server:
        ok(adam(server, ref, start, headers=key))
        train(server, ref, reference, grads(6, 7))
        file = saved()
        assert file.metadata()["format_version"] == "3"
        assert_allclose(file.get_tensor("w/first_moment"), reference.first, 1e-5, 1e-8)
        assert_allclose(file.get_tensor("w/second_moment"), reference.second, 1e-5)
        ok(adam(server, ref, start))
        server.process.kill()
        server.process.wait()
    with serve("--data-dir", tmp_path) as server:
        assert steps_of(server, ref) == 9
        train(server, ref, reference, grads(6, 7))


@pytest.mark.parametrize(("version", "steps"), [(2, 0), (3, 2)])
def test_training_goes_on_from_a_stored_checkpoint(tmp_path, version, steps):
    shutil.copy(DATA / f"checkpoint_v{version}" / "variables.safetensors", tmp_path)
    start = np.arange(6, dtype=np.float32).reshape(2, 3) / 8
    reference = Reference(start)
    for _ in range(steps):
        reference.step(start - 0.3, **RATE)
    with serve("--data-dir", tmp_path) as server:
        train(server, {"ref": "table"}, reference, grads(2, 3))
        assert steps_of(server, {"ref": "table"}) == steps + 4

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness import serve
from runtime.support import (
    add_in_place,
    cache,
    constant,
    constant_name,
    integers,
    ok,
    out,
    post,
    read,
    refused,
    residents,
    run,
    sparse,
    step,
    variable,
)

KIB = 1024


def test_a_constant_is_named_by_its_content(server):
    array = integers(2, 3, seed=11)
    ref = constant(server, array)
    assert ref == constant(server, array) == {"ref": constant_name(array)}
    assert ref != constant(server, array.reshape(3, 2))
    assert_array_equal(read(server, ref), array, strict=True)


def test_a_constant_cannot_be_stored_under_another_hash(server):
    right, wrong = integers(4, seed=12), integers(4, seed=13)
    name = constant_name(right)
    for _ in ("absent", "present"):
        refused(server.request("PUT", f"/v1/tensors/{name}", wrong), 422, "hash_mismatch")
        assert_array_equal(out(server, "add", {"x": {"ref": name, "tensor": right}, "y": 0}), right)
    forged = {"ref": constant_name(integers(4, seed=14)), "tensor": wrong}
    refused(post(server, "relu", {"x": forged}), 422, "hash_mismatch")
    assert forged["ref"] not in residents(server)


def test_every_missing_tensor_is_named_at_once(server):
    names = [constant_name(integers(5, seed=seed)) for seed in (15, 16)]
    reply = post(server, "add", {"x": {"ref": names[0]}, "y": {"ref": names[1]}})
    assert sorted(refused(reply, 404, "tensor_not_found")["names"]) == sorted(names)


def test_a_constant_missing_from_a_step_is_named_and_can_be_attached(server):
    array = integers(3, 3, seed=21)
    ref = {"ref": constant_name(array)}

    def square(first):
        steps = [step("add", "h", x=first, y=0), step("matmul", "y", x="h", y=ref)]
        return run(server, {}, steps, ["y"])

    assert refused(square(ref), 404, "tensor_not_found")["names"] == [ref["ref"]]
    assert_array_equal(ok(square(ref | {"tensor": array}))["outputs"]["y"], array @ array)
    assert_array_equal(read(server, ref), array)


def test_a_deleted_constant_is_gone_even_for_a_warm_plan(server):
    inputs = {"x": integers(2, 64), "y": constant(server, integers(64, 64, seed=17))}
    ok(post(server, "matmul", inputs))
    packed = cache(server)["packed_bytes"]
    assert server.request("DELETE", f"/v1/tensors/{inputs['y']['ref']}").status < 300
    refused(post(server, "matmul", inputs), 404, "tensor_not_found")
    assert cache(server)["packed_bytes"] < packed


def test_a_weight_is_packed_once_and_shared_by_plans(server):
    weight = integers(96, 160, seed=18)
    ref = constant(server, weight)
    before = cache(server)["packings"]
    for rows in (1, 2, 8, 33, 128, 300, 1):
        x = integers(rows, 96, seed=rows)
        assert_array_equal(out(server, "matmul", {"x": x, "y": ref}), x @ weight)
        assert_array_equal(out(server, "mul", {"x": x, "y": ref}), x @ weight)
    assert cache(server)["packings"] == before + 1


def test_one_plan_serves_many_weights_and_one_weight_both_ways_round(server):
    x = integers(4, 64)
    weights = [integers(64, 64, seed=seed) for seed in (19, 20)]
    for weight in weights * 2:
        inputs = {"x": x, "y": constant(server, weight)}
        assert_array_equal(out(server, "matmul", inputs), x @ weight)
        assert_array_equal(out(server, "matmul", inputs, {"transpose_y": True}), x @ weight.T)


def overwrite(server, ref, old, change):
    variable(server, ref["ref"], old + change)


def recreate(server, ref, old, change):
    server.request("DELETE", f"/v1/tensors/{ref['ref']}")
    overwrite(server, ref, old, change)


def update_densely(server, ref, old, change):
    ok(add_in_place(server, ref, change))


def update_rows(server, ref, old, change):
    ok(add_in_place(server, ref, sparse(range(len(old)), change, len(old))))


def update_in_a_program(server, ref, old, change):
    steps = [
        step("matmul", "h", x=np.ones((4, len(old)), old.dtype), y="w"),
        step("axpy", attrs={"in_place": True}, x="change", y="w"),
    ]
    ok(run(server, {"w": ref, "change": change}, steps, ["h"]))


WRITES = [overwrite, recreate, update_densely, update_rows, update_in_a_program]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("write", WRITES)
def test_a_product_never_uses_a_stale_pack(server, new_variable, write, dtype):
    x, weight = integers(4, 64, dtype=dtype), integers(64, 96, dtype=dtype)
    ref = new_variable(weight)
    for seed in range(3):
        product = out(server, "matmul", {"x": x, "y": ref}, {"out_dtype": "float32"})
        assert_array_equal(product, x.astype(np.float32) @ weight.astype(np.float32))
        change = integers(64, 96, seed=seed + 1, dtype=dtype)
        write(server, ref, weight, change)
        weight = weight + change


@pytest.mark.parametrize("name", ["weight_x", "weight_h", "bias"])
def test_an_lstm_never_uses_a_stale_pack(server, new_variable, name):
    shapes = {"x": (5, 16), "weight_x": (16, 64), "weight_h": (16, 64), "bias": (64,)}
    inputs = {each: integers(*shape) / 8 for each, shape in shapes.items()}
    ref = new_variable(inputs[name])
    for seed in range(3):
        resident = server.call("lstm", inputs | {name: ref})["outputs"]["hidden"]
        assert_allclose(resident, server.call("lstm", inputs)["outputs"]["hidden"], atol=1e-6)
        change = integers(*shapes[name], seed=seed + 1) / 8
        ok(add_in_place(server, ref, change))
        inputs[name] += change


def test_old_packs_of_a_variable_do_not_pile_up(server, new_variable):
    weight = integers(64, 96)
    ref = new_variable(weight)
    sizes = set()
    for _ in range(5):
        ok(add_in_place(server, ref, weight))
        out(server, "matmul", {"x": integers(4, 64), "y": ref})
        sizes.add(cache(server)["packed_bytes"])
    assert len(sizes) == 1


@pytest.fixture(scope="module")
def small_server():
    with serve("--max-store-bytes", 350 * KIB, "--pack-bytes", 150 * KIB) as running:
        yield running


@pytest.fixture
def small(small_server):
    """An empty store with room for three blocks, and for one block's pack."""
    for name in residents(small_server):
        small_server.request("DELETE", f"/v1/tensors/{name}")
    return small_server


def block(seed):
    weight = integers(160, 160, seed=seed)  # 100 KiB
    weight[0, 0] = 4097  # which no 16-bit pack could hold
    return weight


def test_the_least_recently_used_constant_makes_room(small):
    first, second, third = (constant(small, block(seed)) for seed in range(3))
    out(small, "relu", {"x": first})
    fourth = constant(small, block(3))
    assert residents(small).keys() == {first["ref"], third["ref"], fourth["ref"]}
    refused(post(small, "relu", {"x": second}), 404, "tensor_not_found")
    assert_array_equal(out(small, "add", {"x": second | {"tensor": block(1)}, "y": 0}), block(1))


def test_variables_are_never_evicted(small):
    constant(small, block(9))
    refs = [variable(small, f"v{seed}", block(seed)) for seed in range(3)]
    refused(small.request("PUT", "/v1/tensors/v3", block(3)), 507, "store_full")
    refused(small.request("POST", "/v1/tensors", block(4)), 507, "store_full")
    for seed, ref in enumerate(refs):
        assert_array_equal(read(small, ref), block(seed))
    assert_array_equal(read(small, variable(small, "v0", block(5))), block(5))
    small.request("DELETE", "/v1/tensors/v1")
    variable(small, "v3", block(3))


def test_a_tensor_that_can_never_fit_evicts_nothing(small):
    kept = constant(small, block(0))
    refused(small.request("POST", "/v1/tensors", integers(400, 400)), 507, "store_full")
    assert list(residents(small)) == [kept["ref"]]


def test_a_call_does_not_evict_the_constants_that_it_needs(small):
    refs = [constant(small, block(seed)) for seed in range(3)]
    attached = {"ref": constant_name(block(3)), "tensor": block(3)}
    total = out(small, "sum", {"xs": [attached, *refs[:2]]})
    assert_array_equal(total, block(3) + block(0) + block(1))


def test_packs_stay_within_their_limit(small):
    x = integers(4, 160)
    for seed in (0, 1, 2, 0, 1, 2):
        product = out(small, "matmul", {"x": x, "y": constant(small, block(seed))})
        assert_array_equal(product, x @ block(seed))
        assert cache(small)["packed_bytes"] <= 150 * KIB


def test_weights_that_just_overflow_the_packs_do_not_chase_each_other_out():
    x, weights = integers(4, 160), [block(seed) / 16 for seed in range(10)]
    with serve("--pack-bytes", 1100 * KIB) as server:

        def packings_of(refs, rounds):
            before = cache(server)["packings"]
            steps = [step("matmul", f"h{n}", x="x", y=ref) for n, ref in enumerate(refs)]
            for _ in range(rounds):
                body = ok(run(server, {"x": x}, steps, [f"h{n}" for n in range(len(refs))]))
                lone = [out(server, "matmul", {"x": x, "y": ref}) for ref in refs]
                assert_array_equal(list(body["outputs"].values()), lone)
            return cache(server)["packings"] - before

        refs = [constant(server, weight) for weight in weights]
        kept = packings_of(refs, 1)
        assert 7 <= kept < 10
        assert packings_of(refs, 3) == 0
        # When the work changes, so do the packs.
        assert packings_of(refs[kept:], 3) == 10 - kept
        assert_array_equal(out(server, "matmul", {"x": x, "y": refs[-1]}), x @ weights[-1])

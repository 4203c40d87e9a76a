"""A long program travels once, and heals as a constant does."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelserve_client as sdk
from harness import serve

X = np.ones((2, 4), np.float32)


def chain(weight, total=None, steps=40):
    """y is x + steps * weight. Each run also adds 1 to `total`."""
    program = sdk.Program()
    h = program.input("x", "float32", ["n", 4])
    for _ in range(steps):
        h = program.add(h, weight)
    program.output(y=h)
    if total is not None:
        program.axpy([1.0], total, in_place=True)
    return program


def paths(listener):
    seen = [path.partition(":")[0].removeprefix("/v1/") for _, path, _ in listener.seen]
    listener.seen.clear()
    return seen


def forget(server, program):
    assert server.request("DELETE", f"/v1/models/{program._stored[1]}").status == 200


def test_a_long_program_travels_once_and_again_when_it_changes(connect, spy, random):
    weight, ks = random(4).round(), connect(spy.url)
    program = chain(weight)
    assert_array_equal(ks.run(program, {"x": X}).y, X + 40 * weight)
    assert paths(spy) == ["models", "models/sha256", "models/sha256"]

    result = ks.run(pickle.loads(pickle.dumps(program)), {"x": X})
    assert [kernel.cache for kernel in result.kernels] == ["hit"] * 40
    assert int(spy.seen[0][2]["Content-Length"]) < 100
    assert paths(spy) == ["models/sha256"]

    program.output(z=program.relu(program.input("more")))
    assert ks.run(program, {"x": X, "more": [-1, 2]}).z.tolist() == [0, 2]
    assert paths(spy) == ["models", "models/sha256"]


def test_a_short_program_goes_with_its_call(spy):
    sdk.Client(spy.url).run(chain(1, steps=3), {"x": X})
    assert paths(spy) == ["run"]


def test_a_warmed_program_is_warm_by_its_hash(ks, random):
    program = chain(random(4))
    ks.warmup(program, {"x": sdk.TensorSpec("float32", (9, 4))})
    assert ks.run(program, {"x": np.ones((9, 4), np.float32)}).kernels[0].cache == "hit"


def test_a_healed_write_is_applied_once_with_its_key_its_epoch_and_its_route(ks, server, spy, name):
    total, weight = ks.variable(name, [0.0]), sdk.Constant(np.full(4, 7.25, np.float32))
    program, through_spy = chain(weight, total), sdk.Client(spy.url)
    through_spy.run(program, {"x": X})
    forget(server, program)
    ks.delete(weight)
    spy.seen.clear()

    assert_array_equal(through_spy.run(program, {"x": X}).y, X + 290)
    assert all(headers["Kernelserve-State"] == "1" for _, _, headers in spy.seen)
    keys = [headers["Idempotency-Key"] for _, path, headers in spy.seen if ":" in path]
    assert len(keys) == 3 and len(set(keys)) == 1 and keys[0]
    assert (total.read(), total.version) == (2, 3)

    total.delete()
    ks.variable(name, [0.0])
    with pytest.raises(sdk.VariableRolledBack):
        ks.run(program, {"x": X})


def test_a_write_whose_reply_and_program_are_both_lost_is_not_repeated(ks, server, relay, name):
    total = ks.variable(name, [0.0])
    program = chain(1, total)
    ks.run(program, {"x": X})

    def lose_the_first_reply(exchange, earlier):
        if earlier:
            return exchange.forward(server)
        exchange.ask(server)
        return forget(server, program)

    result = sdk.Client(relay(lose_the_first_reply).url).run(program, {"x": X})
    assert_array_equal(result.y, X + 40)
    assert total.read() == 2


def test_replicas_that_take_turns_all_come_to_hold_it(relay, server):
    with serve() as other:
        proxy = relay(lambda exchange, earlier: exchange.forward([server, other][earlier % 2]))
        ks, program = sdk.Client(proxy.url), chain(3, steps=41)
        for _ in range(4):
            assert_array_equal(ks.run(program, {"x": X}).y, X + 123)
        assert paths(proxy)[-3:] == ["models/sha256"] * 3


def test_a_program_that_cannot_be_stored_still_runs_or_is_told_its_mistake(ks):
    with serve("--max-store-bytes", 1) as full:
        assert_array_equal(sdk.Client(full.url).run(chain(1), {"x": X}).y, X + 40)
    with pytest.raises(sdk.InvalidRequest, match=r": step 0 \(add\): x \[2, 4\] and y \[3\]"):
        ks.run(chain(ks.put(np.ones(3, np.float32))), {"x": X})


@pytest.mark.parametrize("steps", [32, 33, 300])
def test_a_long_programs_reports_hold_each_runs_own_times(ks, steps):
    p = sdk.Program()
    h = p.input("x", "float32", [4])
    for step in range(steps):
        h = p.softmax(h) if step % 3 else p.reshape(h, shape=[4])
    p.output(y=h)
    for cache in "miss", "hit", "hit":
        result = ks.run(p, {"x": np.ones(4, np.float32)})
        assert [(k.op, k.cache, k.compute_us > 0) for k in result.kernels] == [
            ("softmax", cache, True) if step % 3 else ("reshape", cache, False)
            for step in range(steps)
        ]
        total = sum(k.compute_us for k in result.kernels)
        assert total == pytest.approx(result.timing.compute_us, abs=1e-3)

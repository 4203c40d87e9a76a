"""Constants that heal, and variables that never change silently."""

import asyncio
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelserve_client as sdk
from harness import serve, wait_until


def test_a_constant_is_its_own_copy_and_is_sent_again_when_lost(connect, server, random):
    ks, weights = connect(server.url), random(4)
    expected = weights + 1
    constant = ks.put(weights)
    weights[:] = 0
    assert not np.asarray(constant).flags.writeable
    ks.delete(constant)
    assert_array_equal(ks.add(constant, 1).out, expected)
    assert constant.name in [tensor["name"] for tensor in ks.tensors()]


def test_a_constant_is_sent_once(spy, random):
    ks = sdk.Client(spy.url)
    constant = ks.put(random(100, 100))
    ks.relu(constant)
    assert [int(headers["Content-Length"]) > 40_000 for *_, headers in spy.seen] == [True, False]
    assert not any("Kernelserve-State" in headers for *_, headers in spy.seen)


@pytest.fixture(scope="module")
def small():
    """A second replica, which takes only small bodies."""
    with serve("--max-body-bytes", 500_000) as running:
        yield running


def test_constants_heal_when_each_request_reaches_another_replica(relay, server, small, random):
    x, y = sdk.Client(server.url).put(random(4)), sdk.Client(small.url).put(random(4))
    proxy = relay(lambda exchange, n: exchange.forward([server, small][n % 2]))
    assert_array_equal(sdk.Client(proxy.url).add(x, y).out, np.add(x, y))
    assert len(proxy.seen) == 3


@pytest.mark.parametrize("ring", [2, 3, 5])
def test_a_constant_reaches_every_replica_under_round_robin(relay, server, small, random, ring):
    proxy = relay(lambda exchange, n: exchange.forward(small if n % ring == 1 else server))
    ks = sdk.Client(proxy.url)
    constant = ks.put(random(4))
    for _ in range(5 * ring):
        ks.relu(constant)
    assert constant.name in [tensor["name"] for tensor in sdk.Client(small.url).tensors()]


def test_constants_heal_when_together_they_exceed_the_body_limit(small, random):
    parts = [sdk.Constant(random(100_000)) for _ in range(3)]
    with sdk.Client(small.url) as ks:
        assert_array_equal(ks.concat(parts).out, np.concatenate(parts))
        with pytest.raises(sdk.TooLarge):
            ks.relu(random(5_000_000))


def test_a_variable_is_created_once_and_then_attached(ks, name):
    table = ks.variable(name, np.zeros((3, 2), np.float32))
    created = table.version
    result = ks.sgd(table, sdk.SparseRows([1], [[1, 2]], 3), learning_rate=0.5, in_place=True)
    assert result.outputs == {}
    assert table.version == result.variables[name].version > created
    for again in (ks.variable(name, np.ones((3, 2), np.float32)), ks.variable(name)):
        assert (again.dtype, again.shape, again.version) == ("float32", (3, 2), table.version)
        assert again.read().tolist() == [[0, 0], [-0.5, -1], [0, 0]]
    with pytest.raises(sdk.Conflict):
        ks.variable(name, np.zeros(7, np.float32))


def test_assign_overwrites_and_reads_a_list_in_the_variables_dtype(ks, name):
    counts = ks.variable(name, np.zeros(2, np.int64))
    counts.assign([1, 2**40 + 1])
    assert counts.read().tolist() == [1, 2**40 + 1]
    assert counts.read().flags.writeable
    with pytest.raises(ValueError, match="int64"):
        counts.assign([0.5, 1])


def test_a_deleted_variable_is_never_recreated_silently(ks, name):
    table = ks.variable(name, [1.0])
    table.delete()
    fresh = sdk.Constant([4.0])
    for use in (table.read, table.reattach, lambda: ks.add(table, fresh)):
        with pytest.raises(sdk.TensorNotFound, match=name):
            use()
    ks.variable(name, [2.0])
    with pytest.raises(sdk.VariableRolledBack):
        table.read()
    table.assign([3.0])
    assert ks.relu(table).out == 3


def test_an_async_clients_variable_is_awaited(server, name):
    async def main():
        async with sdk.AsyncClient(server.url) as ks:
            total = await ks.variable(name, [0.0])
            await total.assign([1.0])
            await asyncio.gather(*(ks.axpy([1.0], total, in_place=True) for _ in range(20)))
            return await total.read()

    assert asyncio.run(main()) == 21


def test_a_write_whose_reply_is_lost_is_applied_once(connect, relay, server, ks, name, random):
    def lose_the_first_success(exchange, n):
        status, body = exchange.ask(server)
        return n != 1 and exchange.reply(status, body)

    total, step = ks.variable(name, [0.0]), sdk.Constant(random(1))
    proxy = relay(lose_the_first_success)
    connect(proxy.url).axpy(step, total, in_place=True)
    assert total.read() == np.asarray(step)
    assert len(proxy.seen) == 3
    assert len({headers["Idempotency-Key"] for *_, headers in proxy.seen}) == 1


def test_adam_and_assign_are_writes_whose_retries_are_applied_once(relay, server, ks, name):
    def lose_every_other_reply(exchange, n):
        status, body = exchange.ask(server)
        return n % 2 and exchange.reply(status, body)

    w, through = ks.variable(name, [0.0]), sdk.Client(relay(lose_every_other_reply).url)
    through.assign(w, 3)
    through.adam(w, [1.0], learning_rate=0.5)
    assert (w.read(), w.version) == (pytest.approx([2.5]), 3)


def test_every_use_of_a_variable_is_marked_for_the_proxy(spy, name):
    ks, program = sdk.Client(spy.url), sdk.Program()
    table = ks.variable(name, [1.0])
    program.axpy([1.0], table, in_place=True)
    ks.variable(name)
    table.assign([2.0])
    table.read()
    ks.sum([table, table])
    ks.warmup("relu", {"x": table})
    ks.axpy([1.0], table, in_place=True)
    ks.run(program)
    with pytest.raises(sdk.Conflict, match="data"):
        ks.checkpoint()
    table.delete()
    assert [headers["Kernelserve-State"] for *_, headers in spy.seen[:8]] == ["1"] * 8
    assert all(headers["Kernelserve-State"] for *_, headers in spy.seen)
    keys = [headers["Idempotency-Key"] for *_, headers in spy.seen]
    assert len(set(keys) - {None}) == 5


def test_a_crash_fails_no_call_on_constants_and_reports_the_rollback(tmp_path, random):
    answers, stop = [], threading.Event()

    def keep_calling():
        while not stop.wait(0.005):
            try:
                answers.append(np.array_equal(ks.add(constant, 1).out, np.add(constant, 1)))
            except sdk.KernelserveError:
                answers.append(False)

    callers = [threading.Thread(target=keep_calling, daemon=True) for _ in range(3)]
    with serve("--data-dir", tmp_path) as first:
        ks = sdk.Client(first.url)
        constant, total = ks.put(random(64)), ks.variable("total", [1.0])
        saved = ks.checkpoint()["variables"]["total"]["version"]
        ks.axpy([10.0], total, in_place=True)
        for caller in callers:
            caller.start()
        wait_until(lambda: answers, "a first answer")
        first.process.kill()
    with serve("--data-dir", tmp_path, port=first.port):
        before = len(answers)
        wait_until(lambda: len(answers) > before + 20, "answers after the restart")
        stop.set()
        for caller in callers:
            caller.join()
        assert all(answers)

        for use in (total.read, lambda: ks.axpy([100.0], total, in_place=True)):
            with pytest.raises(sdk.VariableRolledBack, match="reattach") as raised:
                use()
            assert (raised.value.details["name"], raised.value.details["version"]) == (
                "total",
                saved,
            )
        total.reattach()
        ks.axpy([1000.0], total, in_place=True)
        assert total.read() == 1001


def test_attaching_fetches_one_description(relay, server, ks, name):
    def measure(exchange, _):
        status, body = exchange.ask(server)
        sizes.append(len(body))
        return exchange.reply(status, body)

    sizes = []
    for n in range(5):
        ks.variable(f"{name}.{n}", np.zeros(1000, np.float32))
    attached = sdk.Client(relay(measure).url).variable(f"{name}.3")
    attached.reattach()
    assert (attached.name, attached.shape) == (f"{name}.3", (1000,))
    assert len(sizes) == 2 and max(sizes) < 200
    with pytest.raises(sdk.TensorNotFound):
        ks.variable(f"{name}.3&other=é")


def test_constants_that_cannot_fit_the_store_are_refused_before_any_upload(random):
    with serve("--max-body-bytes", 500_000, "--max-store-bytes", 1_000_000) as server:
        ks = sdk.Client(server.url)

        def join(count, size):
            parts = [sdk.Constant(random(size)) for _ in range(count)]
            assert_array_equal(ks.concat(parts).out, np.concatenate(parts))

        bystander = ks.put(random(4))
        with pytest.raises(sdk.StoreFull, match="max_store_bytes"):
            join(3, 100_000)
        for name in "ab":
            ks.variable(name, random(100_000))
        with pytest.raises(sdk.StoreFull, match="max_store_bytes"):
            join(4, 40_000)
        assert [each["name"] for each in ks.tensors()] == ["a", "b", bystander.name]
        join(3, 40_000)  # more than the store has left, but they can travel with the call

"""One client in many threads, tasks and processes."""

import asyncio
import itertools
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import kernelserve_client as sdk
from harness import PATIENCE


def filled(n):
    return np.full((n % 3 + 1) * 20_000, n, np.float32)


def test_threads_that_share_a_client_each_get_their_own_answers(ks):
    results = list(ks.map(lambda n: ks.add(filled(n), 1), range(120), concurrency=8))
    assert all(np.array_equal(result.out, filled(n) + 1) for n, result in enumerate(results))


def test_map_keeps_order_and_reads_only_as_far_ahead_as_allowed(ks):
    third_has_run = threading.Event()

    def slow_at_first(n):
        if n == 0:
            assert third_has_run.wait(PATIENCE)
        elif n == 2:
            third_has_run.set()
        return n

    endless = itertools.count()
    results = ks.map(slow_at_first, endless, concurrency=3)
    assert list(itertools.islice(results, 5)) == [0, 1, 2, 3, 4]
    results.close()
    assert next(endless) == 5 + 2


def test_map_raises_a_failure_in_its_place_and_shows_progress(ks, capsys):
    results = ks.map(lambda y: ks.add([1, 2], y), [1, [1, 2], [1, 2, 3], 4], progress=True)
    assert [next(results).out.tolist() for _ in range(2)] == [[2, 3], [2, 4]]
    with pytest.raises(sdk.InvalidRequest):
        next(results)
    assert "2/4" in capsys.readouterr().err


def test_async_map_is_ordered_and_bounded(server):
    running, most = set(), 0

    async def numbers():
        for n in range(40):
            yield n

    async def add_one(n):
        nonlocal most
        running.add(n)
        most = max(most, len(running))
        result = await ks.add(filled(n), 1)
        running.remove(n)
        return result.out[-1]

    async def collect(items):
        return [value async for value in ks.map(add_one, items, concurrency=5)]

    ks = sdk.AsyncClient(server.url)
    assert asyncio.run(collect(numbers())) == asyncio.run(collect(range(40))) == [*range(1, 41)]
    assert most == 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_shares_neither_a_connection_nor_memory_with_its_parent(spy):
    ks = sdk.Client(spy.url)
    kept = ks.add(filled(1), 1).out
    if (child := os.fork()) == 0:
        try:
            kept[:] = 0
            os._exit(int(ks.add(filled(1), 5).out[0]))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 6
    assert ks.add([1], 1).out == kept[0] == 2
    assert spy.connections == 2


def test_a_client_and_its_handles_work_in_a_process_pool(ks, name, random):
    step, total = ks.put(random(3)), ks.variable(name, np.zeros(3, np.float32))
    ks.delete(step)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(ks.axpy, step, total, in_place=True).result()
        assert np.array_equal(pool.submit(total.read).result(), step)
        with pytest.raises(sdk.InvalidRequest, match="add"):
            pool.submit(ks.add, step, [1, 2]).result()

"""Thread pools that run plans side by side, over one copy of the weights."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness import serve
from runtime.support import (
    cache,
    constant,
    failed_start,
    integers,
    ok,
    out,
    read,
    run,
    step,
    variable,
)
from runtime.waiting import running

CALLERS, ROUNDS = 6, 8


@pytest.fixture(scope="module")
def server():
    with serve("--threads", 5, "--lanes", 2) as started:
        yield started


def together(work):
    with ThreadPoolExecutor(CALLERS) as pool:
        return list(pool.map(work, range(CALLERS * ROUNDS)))


@pytest.mark.parametrize(("threads", "lanes"), [(15, 1), (16, 2)])
def test_there_is_a_lane_for_every_eight_threads(threads, lanes):
    with serve("--threads", threads) as server:
        info = ok(server.request("GET", "/v1/info"))
    assert (info["threads"], info["lanes"]) == (threads, lanes)


def test_every_lane_needs_a_thread():
    assert "--lanes is 3, but there are only 2 threads" in failed_start(
        "--threads", "2", "--lanes", "3"
    )


def test_two_long_calls_run_at_once(server):
    x = integers(128, 128)
    with running(server), running(server):
        assert_array_equal(out(server, "matmul", {"x": x, "y": x}), x @ x)


def test_lanes_share_their_packs(server):
    y = integers(512, 512)
    ref, before = constant(server, y), cache(server)["packed_weights"]

    def multiply(n):
        x = integers(600 + n % 3, 512, seed=n)
        assert_array_equal(out(server, "matmul", {"x": x, "y": ref}), x @ y)

    together(multiply)
    assert cache(server)["packed_weights"] == before + 1


def test_lanes_share_primitives_while_packs_are_evicted():
    with serve("--threads", 4, "--lanes", 2, "--pack-bytes", "600KiB") as server:
        # Not 3x3, whose sums are rounded one way with a pack and another way without.
        weights = [constant(server, integers(64, 64, 2, 5, seed=n)) for n in range(6)]
        xs = [integers(1, 64, 72, 72, seed=n) for n in range(2)]

        def convolve(n):
            h = step("conv", "h", x=xs[n % 2], weight=weights[n % 6])
            return ok(run(server, {}, [h, step("softmax", "y", x="h")], ["y"]))["outputs"]["y"]

        alone = [convolve(n) for n in range(6)]
        for n, result in enumerate(together(convolve)):
            assert_allclose(result, alone[n % 6], rtol=1e-6)


def test_no_update_is_lost_and_none_is_seen_in_part(server):
    ones = np.ones((512, 512), np.float32)
    a, b = (variable(server, name, 0 * ones) for name in "ab")
    slow = [step("matmul", "p", x=ones, y=a), step("matmul", "q", x=ones, y=b)]
    compare = [*slow, step("subtract", "difference", x="p", y="q")]
    updates = [step("axpy", None, {"in_place": True}, x=ones, y=ref) for ref in (a, b)]

    def work(n):
        body = ok(run(server, {}, compare + updates * (n % 2), ["difference"]))
        assert not body["outputs"]["difference"].any()

    together(work)
    assert_array_equal(read(server, a), ones * CALLERS * ROUNDS / 2)

"""Winograd convolution in batches, under memory limits, and beside more urgent calls."""

import select
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from api.support import metric, raw_request, started
from harness import QUEUEING, serve, wait_until
from onnx_models import parse
from ops import window_reference as reference
from runtime.support import cache, constant, integers, ok, out, post, upload_file
from runtime.waiting import assert_as_if_alone, queued

WEIGHT, PADDED = integers(128, 128, 3, 3), {"padding": 1}


def image(*sides, images=1):
    return integers(images, 128, *sides, seed=sum(sides))


def is_winograd(reply):
    return any("winograd" in kernel["impl"] for kernel in ok(reply)["kernels"])


def assert_right(reply, x):
    want = reference.conv(x, WEIGHT, **PADDED)
    assert_allclose(ok(reply)["outputs"]["out"], want, rtol=0, atol=1e-5 * np.nanmax(np.abs(want)))


def test_calls_with_one_size_of_tile_share_a_batch(queueing):
    weight, poisoned = constant(queueing, WEIGHT), image(20, 24)
    poisoned[0, 0, -1, -1] = np.nan
    xs = [image(20, 20), poisoned, image(23, 28, images=2), image(11, 10), image(9, 12, images=3)]
    calls = [("conv", {"x": x, "weight": weight}, PADDED) for x in xs]
    calls.append(("conv", {"x": xs[0], "weight": weight, "bias": integers(128)}, {"padding": 2}))
    replies = assert_as_if_alone(queueing, calls, [4, 2], tolerance=0, share=1e-5)
    assert all(map(is_winograd, replies))
    for reply, x in zip(replies, xs, strict=False):
        assert_right(reply, x)


def test_a_pack_with_no_room_gives_way_to_the_direct_one():
    with serve("--threads", 2, "--pack-bytes", "1MiB", program=QUEUEING) as server:
        weight, xs = constant(server, WEIGHT), [image(20, 20), image(24, 20)]
        calls = [("conv", {"x": x, "weight": weight}, PADDED) for x in xs]
        for reply, x in zip(assert_as_if_alone(server, calls, [2], tolerance=0), xs, strict=True):
            assert not is_winograd(reply)
            assert_right(reply, x)
        assert WEIGHT.nbytes <= cache(server)["packed_bytes"] <= 1 << 20


@pytest.mark.parametrize(
    ("declared", "side", "growth"), [("4, 4", 4, 1), ("14, 14", 14, 16 / 9), ("h, w", 28, 4)]
)
def test_a_model_reserves_its_larger_pack(queueing, declared, side, growth):
    text = f"(float[n, 128, {declared}] x) => (float[] out) {{ out = Conv<pads=[1,1,1,1]>(x, f) }}"
    before, cached = metric(queueing, "store_bytes"), cache(queueing)["packed_bytes"]
    name = ok(upload_file(queueing, parse(text, f=WEIGHT)))["name"]
    counted = metric(queueing, "store_bytes") - before
    assert 1 + growth <= counted / WEIGHT.nbytes < 1.1 + growth * 9 / 8

    x = image(side, side)
    assert_right(queueing.request("POST", f"/v1/models/{name}", {"inputs": {"x": x}}), x)
    assert cache(queueing)["packed_bytes"] == cached
    ok(queueing.request("DELETE", f"/v1/models/{name}"))


@pytest.fixture(scope="module")
def server():
    with serve("--threads", 2, "--max-request-work", 1e16, "--max-request-bytes", "8GiB") as own:
        yield own


def test_an_endless_layer_is_preempted_and_ends_when_its_caller_leaves(server):
    """Its padding makes minutes of work, and its NaN weights have every tile computed twice."""
    weight = constant(server, np.full((16, 2048, 3, 3), np.nan, "f4"))
    inputs = {"x": np.zeros((1, 2048, 1, 1), "f4"), "weight": weight}
    assert is_winograd(post(server, "conv", inputs, {"padding": 8}))
    call = {"inputs": inputs, "attrs": {"padding": 1500}}
    endless, x = raw_request("/v1/ops/conv", call), image(20, 20)
    with started(server, endless, {"op": "conv", **call}) as first:
        second = queued(server, endless)
        assert_right(post(server, "conv", {"x": x, "weight": constant(server, WEIGHT)}, PADDED), x)
        assert not select.select([first, second], [], [], 0)[0]
    with second:
        wait_until(lambda: metric(server, "queue_depth") == 0, "the second call to start")


def test_a_layer_gives_the_same_bits_however_often_it_preempts_itself(server):
    def result(padding):
        return out(server, "conv", {"x": x, "weight": weight}, {"padding": padding})

    x, weight = integers(1, 512, 20, 20), constant(server, integers(32, 512, 3, 3))
    long, short = result(200), result(1)
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(result, 200)
        while not paused.done():
            assert_array_equal(result(1), short)
    assert_array_equal(paused.result(), long)

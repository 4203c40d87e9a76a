"""Large replies are counted before they are computed, and hold nobody else up."""

import contextlib
import http.client
import os

import numpy as np
import pytest

from api.support import JSON, message, raw_request, receive, refusal, send, wait_for_metric
from harness import serve
from runtime.support import ok, peak_memory, read, step, variable

MIB = 1 << 20


def outer_sum(mebibytes):
    """A small request for so large a reply."""
    return {"inputs": {"x": np.full((mebibytes * 64, 1), 0.1, "f4"), "y": np.ones(4096, "f4")}}


def unread(server, mebibytes):
    connection = send(server, raw_request("/v1/ops/add", outer_sum(mebibytes)))
    assert connection.recv(12) == b"HTTP/1.1 200"
    return connection


@pytest.fixture(scope="module")
def tight():
    with serve("--max-in-flight-bytes", "64MiB", "--io-timeout", 600) as server:
        yield server


def test_replies_that_wait_for_their_readers_are_bounded(tight):
    count = variable(tight, "count", np.zeros(1, "f4"))
    steps = [
        step("add", "y", x="x", y="y0"),
        step("axpy", None, {"in_place": True}, x=[1], y=count),
    ]
    x, y = outer_sum(30)["inputs"].values()
    update = {"inputs": {"x": x, "y0": y}, "steps": steps, "outputs": ["y"]}
    large = variable(tight, "large", np.zeros(2 * MIB, "f4"))

    with unread(tight, 30), unread(tight, 30):
        assert refusal(tight.request("POST", "/v1/run", update)) == (429, "overloaded")
        assert refusal(tight.request("GET", "/v1/tensors/large")) == (429, "overloaded")
        assert read(tight, count) == 0
    wait_for_metric(tight, "in_flight_bytes", 0)
    ok(tight.request("POST", "/v1/run", update))
    assert read(tight, count) == 1 and not read(tight, large).any()


@pytest.mark.parametrize("mebibytes", [32, 63, 64, 100])
def test_one_slow_reader_leaves_room_for_others(tight, mebibytes):
    x = np.ones(6 * MIB, "f4")
    with unread(tight, mebibytes):
        assert tight.call("relu", {"x": x})["outputs"]["out"].all()
        assert tight.request("POST", "/v1/ops/add", outer_sum(64)).status == 429 or mebibytes == 32
    wait_for_metric(tight, "in_flight_bytes", 0)


@pytest.mark.skipif("asan" in os.getenv("LD_PRELOAD", ""), reason="a sanitizer adds shadow memory")
def test_a_json_reply_takes_no_more_than_is_counted():
    with serve() as server:
        server.request("POST", "/v1/ops/add", outer_sum(1), {"Accept": JSON["Content-Type"]})
        before = peak_memory(server)
        body = server.request("POST", "/v1/ops/add", outer_sum(16), {"Accept": "application/json"})
        data = ok(body)["outputs"]["out"]["data"]
        assert len(data) == 4 * MIB and set(data) == {float(np.float32(1.1))}
        assert peak_memory(server) - before < 26 * len(data)


def test_a_reply_of_two_gibibytes_arrives_and_one_that_msgpack_cannot_carry_is_refused():
    with serve("--max-request-bytes", "5GiB") as server:
        reply = server.request("POST", "/v1/ops/add", outer_sum(4096))
        assert refusal(reply) == (413, "too_large") and "4 GiB" in message(reply)

        with contextlib.closing(send(server, raw_request("/v1/ops/add", outer_sum(2049)))) as sock:
            response = http.client.HTTPResponse(sock)
            response.begin()
            assert response.status == 200 and response.length > 2049 * MIB
            buffer = bytearray(MIB)
            while response.readinto(buffer):
                pass
            assert response.length == 0
            sock.sendall(raw_request("/v1/ops/add", outer_sum(1)))
            assert receive(sock).status == 200

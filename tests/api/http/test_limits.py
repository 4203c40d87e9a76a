"""Past a limit comes a clear refusal, and the server goes on."""

import contextlib
import gzip
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton

from api.support import (
    ADD,
    JSON,
    added,
    head,
    message,
    refusal,
    send,
    wait_for_metric,
)
from harness import MSGPACK, encode, read_reply, serve, to_wire

MIB = 1 << 20


def too_large(reply, setting):
    return refusal(reply) == (413, "too_large") and setting in message(reply)


def body_of(size):
    """A valid request of exactly `size` bytes."""
    x = {"dtype": "float32", "shape": [2], "data": [1, 2], "pad": bytes(1 << 16)}
    x["pad"] += bytes(size - len(encode({"inputs": ADD["inputs"] | {"x": x}})))
    return encode({"inputs": ADD["inputs"] | {"x": x}})


def chunked(server, body):
    with contextlib.closing(server.connect()) as connection:
        pieces = (body[start : start + 50_000] for start in range(0, len(body), 50_000))
        connection.request("POST", "/v1/ops/add", pieces, {"Content-Type": MSGPACK})
        return read_reply(connection.getresponse())


def sized(server, body):
    return server.request("POST", "/v1/ops/add", body)


def compressed(server, body):
    return server.request(
        "POST", "/v1/ops/add", gzip.compress(body, 1), {"Content-Encoding": "gzip"}
    )


@pytest.mark.parametrize("post", [sized, chunked, compressed])
def test_the_body_limit_is_exact_however_it_is_sent(small, post):
    assert added(post(small, body_of(MIB)))
    assert too_large(post(small, body_of(MIB + 1)), "max_body_bytes")
    # Far more than socket buffers hold, from a client that reads only when it has sent everything.
    assert too_large(post(small, body_of(32 * MIB)), "max_body_bytes")
    wait_for_metric(small, "in_flight_bytes", 0)


def test_the_limits_are_shown(small):
    limits = small.request("GET", "/v1/info").body["limits"]
    assert (limits["max_body_bytes"], limits["max_list_entries"]) == (MIB, 5000)
    assert {"max_nesting", "max_rank", "max_steps", "max_in_flight_bytes"} <= limits.keys()


@pytest.mark.parametrize("depth", [31, 2000, 300_000])
def test_deep_nesting_is_refused(server, depth):
    as_json = b'{"inputs": {"x": ' + b"[" * depth + b"1" + b"]" * depth + b"}}"
    as_msgpack = b"\x81\xa6inputs\x81\xa1x" + b"\x91" * depth + b"\x01"
    assert too_large(server.request("POST", "/v1/ops/relu", as_json, JSON), "max_nesting")
    assert too_large(server.request("POST", "/v1/ops/relu", as_msgpack), "max_nesting")


def test_long_lists_are_refused(small):
    for row in ([0] * 6000, [[]] * 6000, [[0] * 100] * 60):
        body = {"inputs": {"x": row}}
        as_json = str(body).replace("'", '"').encode()
        assert too_large(small.request("POST", "/v1/ops/relu", body), "max_list_entries")
        assert too_large(small.request("POST", "/v1/ops/relu", as_json, JSON), "max_list_entries")
    assert small.call("relu", {"x": [1.0] * 4900})["outputs"]["out"].sum() == 4900


def test_a_list_that_only_claims_to_be_long_costs_nothing(server):
    assert refusal(server.request("POST", "/v1/run", b"\xdd\xff\xff\xff\xff")) == (
        400,
        "unreadable",
    )


def test_a_program_of_too_many_steps_or_inputs_is_refused(server):
    for part in ({"steps": [{}] * 4097}, {"inputs": {f"x{n}": 1 for n in range(20_000)}}):
        body = {"steps": [], "outputs": []} | part
        assert too_large(server.request("POST", "/v1/run", body), "max_steps")


def test_small_tensors_that_broadcast_to_a_terabyte_are_refused(server):
    inputs = {"x": np.ones((1 << 19, 1), "f4"), "y": np.ones(1 << 19, "f4")}
    assert refusal(server.request("POST", "/v1/ops/add", {"inputs": inputs})) == (413, "too_large")


def test_a_result_too_long_for_json_is_refused(small):
    body = {"inputs": {"x": np.ones((5000, 1), "f4"), "y": np.ones(5000, "f4")}}
    reply = small.request("POST", "/v1/ops/add", body, {"Accept": "application/json"})
    assert too_large(reply, "binary reply")


def test_bytes_in_flight_are_bounded_but_small_calls_pass(small):
    with contextlib.ExitStack() as uploads:
        for _ in range(3):
            uploads.enter_context(send(small, head(length=MIB)))
        wait_for_metric(small, "in_flight_bytes", 3 * MIB)
        refused = sized(small, body_of(MIB))
        assert refusal(refused) == (429, "overloaded") and refused.headers["Retry-After"] == "1"
        assert added(small.request("POST", "/v1/ops/add", ADD))
    wait_for_metric(small, "in_flight_bytes", 0)
    assert added(sized(small, body_of(MIB)))


def as_v1(server, x):
    sent = {"pad": b"1", **to_wire(x)}
    body = encode({"inputs": {"x": sent}})
    assert x.size < 1 << 16 or (len(body) - x.nbytes) % 4, "the data is meant to be misaligned"
    return server.request("POST", "/v1/ops/relu", body).body["outputs"]["out"]


def as_v2(server, x):
    sent = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        return client.infer("relu", [sent]).as_numpy("out")


@pytest.mark.skipif("asan" in os.getenv("LD_PRELOAD", ""), reason="a sanitizer adds shadow memory")
@pytest.mark.parametrize("call", [as_v1, as_v2])
def test_a_large_request_takes_little_more_than_its_input_and_output(call):
    def memory(field):
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) << 10

    x = np.full(32 * MIB, 3, np.float32)
    with serve() as server:
        call(server, x[:8])
        before = memory("VmRSS")
        assert (call(server, x) == 3).all()
        assert memory("VmHWM") - before <= 1.15 * 2 * x.nbytes

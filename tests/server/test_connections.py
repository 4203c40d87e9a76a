"""HTTP/1.1 itself, over raw sockets."""

import asyncio
import contextlib
import re
import socket
import time

import numpy as np
import pytest
import uvicorn

from api.support import (
    ADD,
    ADD_JSON,
    added,
    ask,
    head,
    raw_request,
    read_to_end,
    receive,
    refusal,
    send,
    wait_for_metric,
)
from harness import Server, serve
from kernelserve.api.app import App
from kernelserve.api.service import Phase, Service
from kernelserve.runtime.engine import Engine
from kernelserve.settings import Settings

PLAIN = head(length=len(ADD_JSON)) + ADD_JSON
CHUNKED = head("/v1/ops/add", "Transfer-Encoding: chunked")
CHUNKS = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (ADD_JSON[:9], ADD_JSON[9:], b""))


@pytest.fixture(scope="module")
def impatient():
    with serve("--io-timeout", 0.5, "--keep-alive-timeout", 1) as running:
        yield running


def test_one_connection_serves_every_kind_of_request(server):
    large = raw_request("/v1/ops/add", {"inputs": {"x": np.ones(1 << 20, "f4"), "y": 1}})
    unknown = head("/v1/ops/none", length=2) + b"{}"
    with send(server, b"") as connection:
        for request, status in [
            (PLAIN, 200),
            (large, 200),
            (unknown, 404),
            (CHUNKED + CHUNKS, 200),
        ]:
            connection.sendall(request)
            assert receive(connection).status == status
        connection.sendall(b"\r\n" + PLAIN)  # some clients end a body with a spare line
        assert added(receive(connection))


def test_pipelined_requests_are_answered_in_order(server):
    look = b"HEAD /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    last = b"GET /none HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    replies = read_to_end(send(server, PLAIN + look + PLAIN + last))
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200", b"200", b"200", b"404"]
    assert b"live" not in replies


def test_a_request_behind_a_chunked_one_is_left_for_a_new_connection(server):
    replies = read_to_end(send(server, CHUNKED + CHUNKS + PLAIN))
    assert replies.count(b"HTTP/1.1") == 1 and b"connection: close" in replies


@pytest.mark.parametrize("data", [PLAIN, CHUNKED + CHUNKS], ids=["sized", "chunked"])
def test_a_request_may_come_a_byte_at_a_time(server, data):
    with send(server, b"") as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in data:
            connection.sendall(bytes([byte]))
            time.sleep(0.001)
        assert added(receive(connection))


def test_an_offer_of_http2_does_not_lose_the_body(server):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
    assert added(ask(server, raw_request("/v1/ops/add", ADD, *offer)))


def test_http_1_0_gets_its_answer_and_the_end_of_the_stream(server):
    assert b"[11.0,22.0]" in read_to_end(send(server, PLAIN.replace(b"1.1", b"1.0")))


def test_a_body_is_invited_only_if_it_is_wanted(small):
    expect = ("/v1/ops/add", "Expect: 100-continue")
    with send(small, head(*expect, length=len(ADD_JSON))) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(ADD_JSON)
        assert added(receive(connection))
    assert read_to_end(send(small, head(*expect, length=1 << 30))).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01\x02\x00", 400),
        (b"GET / HTTP/1.1\nHost: localhost\n\n", 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
        (head(length=-1), 400),
        (head(length=10**30), 400),
        (head("/v1/run", "Content-Length: 1", length=2), 400),
        (head("/v1/run", "Transfer-Encoding: chunked", length=2), 400),
        (head("/v1/run", "Transfer-Encoding: gzip, chunked"), 400),
        (CHUNKED + b"zz\r\n", 400),
        (head("/v1/run", "Cookie: " + "a" * 70_000), 431),
        (CHUNKED + b"0\r\nTrailer: " + b"a" * 500_000, 431),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_broken_framing_is_refused_and_ends_the_connection(server, data, status):
    reply = ask(server, data)
    assert refusal(reply)[0] == status and reply.headers["Connection"] == "close"


@pytest.mark.parametrize(
    "data",
    [PLAIN[:30], PLAIN[:-1], CHUNKED + CHUNKS[:5], head(length=1 << 20) + bytes(1 << 19)],
    ids=["headers", "small", "chunked", "large"],
)
def test_a_stalled_upload_times_out(impatient, data):
    assert refusal(ask(impatient, data)) == (408, "request_timeout")
    wait_for_metric(impatient, "in_flight_bytes", 0)


def test_a_trickle_times_out_too(impatient):
    with send(impatient, head(length=1 << 20)) as connection:
        connection.settimeout(0.1)
        for _ in range(300):
            connection.sendall(b" ")
            with contextlib.suppress(TimeoutError):
                assert connection.recv(100).startswith(b"HTTP/1.1 408")
                return
    pytest.fail("the upload was never cut off")


def test_an_idle_connection_is_closed_without_a_word(impatient):
    assert read_to_end(send(impatient, PLAIN)).count(b"HTTP/1.1") == 1


def test_a_reply_that_nobody_reads_is_dropped(impatient):
    inputs = {"x": np.ones((4096, 1), "f4"), "y": np.ones(4096, "f4")}
    with send(impatient, raw_request("/v1/ops/add", {"inputs": inputs})) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for_metric(impatient, "in_flight_bytes", 0)


def test_the_application_also_runs_on_a_stock_protocol():
    x = np.arange(1 << 18, dtype=np.float32)

    async def call(listener):
        settings = Settings()
        service = Service(Engine(settings))
        await service.engine.start([])
        service.phase = Phase.READY
        stock = uvicorn.Server(uvicorn.Config(App(service, loopback=True), log_config=None))
        serving = asyncio.create_task(stock.serve([listener]))
        client = Server(None, None)
        client.port = listener.getsockname()[1]
        try:
            return await asyncio.to_thread(client.call, "add", {"x": x, "y": 1})
        finally:
            stock.should_exit = True
            await serving
            await service.engine.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        np.testing.assert_array_equal(asyncio.run(call(listener))["outputs"]["out"], x + 1)

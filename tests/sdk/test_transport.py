"""HTTP as proxies and failing servers speak it."""

import asyncio
import email.utils
import json
import pickle
import socket
import threading
import time

import msgpack
import numpy as np
import pytest

import kernelserve_client as sdk

INFO = {"threads": 2, "filler": "x" * 200_000}
BODY = msgpack.packb(INFO)
HTML = "Content-Type: text/html\r\n"


def chunked(body, size):
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    chunks = b"".join(b"%X;note=1\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return b"HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n%b0\r\nA: b\r\n\r\n" % chunks


def sized(start):
    return b"%b\r\nCONTENT-LENGTH:%d \r\n\r\n%b" % (start, len(BODY), BODY)


FRAMINGS = {
    "small chunks": (chunked(BODY, 1000), 1),
    "large chunks": (chunked(BODY, 150_000), 1),
    "after an interim reply": (sized(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK"), 1),
    "connection close": (sized(b"HTTP/1.1 200 OK\r\nConnection: Close"), 2),
    "http 1.0": (sized(b"HTTP/1.0 200 OK"), 2),
}


@pytest.mark.parametrize("framing", FRAMINGS)
def test_reads_each_framing_and_reuses_the_connection_if_it_may(connect, relay, framing):
    reply, connections = FRAMINGS[framing]
    proxy = relay(lambda exchange, _: exchange.send(reply))
    ks = connect(proxy.url)
    assert ks.info() == ks.info() == INFO
    assert proxy.connections == connections


def test_reads_a_reply_that_ends_with_the_connection(connect, relay):
    proxy = relay(lambda exchange, _: not exchange.send(b"HTTP/1.1 200 OK\r\n\r\n" + BODY))
    assert connect(proxy.url).info() == INFO


def test_reads_a_reply_that_arrives_byte_by_byte(connect, relay):
    def dribble(exchange, _):
        exchange.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in chunked(msgpack.packb({"threads": 2}), 4):
            exchange.send(bytes([byte]))
            time.sleep(0.0005)

    assert connect(relay(dribble).url).info() == {"threads": 2}


def test_replaces_a_connection_that_was_closed_while_idle(connect, relay):
    proxy = relay(lambda exchange, _: not exchange.reply(200, BODY))
    ks = connect(proxy.url, retry_for=0)
    assert ks.info() == ks.info() == ks.info() == INFO


def test_repeats_a_call_whose_reply_was_cut_short(connect, relay):
    whole = sized(b"HTTP/1.1 200 OK")
    proxy = relay(lambda exchange, n: exchange.send(whole if n else whole[:-5]) and n)
    assert connect(proxy.url).info() == INFO


@pytest.mark.parametrize("hang_up", [True, False])
def test_hears_a_refusal_that_comes_during_the_upload(connect, relay, hang_up):
    done = threading.Event()

    def refuse(exchange, _):
        exchange.reply(413, b"<h1>Too\nlarge</h1>", HTML)
        done.wait(0 if hang_up else 60)

    with pytest.raises(sdk.TooLarge, match="HTTP 413: <h1>Too large</h1>"):
        connect(relay(refuse).url, retry_for=0).relu(np.zeros(16 << 20, np.float32))
    done.set()


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (301, sdk.ServerError),
        (400, sdk.InvalidRequest),
        (401, sdk.Unauthorized),
        (404, sdk.NotFound),
        (409, sdk.Conflict),
        (500, sdk.ServerError),
        (504, sdk.TimedOut),
        (507, sdk.StoreFull),
    ],
)
def test_a_refusal_is_raised_at_once_with_its_details(relay, status, kind):
    body = json.dumps({"error": {"code": "why", "message": "no", "limit": 3}}).encode()
    proxy = relay(lambda exchange, _: exchange.reply(status, body, ""))
    with pytest.raises(kind) as raised:
        sdk.Client(proxy.url).info()
    error = pickle.loads(pickle.dumps(raised.value))
    assert (type(error), str(error), error.status, error.code) == (kind, "no", status, "why")
    assert error.details == {"limit": 3}
    assert len(proxy.seen) == 1


@pytest.mark.parametrize(
    ("status", "kind"), [(429, sdk.Overloaded), (502, sdk.Unavailable), (503, sdk.Unavailable)]
)
def test_a_passing_failure_is_retried_for_a_while(connect, relay, status, kind):
    flaky = relay(lambda exchange, n: exchange.reply(status if n < 2 else 200, BODY))
    assert connect(flaky.url).info() == INFO
    down = relay(lambda exchange, _: exchange.reply(status, b"later", HTML))
    with pytest.raises(kind, match="later"):
        connect(down.url, retry_for=1).info()
    assert len(down.seen) > 1


def test_waits_as_long_as_retry_after_says(relay):
    times = []

    def busy_once(exchange, n):
        times.append(time.monotonic())
        return exchange.reply(200 if n else 429, BODY, "Retry-After: 1\r\n")

    sdk.Client(relay(busy_once).url).info()
    assert times[1] - times[0] >= 1


def test_gives_up_at_once_if_retry_after_is_past_the_time_out(relay):
    header = f"Retry-After: {email.utils.formatdate(time.time() + 3600, usegmt=True)}\r\n"
    proxy = relay(lambda exchange, _: exchange.reply(503, b"", header))
    with pytest.raises(sdk.Unavailable):
        sdk.Client(proxy.url).info()
    assert len(proxy.seen) == 1


def test_times_out_and_never_takes_the_late_reply_for_the_next(connect, relay):
    gave_up = threading.Event()

    def late_at_first(exchange, n):
        gave_up.wait(60)
        return exchange.reply(200, msgpack.packb({"n": n}))

    proxy = relay(late_at_first)
    ks = connect(proxy.url, timeout=1.5)
    with pytest.raises(sdk.TimedOut, match=r"1\.5 s"):
        ks.info()
    gave_up.set()
    assert ks.info() == {"n": 1}
    assert 0 < int(proxy.seen[0][2]["Kernelserve-Timeout-Ms"]) <= 1500


def test_a_cancelled_call_leaves_the_client_usable(relay):
    cancelled = threading.Event()
    proxy = relay(lambda exchange, n: cancelled.wait(60) and exchange.reply(200, msgpack.packb(n)))

    async def main():
        async with sdk.AsyncClient(proxy.url) as ks:
            task = asyncio.create_task(ks.info())
            while not proxy.seen:
                await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])
            cancelled.set()
            return await ks.info()

    assert asyncio.run(main()) == 1


def test_a_closed_port_is_named(connect):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(sdk.Unavailable, match=f"cannot reach {url}.*refused"):
            connect(url, retry_for=0).info()


@pytest.mark.parametrize(
    "reply",
    [
        b"SSH-2.0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>",
        b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"HTTP/1.1 200 OK\r\nA: " + b"a" * 100_000,
    ],
    ids=["protocol", "body", "length", "chunk", "header"],
)
def test_another_kind_of_server_gives_a_clear_error(relay, reply):
    proxy = relay(lambda exchange, _: exchange.body() and exchange.send(reply))
    with pytest.raises(sdk.ServerError, match="the reply"):
        sdk.Client(proxy.url).relu([1.0])


def test_takes_its_url_and_key_from_the_environment(relay, monkeypatch):
    proxy = relay(lambda exchange, _: exchange.reply(200, BODY))
    monkeypatch.setenv("KERNELSERVE_URL", f"{proxy.url}/team/kernels/")
    monkeypatch.setenv("KERNELSERVE_API_KEY", "secret\n")
    ks = sdk.Client()
    ks.info()
    _, path, headers = proxy.seen[0]
    assert (path, headers["Authorization"]) == ("/team/kernels/v1/info", "Bearer secret")
    assert "secret" not in repr(ks)


@pytest.mark.parametrize(
    "options",
    [
        {"url": "localhost:8000"},
        {"url": "unix://relative.sock"},
        {"url": "http://user:password@localhost"},
        {"url": "http://localhost?key=1"},
        {"api_key": "two\r\nlines"},
        {"timeout": 0},
        {"retry_for": -1},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=r"URL|api_key|timeout|retry_for"):
        sdk.Client(**options)

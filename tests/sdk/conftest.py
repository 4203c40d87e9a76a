"""A scriptable stand-in for whatever sits between the SDK and a server."""

import asyncio
import contextlib
import http.client
import inspect
import socketserver
import threading

import numpy as np
import pytest

from kernelserve_client import AsyncClient, Client


class Exchange(socketserver.StreamRequestHandler):
    """One request. A script answers it, and returns True to keep the connection."""

    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(ConnectionError):
            while line := self.rfile.readline():
                self.method, self.path, _ = line.decode().split()
                self.headers = http.client.parse_headers(self.rfile)
                self.server.seen.append((self.method, self.path, self.headers))
                if not self.server.script(self, len(self.server.seen) - 1):
                    return

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def send(self, data):
        self.wfile.write(data)
        return True

    def reply(self, status, body, headers="Content-Type: application/msgpack\r\n"):
        head = f"HTTP/1.1 {status} -\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        return self.send(head.encode() + body)

    def ask(self, server):
        """The status and body that a real server gives to this request."""
        with contextlib.closing(server.connect()) as upstream:
            upstream.request(self.method, self.path, self.body(), dict(self.headers))
            response = upstream.getresponse()
            return response.status, response.read()

    def forward(self, server):
        return self.reply(*self.ask(server))


@pytest.fixture
def relay():
    """Starts a listener that calls `script(exchange, number of earlier requests)`."""
    with contextlib.ExitStack() as stack:

        def start(script):
            listener = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Exchange)
            listener.daemon_threads = True
            listener.script, listener.seen, listener.connections = script, [], 0
            listener.url = f"http://127.0.0.1:{listener.server_address[1]}"
            threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
            stack.enter_context(listener)
            stack.callback(listener.shutdown)
            return listener

        yield start


@pytest.fixture
def spy(relay, server):
    """A relay that passes everything on to the shared server."""
    return relay(lambda exchange, _: exchange.forward(server))


class Awaited:
    """An AsyncClient whose calls are each run to their end, so that one test serves both."""

    def __init__(self, *args, **options):
        self._client = AsyncClient(*args, **options)

    def __getattr__(self, name):
        def call(*args, **options):
            coroutine = getattr(self._client, name)(*args, **options)
            assert inspect.iscoroutine(coroutine)
            return asyncio.run(coroutine)

        return call


@pytest.fixture(params=[Client, Awaited], ids=["sync", "async"])
def connect(request):
    return request.param


@pytest.fixture
def random(request):
    """Seeded by the test's name, so that no other test has left the same constant on the server."""
    generator = np.random.default_rng(list(request.node.name.encode()))
    return lambda *shape: generator.standard_normal(shape).astype(np.float32)


@pytest.fixture
def name(request):
    """A variable's name that no other test uses."""
    return request.node.name.replace("[", ".").rstrip("]")

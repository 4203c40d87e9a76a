"""A real server in a process of its own, and a plain client that shares no code with it."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import msgpack
import numpy as np

MSGPACK = "application/msgpack"
PATIENCE = 120  # seconds; far more than any wait needs, even under a sanitizer


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: Any


def to_wire(value):
    if isinstance(value, np.generic):
        return value.item()
    return {"dtype": value.dtype.name, "shape": value.shape, "data": value.tobytes()}


def from_wire(node):
    """A tensor as an array, whatever other keys it has. Any other map stays as it is."""
    if not {"dtype", "shape", "data"} <= node.keys() or not isinstance(node["data"], bytes):
        return node
    dtype = ml_dtypes.bfloat16 if node["dtype"] == "bfloat16" else node["dtype"]
    return np.frombuffer(node["data"], dtype).reshape(node["shape"]).copy()


def encode(body):
    return msgpack.packb(body, default=to_wire)


def read_reply(response):
    body = response.read()
    content_type = response.headers.get("Content-Type", "")
    if body and "msgpack" in content_type:
        body = msgpack.unpackb(body, object_hook=from_wire)
    elif body and "json" in content_type:
        body = json.loads(body)
    return Reply(response.status, response.headers, body)


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.url, self.port = "", 0

    def log(self):
        """All that the server has written so far."""
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def search():
            running = self.process.poll() is None
            found = re.search(pattern, self.log())
            assert found or running, f"the server exited:\n{self.log()}"
            return found

        return wait_until(search, f"{pattern!r} in the log")

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def request(self, method, path, body=None, headers=None):
        """Speak msgpack on a new connection. Bytes go as they are; a header of None is left out."""
        if body is not None and not isinstance(body, bytes | bytearray):
            body = encode(body)
        defaults = {"Accept": MSGPACK} if body is None else {"Content-Type": MSGPACK}
        merged = {name.title(): value for name, value in (defaults | (headers or {})).items()}
        headers = {name: value for name, value in merged.items() if value is not None}
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body, headers)
            return read_reply(connection.getresponse())

    def call(self, op, inputs, attrs=None, outputs=None):
        """The decoded reply to a call that must succeed."""
        body = {"inputs": inputs, "attrs": attrs, "outputs": outputs}
        reply = self.request("POST", f"/v1/ops/{op}", body)
        assert reply.status == 200, reply.body
        return reply.body


# A server on which no call is too small to queue, so that small shapes can test what waits.
QUEUEING = [
    sys.executable,
    "-c",
    "from kernelserve import cli; from kernelserve.runtime.scheduling import scheduler; "
    "scheduler._TINY_WORK = -1; cli.main()",
]


@contextlib.contextmanager
def serve(*flags, env=None, port=0, wait=True, program=None, cwd=None):
    """Run `kernelserve serve`. It is listening on entry and, unless `wait` is false, ready."""
    program = program or [sys.executable, "-m", "kernelserve"]
    command = [str(word) for word in (*program, "serve", "--port", port, *flags)]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | (env or {}), cwd=cwd
        )
        try:
            server = Server(process, Path(log.name))
            scheme, bound = server.wait_for_log(r"listening on (https?)://\S+:(\d+)").groups()
            server.url, server.port = f"{scheme}://127.0.0.1:{bound}", int(bound)
            if wait:
                server.wait_for_log(r"ready to serve")
            yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                raise

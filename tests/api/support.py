"""What several of these test files need: raw sockets, metrics, and work that takes a while."""

import contextlib
import http.client
import socket

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from harness import MSGPACK, PATIENCE, encode, read_reply, wait_until

JSON = {"Content-Type": "application/json"}
ADD = {"inputs": {"x": np.float32([1, 2]), "y": np.float32([10, 20])}}
ADD_JSON = b'{"inputs": {"x": [1, 2], "y": [10, 20]}}'


def added(reply):
    """Whether this is the right answer to ADD, in either format."""
    assert reply.status == 200, reply.body
    out = reply.body["outputs"]["out"]
    return list(out["data"] if isinstance(out, dict) else out) == [11, 22]


def refusal(reply):
    return reply.status, reply.body["error"]["code"]


def message(reply):
    return reply.body["error"]["message"]


def head(path="/v1/ops/add", *lines, length=None):
    sized = [] if length is None else [f"Content-Length: {length}"]
    return "\r\n".join(
        [f"POST {path} HTTP/1.1", "Host: localhost", *sized, *lines, "", ""]
    ).encode()


def raw_request(path, body, *lines):
    data = encode(body)
    return head(path, f"Content-Type: {MSGPACK}", *lines, length=len(data)) + data


def send(server, data):
    """A socket on which `data` has been sent."""
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(data)
    return connection


def receive(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return read_reply(response)


def read_to_end(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def ask(server, data):
    with contextlib.closing(send(server, data)) as connection:
        return receive(connection)


def samples(server):
    text = server.request("GET", "/metrics").body.decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def metric(server, name, **labels):
    return sum(
        sample.value
        for sample in samples(server)
        if sample.name == f"kernelserve_{name}" and labels.items() <= sample.labels.items()
    )


def wait_for_metric(server, name, value, **labels):
    wait_until(lambda: metric(server, name, **labels) == value, f"{name} to be {value}")


def long_program(products, size=1024):
    """A small request with much work. Every element of its result is 1 / size."""
    return {
        "inputs": {"a": np.full((size, 1), 1 / size, "f4"), "b": np.zeros((1, size), "f4")},
        "steps": [
            {"op": "add", "inputs": {"x": "a", "y": "b"}, "outputs": {"out": "h0"}},
            *(
                {
                    "op": "matmul",
                    "inputs": {"x": f"h{n}", "y": "h0"},
                    "outputs": {"out": f"h{n + 1}"},
                }
                for n in range(products)
            ),
            {"op": "reduce_mean", "inputs": {"x": f"h{products}"}, "outputs": {"out": "mean"}},
        ],
        "outputs": ["mean"],
    }


def started(server, request, plan, waiting=0):
    """Sends a long call, and returns its socket once it has a lane and so many others wait.

    `plan` is its entry for /v1/warmup. A call with a warm plan counts its hit and joins the queue
    in one turn of the event loop, so once the hit shows, a call that is not waiting has started.
    """
    warmed = server.request("POST", "/v1/warmup", plan)
    assert warmed.status == 200, warmed.body
    hits, connection = metric(server, "cache_hits_total"), send(server, request)
    wait_until(lambda: metric(server, "cache_hits_total") > hits, "the long call to arrive")
    wait_for_metric(server, "queue_depth", waiting)
    return connection


def start_program(server, program, *headers):
    return started(server, raw_request("/v1/run", program, *headers), program)


def occupy(server):
    """Keep one compute thread busy for a second or more. Returns the socket that waits for it."""
    return start_program(server, long_program(80))

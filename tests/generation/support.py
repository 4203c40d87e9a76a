"""Short ways to ask for tokens, and to see what a server holds for them."""

import contextlib

import decoders
from api.support import raw_request, send
from harness import wait_until
from runtime.support import ok

MIB = 1 << 20
STATE_BYTES = 256 * MIB  # the shared server's limit
POSITION_BYTES = 2 * decoders.LAYERS * decoders.KV_WIDTH * 4  # of a Llama's cache


def call(model, ids, **options):
    """The path and the body of a generation that stops only at its length."""
    body = {"inputs": {"input_ids": ids}, "max_new_tokens": 12, "stop_tokens": [], **options}
    return f"/v1/models/{model}/generate", body


def generate(server, model, ids, headers=None, **options):
    return server.request("POST", *call(model, ids, **options), headers)


def tokens(reply):
    return ok(reply)["outputs"]["tokens"].tolist()


def held(server):
    return ok(server.request("GET", "/v1/info"))["state"]


def wait_for_held(server, **expected):
    wait_until(lambda: expected.items() <= held(server).items(), f"the state to be {expected}")


@contextlib.contextmanager
def endless(server, nbytes=100 * MIB):
    """A generation that holds this much memory, and would take minutes. Its caller then leaves."""
    count = nbytes // POSITION_BYTES
    request = raw_request(*call("unlimited", [5], max_new_tokens=count, stream=True))
    with send(server, request) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"  # which comes with the first token
        yield

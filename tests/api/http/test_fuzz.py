"""Seeded damage to valid requests. FUZZ_ROUNDS and FUZZ_SEED make it a longer or another search."""

import contextlib
import copy
import gzip
import json
import os
import random
import socket

import msgpack
import pytest

from api.support import ADD, added, head, metric, read_to_end, send
from harness import MSGPACK
from kernelserve.ops import OPERATORS

ROUNDS = int(os.getenv("FUZZ_ROUNDS", "1500"))
TENSOR = {"dtype": "float32", "shape": [2, 2], "data": [1, 2, 3, 4]}
ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 7, 2**31, 2**62, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, 1e308),
    *(float("nan"), float("inf"), "", "NaN", "x", "h", "out", "batch", "\0", "é" * 300),
    *("bool", "int8", "uint8", "int64", "bfloat16", ">f8", "relu", "[1,", "sha256:00"),
    *([], [[]], [0], [-1], [1] * 70, [2**40, 2**40], [0, 2**61], [None], ["x"], [[1], 2], {}),
    *(TENSOR, [TENSOR, 1], {"ref": "fuzzed"}, {"ref": "fuzzed", "epoch": 1}, {"ref": ""}),
    {"dtype": "int32", "shape": [0, 2**40], "data": []},
    {"rows": [0], "values": [[1, 2]], "height": 2**61},
    {"nd": True, "type": "<f4", "shape": [1], "data": [1]},
]
V2_INPUT = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}
OTHER_SEEDS = [
    ("/v1/tensors", TENSOR),
    ("/v1/models/double", {"inputs": {"x": TENSOR}, "outputs": ["y"]}),
    ("/v1/warmup", {"plans": [{"model": "double", "dims": {"batch": 2}}]}),
    ("/v1/warmup", [{"op": "relu", "inputs": {"x": {"dtype": "float32", "shape": [2]}}}]),
    (
        "/v1/run",
        {
            "inputs": {"x": TENSOR, "rate": 0.5},
            "signature": {"x": {"dtype": "float32", "shape": ["batch", 2]}},
            "steps": [
                {"op": "sum", "inputs": {"xs": ["x", TENSOR]}, "outputs": {"out": "h"}},
                {
                    "op": "sgd",
                    "inputs": {"param": {"ref": "fuzzed"}, "grad": "h"},
                    "attrs": {"learning_rate": "rate", "in_place": True},
                },
            ],
            "outputs": ["h"],
        },
    ),
    ("/v2/models/double/infer", {"id": "1", "inputs": [V2_INPUT], "outputs": [{"name": "y"}]}),
    (
        "/v2/models/reshape/infer",
        {
            "inputs": [V2_INPUT | {"parameters": {"binary_data_size": None}}],
            "parameters": {"shape": "[4]", "timeout": 0, "binary_data_output": True},
        },
    ),
]


@pytest.fixture
def rng():
    return random.Random(int(os.getenv("FUZZ_SEED", "0")))


def pick_seed(rng):
    if rng.random() < 0.4:
        return copy.deepcopy(rng.choice(OTHER_SEEDS))
    operator = rng.choice(list(OPERATORS.values()))
    body = json.loads(json.dumps(operator.example))
    body.setdefault("attrs", {}).setdefault(rng.choice(operator.attrs).name, None)
    return f"/v1/ops/{operator.name}", body


def places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(min(len(node), 3)):
            yield node, key
            yield from places(node[key])


def damage_values(rng, body):
    for _ in range(rng.randint(1, 2)):
        parent, key = rng.choice(list(places(body)))
        parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return body


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), 400) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 4, 1 << 20])] = rng.randbytes(
            rng.choice([0, 1, 1, 5])
        )
    return bytes(data)


def serialise(rng, path, body):
    if path.startswith("/v2") or rng.random() < 0.4:
        return json.dumps(body).encode(), "application/json"
    return msgpack.packb(body), MSGPACK


def with_odd_values(rng):
    path, body = pick_seed(rng)
    return path, *serialise(rng, path, damage_values(rng, body))


def with_odd_bytes(rng):
    path, body = pick_seed(rng)
    if rng.random() < 0.2:  # large enough for the reader that lifts binary data out
        large = {"dtype": "float32", "shape": [1 << 16], "data": bytes(4 << 16)}
        body = msgpack.packb({"attrs": {"axis": -1}, "inputs": {"y": TENSOR, "x": large}})
        return "/v1/ops/add", damage_bytes(rng, body), MSGPACK
    data, content_type = serialise(rng, path, body)
    data = gzip.compress(data, mtime=0) if rng.random() < 0.1 else data
    return path, damage_bytes(rng, data), content_type


@pytest.mark.parametrize("damaged", [with_odd_values, with_odd_bytes])
def test_a_damaged_body_gets_a_result_or_a_refusal(small, rng, damaged):
    small.request("PUT", "/v1/tensors/fuzzed", TENSOR)
    statuses, faults = set(), []
    with contextlib.closing(small.connect()) as connection:
        for _ in range(ROUNDS):
            path, data, content_type = damaged(rng)
            connection.request("POST", path, data, {"Content-Type": content_type})
            response = connection.getresponse()
            response.read()
            statuses.add(response.status)
            if response.status in (500, 503):
                faults.append((path, data[:600]))
    assert not faults, small.log()[-4000:]
    assert {200, 422} <= statuses


def test_damaged_http_leaves_the_server_whole(small, rng):
    body = json.dumps({"inputs": [V2_INPUT]}).encode()
    path = "/v2/models/relu/infer"
    extras = ("Accept: a/b;q=1", "Kernelserve-Timeout-Ms: 9000", "Expect: 100-continue")
    requests = [
        head(path, *extras, f"Inference-Header-Content-Length: {len(body)}", length=len(body))
        + body,
        head(path, "Transfer-Encoding: chunked") + b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body),
    ]
    for _ in range(ROUNDS // 3):
        with send(small, damage_bytes(rng, rng.choice(requests))) as connection:
            # By this answer the server has read the damaged request. One that is merely cut short
            # gets no answer of its own, so the end of the stream ends it.
            assert small.request("GET", "/healthz").status == 200
            with contextlib.suppress(OSError):  # it may have been reset already
                connection.shutdown(socket.SHUT_WR)
                assert b"HTTP/1.1 500" not in read_to_end(connection)
    assert added(small.request("POST", "/v1/ops/add", ADD))
    assert not metric(small, "requests_total", status="500")
    assert "traceback" not in small.log()
